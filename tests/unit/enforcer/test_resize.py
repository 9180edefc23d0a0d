"""Resizes on one node, against the stand-in driver's model of both back ends."""

import pytest

from gpuslice.core.request import keys
from gpuslice.core.request.types import SharingMode
from gpuslice_enforcer.host.nvml import DriverError
from gpuslice_enforcer.state.containers import Sizing
from tests.builders import GI
from tests.unit.enforcer.resizing import FOLLOWS, GIB, GPUS, IDLES, set_scene

FROM, WAITS = keys.RESIZING_FROM.format("app"), keys.RESIZE_WAITS.format("app")


@pytest.fixture(params=["misc", "dmem"])
def scene(request, tmp_path, monkeypatch):
    return set_scene(request.param, tmp_path, monkeypatch)


async def test_growth_is_applied_on_every_gpu_and_confirmed_once(scene):
    scene.run("p", 4, gpus=GPUS)
    assert not scene.use("p", 6)
    scene.grant("p", 8)
    await scene.rounds(3)
    assert [scene.limits("p", gpu) for gpu in GPUS] == [(8, 8), (8, 8)]
    assert scene.use("p", 6)
    assert (FROM in scene.notes("p"), scene.events, scene.writes) == (False, ["GpuResized"], 1)


async def test_a_shrink_below_use_changes_nothing_until_memory_is_freed(scene):
    scene.run("p", 8, gpus=GPUS)
    scene.use("p", 6, GPUS[1])
    scene.grant("p", 2)
    await scene.rounds(3)
    assert [scene.limits("p", gpu) for gpu in GPUS] == [(8, 8), (8, 8)]
    assert (scene.notes("p")[FROM], scene.events, scene.writes) == ("8Gi", ["GpuResizeWaiting"], 1)
    assert "it uses more than 2Gi" in scene.notes("p")[WAITS]
    scene.use("p", 1, GPUS[1])
    await scene.rounds()
    assert (scene.limits("p", GPUS[1]), scene.notes("p").keys() & {FROM, WAITS}) == ((2, 2), set())


async def test_use_that_rises_during_a_shrink_leaves_the_old_size_on_every_gpu(scene):
    scene.run("p", 8, gpus=GPUS)
    scene.grant("p", 2)
    scene.before_set = lambda: scene.use("p", 6, GPUS[1])
    await scene.rounds(2)
    assert [scene.limits("p", gpu) for gpu in GPUS] == [(8, 8), (8, 8)]
    assert (scene.notes("p")[FROM], scene.tenants.by_id["p"].process.alive) == ("8Gi", True)


async def test_a_driver_that_refuses_a_growth_costs_no_container(scene):
    def refuse():
        raise DriverError(999, "unknown")

    scene.run("p", 4)
    scene.grant("p", 8)
    scene.before_set = refuse
    await scene.rounds(3)
    assert (scene.tenants.by_id["p"].process.alive, scene.events) == (True, ["GpuResizeWaiting"])
    scene.before_set = lambda: None
    await scene.rounds()
    assert (scene.limits("p"), FROM in scene.notes("p")) == ((8, 8), False)


async def test_growth_waits_for_a_container_that_the_api_server_has_forgotten(scene):
    scene.run("p", 4)
    scene.run("forced", 12)
    scene.node._drop_pod("uid-forced")
    scene.grant("p", 8)
    await scene.rounds(2)
    assert (scene.limits("p"), scene.notes("p")[WAITS]) == ((4, 4), "it asks for 8Gi, but GPU-a has 4Gi left")
    scene.tenants.remove("forced")
    await scene.rounds()
    assert scene.limits("p") == (8, 8)


@pytest.mark.parametrize(
    ("annotations", "is_news"), [({}, False), ({FROM: "2Gi"}, True), (FOLLOWS, True), (IDLES, True)]
)
def test_a_new_version_of_a_pod_is_news_only_if_a_report_may_be_due_or_its_size_changed(
    scene, annotations, is_news
):
    scene.run("other", 4, annotations)
    scene.node.sizes_changed.clear()
    scene.change("other", {})
    assert scene.node.sizes_changed.is_set() == is_news
    scene.grant("other", 6)
    assert scene.node.sizes_changed.is_set()


