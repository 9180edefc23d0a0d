"""What `why` and `fit` say of the queue, holds, groups and teams. test_remedies.py follows their advice."""

import json

import pytest

from gpuslice.advice import fit
from gpuslice.advice.pod_status import Event
from gpuslice.advice.queueing import farewell
from gpuslice.cli.text.advice import describe_fit, describe_why
from gpuslice.core.request import keys
from gpuslice.fleet.waiting import waiting_pods
from tests.builders import GI, pod, record
from tests.unit.advice.scene import Scene
from tests.unit.extender.rig import gi
from tests.virtual_time import in_virtual_time

THREE = {keys.GROUP_SIZE: "3"}


def words(lines):
    return " ".join(" ".join(lines).split())


def why(scene, name):
    report = scene.why(name)
    causes = [each.cause for each in report.explanation.causes] if report.explanation else []
    return causes, words(describe_why(report))


def team(**fields):
    return {"teams": [{"name": "ours", "namespaces": ["default", "ci"], **fields}]}


async def holding(gib):
    scene = Scene({"queue": {"holdAfterSeconds": 5}}, a=[16 * GI])
    scene.run("short", 8, "a-0")
    await scene.submit("large", gi(gib))
    await scene.wait(7)
    return scene


@in_virtual_time
async def test_a_pod_is_told_its_place_and_for_whom_the_free_room_is_held():
    scene = await holding(16)
    await scene.submit("small", gi(4))
    causes, text = why(scene, "large")
    assert (causes, scene.why("large").place) == (["no-room"], 1)
    assert "Room on GPU 0 of a is held for it, until enough of the pods there have ended." in text
    assert "GPU 0 has 8Gi of 16Gi free" in text
    causes, text = why(scene, "small")
    assert causes == ["held"]
    assert "It is number 2 of 2 in the queue, behind default/large." in text
    assert "Room on GPU 0 of a is held for default/large, which has waited long." in text


@pytest.mark.parametrize("step", [1, -1])
@in_virtual_time
async def test_a_hold_is_not_taken_for_the_reason_why_its_pod_waits(step):
    large = record((await holding(16)).pods["large"])
    large.status.conditions = large.status.conditions[::step]
    [waiting] = waiting_pods([large], None)
    assert waiting.hold
    assert "not enough free GPU memory" in str(waiting.reasons[0])


@pytest.mark.parametrize(("gib", "priority", "starts"), [(4, 0, True), (6, 0, False), (6, 1, True)])
@in_virtual_time
async def test_a_hold_is_passed_exactly_where_the_extender_lets_it_be(gib, priority, starts):
    scene = await holding(12)
    scene.create("p", gi(gib), priority=priority)
    assert bool(scene.why("p").fits_on) == bool(await scene.schedule("p")) == starts


@pytest.mark.parametrize(
    ("namespace", "gib", "starts"), [("ci", 3, True), ("red", 3, False), ("red", 2, True)]
)
@in_virtual_time
async def test_another_teams_hold_is_passed_exactly_where_the_extender_lets_it_be(namespace, gib, starts):
    scene = Scene({"queue": {"holdAfterSeconds": 5}} | team(), a=[16 * GI])
    for name in ("one", "two"):
        scene.run(name, 6, "a-0")
    await scene.submit("large", gi(8))
    await scene.wait(7)
    scene.create("p", gi(gib), namespace=namespace)
    assert bool(scene.why("p").fits_on) == bool(await scene.schedule("p")) == starts
    assert starts or why(scene, "p")[0] == ["held"]


@in_virtual_time
async def test_a_pod_is_told_which_teams_get_room_and_holds_first():
    scene = Scene(team(), a=[16 * GI])
    scene.run("theirs", 16, "a-0", namespace="red")
    await scene.submit("behind", gi(8), namespace="red")
    await scene.submit("ahead", gi(8))
    assert "further below their share get room and holds first: ours." in why(scene, "behind")[1]
    assert "further below" not in why(scene, "ahead")[1]


