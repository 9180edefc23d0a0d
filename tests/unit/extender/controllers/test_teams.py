"""A team may use idle room up to its maximum, and gets its guarantee back from those that did."""

import itertools

import pytest

from gpuslice.core.request import keys
from tests.builders import GI
from tests.unit.extender.rig import Rig, gi, teams

HALVES = teams(red={"guaranteed": "16Gi"}, blue={"guaranteed": "16Gi"})
MIN_RUN = 60


async def fill(rig, team, count, gib=8, **more):
    for number in range(count):
        assert await rig.submit(f"{team}-{number}", gi(gib), namespace=team, **more)


async def test_idle_room_is_lent_and_comes_back_once_its_pods_have_run_a_while():
    rig = Rig(HALVES, a=[16 * GI] * 2)
    await fill(rig, "red", 4, priority=100)
    for number in range(3):
        await rig.submit(f"blue-{number}", gi(8), namespace="blue")
    await rig.wait(MIN_RUN - 1)
    assert rig.evicted == []
    await rig.wait(5)
    assert len(rig.evicted) == 2
    assert rig.told("Reclaimed") == rig.evicted
    rig.end(*rig.evicted)
    assert await rig.submit("red-again", gi(8), namespace="red", priority=100) is None
    await rig.wait(3 * MIN_RUN, step=3)
    assert (rig.gib_by_namespace(), len(rig.evicted)) == ({"red": 16, "blue": 16}, 2)


async def test_no_team_is_pushed_below_its_guarantee_even_by_a_higher_priority():
    rig = Rig(teams(red={"guaranteed": "24Gi"}, blue={"guaranteed": "16Gi"}), a=[16 * GI] * 2)
    await fill(rig, "red", 2, 16)
    rig.now += MIN_RUN
    await rig.submit("urgent", gi(8), namespace="blue", priority=1000)
    await rig.wait(5)
    assert rig.evicted == []


async def test_the_team_that_is_furthest_above_its_share_gives_back_first():
    rig = Rig(teams(red={"weight": 4}, green={}, blue={"guaranteed": "8Gi"}), a=[16 * GI] * 3)
    await fill(rig, "red", 4)
    await fill(rig, "green", 2)
    rig.now += MIN_RUN
    await rig.submit("owed", gi(8), namespace="blue")
    await rig.wait(2)
    assert [name.partition("-")[0] for name in rig.evicted] == ["green"]


@pytest.mark.parametrize(
    ("policy", "spec"), [({"preemption": False}, {}), ({}, {"preemptionPolicy": "Never"})]
)
async def test_what_prevents_preemption_prevents_a_reclaim(policy, spec):
    rig = Rig(HALVES | policy, a=[16 * GI] * 2)
    await fill(rig, "red", 4)
    rig.now += MIN_RUN
    await rig.submit("owed", gi(8), namespace="blue", **spec)
    await rig.wait(5)
    assert rig.evicted == []


async def test_a_maximum_covers_all_of_a_teams_namespaces():
    rig = Rig({"teams": [{"name": "red", "namespaces": ["red", "red-ci"], "max": "16Gi"}]}, a=[16 * GI] * 2)
    await fill(rig, "red", 2)
    assert await rig.submit("ci", gi(8), namespace="red-ci") is None
    assert "red" in rig.reason_of("ci")
    assert await rig.submit("other", gi(8)) == "a"
    rig.end("red-0")
    await rig.wait(1)
    assert rig.node_of("ci") == "a"


async def test_at_the_maximum_priority_decides_within_the_team():
    rig = Rig(teams(red={"max": "16Gi"}), a=[16 * GI], b=[16 * GI])
    await fill(rig, "red", 2, nodes=["a"])
    await rig.submit("urgent", gi(8), nodes=["b"], namespace="red", priority=10)
    await rig.wait(2)
    [victim] = rig.evicted
    assert rig.node_of("urgent") is None
    rig.end(victim)
    assert await rig.submit("red-again", gi(8), namespace="red") is None
    await rig.wait(1)
    assert rig.node_of("urgent") == "b"


async def test_a_team_for_one_pool_counts_only_that_pool():
    pools = {"pools": [{"name": "fast", "nodeSelector": {"kind": "fast"}}]}
    rig = Rig(pools | teams(red={"pool": "fast", "max": "8Gi"}), slow=[16 * GI])
    rig.add_node("fast", [16 * GI], labels={"kind": "fast"})
    nodes = [await rig.submit(f"p{number}", gi(8), namespace="red") for number in range(4)]
    assert sorted(nodes, key=str) == [None, "fast", "slow", "slow"]