async def test_a_confirmation_never_covers_a_later_grant(scene):
    def grant_again():
        scene.before_patch = lambda: None
        scene.use("p", 7)
        scene.grant("p", 2)

    scene.run("p", 4)
    scene.grant("p", 8)
    scene.before_patch = grant_again
    await scene.rounds(3)
    assert (scene.limits("p"), scene.notes("p")[FROM]) == ((8, 8), "8Gi")


@pytest.mark.parametrize(("gib", "used"), [(8, 7), (2, 1)])
async def test_a_new_enforcer_keeps_the_size_while_the_api_server_is_down(scene, gib, used):
    scene.run("p", 4)
    scene.grant("p", gib)
    await scene.rounds()
    scene.use("p", used)
    scene.start_enforcer(has_api=False)
    await scene.rounds(3)
    tenant = scene.tenants.by_id["p"]
    assert (scene.limits("p"), tenant.slices.request_mib, tenant.process.alive) == (
        (gib, gib),
        gib * GI,
        True,
    )
    scene.reach_api()
    await scene.rounds(2)
    assert (scene.limits("p"), tenant.sizing, scene.events) == ((gib, gib), Sizing.SETTLED, ["GpuResized"])


async def test_a_new_enforcer_finishes_a_resize_that_reached_one_gpu(scene):
    scene.run("p", 4, gpus=GPUS)
    scene.grant("p", 8)
    scene.driver.set_limit("/p/app", GPUS[0], 8 * GIB, 8 * GIB)
    scene.start_enforcer()
    await scene.rounds()
    assert (scene.limits("p", GPUS[1]), FROM in scene.notes("p")) == ((8, 8), False)


async def test_drift_is_repaired_to_the_new_size(scene):
    scene.run("p", 4)
    scene.grant("p", 8)
    await scene.rounds()
    scene.driver.set_limit("/p/app", GPUS[0], 4 * GIB, 4 * GIB)
    await scene.rounds()
    assert (scene.limits("p"), scene.events) == ((8, 8), ["GpuResized", "GpuLimitRepaired"])


async def test_a_resize_does_not_hide_memory_that_was_taken_with_no_limit(scene):
    scene.run("p", 4)
    await scene.rounds()
    scene.driver.forget_limits()
    scene.use("p", 6)
    scene.grant("p", 8)
    await scene.resizer.resize()
    assert scene.driver.limits() == []


async def test_a_container_that_is_being_started_is_not_confirmed_and_one_that_has_ended_is(scene):
    scene.run("p", 8)
    scene.tenants.by_id["p"].cgroup = None
    scene.grant("p", 2)
    await scene.rounds()
    assert FROM in scene.notes("p")
    scene.tenants.remove("p")
    await scene.rounds()
    assert FROM not in scene.notes("p")


async def test_an_advisory_slice_is_judged_by_its_new_size_also_by_a_new_enforcer(scene):
    scene.run("p", 4, sharing=SharingMode.ADVISORY)
    scene.grant("p", 8)
    await scene.rounds()
    scene.use("p", 6)
    scene.start_enforcer(has_api=False)
    await scene.rounds(2)
    scene.reach_api()
    await scene.rounds(2)
    assert (scene.events, scene.driver.limits()) == (["GpuResized"], [])


@pytest.mark.parametrize("sharing", [SharingMode.ENFORCED, SharingMode.ADVISORY])
async def test_a_limit_is_not_lowered_below_use_although_the_request_rises(scene, sharing):
    scene.run("p", 8, sharing=sharing)
    scene.change("p", {keys.CONTAINER_REQUEST.format("app"): "2Gi"})
    await scene.rounds()
    scene.use("p", 6)
    scene.grant("p", 4)
    await scene.rounds(2)
    assert scene.tenants.by_id["p"].slices.sizes == (2 * GI, 8 * GI)
    assert "uses more than 4Gi" in scene.notes("p")[WAITS]
    scene.use("p", 3)
    await scene.rounds()
    assert scene.tenants.by_id["p"].slices.sizes == (4 * GI, 4 * GI)
