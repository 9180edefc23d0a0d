"""Which container of a bound pod the keys that name none describe."""

import pytest

from gpuslice.cache.recall import recall
from gpuslice.core.policy.spec import Policy
from gpuslice.core.request import keys
from gpuslice.core.state.node import Node
from tests.builders import GI, assigned, pod, record

TWO_SLICES = assigned("app", "4Gi", "GPU-a") | assigned("side", "2Gi", "GPU-a")


def behind_a_proxy(annotations):
    return record(pod("p", annotations, ["istio-proxy", "app", "side"], nodeName="a"))


@pytest.mark.parametrize(
    ("annotations", "target"),
    [
        (TWO_SLICES, "app"),
        (TWO_SLICES | {keys.TARGET: "side"}, "side"),
        (assigned("side", "2Gi", "GPU-a"), "side"),
    ],
)
def test_a_resize_skips_an_injected_container(annotations, target):
    assert behind_a_proxy(annotations | {keys.RESIZE: "8Gi"}).sliced().wanted() == {target: 8 * GI}


def test_a_replacement_keeps_its_portion_behind_an_injected_container():
    app, side = recall(behind_a_proxy(TWO_SLICES | {keys.PORTION: "0.25"}), Node("a"), Policy()).request.asks
    assert (app.size.text, side.size) == ("0.25", 2 * GI)