async def test_a_rolling_update_exceeds_the_maximum_by_one_pod():
    rig = Rig(teams(red={"max": "16Gi"}), a=[16 * GI] * 3)

    async def replica(name, revision):
        spec = {"owner": f"web-{revision}", "kind": "ReplicaSet", "labels": {"pod-template-hash": revision}}
        return await rig.submit(name, gi(8), namespace="red", **spec)

    assert [await replica(f"old-{number}", "old") for number in range(3)] == ["a", "a", None]
    rig.end("old-2")
    assert [await replica(f"new-{number}", "new") for number in range(2)] == ["a", None]
    rig.end("old-0")
    await rig.wait(1)
    assert rig.node_of("new-1") == "a"
    rig.end("old-1")
    assert await replica("new-2", "new") is None


async def test_memory_that_a_pod_closes_to_others_is_charged():
    classes = {"classes": [{"name": "alone", "maxNeighbours": 0}]}
    rig = Rig(classes | teams(red={"max": "32Gi"}), a=[16 * GI] * 6)
    nodes = [await rig.submit(f"p{n}", gi(1) | {keys.CLASS: "alone"}, namespace="red") for n in range(6)]
    assert nodes == ["a"] * 2 + [None] * 4


async def test_a_group_reclaims_only_if_all_of_it_is_within_the_guarantee():
    rig = Rig(teams(red={}, blue={"guaranteed": "16Gi"}), a=[16 * GI] * 2)
    await fill(rig, "red", 4)
    rig.now += MIN_RUN
    for job, size, victims in (("large", 3, 0), ("small", 2, 2)):
        for number in range(size):
            annotations = gi(8) | {keys.GROUP_SIZE: str(size)}
            await rig.submit(f"{job}-{number}", annotations, namespace="blue", owner=job)
        await rig.wait(3)
        assert len(rig.evicted) == victims


async def test_a_new_leader_keeps_reclaimed_room_for_its_pod():
    rig = Rig(HALVES, a=[16 * GI] * 2)
    await fill(rig, "red", 4)
    rig.now += MIN_RUN
    await rig.submit("owed", gi(16), namespace="blue")
    await rig.wait(2)
    rig.restart()
    first, second = rig.evicted
    rig.end(first)
    assert await rig.submit("red-again", gi(8), namespace="red") is None
    rig.end(second)
    await rig.wait(2)
    assert (rig.node_of("owed"), rig.evicted) == ("a", [first, second])


async def test_a_group_that_fits_elsewhere_in_part_still_reclaims_nothing_beyond_the_guarantee():
    rig = Rig(teams(red={"guaranteed": "16Gi"}, blue={}), a=[16 * GI], b=[12 * GI] * 3)
    rig.run("victim", 16, "a-0", namespace="blue")
    rig.now += MIN_RUN
    for number, gib in enumerate((16, 12, 12, 12)):
        await rig.submit(f"r{number}", gi(gib) | {keys.GROUP_SIZE: "4"}, namespace="red", owner="job")
    await rig.run_for(20)
    assert rig.evicted == []


async def test_members_beyond_a_groups_size_are_reclaimed_singly():
    rig = Rig(teams(red={"guaranteed": "1Gi"}, blue={"guaranteed": "48Gi"}), a=[16 * GI] * 4)
    for number in range(4):
        await rig.submit(f"r{number}", gi(16) | {keys.GROUP_SIZE: "2"}, namespace="red", owner="sweep")
    await rig.run_for(2 * MIN_RUN)
    await rig.submit("owed", gi(16), namespace="blue")
    await rig.run_for(10)
    assert (rig.node_of("owed"), len(rig.evicted)) == ("a", 1)


async def test_a_team_cannot_reclaim_again_by_deleting_pods_that_go_on_running():
    rig = Rig(teams(red={"guaranteed": "16Gi"}, blue={}), a=[16 * GI] * 4)
    await fill(rig, "blue", 4, 16)
    rig.now += MIN_RUN
    await rig.submit("first", gi(16), namespace="red", terminationGracePeriodSeconds=86400)
    await rig.run_for(10)
    rig.delete("first")
    await rig.submit("second", gi(16), namespace="red")
    await rig.run_for(10)
    assert len(rig.evicted) == 1


