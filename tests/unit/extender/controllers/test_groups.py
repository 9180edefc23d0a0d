"""The pods of a group are placed together or not at all."""

import itertools

import pytest

from gpuslice.core.planning.partial_groups import PARTIAL_SECONDS
from gpuslice.core.request import keys
from tests.builders import GI
from tests.unit.extender.rig import Rig, gi


def member(size, gib=8):
    return gi(gib) | {keys.GROUP_SIZE: str(size)}


async def submit(rig, job, size, gib=8, count=None, **more):
    for number in range(count or size):
        await rig.submit(f"{job}-{number}", member(size, gib), owner=job, **more)


def bound(rig, job):
    return sum(bool(rig.node_of(name)) for name in rig.pods if name.startswith(f"{job}-"))


@pytest.mark.parametrize("restarts", [False, True])
async def test_two_groups_of_four_with_room_for_six_do_not_split_it(restarts):
    rig = Rig(a=[16 * GI] * 3)
    for number, job in itertools.product(range(4), "xy"):
        await rig.submit(f"{job}-{number}", member(4), owner=job)
        if restarts:
            rig.restart()
    await rig.wait(3)
    assert (bound(rig, "x"), bound(rig, "y")) == (4, 0)
    assert "group" in rig.reason_of("y-0")
    rig.end("x-0", "x-1")
    await rig.wait(2)
    assert bound(rig, "y") == 4


async def test_members_wait_for_the_last_and_hold_nothing_meanwhile():
    rig = Rig(a=[16 * GI] * 2)
    await submit(rig, "x", 4, count=3)
    await rig.wait(3)
    assert (bound(rig, "x"), list(rig.cluster.ledger.claims())) == (0, [])
    assert "4" in rig.reason_of("x-0")
    await rig.submit("x-3", member(4), owner="x")
    assert await rig.submit("intruder", gi(8)) is None
    await rig.wait(1)
    assert bound(rig, "x") == 4


async def test_a_name_joins_pods_of_several_controllers_and_sizes():
    rig, ours = Rig(a=[16 * GI] * 2), {keys.GROUP: "train"}
    for name, gib in (("g-small", 4), ("g-half", 8), ("g-large", 12), ("g-other-half", 8)):
        await rig.submit(name, member(4, gib) | ours, owner=name)
    await rig.wait(1)
    assert bound(rig, "g") == 4


async def test_members_beyond_the_size_and_replacements_go_as_they_can():
    rig = Rig(a=[16 * GI] * 2)
    await submit(rig, "x", 3, count=5)
    await rig.wait(2)
    assert bound(rig, "x") == 4
    rig.end(*[name for name in rig.pods if not rig.node_of(name)])
    rig.end("x-0", "x-1")
    assert await rig.submit("x-new", member(3), owner="x") == "a"


async def test_members_that_must_be_apart_get_a_node_each():
    rig = Rig(a=[16 * GI] * 4, b=[16 * GI])
    term = {"labelSelector": {"matchLabels": {"job": "x"}}, "topologyKey": "kubernetes.io/hostname"}
    apart = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    await submit(rig, "x", 2, labels={"job": "x"}, affinity=apart)
    await rig.wait(1)
    assert {rig.node_of("x-0"), rig.node_of("x-1")} == {"a", "b"}


async def test_a_group_that_its_quota_cannot_hold_gets_nothing():
    rig = Rig({"quotas": [{"namespace": "default", "gpuMemory": "24Gi"}]}, a=[16 * GI] * 4)
    await submit(rig, "x", 4)
    await rig.wait(3)
    assert bound(rig, "x") == 0


