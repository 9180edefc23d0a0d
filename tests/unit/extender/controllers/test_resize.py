"""The extender's answers to pods that want other sizes. The tests play the node's enforcer."""

import pytest

from gpuslice.core.request import keys
from gpuslice.core.request.resize import Stage
from gpuslice.kube.api import ApiError
from gpuslice_extender.verbs.bind_attempts import SETTLE_SECONDS
from tests.builders import GI, assigned, container, record
from tests.unit.extender.rig import Rig, gi

FOLLOWS = {keys.FOLLOW_USE: "true"}
FOLLOWED = keys.FOLLOWED_REQUEST.format("app")
NOTEBOOK = {"name": "notebook", "namespaces": ["default"], "maxSize": "8Gi"}


def one_gpu(annotations=None, **policy):
    """A GPU of 16Gi, of which a pod called p has 4Gi."""
    rig = Rig(policy)
    rig.add_node("a", [16 * GI], burstReclaim=True)
    rig.run("p", 4, "a-0", annotations)
    return rig


def limit(size):
    return {keys.CONTAINER_LIMIT.format("app"): size}


async def resize(rig, size, name="p", key=keys.RESIZE):
    rig.annotate(name, {key: size})
    await rig.round(1)


def confirm(rig, name="p", container="app"):
    rig.annotate(name, {keys.RESIZING_FROM.format(container): None})


def sizes(rig, name="p", container="app"):
    return tuple(mib / GI for mib in record(rig.pods[name]).sliced().slices(container).sizes)


def progress(rig, name="p"):
    return record(rig.pods[name]).sliced().progress()


def free_gib(rig):
    return rig.cluster.ledger.node("a").gpus[0].free_mib / GI


@pytest.mark.parametrize(
    ("first_limit", "wanted", "granted"),
    [("4Gi", "10Gi", (10, 10)), ("8Gi", "6Gi", (6, 8)), ("8Gi", "10Gi", (10, 10)), ("8Gi", "2Gi", (2, 8))],
)
async def test_a_limit_moves_with_an_equal_request_and_never_stays_below_one(first_limit, wanted, granted):
    rig = one_gpu(limit(first_limit))
    await resize(rig, wanted)
    assert sizes(rig) == granted
    assert [each.stage for each in progress(rig)] == [Stage.IN_PROGRESS]
    confirm(rig)
    assert (progress(rig), free_gib(rig)) == ([], 16 - granted[0])


async def test_a_shrink_frees_nothing_until_the_node_confirms_it():
    rig = one_gpu()
    await resize(rig, "1Gi")
    assert await rig.submit("next", gi(15)) is None
    confirm(rig)
    await rig.wait(2)
    assert rig.node_of("next") == "a"


async def test_deferred_growth_is_told_once_and_gets_its_room_before_a_later_pod():
    rig = one_gpu()
    rig.run("other", 10, "a-0")
    await resize(rig, "12Gi")
    await rig.wait(5)
    assert [each.stage for each in progress(rig)] == [Stage.DEFERRED]
    assert (rig.told("GpuResizeDeferred"), rig.calls.count(("PATCH", record(rig.pods["p"]).ref.path))) == (
        ["p"],
        1,
    )
    rig.end("other")
    assert await rig.submit("later", gi(8)) is None
    await rig.round()
    assert sizes(rig) == (12, 12)
    assert keys.RESIZE_PENDING not in rig.pods["p"]["metadata"]["annotations"]


@pytest.mark.parametrize(("priority", "winner"), [(0, "q"), (5, "p")])
async def test_deferred_growths_go_by_priority_and_then_by_age_also_under_a_new_leader(priority, winner):
    rig = one_gpu()
    rig.pods["p"]["spec"]["priority"] = priority
    rig.run("q", 4, "a-0")
    rig.run("other", 8, "a-0")
    await resize(rig, "10Gi", "q")
    await resize(rig, "10Gi", "p")
    rig.restart()
    rig.end("other")
    await rig.round()
    assert [name for name in "pq" if sizes(rig, name) == (10, 10)] == [winner]


