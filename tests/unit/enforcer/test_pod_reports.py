"""What the enforcer tells the extender of a pod's use and idleness."""

import pytest

from gpuslice.core.request import keys
from gpuslice.core.request.types import ComputeMode
from gpuslice_enforcer.host import cgroups
from tests.unit.enforcer.resizing import FOLLOWS, GPUS, IDLES, set_scene

FOLLOWED = keys.FOLLOWED_REQUEST.format("app")


@pytest.fixture(params=["misc", "dmem"])
def scene(request, tmp_path, monkeypatch):
    return set_scene(request.param, tmp_path, monkeypatch)


async def test_use_is_followed_down_slowly_and_up_at_once(scene):
    scene.run("p", 16, FOLLOWS)
    scene.use("p", 4)
    await scene.rounds(15, seconds=60)
    assert FOLLOWED not in scene.notes("p")
    await scene.rounds(30, seconds=60)
    assert (scene.notes("p")[FOLLOWED], scene.writes) == ("4Gi", 1)
    scene.use("p", 10)
    await scene.rounds()
    assert scene.notes("p")[FOLLOWED] == "12Gi"
    scene.change("p", {keys.FOLLOW_USE: "false"})
    await scene.rounds()
    assert FOLLOWED not in scene.notes("p")


async def test_no_request_is_lowered_where_burst_memory_could_not_be_taken_back(scene):
    scene.reclaims = False
    scene.run("p", 16, FOLLOWS)
    await scene.rounds(30, seconds=60)
    assert scene.writes == 0


async def test_following_begins_again_after_the_author_resizes(scene):
    scene.run("p", 8, FOLLOWS)
    scene.use("p", 2)
    await scene.rounds(20, seconds=60)
    scene.grant("p", 12)
    await scene.rounds(10, seconds=60)
    assert (FOLLOWED in scene.notes("p"), scene.limits("p")) == (False, (12, 12))


async def test_an_idle_pod_is_marked_and_warned_once_and_work_clears_the_mark(scene):
    scene.run("p", 4, IDLES)
    scene.run("classless", 4)
    scene.use("p", 2)
    await scene.rounds(12)
    assert keys.IDLE_SINCE not in scene.notes("p")
    await scene.rounds(12)
    assert (keys.IDLE_SINCE in scene.notes("p"), scene.events, scene.writes) == (True, ["GpuSliceIdle"], 1)
    scene.busy = {scene.pids["p"]: 1}
    await scene.rounds()
    assert keys.IDLE_SINCE not in scene.notes("p")


async def test_a_slice_whose_compute_cannot_be_measured_is_never_idle(scene):
    scene.run("p", 4, IDLES)
    scene.run("mps", 4, IDLES, gpus=GPUS[1:], mode=ComputeMode.SM_SHARING.value)
    await scene.rounds(20)
    assert [keys.IDLE_SINCE in scene.notes(name) for name in ("p", "mps")] == [True, False]
    scene.busy = None
    await scene.rounds(20)
    assert keys.IDLE_SINCE not in scene.notes("p")


async def test_time_without_measurements_is_not_idle_time(scene):
    scene.run("p", 4, IDLES)
    await scene.rounds(20)
    scene.now += 100
    await scene.reporter.report()
    assert keys.IDLE_SINCE not in scene.notes("p")
    await scene.rounds(2)
    assert keys.IDLE_SINCE not in scene.notes("p")


async def test_work_that_cannot_be_traced_to_a_container_may_be_any_slices(scene, monkeypatch):
    scene.run("p", 4, IDLES)
    scene.use("p", 2)
    monkeypatch.setattr(cgroups, "of_process", lambda _: None)
    scene.busy = {scene.pids["p"]: 90}
    await scene.rounds(20)
    assert keys.IDLE_SINCE not in scene.notes("p")
