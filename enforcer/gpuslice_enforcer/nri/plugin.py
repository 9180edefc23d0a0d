"""What the enforcer does at each step of a container's life. It trusts no scheduler.

A refusal at creation is retried by the kubelet, while one at start is fatal to the pod. So everything
that can be known at creation is checked there. The runtime lets a container through if no answer comes
in time, so a sliced container is refused on any surprise.
"""

import asyncio
import contextlib
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from gpuslice.core.request import keys
from gpuslice.core.request.assignment import has_slices, read_slices
from gpuslice.core.request.types import SharingMode
from gpuslice.core.request.values import BadAnnotation
from gpuslice.core.state.claim import PodRef
from gpuslice_enforcer.errors import Refused
from gpuslice_enforcer.host import cgroups
from gpuslice_enforcer.host.kubelet import is_holder
from gpuslice_enforcer.host.limits import Limits, limit_for
from gpuslice_enforcer.nri import admission, environment, inject, mps_access, named_gpus
from gpuslice_enforcer.nri.inject import Injector
from gpuslice_enforcer.proto import nri_pb2 as pb
from gpuslice_enforcer.state.containers import Process, Sizing, Tenant, Tenants
from gpuslice_enforcer.state.node import NodeState

log = logging.getLogger(__name__)

_STOPPED = 4  # a container state
_SHARE_OF_DEADLINE = 0.75


@dataclass
class Plugin:
    node: NodeState
    tenants: Tenants
    injector: Injector
    limits: Limits

    def synchronize(self, pods: Iterable[pb.PodSandbox], containers: Iterable[pb.Container]) -> None:
        """Start again from the runtime's list. Nothing that was missed is replayed."""
        by_id = {pod.id: pod for pod in pods}
        earlier, self.tenants.by_id, self.tenants.unprepared = self.tenants.by_id, {}, {}
        for container in containers:
            self._note_tree(container)
            pod = by_id.get(container.pod_sandbox_id)
            if pod is None or container.state == _STOPPED or not has_slices(pod.annotations):
                continue
            try:
                # Our own record proves nothing: the runtime drops an adjustment that comes too late.
                if adopted := _adopt(pod, container):
                    tenant = earlier.get(container.id, adopted)
                    tenant.process = _process(pod, container)
                    tenant.cgroup = tenant.process.find_cgroup()
                    self.tenants.by_id[container.id] = tenant
            except (Refused, BadAnnotation):
                self.tenants.unprepared[container.id] = _process(pod, container)
        self.node.connected = True
        self.node.sizes_changed.set()
        self.node.changed.set()

    def disconnected(self) -> None:
        self.node.connected = False
        self.node.changed.set()

    async def create(
        self, pod: pb.PodSandbox, container: pb.Container, seconds_left: float
    ) -> pb.ContainerAdjustment | None:
        if not has_slices(pod.annotations):
            return self._create_unsliced(pod, container)
        with _refusing(pod, container):
            slices = read_slices(pod.annotations, container.name)
            if slices is None:
                return inject.hide_gpus(container)
            process = _process(pod, container)
            self.tenants.remove_earlier_run(process)
            if inject.prepared_as(container) and (adopted := _adopt(pod, container)):
                # An upgrade runs two enforcers. The first has judged it, and a second mount would conflict.
                self.tenants.by_id[container.id] = adopted
                return None
            slices = self.node.granted(pod.uid, slices) or slices  # a pod that the watch lacks is new
            sharing = admission.sharing_mode(self.node, slices, pod.annotations.get(keys.SHARING_MODE))
            admission.admit(self.node, self.tenants, slices, sharing)
            adjustment = self.injector.adjustment(container, slices, sharing)
            if slices.max_compute:
                mps, seconds = self.injector.mps, seconds_left * _SHARE_OF_DEADLINE
                await mps_access.set_ceiling(mps, self.node.survey.mps, container.id, slices, seconds)
                if self.node.granted(pod.uid, slices) not in (None, slices):  # and perhaps confirmed
                    raise Refused("it was resized while it was being created. The kubelet will try again")
                # Meanwhile a neighbour may have grown, or the GPU failed.
                admission.admit(self.node, self.tenants, slices, sharing)
            self.tenants.by_id[container.id] = Tenant(process, slices, sharing)
            return adjustment

    async def start(self, pod: pb.PodSandbox, container: pb.Container, seconds_left: float) -> None:
        """The cgroup exists and the workload has not begun: the one moment to set the limit."""
        process = _process(pod, container)
        if not has_slices(pod.annotations):
            facts = self.node.pods.get(pod.uid)
            if named_gpus.asks_runtime(container) or (facts and facts.wants_devices):
                self._note_uncapped(process, container)
            return
        self._note_tree(container)
        try:
            with _refusing(pod, container):
                if tenant := self.tenants.by_id.get(container.id) or _adopt(pod, container):
                    self.tenants.by_id[container.id] = tenant
                    tenant.process = process
                    await self._confine(container.id, tenant, seconds_left * _SHARE_OF_DEADLINE)
                    if tenant.adopted or not self.node.is_settled_at(pod.uid, tenant.slices):
                        self.node.sizes_changed.set()
                    if tenant.sharing is SharingMode.ADVISORY:
                        self._note_uncapped(process, container)
        except Refused:
            self.tenants.remove(container.id)
            if self.node.runtime.is_crio:  # it only logs the error, and would start the container
                process.kill()
            raise

    async def _confine(self, container_id: str, tenant: Tenant, seconds: float) -> None:
        cgroup = tenant.process.find_cgroup()
        if cgroup is None:
            raise Refused(
                "its cgroup was not found. The enforcer needs cgroup v2, hostPID and to be privileged"
            )
        if tenant.adopted and self.node.survey.problem:
            # A new enforcer that cannot reach the driver must not undo the work of the old one beside it.
            tenant.cgroup = cgroup
            return
        self._check_devices(tenant)
        mps, pid = self.injector.mps, tenant.process.pid
        mps_access.check_directory(mps, self.node.survey.mps, container_id, tenant.slices, pid)
        wanted = {
            uuid: limit_for(tenant.slices, self.node.survey.devices[uuid]) for uuid in tenant.slices.gpus
        }

        def apply_all() -> None:
            for uuid, limit in wanted.items():
                self.limits.apply(uuid, cgroup, limit)

        if tenant.sharing is SharingMode.ENFORCED:
            try:
                async with asyncio.timeout(seconds):
                    await asyncio.to_thread(apply_all)
            except TimeoutError:
                raise Refused("the driver did not confirm its memory limit in time") from None
        tenant.cgroup = cgroup

    def _check_devices(self, tenant: Tenant) -> None:
        """A runtime ignores what it does not understand, so look at what the container really got."""
        devices = self.node.survey.devices
        if gone := [uuid for uuid in tenant.slices.gpus if uuid not in devices]:
            raise Refused(f"this node no longer has {gone[0]}")
        instances = filter(None, (devices[uuid].instance for uuid in tenant.slices.gpus))
        due = {*tenant.slices.gpus, *(instance.parent for instance in instances)}
        for uuid, device in devices.items():
            if device.file is None:
                continue
            arrived = cgroups.has_device(tenant.process.pid, device.file)
            if uuid in due and not arrived:
                raise Refused(f"{uuid} did not arrive in it. {self.injector.advice(tenant.slices)}")
            if arrived and uuid not in due:
                raise Refused(
                    f"it also got {uuid}, where it has no slice. "
                    "Do not make it privileged, and do not give it the host's /dev"
                )

    def _create_unsliced(self, pod: pb.PodSandbox, container: pb.Container) -> pb.ContainerAdjustment | None:
        if pod.namespace == self.node.holder_namespace or is_holder(
            pod.namespace, pod.name, self.node.namespace
        ):
            return None
        facts = self.node.pods.get(pod.uid)
        is_static = pod.annotations.get("kubernetes.io/config.source", "api") != "api"
        if facts is None or facts.wants_devices:
            self._make_way(container, wants_devices=facts is not None)
        if not named_gpus.asks_runtime(container) or (facts and facts.wants_devices):
            return None
        hide = self.node.own_policy.hide_gpus
        if not hide.enabled or pod.namespace in (self.node.namespace, *hide.exempt_namespaces):
            return None
        if facts is None and not is_static:
            raise Refused("the enforcer has not yet seen whether its pod asks for GPUs. It will be retried")
        return inject.hide_gpus(container)

    def _make_way(self, container: pb.Container, *, wants_devices: bool) -> None:
        """Keep a whole-GPU container and slices apart, as when a holder was lost a moment ago.

        A container that names no GPU, of a pod that the watch has not shown, always passes. It may be
        what the node needs to reach the API server again.
        """
        given = named_gpus.gpus(container, self.node.survey.devices)
        for uuid in given:  # whatever the watch shows, no holder has this GPU now
            self.node.survey.offers.holder_names.pop(uuid, None)
        given |= {instance.uuid for uuid in given for instance in self.node.survey.instances_of(uuid)}
        # A runtime need not show which GPUs the device plugin chose. Then it may be any that is not shared.
        suspects = given or [u for u in self.node.survey.devices if wants_devices and self.node.not_shared(u)]
        if any(map(self.tenants.on, suspects)):
            self.tenants.remove_dead(self.node.has_finished)
        if busy := next(filter(self.tenants.on, suspects), None):
            verb = "was" if given else "may have been"
            raise Refused(
                f"it {verb} given all of {busy}, where slices still run. It will start when they end"
            )

    def _note_uncapped(self, process: Process, container: pb.Container) -> None:
        if self.node.survey.backend == "misc" and not environment.asks_for_limit(container):
            self.tenants.uncapped.append(process)
            self.node.uncapped_started.set()

    def _note_tree(self, container: pb.Container) -> None:
        if parts := cgroups.of_oci_path(container.linux.cgroups_path).relative_to(cgroups.ROOT).parts:
            self.tenants.trees.add(cgroups.ROOT / parts[0])


