"""One node whose slices can be resized, on the stand-in driver's model of either back end."""

import itertools
import time

import msgspec

from gpuslice.core.request import keys
from gpuslice.core.request.resize import Wish
from gpuslice.core.request.types import SharingMode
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


def set_scene(backend, tmp_path, monkeypatch):
    scene = Scene(backend)
    homes = lambda pid: next(tmp_path / name / "app" for name, each in scene.pids.items() if each == pid)  # noqa: E731
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "of_process", homes)
    monkeypatch.setattr(cgroups, "controllers", lambda _: [backend])
    monkeypatch.setattr(dmem, "in_use", lambda: backend == "dmem")
    monkeypatch.setattr(time, "monotonic", lambda: scene.now)
    monkeypatch.setattr(Usage, "__init__", _stamping(Usage.__init__))
    scene.start_enforcer()
    return scene


def _stamping(init):
    return lambda self: init(self, time.monotonic())
