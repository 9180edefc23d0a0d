"""What one pod takes from one node."""

from enum import IntEnum, StrEnum
from typing import NamedTuple
from urllib.parse import quote

from msgspec import Struct

from gpuslice.core.request.assignment import Charge
from gpuslice.core.request.group import Group

SYSTEM_PRIORITY = 2_000_000_000  # of pods that keep the cluster running
Labels = tuple[tuple[str, str], ...]


class PodRef(NamedTuple):
    namespace: str
    name: str
    uid: str

    @property
    def path(self) -> str:
        return f"/api/v1/namespaces/{quote(self.namespace, safe='')}/pods/{quote(self.name, safe='')}"

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


class Resources(Struct, frozen=True, gc=False):
    cpu_milli: int = 0
    memory_mib: int = 0

    def __add__(self, other: "Resources") -> "Resources":
        return Resources(self.cpu_milli + other.cpu_milli, self.memory_mib + other.memory_mib)

    def __sub__(self, other: "Resources") -> "Resources":
        return Resources(self.cpu_milli - other.cpu_milli, self.memory_mib - other.memory_mib)

    def covers(self, wants: "Resources") -> bool:
        """A pod that asks for none of a resource may run where it is overdrawn."""
        return wants.cpu_milli <= max(self.cpu_milli, 0) and wants.memory_mib <= max(self.memory_mib, 0)


class State(IntEnum):
    NOMINATED = 1  # a hold: room that is kept for a waiting pod
    RESERVED = 2
    BINDING = 3
    BOUND = 4


class Hold(StrEnum):
    """Why room is kept for a waiting pod."""

    TURN = "Turn"  # it is free, and kube-scheduler has yet to bring the pod
    CLEARING = "Clearing"  # the pods that have it are being evicted
    AGED = "Aged"  # the pod has waited long, and gets it when the pods that have it end
    MOVE = "Move"  # for the replacement of a pod that is moved, or for the pod that gets its room
    GROWTH = "Growth"  # for a running pod, whose idle neighbours are being evicted so that it can grow


class Workload(Struct, frozen=True, gc=False):
    """What a pod is part of, and whether it will end."""

    controller: str | None = None  # its UID
    deployment: str = ""
    group: Group | None = None
    endless: bool = False  # its controller would only replace it, so it has no reason to end
    run_seconds: int | None = None  # its deadline


class Claim(Struct, frozen=True, gc=False):
    uid: str
    node: str
    state: State
    charges: tuple[Charge, ...] = ()
    resources: Resources = Resources()
    until: float | None = None  # when a reservation or a hold expires
    namespace: str = ""
    name: str = ""
    priority: int = 0
    labels: Labels = ()  # of a pod with slices, for its disruption budget
    ends_by: float | None = None  # for a pod that is being deleted
    grace_seconds: int = 0  # how long it could take to end
    idle: bool = False  # its enforcer has seen no GPU work for its class's idleSeconds
    workload: Workload = Workload()
    started_at: float = 0  # when it was bound, or its aged hold began
    hold: Hold | None = None  # of a nominated claim
    met_by: float | None = None  # of an aged hold, if all the pods that it waits for have deadlines

    @property
    def is_running(self) -> bool:
        return self.state is State.BOUND and self.ends_by is None

    @property
    def may_end(self) -> bool:
        return self.ends_by is not None or not self.workload.endless

    @property
    def ref(self) -> PodRef:
        return PodRef(self.namespace, self.name, self.uid)

    @property
    def mib(self) -> int:
        return sum(charge.mib for charge in self.charges)

    @property
    def gpus(self) -> set[str | None]:
        return {charge.gpu for charge in self.charges}
