"""GPUs are held for a pod that has waited long, so that smaller ones cannot starve it."""

import itertools

import pytest

from gpuslice.core.planning.outlook import Outlook
from gpuslice.core.request import keys
from tests.builders import GI, container, portion
from tests.unit.extender.rig import Rig, gi, teams

AFTER = 30
BRIEF = {"activeDeadlineSeconds": 100}


def quarters(gpus=1, queue=None, policy=None, **more):
    """Each GPU has four pods of 4Gi, such as t-0-3."""
    rig = Rig({"queue": {"holdAfterSeconds": AFTER, **(queue or {})}, **(policy or {})}, a=[16 * GI] * gpus)
    for gpu, number in itertools.product(range(gpus), range(4)):
        rig.run(f"t-{gpu}-{number}", 4, f"a-{gpu}", **more)
    return rig


async def held_for_large(rig, gib=16):
    await rig.submit("large", gi(gib))
    await rig.wait(AFTER + 1)
    return rig.held("large")


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize(("percent", "starts"), [(25, True), (0, False)])
async def test_a_large_pod_starts_within_the_wait_and_one_life_of_a_sweep(percent, starts, restarts):
    life, rig = 20, Rig({"queue": {"holdAfterSeconds": AFTER, "maxHeldPercent": percent}}, a=[16 * GI] * 2)
    ends, waited = {}, None
    for second in range(200):
        await rig.submit(f"sweep-{second}", gi(2))
        if second == 40:
            await rig.submit("large", gi(14))
        if restarts and second % 7 == 0:
            rig.restart()
        await rig.round(1, retry=True)
        for name in filter(rig.node_of, list(rig.pods)):
            if name != "large" and ends.setdefault(name, rig.now + life) <= rig.now:
                rig.end(name)
        if second >= 40 and rig.node_of("large"):
            waited = second - 40
            break
    assert (waited is not None and waited <= AFTER + life + 2) if starts else waited is None
    assert rig.evicted == []


async def test_nothing_is_held_before_the_time_and_the_pod_is_told_when_it_is():
    rig = quarters()
    await rig.submit("large", gi(16))
    await rig.wait(AFTER - 1)
    assert rig.held("large") is None
    await rig.wait(2)
    assert (rig.held("large"), rig.told("RoomHeld")) == ("a: GPU-a-0", ["large"])
    rig.end("t-0-0")
    assert await rig.submit("small", gi(1)) is None
    assert "held" in rig.reason_of("small")


async def test_the_gpu_that_will_clear_first_is_held():
    rig = Rig({"queue": {"holdAfterSeconds": AFTER}}, a=[16 * GI] * 3)
    for gpu, seconds in enumerate((9000, 100, 500)):
        for number in range(2):
            rig.run(f"t-{gpu}-{number}", 8, f"a-{gpu}", activeDeadlineSeconds=seconds)
    assert await held_for_large(rig) == "a: GPU-a-1"


async def test_a_pod_runs_beside_a_hold_in_memory_that_will_not_be_needed():
    rig = quarters()
    assert await held_for_large(rig, 12)
    rig.end("t-0-0", "t-0-1")
    assert [await rig.submit(name, gi(3)) for name in ("beside", "too-much")] == ["a", None]
    rig.end("t-0-2", "t-0-3")
    await rig.wait(1)
    assert rig.node_of("large") == "a"


@pytest.mark.parametrize(("deadline", "node"), [(100, "a"), (2000, None), (None, None)])
async def test_a_pod_that_will_end_before_the_hold_is_met_runs_meanwhile(deadline, node):
    rig = quarters(activeDeadlineSeconds=1000)
    assert await held_for_large(rig)
    rig.end("t-0-0")
    assert await rig.submit("short", gi(4), activeDeadlineSeconds=deadline) == node


async def test_a_higher_priority_passes_a_hold():
    rig = quarters()
    assert await held_for_large(rig)
    rig.end("t-0-0")
    assert await rig.submit("urgent", gi(4), priority=5) == "a"


async def test_nothing_is_held_behind_pods_that_have_no_reason_to_end():
    assert await held_for_large(quarters(owner="web", kind="ReplicaSet")) is None


async def test_a_hold_ends_when_a_pod_that_will_not_end_gets_in_its_way():
    rig = quarters()
    assert await held_for_large(rig)
    rig.end("t-0-0")
    await rig.submit("server", gi(4), priority=5, owner="web", kind="ReplicaSet")
    await rig.wait(2)
    assert rig.held("large") is None