@pytest.mark.parametrize("first_to_look", ["filter", "resizer", "requeuer"])
@pytest.mark.parametrize(
    ("asks_first", "pod", "winner"),
    [
        ("p", {}, "p"),
        ("new", {}, "new"),
        ("p", {"priority": 5}, "new"),
        ("new", {"priority": -5}, "p"),
        ("p", {"namespace": "short"}, "new"),
    ],
)
async def test_growth_and_waiting_pods_share_one_order(asks_first, pod, winner, first_to_look):
    rig = one_gpu(teams=[{"name": "short", "namespaces": ["short"], "guaranteed": "16Gi"}], preemption=False)
    rig.run("other", 12, "a-0")
    for name in sorted(["p", "new"], key=lambda name: name != asks_first):
        rig.now += 5
        await (resize(rig, "12Gi") if name == "p" else rig.submit("new", gi(8), **pod))
    rig.end("other")
    if first_to_look == "filter":
        await rig.schedule("new")
    elif first_to_look == "requeuer":
        rig.controllers.sort(key=lambda each: getattr(each[1], "__name__", "") != "requeue")
    await rig.wait(2)
    assert (sizes(rig)[0], rig.node_of("new")) == ((12, None) if winner == "p" else (4, "a"))


async def test_growth_does_not_wait_behind_a_pod_that_could_not_use_the_room():
    rig = one_gpu()
    await rig.submit("large", gi(14))
    await resize(rig, "8Gi")
    assert sizes(rig) == (8, 8)


async def test_growth_waits_at_its_teams_maximum_until_a_pod_on_any_node_ends():
    rig = one_gpu(teams=[{"name": "vision", "namespaces": ["default", "ci"], "max": "12Gi"}])
    rig.add_node("b", [16 * GI])
    rig.run("q", 4, "b-0", namespace="ci")
    rig.annotate("p", {keys.RESIZE: "8Gi"})
    await resize(rig, "8Gi", "q")
    [answer] = progress(rig, "q")
    assert (sizes(rig), answer.stage, "team, vision" in answer.reason) == ((8, 8), Stage.DEFERRED, True)
    rig.end("p")
    await rig.round()
    assert sizes(rig, "q") == (8, 8)


async def test_growth_leaves_the_part_of_its_teams_maximum_that_is_kept_for_a_waiting_pod():
    team = {"name": "t", "namespaces": ["default"], "max": "16Gi"}
    rig = one_gpu(teams=[team], queue={"holdAfterSeconds": 0})
    rig.add_node("b", [16 * GI])
    await rig.submit("large", gi(14))
    await rig.wait(2)
    await resize(rig, "8Gi")
    assert [each.stage for each in progress(rig)] == [Stage.DEFERRED]
    rig.end("large")
    await rig.wait(3)
    assert sizes(rig) == (8, 8)


async def test_following_use_stops_at_the_teams_maximum():
    rig = one_gpu(FOLLOWS | limit("12Gi"), teams=[{"name": "t", "namespaces": ["default"], "max": "8Gi"}])
    await resize(rig, "10Gi", key=FOLLOWED)
    assert sizes(rig) == (4, 12)


async def test_a_pod_whose_team_is_charged_for_its_whole_gpu_grows_at_the_maximum():
    rig = one_gpu({keys.MAX_NEIGHBOURS: "0"}, teams=[{"name": "t", "namespaces": ["default"], "max": "16Gi"}])
    await resize(rig, "12Gi")
    assert sizes(rig) == (12, 12)


async def test_growth_leaves_the_room_that_is_held_for_a_waiting_pod():
    rig = one_gpu()
    rig.pods["p"]["spec"]["priority"] = 10
    rig.show("p")
    rig.run("victim", 12, "a-0")
    await rig.submit("urgent", gi(12), priority=5)
    await rig.round()
    rig.end(*rig.evicted)
    await resize(rig, "6Gi")
    assert sizes(rig) == (4, 4)
    assert await rig.schedule("urgent") == "a"


