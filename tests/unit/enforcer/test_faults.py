"""When an Xid closes a GPU, and when it opens again. tests/node/test_links_and_faults.py has NVML's part."""

import asyncio

import pytest

from gpuslice.core.request import keys
from gpuslice.kube.records import Metadata
from gpuslice_enforcer.controllers.faults import FaultWatcher
from gpuslice_enforcer.controllers.inventory import build_inventory
from gpuslice_enforcer.host.nvml import Device, Instance
from gpuslice_enforcer.host.xids import HealthEvent
from gpuslice_enforcer.nri.routes import Injection, Router
from gpuslice_enforcer.state.node import NodeState, Survey

QUIET = 300
RESET = "the driver asks for a reset or a reboot"


class Enforcer:
    def __init__(self, now=1000, annotations=None):
        self.now = now
        metadata = Metadata("n", annotations=annotations or {})
        self.node = NodeState("n", "gpuslice", clock=lambda: self.now, metadata=metadata)
        self.watcher = FaultWatcher(self.node, QUIET, asyncio.Event())
        self.survey()
        self.watcher.inherit()

    def survey(self, after=0, problem=None):
        """Return the first GPU's problem, which its instance must share and the second GPU must not."""
        self.now += after
        devices = [
            Device("GPU-0", 0, problem=problem, partitioned=True),
            Device("MIG-0", 0, problem=problem, instance=Instance("GPU-0", 0, "1g.4gb")),
            Device("GPU-1", 1),
        ]
        self.node.survey = self.watcher.marked(Survey(devices={each.uuid: each for each in devices}))
        return self.problem

    @property
    def problem(self):
        gpu, instance, other = (each.problem for each in self.node.survey.devices.values())
        assert (instance, other) == (gpu, None)
        return gpu

    def xid(self, xid):
        self.watcher.note(HealthEvent("GPU-0", xid))

    def successor(self, after):
        inventory = build_inventory(self.node, Router(self.node, Injection.AUTO, None), {})
        return Enforcer(self.now + after, {keys.INVENTORY: inventory.to_annotation()})


def test_a_fatal_xid_closes_the_gpu_without_a_survey_until_it_has_been_quiet():
    enforcer = Enforcer()
    enforcer.xid(48)
    enforcer.xid(64)
    assert enforcer.problem == "Xid 48 (an uncorrectable memory error)"
    assert enforcer.watcher.news.is_set()
    assert enforcer.survey(QUIET - 1)
    enforcer.xid(119)
    assert "Xid 119" in enforcer.survey(QUIET - 1)
    assert enforcer.survey(1) is None


@pytest.mark.parametrize("xid", [8, 13, 31, 43, 45, 68, 94, 109, 9999])
def test_other_xids_are_only_counted(xid):
    enforcer = Enforcer()
    enforcer.xid(xid)
    assert (enforcer.problem, enforcer.survey(), enforcer.watcher.counts) == (None, None, {("GPU-0", xid): 1})
    assert (enforcer.watcher.news.is_set(), enforcer.node.changed.is_set()) == (False, False)


def test_a_gpu_that_needs_a_reset_keeps_its_xid_until_it_has_had_one():
    enforcer = Enforcer()
    enforcer.xid(95)
    assert (
        enforcer.survey(10 * QUIET, RESET) == f"Xid 95 (a memory error that was not contained), and {RESET}"
    )
    assert enforcer.survey() is None


def test_the_next_enforcer_keeps_the_gpu_closed_for_the_rest_of_the_time():
    enforcer = Enforcer()
    enforcer.xid(48)
    successor = enforcer.successor(QUIET - 1)
    assert successor.problem == enforcer.problem
    assert successor.survey(1) is None
    assert enforcer.successor(QUIET).problem is None


def test_an_inventory_that_cannot_be_read_closes_nothing():
    assert Enforcer(annotations={keys.INVENTORY: "{"}).problem is None