@pytest.mark.parametrize(("gpus", "percent", "held"), [(8, 25, 2), (5, 25, 2), (1, 1, 1), (4, 100, 4)])
async def test_only_a_part_of_the_pool_is_held_and_for_the_oldest(gpus, percent, held):
    rig = quarters(gpus, {"maxHeldPercent": percent})
    names = [f"large-{number}" for number in range(6)]
    for name in names:
        await rig.submit(name, gi(16))
        rig.now += 1
    await rig.wait(AFTER + 1)
    assert list(filter(rig.held, names)) == names[:held]


async def test_nothing_is_held_for_a_pod_that_its_quota_keeps_waiting():
    rig = quarters(2, policy={"quotas": [{"namespace": "default", "gpuMemory": "32Gi"}]})
    assert await held_for_large(rig) is None


@pytest.mark.parametrize("ending", ["deleted", "turned off", "node gone"])
async def test_a_hold_ends_with_its_reason(ending):
    rig = quarters()
    assert await held_for_large(rig)
    rig.end("t-0-0")
    await rig.submit("small", gi(4))
    if ending == "deleted":
        rig.end("large")
    elif ending == "turned off":
        rig.set_policy(queue={"maxHeldPercent": 0})
    else:
        rig.cluster.drop_node("a")
    await rig.wait(3)
    assert not any(claim.hold for claim in rig.cluster.ledger.claims())
    assert ending == "deleted" or rig.condition("large", keys.HELD_CONDITION) is None
    assert ending == "node gone" or rig.node_of("small") == "a"


async def test_a_new_leader_keeps_the_hold_from_its_first_answer():
    rig = quarters()
    assert await held_for_large(rig)
    rig.restart()
    rig.end("t-0-0")
    assert await rig.submit("small", gi(4)) is None


async def test_a_new_leader_holds_nothing_until_kube_scheduler_says_where_the_pod_may_run():
    rig = quarters()
    await rig.submit("large", gi(16))
    rig.restart()
    await rig.round(AFTER + 1)
    assert (rig.held("large"), rig.woken) == (None, ["large"])
    await rig.schedule("large")
    await rig.wait(2)
    assert rig.held("large") == "a: GPU-a-0"


async def test_a_held_pod_takes_room_that_comes_sooner_elsewhere():
    rig = quarters()
    assert await held_for_large(rig)
    rig.add_node("b", [16 * GI])
    assert await rig.schedule("large") == "b"
    rig.end("t-0-0")
    assert await rig.submit("small", gi(4)) == "a"


async def test_a_group_whose_holds_are_met_waits_until_the_node_has_cpu_for_all_of_it():
    def wanting(cpu):
        return [container("app", resources={"requests": {"cpu": cpu}})]

    rig = quarters(2, {"maxHeldPercent": 100})
    rig.create("plain", {}, nodeName="a", containers=wanting("4"))
    for name in ("g-0", "g-1"):
        await rig.submit(name, gi(16) | {keys.GROUP_SIZE: "2"}, owner="g", containers=wanting("3"))
    await rig.wait(AFTER + 1)
    assert rig.held("g-0")
    rig.end(*[name for name in rig.pods if name.startswith("t-")])
    await rig.wait(2)
    assert (rig.node_of("g-0"), rig.node_of("g-1")) == (None, None)
    rig.end("plain")
    await rig.wait(2)
    assert (rig.node_of("g-0"), rig.node_of("g-1")) == ("a", "a")


async def test_a_hold_moves_when_its_node_is_no_longer_offered():
    rig = quarters()
    rig.add_node("b", [16 * GI])
    for number in range(2):
        rig.run(f"other-{number}", 8, "b-0")
    assert await held_for_large(rig) == "b: GPU-b-0"
    rig.offers["large"] = ["a"]
    await rig.schedule("large")
    await rig.wait(2)
    assert rig.held("large") == "a: GPU-a-0"


async def test_a_hold_that_is_no_longer_needed_goes_to_the_next_pod_like_it():
    rig = quarters()
    rig.add_node("b", [16 * GI])
    rig.run("server", 16, "b-0", owner="web", kind="ReplicaSet")
    for name, gib in (("large", 16), ("next", 16), ("small", 4)):
        await rig.submit(name, gi(gib))
        rig.now += 1
    await rig.wait(AFTER + 1)
    rig.end("t-0-0", "server")
    rig.offers["small"] = ["a"]
    await rig.wait(2)
    assert (rig.node_of("large"), rig.held("next"), rig.node_of("small")) == ("b", "a: GPU-a-0", None)


async def test_a_backlog_holds_gpus_that_would_not_come_to_it_anyway():
    rig = quarters(queue={"maxHeldPercent": 50})
    rig.add_node("b", [16 * GI] * 2)
    for gpu in range(2):
        rig.run(f"whole-{gpu}", 16, f"b-{gpu}")
    for name in ("first", "second"):
        await rig.submit(name, gi(16))
        rig.now += 1
    await rig.wait(AFTER + 1)
    assert [rig.held(name)[0] for name in ("first", "second")] == ["b", "a"]