async def starts_beside_a_sweep(rig, name, gib, **spec):
    """Every 40 s the oldest pod of red's sweep ends, and there is always a next."""
    for number in range(20):
        await rig.submit(f"red-later-{number}", gi(gib), namespace="red", owner="sweep", **spec)
        rig.end(*rig.running("red-")[:1])
        await rig.run_for(40)
        if rig.node_of(name) or await rig.schedule(name):
            return True
    return False


async def test_a_guarantee_is_met_beside_a_sweep_of_higher_priority_whose_pods_are_always_young():
    rig = Rig(teams(red={}, blue={"guaranteed": "16Gi"}), a=[16 * GI])
    await fill(rig, "red", 8, 2, priority=1)
    await rig.submit("owed", gi(16), namespace="blue")
    assert await starts_beside_a_sweep(rig, "owed", 2, priority=1)


async def test_a_large_pod_is_not_starved_by_its_own_teams_sweep_at_the_maximum():
    rig = Rig(teams(red={"max": "16Gi"}), a=[16 * GI] * 4)
    await fill(rig, "red", 4, 4)
    await rig.submit("large", gi(14), namespace="red")
    assert await starts_beside_a_sweep(rig, "large", 4)
    assert rig.told("RoomHeld") == []


@pytest.mark.parametrize(
    ("kind", "priority", "starts"), [("Job", 0, False), ("Job", 1, True), ("ReplicaSet", 0, True)]
)
async def test_a_part_of_the_maximum_is_kept_only_from_pods_behind_and_only_if_it_will_come(
    kind, priority, starts
):
    rig = Rig(teams(red={"max": "16Gi"}) | {"queue": {"holdAfterSeconds": 0}}, a=[16 * GI] * 4)
    await fill(rig, "red", 1, owner="tenant", kind=kind)
    await rig.submit("large", gi(14), namespace="red")
    await rig.wait(2)
    await rig.submit("small", gi(4), namespace="red", priority=priority)
    await rig.wait(3)
    assert (bool(rig.node_of("small")), rig.evicted) == (starts, [])


async def test_a_rollout_that_is_stuck_does_not_stop_the_teams_other_rollouts():
    rig = Rig(teams(red={"max": "16Gi"}), a=[16 * GI] * 4)

    async def replica(name, app, revision):
        spec = {"owner": f"{app}-{revision}", "kind": "ReplicaSet", "labels": {"pod-template-hash": revision}}
        return await rig.submit(name, gi(8), namespace="red", **spec)

    for revision, app in itertools.product("12", ("stuck", "sound")):
        assert await replica(f"{app}-{revision}", app, revision)
    assert await replica("one-more", "sound", "2") is None


async def test_a_team_with_a_maximum_reclaims_no_more_pods_than_it_needs():
    rig = Rig(teams(red={}, blue={"guaranteed": "32Gi", "max": "40Gi"}), a=[16 * GI] * 4)
    await fill(rig, "red", 4, 14)
    rig.now += MIN_RUN
    for number in range(4):
        await rig.submit(f"b{number}", gi(8) | {keys.GROUP_SIZE: "4"}, namespace="blue", owner="job")
    await rig.run_for(10)
    assert (len(rig.running("b")), len(rig.evicted)) == (4, 2)


@pytest.mark.parametrize("used", [2, 10])
async def test_pods_of_one_age_do_not_take_the_rest_of_a_maximum_from_each_other(used):
    rig = Rig({"queue": {"holdAfterSeconds": 5}} | teams(default={"max": "20Gi"}), a=[16 * GI] * 3)
    rig.run("staying", used, "a-0")
    rig.run("ending", 10, "a-1")
    for name, gib in (("first", 10), ("second", 12)):
        await rig.submit(name, gi(gib))
    await rig.wait(6)
    rig.end("ending")
    await rig.wait(2)
    assert (rig.node_of("first"), rig.node_of("second")) == ("a", None)


async def test_a_pods_own_turn_does_not_close_its_teams_maximum_to_it():
    rig = Rig({"queue": {"holdAfterSeconds": 5}} | teams(default={"max": "20Gi"}), a=[16 * GI], b=[16 * GI])
    rig.run("server", 16, "a-0", namespace="other", owner="web", kind="ReplicaSet")
    rig.run("ending", 16, "b-0", namespace="other")
    for name, gib, node in (("older", 16, "a"), ("younger", 12, "b")):
        await rig.submit(name, gi(gib), nodes=[node])
        rig.now += 1
    await rig.wait(6)
    rig.end("ending")
    await rig.wait(2)
    assert rig.node_of("younger") == "b"