@pytest.mark.parametrize(
    ("policy", "annotations", "size", "reason"),
    [
        ({}, {}, "17Gi", "more than its GPU holds"),
        ({}, {}, "20", "unit"),
        ({}, {}, "-1Gi", "gpuslice.dev/resize"),
        ({"classes": [NOTEBOOK]}, {keys.CLASS: "notebook"}, "9Gi", "maxSize of 8Gi"),
        ({"classes": [NOTEBOOK | {"maxSize": "0.5"}]}, {}, "9Gi", "maxSize of 0.5 of a GPU"),
        ({}, {keys.CLASS: "removed"}, "9Gi", "no class removed"),
        ({"quotas": [{"namespace": "default", "gpuMemory": "8Gi"}]}, {}, "9Gi", "whole quota of 8Gi"),
        (
            {"teams": [{"name": "t", "namespaces": ["default"], "max": "8Gi"}]},
            {},
            "9Gi",
            "maximum of its team",
        ),
        ({"maxLimitPercent": 200}, limit("8Gi"), "3Gi", "at most 200%"),
        ({"sharingMode": "disabled"}, {}, "5Gi", "disabled"),
    ],
)
async def test_a_resize_exceeds_no_bound(policy, annotations, size, reason):
    rig = one_gpu(annotations, **policy)
    await resize(rig, size)
    [answer] = progress(rig)
    assert (answer.stage, sizes(rig)[0], free_gib(rig)) == (Stage.INFEASIBLE, 4, 12)
    assert reason in answer.reason
    assert rig.told("GpuResizeInfeasible") == ["p"]
    await resize(rig, None)
    assert keys.RESIZE_PENDING not in rig.pods["p"]["metadata"]["annotations"]


async def test_a_mistyped_follow_use_is_explained_and_holds_up_no_resize():
    rig = one_gpu()
    await resize(rig, "True", key=keys.FOLLOW_USE)
    [answer] = progress(rig)
    assert str(answer) == (
        'the resize of the pod is infeasible: gpuslice.dev/follow-use: "True" must be exactly "true" or '
        '"false". Write one of them'
    )
    await resize(rig, "6Gi")
    confirm(rig)
    assert (sizes(rig), progress(rig), rig.told("GpuResizeInfeasible")) == ((6, 6), [answer], ["p"])
    await resize(rig, "false", key=keys.FOLLOW_USE)
    assert keys.RESIZE_PENDING not in rig.pods["p"]["metadata"]["annotations"]


def counted_by_kueue(annotations):
    """A pod with 4Gi on each of two GPUs, which it asked for as a resource."""
    rig = Rig(a=[16 * GI, 16 * GI])
    rig.report("a", burstReclaim=True)
    app = container("app", resources={"limits": {keys.MEMORY_RESOURCE: "8Gi"}})
    rig.create("p", assigned("app", "4Gi", "GPU-a-0,GPU-a-1") | annotations, containers=[app], nodeName="a")
    return rig


async def test_a_size_that_is_counted_as_a_resource_can_be_regained_and_not_exceeded():
    rig = counted_by_kueue({})
    for size, granted in [("2Gi", 2), ("4Gi", 4), ("5Gi", 4)]:
        await resize(rig, size)
        confirm(rig)
        assert sizes(rig) == (granted, granted)
    [answer] = progress(rig)
    assert (answer.stage, "at most 4Gi" in answer.reason) == (Stage.INFEASIBLE, True)


async def test_nor_is_it_exceeded_by_following_use():
    rig = counted_by_kueue(FOLLOWS | limit("12Gi"))
    await resize(rig, "9Gi", key=FOLLOWED)
    assert (sizes(rig), progress(rig)) == ((4, 12), [])


async def test_a_pod_that_the_policy_has_outgrown_may_still_shrink():
    rig = one_gpu(
        classes=[NOTEBOOK | {"maxSize": "1Gi"}], quotas=[{"namespace": "default", "gpuMemory": "0"}]
    )
    await resize(rig, "2Gi")
    assert sizes(rig) == (2, 2)


async def test_two_pods_cannot_both_have_the_rest_of_a_quota():
    rig = one_gpu(quotas=[{"namespace": "default", "gpuMemory": "12Gi"}])
    rig.add_node("b", [16 * GI])
    rig.run("q", 4, "b-0")
    rig.annotate("p", {keys.RESIZE: "8Gi"})
    await resize(rig, "8Gi", "q")
    assert (sizes(rig), progress(rig, "q")[0].stage) == ((8, 8), Stage.DEFERRED)
    rig.end("p")
    await rig.round()
    assert sizes(rig, "q") == (8, 8)