async def test_many_holds_do_not_delay_a_pod_that_fits():
    quota = {"quotas": [{"namespace": "default", "gpuMemory": "1Pi"}]}
    rig = Rig(quota | {"queue": {"holdAfterSeconds": 0, "maxHeldPercent": 100}}, spare=[8 * GI])
    for number in range(40):
        rig.add_node(f"n{number}", [16 * GI])
        rig.run(f"t{number}", 4, f"n{number}-0")
    for number in range(40):
        await rig.submit(f"large-{number}", portion(0.9), nodes=[f"n{at}" for at in range(40)])
    rig.run("brief", 1, "spare-0")
    await rig.wait(2)
    assert len(rig.told("RoomHeld")) == 40
    rig.end("brief")
    assert await rig.submit("small", gi(1)) == "spare"


@pytest.mark.parametrize(
    ("weight", "rival", "holder"),
    [
        (1, {}, "rival"),
        (0.01, {}, "next"),  # its team is further above its share
        (1, {"priority": -1}, "next"),
        (1, {"nodes": ["c"]}, "next"),
        (1, {"gib": 99}, "next"),
    ],
)
async def test_a_hold_stays_in_a_team_unless_one_further_below_its_share_could_use_it(weight, rival, holder):
    rig = quarters(policy=teams(default={}, blue={"weight": weight}))
    rig.add_node("b", [16 * GI])
    rig.add_node("c", [16 * GI])
    rig.run("server", 16, "b-0", owner="web", kind="ReplicaSet")
    rig.run("blue-server", 4, "c-0", namespace="blue", owner="api", kind="ReplicaSet")
    assert await held_for_large(rig)
    await rig.submit("next", gi(16))
    spec = {"nodes": ["a"], **rival}
    await rig.submit("rival", gi(spec.pop("gib", 16)), namespace="blue", **spec)
    await rig.wait(AFTER + 1)
    assert list(filter(rig.held, ("large", "next", "rival"))) == ["large"]  # no weight takes a hold away
    rig.end("server")
    await rig.wait(2)
    assert (rig.node_of("large"), list(filter(rig.held, ("next", "rival")))) == ("b", [holder])


@pytest.mark.parametrize(("weight", "second"), [(1, "b"), (100, "a")])
async def test_a_backlog_holds_the_gpus_of_teams_that_are_further_above_their_share(weight, second):
    rig = Rig(
        {"queue": {"holdAfterSeconds": AFTER, "maxHeldPercent": 100}}
        | teams(default={}, red={"weight": weight}),
        a=[16 * GI] * 2,
        b=[16 * GI] * 3,
    )
    for gpu, number in itertools.product(range(2), range(2)):
        rig.run(f"own-{gpu}-{number}", 8, f"a-{gpu}")
    for gpu, number in itertools.product(range(3), range(4)):
        rig.run(f"red-{gpu}-{number}", 4, f"b-{gpu}", namespace="red")
    for name in ("first", "second"):
        await rig.submit(name, gi(16))
        rig.now += 1
    await rig.wait(AFTER + 1)
    assert [rig.held(name)[0] for name in ("first", "second")] == ["a", second]
    assert rig.evicted == []


@pytest.mark.parametrize(
    ("namespace", "sizes", "gib", "node"),
    [
        ("default", (4, 4, 4), 2, "a"),
        ("red", (4, 4, 4), 2, None),  # the hold would then wait for two pods, and not one
        ("red", (6, 6), 2, "a"),
        ("red", (6, 6), 3, None),
        ("red", (6, 5, 1), 1, "a"),
        ("red", (6, 5, 1), 2, None),  # the end of the 5Gi pod would no longer be enough
    ],
)
async def test_another_teams_pod_runs_beside_a_hold_only_if_it_cannot_delay_it(namespace, sizes, gib, node):
    rig = Rig({"queue": {"holdAfterSeconds": AFTER}} | teams(default={}, red={}), a=[16 * GI])
    for number, size in enumerate(sizes):
        rig.run(f"t-{number}", size, "a-0")
    assert await held_for_large(rig, 8)
    assert await rig.submit("beside", gi(gib), namespace=namespace) == node


