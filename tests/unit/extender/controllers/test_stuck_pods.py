"""Bound pods that cannot stay where they are."""

import asyncio

import pytest

from gpuslice.core.request import keys
from gpuslice_extender.controllers.stuck_pods import StuckPods
from tests.builders import GI
from tests.unit.extender.rig import REFUSED_FOR, Rig, full, gi


async def test_a_pod_is_evicted_once_its_node_has_refused_it_for_long_enough():
    rig = full()
    rig.pods["low"]["status"] = {
        "containerStatuses": [{"state": {"waiting": {"message": keys.NODE_REFUSAL}}}]
    }
    rig.show("low")
    await rig.round(REFUSED_FOR - 1)
    assert rig.evicted == []
    await rig.wait(3)
    assert rig.evicted == rig.told("RefusedByNode") == ["low"]


async def test_a_pod_whose_holder_is_lost_is_told_once_and_a_budget_that_keeps_it_costs_few_calls():
    rig = Rig(a=1)
    await rig.submit("p", gi(8))
    await rig.round()
    rig.run_holders()
    await rig.wait(2)
    rig.set_budget("any", 0)
    rig.unevictable.add("p")
    rig.end(*rig.pause_pods(keys.HOLDER))
    rig.calls.clear()
    await rig.wait(600)
    assert (rig.evicted, rig.told("GpuHolderLost")) == ([], ["p"])
    assert len(rig.calls) < 20
    rig.unevictable.clear()
    rig.set_budget("any", 1)
    await rig.round()
    assert rig.evicted == ["p"]


@pytest.mark.parametrize(("over_limit", "evicted"), [("evict", ["low"]), ("report", [])])
async def test_a_node_can_have_only_its_own_slices_evicted_and_only_if_the_policy_says_so(
    over_limit, evicted
):
    rig = full(advisory={"overLimit": over_limit})
    rig.add_node("b", [16 * GI])
    rig.run("elsewhere", 1, "b-0")
    rig.create("plain", {}, nodeName="a")
    rig.report("a", overLimit=["low", "elsewhere", "plain"])
    await rig.wait(3)
    assert rig.evicted == evicted


async def test_a_missing_gpu_and_an_unreadable_assignment_each_get_one_event():
    rig = full()
    rig.run("lost", 1, "a-7")
    rig.create("sneak", gi(1), nodeName="a")
    for _ in range(2):
        await rig.round(1)
        rig.report("a")
    assert (rig.told("GpuMissing"), rig.told("UnreadableAssignment"), rig.evicted) == (
        ["lost"],
        ["sneak"],
        [],
    )


async def test_news_that_comes_while_other_nodes_are_checked_is_not_missed():
    rig = Rig({"advisory": {"overLimit": "evict"}}, a=[16 * GI], b=[16 * GI])
    rig.run("greedy", 1, "b-0")
    asyncio.get_running_loop().call_soon(lambda: rig.report("b", overLimit=["greedy"]))
    await StuckPods(rig.cluster, None, rig.leadership.evictor, None, REFUSED_FOR).check_nodes()
    await rig.wait(3)
    assert rig.evicted == ["greedy"]


def test_a_replica_that_checks_no_nodes_forgets_those_that_leave():
    cluster = Rig(a=1, b=1).cluster
    cluster.drop_node("a")
    assert list(cluster.suspect_nodes) == ["b"]


async def test_a_node_may_leave_while_another_is_being_checked():
    cluster = (rig := Rig(a=1, b=1, c=1)).cluster
    asyncio.get_running_loop().call_soon(cluster.drop_node, "b")
    await StuckPods(cluster, None, rig.leadership.evictor, None, REFUSED_FOR).check_nodes()
    assert not cluster.suspect_nodes