@pytest.mark.parametrize(("size", "victims"), [(2, 2), (3, 0)])
async def test_a_group_preempts_for_all_of_its_members_or_for_none(size, victims):
    rig = Rig(a=[16 * GI] * 3)
    for gpu, priority in enumerate((0, 0, 100)):
        rig.run(f"tenant-{gpu}", 16, f"a-{gpu}", priority=priority)
    await submit(rig, "x", size, 16, priority=10)
    await rig.wait(3)
    assert len(rig.evicted) == victims
    for victim in rig.evicted:
        assert bound(rig, "x") == 0
        rig.end(victim)
        assert await rig.submit(f"after-{victim}", gi(16)) is None
        await rig.wait(2)
    assert bound(rig, "x") == victims


async def test_a_group_is_evicted_as_one_and_counts_as_all_of_its_pods():
    rig = Rig(a=[16 * GI] * 2, b=[16 * GI])
    await submit(rig, "x", 2, 16)
    await rig.wait(1)
    await rig.submit("lone", gi(16))
    for name, victims in (("first", ["lone"]), ("second", ["lone", "x-0", "x-1"])):
        await rig.submit(name, gi(16), priority=10)
        await rig.wait(2)
        assert sorted(rig.evicted) == victims


async def test_a_group_stays_if_one_of_its_pods_cannot_be_evicted():
    rig = Rig(a=[16 * GI] * 2)
    await submit(rig, "x", 2, 16)
    await rig.wait(1)
    rig.unevictable.add("x-1")
    await rig.submit("urgent", gi(16), priority=10)
    await rig.wait(5)
    assert rig.evicted == []


@pytest.mark.parametrize(("free", "borrowed"), [(4, 4), (3, 0)])
async def test_gpus_are_borrowed_for_the_whole_group_or_not_at_all(free, borrowed):
    rig = Rig(a=free)
    await submit(rig, "x", 4, 12)
    await rig.wait(3)
    assert len(rig.borrowed) == borrowed
    rig.run_holders(3)
    await rig.wait(2)
    assert bound(rig, "x") == 0
    rig.run_holders()
    await rig.wait(2)
    assert bound(rig, "x") == borrowed


async def test_gpus_are_held_for_a_group_that_has_waited_long():
    rig = Rig({"queue": {"holdAfterSeconds": 5, "maxHeldPercent": 100}}, a=[16 * GI] * 2)
    for gpu in range(2):
        rig.run(f"tenant-{gpu}", 16, f"a-{gpu}")
    await submit(rig, "x", 2, 16)
    await rig.wait(7)
    rig.end("tenant-0")
    await rig.wait(2)
    assert (await rig.submit("lone", gi(16)), bound(rig, "x")) == (None, 0)
    rig.end("tenant-1")
    await rig.wait(2)
    assert bound(rig, "x") == 2


async def test_a_group_that_cannot_be_made_whole_again_is_evicted():
    rig = Rig(a=[16 * GI], b=[16 * GI])
    await submit(rig, "x", 2, 16)
    await rig.wait(1)
    lost = rig.node_of("x-1")
    rig.end("x-1")
    rig.cluster.drop_node(lost)
    await rig.submit("x-2", member(2, 16), owner="x")
    await rig.wait(PARTIAL_SECONDS - 1)
    assert rig.evicted == []
    await rig.wait(3)
    assert rig.evicted == rig.told("GroupIncomplete") == ["x-0"]


async def test_members_that_have_succeeded_are_not_waited_for():
    rig = Rig(a=[16 * GI] * 3)
    await submit(rig, "x", 3, 16)
    await rig.wait(1)
    rig.succeed("x-0", "x-1")
    await rig.wait(2 * PARTIAL_SECONDS, step=10)
    assert rig.evicted == []
    rig.end("x-2")
    await rig.submit("x-retry", member(3, 16), owner="x")
    await rig.wait(3)
    assert rig.node_of("x-retry") == "a"


async def test_another_systems_size_includes_members_that_have_no_slices():
    rig = Rig(a=[16 * GI])
    labels, size = {"kueue.x-k8s.io/pod-group-name": "g"}, {"kueue.x-k8s.io/pod-group-total-count": "3"}
    rig.create("driver", size, labels=labels)
    await rig.submit("g-0", gi(8) | size, labels=labels)
    await rig.wait(5)
    assert bound(rig, "g") == 0
    await rig.submit("g-1", gi(8) | size, labels=labels)
    await rig.wait(2)
    assert bound(rig, "g") == 2