def _process(pod: pb.PodSandbox, container: pb.Container) -> Process:
    return Process(
        PodRef(pod.namespace, pod.name, pod.uid),
        container.name,
        container.pid,
        container.linux.cgroups_path,
        keys.HOLDERS in pod.annotations,
    )


def _adopt(pod: pb.PodSandbox, container: pb.Container) -> Tenant | None:
    """Take over a container of a sliced pod whose creation this process did not see."""
    slices, sharing = read_slices(pod.annotations, container.name), inject.prepared_as(container)
    if slices and sharing:
        slices = inject.as_prepared(container, slices)
        return Tenant(_process(pod, container), slices, sharing, adopted=True, sizing=Sizing.UNKNOWN)
    if slices or named_gpus.asks_runtime(container):
        raise Refused("it was created while the enforcer was down, so it missed its set-up")
    return None


@contextlib.contextmanager
def _refusing(pod: pb.PodSandbox, container: pb.Container) -> Iterator[None]:
    try:
        yield
    except (Refused, BadAnnotation) as error:
        log.warning("refused container %s of %s/%s: %s", container.name, pod.namespace, pod.name, error)
        raise Refused(str(error)) from error
    except Exception as error:
        log.exception("failed on container %s of %s/%s", container.name, pod.namespace, pod.name)
        raise Refused(f"the enforcer failed with {error!r}. Ask an admin to read its log") from error
