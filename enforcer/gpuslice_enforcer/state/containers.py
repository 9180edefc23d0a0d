"""The sliced containers that live on this node. The runtime can give all of this back after a restart."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path

from gpuslice.core.placement.rules import broken_rule
from gpuslice.core.policy.terms import Terms
from gpuslice.core.request.assignment import Slices, charges_of
from gpuslice.core.request.quantity import in_one_unit, to_mib
from gpuslice.core.request.refusal import Cause
from gpuslice.core.request.types import MAX_CLIENTS, Ask, SharingMode
from gpuslice.core.state.claim import PodRef
from gpuslice.core.state.node import Gpu, charged
from gpuslice_enforcer.host import cgroups


@dataclass(eq=False)
class Process:
    """A container's first process."""

    pod: PodRef
    container: str
    pid: int = 0
    oci_path: str = ""
    borrows: bool = False  # the extender put its pod on a borrowed GPU

    def find_cgroup(self) -> Path | None:
        return cgroups.of_container(self.pid, self.oci_path)

    def kill(self) -> bool:
        return bool(self.pid) and cgroups.kill_container(self.pid, self.oci_path)


class Sizing(Enum):
    """How a tenant's slices compare with the limits that it has."""

    SETTLED = auto()  # they are the same
    CHANGING = auto()  # a resize has begun, and its limits are at most these
    UNKNOWN = auto()  # another enforcer may have resized it


@dataclass(eq=False)
class Tenant:
    process: Process
    slices: Slices
    sharing: SharingMode
    adopted: bool = False  # another enforcer prepared it
    cgroup: Path | None = None  # known once it has started
    used_bytes: dict[str, int] = field(default_factory=dict)  # by GPU, as last measured
    reported: bool = False  # that it exceeded its limit
    peak_reported: bool = False  # once it had failed
    evicted: bool = False
    sizing: Sizing = Sizing.SETTLED
    obstacle: str | None = None  # why a resize is not applied
    obstacle_to: tuple[int, int] | None = None  # the sizes of that resize
    drained: set[int] = field(default_factory=set)  # its processes that MPS was told to stop serving
    seen_at: float = field(default_factory=time.monotonic)

    @property
    def is_over_limit(self) -> bool:
        is_judged = self.sharing is SharingMode.ADVISORY and self.sizing is not Sizing.UNKNOWN
        return is_judged and to_mib(max(self.used_bytes.values(), default=0)) > self.slices.limit_mib


class Tenants:
    def __init__(self) -> None:
        self.by_id: dict[str, Tenant] = {}
        self.unprepared: dict[str, Process] = {}  # started with no enforcer, and not yet stopped
        self.uncapped: deque[Process] = deque(maxlen=256)  # just started with a GPU, and due no limit
        self.trees: set[Path] = set()  # the top-level cgroups that hold containers

    def __iter__(self) -> Iterator[Tenant]:
        return iter(list(self.by_id.values()))

    def on(self, uuid: str) -> list[Tenant]:
        return [tenant for tenant in self.by_id.values() if uuid in tenant.slices.gpus]

    def remove(self, container_id: str) -> None:
        self.unprepared.pop(container_id, None)
        self.by_id.pop(container_id, None)

    def remove_earlier_run(self, process: Process) -> None:
        """The kubelet runs one container of a name per pod, so a new one proves that the last has ended."""
        self._remove_if(
            lambda old: old.process.container == process.container and old.process.pod == process.pod
        )

    def remove_dead(self, has_finished: Callable[[str, float], bool]) -> None:
        """A stop event can trail the creation of the container that takes its place."""
        self.remove_unstarted(has_finished)
        self._remove_if(lambda tenant: tenant.cgroup and not tenant.process.find_cgroup())

    def remove_unstarted(self, has_finished: Callable[[str, float], bool]) -> None:
        """No event comes for a container that the runtime could not start, as with a mistyped command."""
        self._remove_if(
            lambda tenant: not tenant.cgroup and has_finished(tenant.process.pod.uid, tenant.seen_at)
        )

    def _remove_if(self, has_ended: Callable[[Tenant], object]) -> None:
        self.by_id = {key: tenant for key, tenant in self.by_id.items() if not has_ended(tenant)}

    def objection(self, slices: Slices, uuid: str, usable_mib: int, but: Tenant | None = None) -> str | None:
        """Why the GPU cannot take these slices beside its live containers, `but` one, if it cannot."""
        others = (tenant for tenant in self.on(uuid) if tenant is not but)
        gpu = Gpu(uuid, usable_mib, usable_mib)
        [gpu] = charged((gpu,), (each for tenant in others for each in charges_of([tenant.slices])))
        ask = Ask(slices.container, *slices.sizes, slices.mode, max_compute=slices.max_compute)
        match broken_rule(gpu, ask, Terms(across_namespaces=True)):  # the policy's rules are the extender's
            case None:
                return None
            case Cause.MODE_CLASH:
                return f"it asks for {slices.mode}, but {uuid} runs containers in {gpu.mode} mode"
            case Cause.NO_COMPUTE:
                return f"the compute ceilings on {uuid} would add up to more than 1"
            case Cause.CLIENT_CAP:
                return f"{uuid} already runs {MAX_CLIENTS} containers"
        asked, free = in_one_unit(slices.request_mib, max(gpu.free_mib, 0))
        return f"it asks for {asked}, but {uuid} has {free} left"