@pytest.mark.parametrize(("second_wave", "started"), [(4, 0), (2, 2)])
async def test_a_later_wave_of_a_job_starts_whole_even_if_it_is_smaller(second_wave, started):
    rig = Rig(a=[16 * GI] * 4)
    await submit(rig, "x", 4, 16)
    await rig.wait(1)
    rig.succeed(*rig.running())
    await rig.submit("other", gi(16))
    for number in range(second_wave):
        await rig.submit(f"next-{number}", member(4, 16), owner="x")
    await rig.wait(10)
    assert bound(rig, "next") == started


@pytest.mark.parametrize("only", ["a", "b"])
async def test_a_member_that_could_go_anywhere_leaves_its_mate_the_only_node_for_it(only):
    rig = Rig(a=[16 * GI], b=[16 * GI])
    await rig.submit("x-any", member(2, 16), owner="x")
    await rig.submit("x-choosy", member(2, 16), nodes=[only], owner="x")
    await rig.wait(1)
    assert bound(rig, "x") == 2


async def test_the_last_member_keeps_its_room_when_the_leader_changes_before_its_bind():
    rig = Rig(a=[16 * GI] * 2)
    await rig.submit("x-0", member(2, 16), owner="x")
    rig.create("x-1", member(2, 16), owner="x")
    assert rig.filter("x-1").passed
    assert await rig.schedule("x-0")
    rig.restart()
    assert (await rig.submit("other", gi(16)), await rig.schedule("x-1")) == (None, "a")


@pytest.mark.parametrize("protection", ["refusal", "budget"])
async def test_a_partial_group_is_evicted_whole_or_not_at_all(protection):
    rig = Rig(a=[16 * GI] * 2)
    for number in range(2):
        rig.run(f"x-{number}", 16, f"a-{number}", member(3, 16), owner="x", labels={"app": "x"})
    if protection == "budget":
        rig.set_budget("x", 1)
    else:
        rig.unevictable.add("x-1")
    await rig.submit("x-2", member(3, 16), owner="x")
    await rig.run_for(2 * PARTIAL_SECONDS)
    assert rig.evicted == []


async def test_the_only_member_with_slices_is_not_said_to_wait_for_others():
    rig = Rig(a=[16 * GI])
    rig.run("tenant", 16, "a-0")
    labels, size = {"kueue.x-k8s.io/pod-group-name": "g"}, {"kueue.x-k8s.io/pod-group-total-count": "2"}
    rig.create("driver", size, labels=labels)
    await rig.submit("worker", gi(8) | size, labels=labels)
    assert "[group-incomplete]" in rig.reason_of("worker")
    await rig.wait(5)
    assert "[no-room]" in rig.reason_of("worker")


@pytest.mark.parametrize(("size", "held"), [(2, ["g-0", "g-1"]), (3, ["late-0", "late-1"])])
async def test_holds_that_end_one_at_a_time_are_saved_for_a_group_that_they_would_suffice_for(size, held):
    rig = Rig({"queue": {"holdAfterSeconds": 5}}, a=[16 * GI] * 8)
    for gpu in range(8):
        for half in "xy":
            rig.run(f"t-{gpu}-{half}", 8, f"a-{gpu}")
    for name in ("early-0", "early-1"):
        await rig.submit(name, gi(16))
    await rig.wait(6)
    for number in range(size):
        await rig.submit(f"g-{number}", gi(16) | {keys.GROUP_SIZE: str(size)}, owner="g")
    for name in ("late-0", "late-1"):
        await rig.submit(name, gi(16))
    for name in ("early-0", "early-1"):
        await rig.wait(6)
        rig.end(name)
    await rig.wait(2)
    assert list(filter(rig.held, rig.pods)) == held