@in_virtual_time
async def test_an_incomplete_group_names_the_member_that_is_held_back():
    scene = Scene(a=[16 * GI])
    await scene.submit("w0", gi(4) | THREE, owner="train")
    scene.create("w1", gi(4) | THREE, owner="train", nodeSelector={"zone": "far"})
    await scene.schedule("w1")
    causes, text = why(scene, "w0")
    assert causes == ["group-incomplete"]
    assert "its group job/train needs 3 pods, and has only 1 ready" in text
    assert "1 more pod with a slice must be created." in text
    assert "hold back w1: gpuslice why -n default w1" in text
    assert why(scene, "w1")[0] == ["node-selector"]


@in_virtual_time
async def test_a_group_with_no_room_is_told_how_many_fit_and_who_must_end():
    scene = Scene(a=[16 * GI] * 2)
    scene.run("other", 12, "a-1")
    for name in ("w0", "w1", "w2"):
        await scene.submit(name, gi(8) | THREE, owner="train")
    assert "There is room for 2 of the 3 pods of its group job/train" in why(scene, "w0")[1]
    assert scene.why("w0").explanation.remedies == [
        "Wait for default/other (12Gi) to end, on a.",
        f"Run it with 2 pods, and set {keys.GROUP_SIZE} to match.",
    ]
    scene.end("other")
    await scene.schedule("w0")
    assert "1 can run. Those are evicted if the rest have no room within 60 seconds" in why(scene, "w1")[1]


@in_virtual_time
async def test_a_team_at_its_maximum_is_told_what_would_make_room_under_it():
    scene = Scene(team(max="16Gi"), a=[16 * GI], b=[16 * GI])
    scene.run("build", 12, "a-0", namespace="ci")
    await scene.submit("p", gi(8))
    causes, text = why(scene, "p")
    assert "over-team-max" in causes
    assert "Its team ours uses 12Gi, with no guarantee and a max of 16Gi." in text
    assert scene.why("p").explanation.remedies == [
        "Ask for 4Gi or less. That is as much as the max of the team ours has room for.",
        "Wait for ci/build (12Gi) to end, on a.",
        "Have the max of the team ours raised to 20Gi: 12Gi of 16Gi is taken.",
    ]


@in_virtual_time
async def test_a_pod_is_told_that_the_rest_of_the_maximum_is_kept_for_another():
    scene = Scene(team(max="16Gi") | {"queue": {"holdAfterSeconds": 5}}, a=[16 * GI], b=[16 * GI])
    scene.run("build", 8, "a-0")
    await scene.submit("large", gi(12))
    await scene.wait(7)
    assert not await scene.submit("p", gi(4))
    causes, text = why(scene, "p")
    assert causes == ["over-team-max"]
    assert "Of that max, 12Gi is kept for a pod of the team that has waited longer." in text
    assert "raised to 24Gi" in text


@in_virtual_time
async def test_a_reclaim_is_foretold_and_explained_to_its_victim():
    scene = Scene(team(guaranteed="16Gi"), a=[16 * GI])
    scene.run("guest", 16, "a-0", namespace="other", priority=100)
    await scene.submit("p", gi(8))
    assert "evict other/guest (16Gi), above their team's guarantee, on a. No pod is" in why(scene, "p")[1]
    await scene.wait(62)
    events = [Event(reason, text, "Pod/guest", "") for name, reason, text in scene.events if name == "guest"]
    [note] = farewell(events)
    assert "its team had more than its guarantee" in note


async def three_workers(scene, gib):
    for name in ("w0", "w1", "w2"):
        await scene.submit(name, gi(gib) | THREE, owner="train")
    return why(scene, "w0")[1]


@pytest.mark.parametrize(
    ("policy", "gpus", "fact"),
    [
        (team(max="24Gi"), 3, "Its group needs 36Gi, and the whole max of the team ours is 24Gi."),
        ({}, 2, "Even if every slice ended, there would be room for only 2 of the 3 pods."),
    ],
)
@in_virtual_time
async def test_a_group_that_could_never_start_is_told_so_and_the_size_that_could(policy, gpus, fact):
    scene = Scene(policy, a=[16 * GI] * gpus)
    for gpu in range(gpus):
        scene.run(f"t{gpu}", 8, f"a-{gpu}", namespace="other")
    assert fact in await three_workers(scene, 12)
    [remedy] = scene.why("w0").explanation.remedies
    assert remedy.startswith("Run it with 2 pods")
    assert remedy.count("(8Gi)") == 2


