"""Moves that do not go as planned cost no more pods, and keep their room."""

import itertools

import pytest

from gpuslice.core.planning.moving import goals
from gpuslice.core.planning.moving.orders import Stage
from gpuslice.core.planning.moving.pins import Pin
from gpuslice.core.request import keys
from gpuslice.kube.api import ApiError
from gpuslice_extender.controllers import defrag
from gpuslice_extender.controllers.defrag import WAIT_SECONDS
from tests.builders import GI
from tests.unit.advice.moving import Replicas, scattered
from tests.unit.extender.controllers.test_moves import ENABLED, ordered
from tests.unit.extender.rig import IDLE, gi


async def never_bound(scene):
    scene.filter("web-again")


async def filtered_twice(scene):
    scene.filter("web-again")
    scene.filter("web-again")


async def binding_refused(scene):
    def refuse(_, path):
        if path.endswith("/web-again/binding"):
            raise ApiError(403, "a webhook is down")

    scene.before_call = refuse
    assert await scene.schedule("web-again") is None


@pytest.mark.parametrize("setback", [never_bound, filtered_twice, binding_refused])
async def test_a_replacement_that_fails_to_be_bound_keeps_its_room_while_it_exists(setback):
    await (scene := await ordered()).round()
    assert await scene.submit("thief", gi(8)) is None
    scene.replace("web")
    await setback(scene)
    await scene.wait(30, step=2)
    assert scene.gpu_of("thief") is None
    scene.end("web-again")
    await scene.wait(2)
    assert scene.gpu_of("thief") == "b-0"


async def test_a_neighbour_cannot_grow_into_the_destination():
    await (scene := await ordered()).round()
    scene.annotate("fixed", {keys.RESIZE: "12Gi"})
    await scene.wait(2)
    scene.replace("web")
    assert await scene.play_out("web-again", "big")
    assert scene.told("GpuResizeDeferred") == ["fixed"]


@pytest.mark.parametrize("restarts", [False, True])
async def test_two_workloads_that_kube_scheduler_keeps_off_the_destination_do_not_take_turns(restarts):
    scene = Replicas(ENABLED, a=[16 * GI], b=[16 * GI])
    scene._passes = lambda _, node: node == "a"  # as for a host port, which the extender cannot see
    scene.serve("web", 10, "a-0")
    await scene.ask("api", 10, replica_of="api-v1")
    await scene.wait(WAIT_SECONDS + 2)
    scene.end("web")
    scene.replace("web")
    await scene.schedule("web-again")
    await scene.wait(2)
    if restarts:
        scene.restart()
    await scene.wait(300, step=4)
    assert (scene.evicted, scene.gpu_of("api"), scene.told("MoveFailed")) == (["web"], "a-0", ["web-again"])


async def test_no_working_pod_is_moved_for_the_replacement_of_an_idle_one():
    (scene := scattered(ENABLED)).add_node("c", [16 * GI])
    scene.serve("notebook", 14, "c-0", IDLE)
    await scene.ask("new", 16)
    await scene.wait(3)
    scene.end("notebook")
    scene.replace("notebook")
    await scene.schedule("notebook-again")
    await scene.wait(3 * WAIT_SECONDS)
    assert (scene.evicted, scene.gpu_of("new")) == (["notebook"], "c-0")


@pytest.mark.parametrize(
    ("pin", "annotations"),
    [(Pin.GROUP, {keys.GROUP_SIZE: "2"}), (Pin.MARKED, {"karpenter.sh/do-not-disrupt": "true"})],
)
async def test_a_pod_that_is_pinned_after_its_order_was_stored_stays(pin, annotations):
    def pin_it(method, path):
        if method == "PATCH" and "configmaps" in path:
            scene.annotate("web", annotations)

    (scene := await ordered()).before_call = pin_it
    await scene.round()
    assert (scene.evicted, scene.orders()[0].problem) == ([], f"default/web may not move, because {pin}")


async def test_a_new_leader_also_moves_pods_for_one_waiting_pod_only_once_in_ten_minutes():
    (scene := scattered(ENABLED)).add_node("c", [16 * GI])
    scene.run("also-fixed", 8, "c-0")
    await scene.ask("big", 14)
    await scene.wait(WAIT_SECONDS + 2)
    scene.end("web")
    scene.serve("api", 6, "a-0")  # as if it had preempted the hold
    scene.restart()
    await scene.wait(500, step=4)
    assert scene.evicted == ["web"]
    await scene.wait(150, step=4)
    assert scene.evicted == ["web", "api"]


@pytest.mark.parametrize(
    ("failing_call", "lands", "evicted"),
    [(1, False, ["web"]), (2, False, ["web"]), (2, True, [])],
    ids=["the dry run", "the eviction", "the answer to the eviction"],
)
async def test_a_step_that_is_called_off_counts_as_a_try_only_if_a_pod_went(failing_call, lands, evicted):
    def fail_once(_, path):
        if path.endswith("/eviction") and next(calls) == failing_call:
            if lands:
                scene.end("web")
                scene.serve("api", 6, "a-0")
            raise ApiError(500, "etcd is away")

    scene, calls = scattered(ENABLED), itertools.count(1)
    scene.before_call = fail_once
    await scene.ask("big", 14)
    await scene.wait(WAIT_SECONDS + 40)
    assert (scene.evicted, scene.orders()[0].stage) == ([], Stage.FAILED)
    await scene.wait(100, step=4)
    assert scene.evicted == evicted


async def test_a_slow_search_in_vain_delays_the_next_one_by_only_twice_its_time(monkeypatch):
    def slowly(*args, search=defrag.for_waiting, **options):
        scene.now += 20
        monkeypatch.undo()
        return search(*args, **options)

    monkeypatch.setattr(defrag, "for_waiting", slowly)
    await (scene := scattered(ENABLED)).ask("hopeless", 20)
    await scene.wait(WAIT_SECONDS + 2)
    await scene.ask("big", 14)
    await scene.wait(25)
    assert scene.evicted == []
    await scene.wait(25)
    assert scene.evicted == ["web"]


async def test_a_step_does_not_wait_for_the_searches_in_vain_behind_it(monkeypatch):
    def counted(board, unit, could_ever_fit=goals._could_ever_fit):
        searched.append(unit[0].pod.ref.name)
        return could_ever_fit(board, unit)

    monkeypatch.setattr(goals, "_could_ever_fit", counted)
    scene, searched = scattered(ENABLED), []
    for name, gib in {"big": 14, "second": 20, "third": 21}.items():
        await scene.ask(name, gib, priority=100 - gib)
    scene.now += WAIT_SECONDS
    await scene.wait(2)
    assert (scene.evicted, searched) == (["web"], ["big", "second"])
