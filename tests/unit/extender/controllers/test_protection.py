"""Labelling the holders that have slices, while their disruption budget cannot be written."""

import asyncio

import pytest

from gpuslice.core.request import keys
from gpuslice.kube.api import ApiError
from gpuslice.kube.retry import name_of
from gpuslice_extender.controllers.holder_budget import HolderBudget
from tests.unit.extender.borrowed import lent


def failing_to_cover(error, monkeypatch):
    """A rig with one busy holder, and its controller that writes the budget."""

    async def cover(self, count):
        raise error

    monkeypatch.setattr(HolderBudget, "cover", cover)
    rig = lent(a=[[0]])
    [protect] = (work for _, work in rig.controllers if name_of(work) == "Borrower.protect")
    return rig, protect


async def test_a_busy_holder_is_labelled_even_if_the_budget_is_refused(monkeypatch):
    rig, protect = failing_to_cover(ApiError(403, "forbidden"), monkeypatch)
    with pytest.raises(ApiError, match="forbidden"):
        await protect()
    assert rig.pods["holder-a-0"]["metadata"]["labels"][keys.IN_USE] == "true"


async def test_a_leader_whose_term_ends_meanwhile_makes_no_further_call(monkeypatch):
    rig, protect = failing_to_cover(asyncio.CancelledError(), monkeypatch)
    with pytest.raises(asyncio.CancelledError):
        await protect()
    assert rig.calls == []