async def test_a_shrink_that_waits_makes_no_room_under_a_classes_max_size():
    rig = Rig({"classes": [NOTEBOOK]}, a=[16 * GI])
    both = assigned("app", "4Gi", "GPU-a-0") | assigned("side", "4Gi", "GPU-a-0")
    rig.create("p", both, containers=["app", "side"], nodeName="a")
    rig.annotate("p", {keys.RESIZE: "1Gi"})
    await resize(rig, "7Gi", key=keys.CONTAINER_RESIZE.format("side"))
    assert sizes(rig, container="side") == (4, 4)
    confirm(rig)
    await rig.round()
    assert sizes(rig, container="side") == (7, 7)


async def test_growth_needs_room_on_each_of_its_gpus():
    rig = Rig(a=[16 * GI, 16 * GI])
    rig.create("p", assigned("app", "4Gi", "GPU-a-0,GPU-a-1"), nodeName="a")
    rig.run("other", 10, "a-1")
    await resize(rig, "8Gi")
    assert (progress(rig)[0].stage, free_gib(rig)) == (Stage.DEFERRED, 12)


async def test_a_node_with_an_older_enforcer_resizes_nothing():
    rig = one_gpu()
    rig.report("a", canResize=None)
    await resize(rig, "2Gi")
    assert (progress(rig)[0].stage, sizes(rig)) == (Stage.INFEASIBLE, (4, 4))
    assert "legacy MPS or an older enforcer" in str(progress(rig)[0])


@pytest.mark.parametrize(("status", "free_meanwhile"), [(None, 4), (504, 4), (403, 12)])
async def test_room_stays_taken_while_a_grant_may_land_and_the_grant_is_tried_again(status, free_meanwhile):
    def fail(method, path):
        if method == "PATCH" and path.endswith("/pods/p"):
            raise ApiError(status, "no")

    rig = one_gpu()
    rig.before_call, working = fail, rig.before_call
    await resize(rig, "12Gi")
    rig.before_call = working
    rig.cluster.put_pod(record(rig.pods["p"]))  # as a new listing would
    await rig.round(SETTLE_SECONDS - 1)
    assert (sizes(rig), free_gib(rig)) == ((4, 4), free_meanwhile)
    await rig.wait(10)
    assert sizes(rig) == (12, 12)


async def test_a_grant_is_not_written_over_a_later_wish():
    rig = one_gpu()
    rig.annotate("p", {keys.RESIZE: "12Gi"})
    rig.before_call = lambda *_: rig.annotate("p", {keys.RESIZE: None})
    await rig.round()
    assert (sizes(rig), free_gib(rig)) == ((4, 4), 12)


@pytest.mark.parametrize(
    ("policy", "least"), [({}, 1), ({"maxLimitPercent": 200}, 2), ({"maxLimitPercent": 100}, 4)]
)
async def test_a_request_follows_use_between_the_policys_bound_and_the_limit(policy, least):
    rig = one_gpu(FOLLOWS, **policy)
    await resize(rig, "1Gi", key=FOLLOWED)
    confirm(rig)
    await rig.round()
    assert (sizes(rig), progress(rig)) == ((least, 4), [])
    await resize(rig, "9Gi", key=FOLLOWED)
    assert sizes(rig) == (4, 4)


@pytest.mark.parametrize(("annotations", "reclaims"), [({keys.SHARING_MODE: "advisory"}, True), ({}, False)])
async def test_no_request_is_lowered_where_nothing_would_protect_the_neighbours(annotations, reclaims):
    rig = one_gpu(FOLLOWS | annotations)
    rig.report("a", burstReclaim=reclaims)
    await resize(rig, "1Gi", key=FOLLOWED)
    assert sizes(rig) == (4, 4)


async def test_a_pod_that_asks_to_follow_use_waits_for_a_node_that_can_protect_its_neighbours():
    rig = Rig(a=[16 * GI])
    assert await rig.submit("p", gi(4) | FOLLOWS) is None
    assert "cannot follow use" in rig.reason_of("p")
