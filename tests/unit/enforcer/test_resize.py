"""Resizes, followed use and idleness on one node, against the stand-in driver's model of both back ends."""

import itertools
import time

import msgspec
import pytest

from gpuslice.core.request import keys
from gpuslice.core.request.resize import Wish
from gpuslice.core.request.types import ComputeMode, SharingMode
from gpuslice.kube.api import ApiError
from gpuslice.kube.records import Metadata
from gpuslice.kube.records.detailed_pods import DetailedPod
from gpuslice.lab.standin.driver import model
from gpuslice_enforcer.controllers.audit import Auditor, Evictor
from gpuslice_enforcer.controllers.pod_reports import PodReporter
from gpuslice_enforcer.controllers.resize import Resizer
from gpuslice_enforcer.controllers.usage import Usage, measure
from gpuslice_enforcer.host import cgroups, dmem
from gpuslice_enforcer.host.limits import Limits
from gpuslice_enforcer.host.mps import MpsState
from gpuslice_enforcer.host.nvml import Device, DriverError, Limit
from gpuslice_enforcer.state.containers import Sizing, Tenant, Tenants
from gpuslice_enforcer.state.node import NodeState, Survey
from tests.builders import GI, assigned, pod
from tests.unit.enforcer.test_audit import process_of

GIB, GPUS = 2**30, ("GPU-a", "GPU-b")
FROM, WAITS = keys.RESIZING_FROM.format("app"), keys.RESIZE_WAITS.format("app")
FOLLOWED = keys.FOLLOWED_REQUEST.format("app")
FOLLOWS, IDLES = {keys.FOLLOW_USE: "true"}, {keys.IDLE_SECONDS: "60"}


class Scene:
    """An enforcer's parts, and the driver and API server that they call. A pod's name is its cgroup."""

    def __init__(self, backend):
        self.driver = model.Driver(backend, [model.Gpu(uuid, n, n, 16 * GIB) for n, uuid in enumerate(GPUS)])
        self.stored, self.began_as, self.pids, self.events, self.writes = {}, {}, {}, [], 0
        self.now, self.versions, self.busy, self.reclaims = 0, itertools.count(1), {}, True
        self.before_set = self.before_patch = lambda: None

    def start_enforcer(self, *, has_api=True):
        self.node, self.tenants, self.usage = NodeState("n", "gpuslice", connected=True), Tenants(), Usage()
        self.node.metadata, self.has_api = Metadata(labels={keys.DEDICATED: "true"}), False
        self.resizer = Resizer(self.node, self.tenants, Limits(self))
        self.auditor = Auditor(self, self.node, self.tenants, Limits(self), None, Evictor.NONE)
        self.reporter = PodReporter(self, self.node, self.tenants, patience=40)
        for name in self.began_as:
            self.add_tenant(name, sizing=Sizing.UNKNOWN)
        if has_api:
            self.reach_api()

    def reach_api(self):
        self.has_api = True
        for name in self.stored:
            self.show(name)
        self.node._keep_pods(self.node.pods.keys())

    def add_tenant(self, name, **fields):
        tenant = self.tenants.by_id[name] = Tenant(process_of(name), *self.began_as[name], **fields)
        tenant.cgroup = tenant.process.find_cgroup()

    def run(self, name, gib, annotations=None, gpus=GPUS[:1], sharing=SharingMode.ENFORCED, **more):
        body = pod(
            name, assigned("app", f"{gib}Gi", ",".join(gpus), **more) | (annotations or {}), nodeName="n"
        )
        body["metadata"]["uid"] = f"uid-{name}"
        self.stored[name], self.pids[name] = body, len(self.pids) + 1
        self.change(name, {})
        self.began_as[name] = self.record(name).sliced().slices("app"), sharing
        self.add_tenant(name)
        self.driver.cgroups |= {f"/{name}/app"}
        for uuid in gpus if sharing is SharingMode.ENFORCED else ():
            self.driver.set_limit(f"/{name}/app", uuid, gib * GIB, gib * GIB)

    def record(self, name):
        return msgspec.convert(self.stored[name], DetailedPod)

    def notes(self, name):
        return self.stored[name]["metadata"]["annotations"]

    def change(self, name, changes):
        notes = {key: text for key, text in (self.notes(name) | changes).items() if text is not None}
        self.stored[name]["metadata"] |= {"annotations": notes, "resourceVersion": str(next(self.versions))}
        self.show(name)

    def show(self, name):
        if self.has_api:
            self.node._put_pod(self.record(name))

    def grant(self, name, gib):
        sliced = self.record(name).sliced()
        sized = msgspec.structs.replace(sliced.slices("app"), request_mib=gib * GI, limit_mib=gib * GI)
        self.change(name, sliced.grant(Wish(sized)))

    def use(self, name, gib, gpu=GPUS[0]):
        self.driver.free(self.pids[name])
        return self.driver.allocate(self.pids[name], f"/{name}/app", gpu, gib * GIB)

    def limits(self, name, gpu=GPUS[0]):
        return tuple(size // GIB for size in self.driver.get_limit(f"/{name}/app", gpu)[:2])

    async def rounds(self, count=1, seconds=5):
        for _ in range(count):
            self.now += seconds
            used = self.driver.use_by_process
            devices = {
                u: Device(u, 0, total_mib=16 * GI, usable_mib=16 * GI, used_bytes=used(u)) for u in GPUS
            }
            self.node.survey = Survey(devices=devices, mps=MpsState(accounts_memory=self.reclaims))
            self.usage = measure(self, devices.values(), list(self.tenants), self.usage)
            self.reporter.observe(self.usage)
            await self.auditor.check_limits(self.usage)
            await self.resizer.resize()
            await self.reporter.report()
            await self.auditor.notify()

    def get_limit(self, uuid, cgroup):
        try:
            return Limit(*self.driver.get_limit(_in_model(cgroup), uuid)[:2])
        except model.NvmlError:
            return None

    def charged_bytes(self, uuid, cgroup):
        return self.driver.charged(_in_model(cgroup), uuid)

    def set_limit(self, uuid, cgroup, limit):
        self.before_set()
        try:
            self.driver.set_limit(_in_model(cgroup), uuid, *limit)
        except model.NvmlError as error:
            raise DriverError(error.code, "refused") from error

    def compute_percent(self, _uuid, _seconds):
        return self.busy

    async def patch(self, path, body):
        self.before_patch()
        name, self.writes = path.split("/")[-2], self.writes + 1
        if body["metadata"]["resourceVersion"] != self.stored[name]["metadata"]["resourceVersion"]:
            raise ApiError(409, "conflict")
        self.change(name, body["metadata"]["annotations"])

    async def call(self, _method, _path, body):
        self.events.append(body["reason"])


def _in_model(cgroup):
    return f"/{cgroup.relative_to(cgroups.ROOT)}"


@pytest.fixture(params=["misc", "dmem"])
def scene(request, tmp_path, monkeypatch):
    scene = Scene(request.param)
    homes = lambda pid: next(tmp_path / name / "app" for name, each in scene.pids.items() if each == pid)  # noqa: E731
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "of_process", homes)
    monkeypatch.setattr(cgroups, "controllers", lambda _: [request.param])
    monkeypatch.setattr(dmem, "in_use", lambda: request.param == "dmem")
    monkeypatch.setattr(time, "monotonic", lambda: scene.now)
    monkeypatch.setattr(Usage, "__init__", _stamping(Usage.__init__))
    scene.start_enforcer()
    return scene


def _stamping(init):
    return lambda self: init(self, time.monotonic())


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