@pytest.mark.parametrize(
    ("policy", "held"), [({}, ["a16", "b16", "c16"]), (teams(default={}), ["a16", "d8", "e8"])]
)
async def test_a_teams_holds_go_to_the_oldest_of_each_size_and_then_to_smaller_pods(policy, held):
    rig, names = quarters(3, {"maxHeldPercent": 100}, policy), ["a16", "b16", "c16", "d8", "e8"]
    for name in names:
        await rig.submit(name, gi(int(name[1:])))
    await rig.wait(AFTER + 1)
    assert list(filter(rig.held, names)) == held


@pytest.mark.parametrize(
    ("young", "spec", "held"),
    [(1, {}, 3), (2, {}, 2), (9, {}, 1), (2, {"namespace": "default"}, 4), (2, {"priority": -1}, 4)],
)
async def test_holds_are_saved_for_younger_pods_of_a_team_further_below_its_share(young, spec, held):
    rig = quarters(4, {"maxHeldPercent": 100}, teams(default={}, blue={}))
    ours, theirs = [f"large-{n}" for n in range(4)], [f"young-{n}" for n in range(young)]
    for name in ours:
        await rig.submit(name, gi(16))
    await rig.wait(AFTER - 5)
    for name in theirs:
        await rig.submit(name, gi(16), **{"namespace": "blue", **spec})
    await rig.wait(10)
    assert list(filter(rig.held, ours + theirs)) == ours[:held]
    await rig.wait(AFTER)
    assert list(filter(rig.held, ours + theirs)) == ours[:held] + theirs[: 4 - held]


async def test_only_the_holds_on_nodes_that_changed_are_checked_again(monkeypatch):
    rig = quarters(queue={"maxHeldPercent": 100})
    rig.add_node("b", [16 * GI])
    for number in range(4):
        rig.run(f"other-{number}", 4, "b-0")
    await rig.submit("on-b", gi(16), nodes=["b"])
    assert await held_for_large(rig) == "a: GPU-a-0"
    await rig.wait(2)
    checked, refit = [], Outlook.refit
    monkeypatch.setattr(Outlook, "refit", lambda *args: checked.append(args[1].name) or refit(*args))
    rig.end("other-0")
    await rig.wait(2)
    assert checked == ["on-b"]


@pytest.mark.parametrize("namespace", ["default", "red"])
@pytest.mark.parametrize(("spec", "gib", "node"), [({}, 2, "a"), ({}, 3, None), (BRIEF, 3, None)])
async def test_a_hold_that_is_met_keeps_its_room_until_the_pod_comes(namespace, spec, gib, node):
    rig = Rig({"queue": {"holdAfterSeconds": AFTER}} | teams(default={}, red={}), a=[16 * GI])
    for name in ("one", "two"):
        rig.run(name, 6, "a-0", activeDeadlineSeconds=1000)
    assert await held_for_large(rig, 8)
    rig.end("one")
    assert await rig.submit("later", gi(gib), namespace=namespace, **spec) == node
    assert await rig.schedule("large") == "a"


@pytest.mark.parametrize(("gib", "node"), [(1, "a"), (2, None)])
async def test_memory_that_no_slice_uses_is_not_spare_beside_another_teams_hold(gib, node):
    rig = Rig({"queue": {"holdAfterSeconds": AFTER}} | teams(default={}, red={}), a=[{"strangerMiB": GI}])
    for name in ("one", "two"):
        rig.run(name, 6, "a-0")
    assert await held_for_large(rig, 8)
    assert await rig.submit("beside", gi(gib), namespace="red") == node


async def test_a_hand_bound_pod_of_an_absurd_size_does_not_stop_filter():
    rig = quarters(2, {"maxHeldPercent": 100}, teams(default={}, red={}))
    await rig.submit("second", gi(16))
    assert await held_for_large(rig)
    rig.end("t-0-0")
    rig.run("absurd", 2**30, "a-1")
    assert await rig.submit("beside", gi(1), namespace="red") is None


async def test_sizes_that_are_portions_are_told_apart_for_a_teams_holds():
    rig, shares = quarters(2, {"maxHeldPercent": 100}, teams(default={})), {"a": 0.9, "b": 0.9, "c": 0.6}
    for name, share in shares.items():
        await rig.submit(name, portion(share))
    await rig.wait(AFTER + 1)
    assert list(filter(rig.held, shares)) == ["a", "c"]


async def test_a_pod_that_ends_in_time_is_not_judged_by_one_with_a_longer_grace_period():
    rig = quarters(activeDeadlineSeconds=1000)
    assert await held_for_large(rig)
    for name, seconds in (("slow", 5000), ("quick", 1)):
        await rig.submit(name, gi(4), owner=name, terminationGracePeriodSeconds=seconds, **BRIEF)
    rig.end("t-0-0")
    await rig.wait(2)
    assert (rig.node_of("slow"), rig.node_of("quick")) == (None, "a")
