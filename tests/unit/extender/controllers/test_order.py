"""Room that comes free goes to the pod that is first in the queue, whichever kube-scheduler retries first."""

import itertools

import pytest

from gpuslice.core.planning.holds import HOLD_SECONDS
from gpuslice.core.request import keys
from tests.builders import GI, container, portion
from tests.unit.extender.rig import Rig, full, gi, teams

POLITE = {"priority": 1000, "preemptionPolicy": "Never"}


@pytest.mark.parametrize("retried", list(itertools.permutations(["old", "young", "polite"])))
async def test_priority_goes_first_and_then_age(retried):
    rig = full()
    for name, spec in (("old", {}), ("young", {}), ("polite", POLITE)):
        await rig.submit(name, gi(12), **spec)
        rig.now += 1
    tenant, waiting = "low", list(retried)
    for expected in ("polite", "old", "young"):
        rig.end(tenant)
        assert [name for name in waiting if await rig.schedule(name)] == [expected]
        waiting.remove(tenant := expected)


async def test_a_newcomer_takes_only_what_the_pods_ahead_leave():
    rig = full()
    await rig.submit("first", gi(12))
    rig.end("low")
    assert await rig.submit("large", gi(8)) is None
    assert await rig.submit("small", gi(4)) == "a"
    assert await rig.schedule("first") == "a"


async def test_a_pod_that_cannot_use_the_room_holds_nobody_up():
    rig = Rig(a=[16 * GI], b=[16 * GI])
    for name in "ab":
        rig.run(f"on-{name}", 16, f"{name}-0")
    await rig.submit("elsewhere", gi(8), nodes=["b"], **POLITE)
    await rig.submit("too-large", gi(17), **POLITE)
    rig.end("on-a")
    assert await rig.submit("last", gi(16)) == "a"


async def test_a_newcomer_of_higher_priority_takes_a_turn_that_was_given():
    rig = full()
    await rig.submit("first", gi(12))
    rig.end("low")
    await rig.round()
    assert rig.woken == ["first"]
    assert await rig.submit("urgent", gi(12), **POLITE) == "a"
    assert await rig.schedule("first") is None


async def test_a_pod_that_does_not_come_loses_its_turn_until_it_is_tried_again():
    rig = full()
    await rig.submit("absent", gi(12))
    await rig.submit("second", gi(12))
    rig.end("low")
    await rig.round()
    await rig.round(HOLD_SECONDS - 1)
    assert rig.woken == ["absent"]
    await rig.round(1, retry=True)
    assert rig.node_of("second") == "a"

    await rig.schedule("absent")
    await rig.submit("third", gi(12))
    rig.end("second")
    assert [await rig.schedule(name) for name in ("third", "absent")] == [None, "a"]


async def test_a_pod_that_kube_scheduler_refuses_itself_loses_its_turn_at_once():
    rig = full()
    await rig.submit("tainted", gi(12))
    await rig.submit("second", gi(12))
    rig.end("low")
    await rig.round()
    rig.refuse("tainted", "1 node(s) had untolerated taint")
    await rig.round(retry=True)
    assert rig.node_of("second") == "a"


async def test_the_order_outlives_a_change_of_leader():
    rig = full()
    for name in ("old", "young"):
        await rig.submit(name, gi(12))
        rig.now += 1
    rig.restart()
    rig.end("low")
    assert [await rig.schedule(name) for name in ("young", "old")] == [None, "a"]


async def test_a_backlog_is_shared_by_weight_whatever_its_age():
    rig = Rig(teams(red={}, green={}, blue={"weight": 2}), a=[16 * GI])
    rig.run("low", 16, "a-0")
    for team, number in itertools.product(("red", "green", "blue"), range(20)):
        await rig.submit(f"{team}-{number}", gi(1), namespace=team)
        rig.now += 1
    rig.end("low")
    await rig.wait(2)
    assert rig.gib_by_namespace() == {"red": 4, "green": 4, "blue": 8}


async def test_guarantees_are_filled_before_the_rest_is_shared():
    rig = Rig(teams(red={"guaranteed": "8Gi"}, blue={}), a=[16 * GI])
    rig.run("low", 16, "a-0")
    for team, number in itertools.product(("blue", "red"), range(20)):
        await rig.submit(f"{team}-{number}", gi(1), namespace=team)
    rig.end("low")
    await rig.wait(2)
    assert rig.gib_by_namespace() == {"red": 12, "blue": 4}


async def test_weights_decide_even_when_the_backlog_is_old_enough_for_holds():
    policy = teams(red={}, green={}, blue={"weight": 2}) | {"queue": {"holdAfterSeconds": 0}}
    rig, spec = Rig(policy, a=[16 * GI] * 8), {"activeDeadlineSeconds": 480}
    for team, number in itertools.product(("red", "green", "blue"), range(16)):
        await rig.submit(f"{team}-{number}", gi(16), namespace=team, **spec)
        rig.now += 1
    for name in rig.running():
        await rig.wait(2)
        rig.end(name)
    await rig.wait(2)
    assert rig.gib_by_namespace() == {"red": 32, "green": 32, "blue": 64}


async def test_a_sweep_that_calls_itself_a_group_does_not_jump_the_queue():
    rig = Rig(teams(red={}, blue={}), a=[16 * GI] * 4)
    for number in range(8):
        await rig.submit(f"r{number}", gi(16) | {keys.GROUP_SIZE: "4"}, namespace="red", owner="sweep")
        await rig.wait(1)
    await rig.submit("blue", gi(16), namespace="blue")
    rig.succeed("r0")
    await rig.wait(2)
    assert rig.node_of("blue") == "a"


async def test_a_long_queue_of_like_pods_does_not_delay_a_pod_that_fits():
    rig = Rig({"quotas": [{"namespace": "default", "gpuMemory": "1Ti"}]}, a=[16 * GI] * 2)
    rig.run("low", 8, "a-0")
    rig.run("other", 8, "a-1")
    for number in range(60):  # each is refused at another state of the fleet
        await rig.submit(f"large-{number}", portion(0.9))
        rig.create(
            f"plain-{number}",
            {},
            containers=[container("app", resources={"requests": {"cpu": "1m"}})],
            nodeName="a",
        )
    rig.run("brief", 1, "a-0")
    rig.cluster.catch_up()
    rig.end("brief")
    assert await rig.submit("small", gi(1)) == "a"


@pytest.mark.parametrize(
    "policy",
    [{"quotas": [{"namespace": "default", "gpuMemory": "34Gi"}]}, teams(default={"max": "34Gi"})],
    ids=["quota", "maximum"],
)
async def test_a_pod_is_woken_for_a_bound_that_those_ahead_of_it_used_up(policy):
    rig = Rig(policy, a=[16 * GI] * 3, small=[4 * GI])
    rig.run("little", 2, "small-0")
    for gpu in range(3):
        rig.run(f"other-{gpu}", 16, f"a-{gpu}", namespace="other")
    for name, gib in (("first", 16), ("second", 10), ("third", 8)):
        await rig.submit(name, gi(gib))
    rig.end("other-0", "other-1", "other-2")
    await rig.wait(3)
    assert (rig.node_of("second"), rig.node_of("third")) == ("a", None)
    rig.end("little")
    await rig.wait(2)
    assert rig.node_of("third") == "a"