@in_virtual_time
async def test_a_pod_that_is_larger_than_its_teams_maximum_is_told_not_to_wait():
    scene = Scene(team(max="8Gi"), a=[16 * GI])
    await scene.submit("p", gi(12))
    assert "It needs 12Gi, and the whole max of the team ours is 8Gi. No pod's end" in why(scene, "p")[1]


@in_virtual_time
async def test_a_group_is_told_of_a_reclaim_that_must_wait_for_its_victims_first_minute():
    scene = Scene(team(guaranteed="16Gi"), a=[16 * GI])
    scene.run("guest", 16, "a-0", namespace="other")
    text = await three_workers(scene, 4)
    assert "evict other/guest (16Gi), above their team's guarantee, on a. No pod is reclaimed" in text
    await scene.wait(62)
    assert list(scene.evicted) == ["guest"]


def jobs_in(scene, folder, *jobs):
    """Each is its pods' annotations and their number."""
    for number, (annotations, count) in enumerate(jobs):
        spec = {"parallelism": count, "template": pod("p", annotations)}
        body = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": f"j{number}"}, "spec": spec}
        (folder / f"{number}.json").write_text(json.dumps(body))
    fleet, report = scene.fleet(), fit.Report()
    workloads = fit.read_workloads([folder])[0]
    candidates = [each for w in workloads for each in fit._prepare(w, fleet.policy, "default", None, [])]
    report.workloads = [each.entry for each in candidates]
    fit.count_room(fleet, candidates, report)
    return [(each.room.fit, each.room.more) for each in report.workloads], words(describe_fit(report))


def test_fit_stops_at_the_teams_maximum(tmp_path):
    scene = Scene(team(max="20Gi"), a=[16 * GI] * 2)
    scene.run("build", 8, "a-0", namespace="ci")
    counts, text = jobs_in(scene, tmp_path, (gi(4), 5))
    assert counts == [(3, 0)]
    assert "Have the max of the team ours raised to 24Gi" in text


def test_fit_gives_the_maximum_that_all_of_a_group_needs(tmp_path):
    counts, text = jobs_in(Scene(team(max="10Gi"), a=[16 * GI] * 2), tmp_path, (gi(8) | THREE, 3))
    assert counts == [(0, 0)]
    assert "Have the max of the team ours raised to 24Gi" in text


@in_virtual_time
async def test_fit_leaves_out_held_room(tmp_path):
    counts, text = jobs_in(await holding(12), tmp_path, (gi(2), 1))
    assert counts == [(1, 1)]
    assert "Room on 1 GPU is held for waiting pods" in text


NAMED = THREE | {keys.GROUP: "train"}


@pytest.mark.parametrize(
    ("jobs", "expected", "said"),
    [
        ([(gi(4) | THREE, 3)], [(3, 1)], "3 of 3 replicas would fit"),
        ([(gi(8) | THREE, 3), (gi(8), 1)], [(0, 0), (1, 1)], "needs 3 pods at once, and 2 would fit"),
        ([(gi(4) | THREE, 2)], [(0, 0)], "needs 3 pods, and the files make 2"),
        ([(gi(8) | NAMED, 1), (gi(4) | NAMED, 2)], [(1, 0), (2, 0)], "2 of 2 replicas would fit"),
        ([(gi(8) | NAMED, 1), (gi(6) | NAMED, 2)], [(0, 0), (0, 0)], "and 2 would fit"),
    ],
)
def test_fit_counts_all_of_a_group_or_none(tmp_path, jobs, expected, said):
    counts, text = jobs_in(Scene(a=[16 * GI]), tmp_path, *jobs)
    assert counts == expected
    assert said in text
