"""What a pod's own status and Events say. Anyone who can see the pod's namespace can read these."""

import contextlib
from enum import StrEnum
from urllib.parse import quote

import msgspec
from msgspec import Struct

from gpuslice.core.request import keys
from gpuslice.core.request.assignment import Slices, read_slices
from gpuslice.core.request.quantity import in_one_unit
from gpuslice.core.request.refusal import node_refusal_in
from gpuslice.core.request.values import BadAnnotation
from gpuslice.fleet.gpu_names import GpuNames
from gpuslice.fleet.load import pods_path
from gpuslice.kube.api import Api, ApiError
from gpuslice.kube.records import Json, Object, cluster
from gpuslice.kube.records.detailed_pods import ContainerStatus, DetailedPod
from gpuslice.kube.records.meta import Owner

NO_REQUEST = (
    "It asks for no GPU slice. If it should, check that the annotations are on the pod template, "
    "as gpuslice lint does."
)
_MOST_EVENTS = 8
_SCHEDULER_REASONS = ("Unschedulable", "SchedulerError")
_STARTING = ("ContainerCreating", "PodInitializing")


class State(StrEnum):
    WAITING = "waiting"  # for a node
    GATED = "gated"
    REFUSED = "refused"  # by its node's enforcer
    PLACED = "placed"
    FINISHED = "finished"
    ABSENT = "absent"  # deleted, or never created


class Event(Struct, frozen=True):
    reason: str
    message: str
    object: str  # as Pod/web-1
    last_seen: str = msgspec.field(name="lastSeen")


class Trouble(Struct, frozen=True):
    """A container that is not running as it should."""

    container: str
    refused: bool  # by the enforcer
    message: str


class Subject(Struct, frozen=True):
    pod: DetailedPod
    spec: Json  # all of it

    @property
    def statuses(self) -> list[ContainerStatus]:
        return [*self.pod.status.init_container_statuses, *self.pod.status.container_statuses]

    @property
    def troubles(self) -> list[Trouble]:
        return [trouble for status in self.statuses if (trouble := _trouble(status))]

    @property
    def state(self) -> State:
        if any(trouble.refused for trouble in self.troubles):
            return State.REFUSED
        if self.pod.finished:
            return State.FINISHED
        if self.pod.spec.node_name:
            return State.PLACED
        return State.GATED if self.gates else State.WAITING

    @property
    def gates(self) -> list[str]:
        return [gate["name"] for gate in self.pod.spec.scheduling_gates]

    @property
    def scheduler_says(self) -> str | None:
        return next((c.message for c in self.pod.status.conditions if c.reason in _SCHEDULER_REASONS), None)

    def assignment(self) -> list[Slices]:
        """Empty if it cannot be read."""
        with contextlib.suppress(BadAnnotation):
            return self._read_assignment()
        return []

    def slices(self, names: GpuNames) -> list[str]:
        """Its assignment, in words. The UUIDs are there because its node's messages give them."""
        try:
            return [_describe(each, names) for each in self._read_assignment()]
        except BadAnnotation as error:
            return [str(error)]

    def _read_assignment(self) -> list[Slices]:
        found = (read_slices(self.pod.metadata.annotations, each.name) for each in self.pod.containers())
        return list(filter(None, found))


def _describe(slices: Slices, names: GpuNames) -> str:
    request, limit = in_one_unit(slices.request_mib, slices.limit_mib)
    gpus = ", ".join(f"{names[uuid]} ({uuid})" if uuid in names else uuid for uuid in slices.gpus)
    return f"{slices.container} has {request} (limit {limit}, {slices.mode}) on {gpus}"


async def read_subject(api: Api, namespace: str, name: str) -> Subject | None:
    body = await api.get(f"{pods_path(namespace)}/{quote(name, safe='')}", Json)
    return Subject(msgspec.convert(body, DetailedPod), body["spec"]) if body else None


def _trouble(status: ContainerStatus) -> Trouble | None:
    """Between tries the kubelet shows its back-off, and a refusal at start is then in the last state."""
    waiting, ended = status.state.waiting, status.state.terminated
    now = waiting or ended
    if now is None or (ended and ended.exit_code == 0) or now.reason in _STARTING:
        return None
    for detail in filter(None, (now, waiting and status.last_state.terminated)):
        if refusal := node_refusal_in(detail.message):
            return Trouble(status.name, True, refusal.removeprefix(f"{keys.NODE_REFUSAL}: "))
    exit_code = f"exit code {ended.exit_code}" if ended else ""
    return Trouble(status.name, False, ": ".join(filter(None, (now.reason, exit_code, now.message))))


async def read_warnings(api: Api, namespace: str, name: str, pod: Object | None) -> list[Event] | None:
    """The newest of each reason, oldest first. None if the caller may not list Events.

    With no pod, they are those of the last pod of that name, and of controllers that could not create one.
    """
    path = f"/api/v1/namespaces/{quote(namespace, safe='')}/events"
    about = (
        f"involvedObject.uid={pod.metadata.uid}"
        if pod
        else f"involvedObject.kind=Pod,involvedObject.name={name}"
    )
    try:
        events = await api.items(path, cluster.Event, fieldSelector=f"type=Warning,{about}")
        if pod is None:
            failures = await api.items(path, cluster.Event, fieldSelector="reason=FailedCreate")
            events += (event for event in failures if name in _names(event.involved_object))
    except ApiError as error:
        if error.status != 403:
            raise
        return None
    events.sort(key=lambda event: event.time)
    if pod is None and events:
        events = [e for e in events if e.involved_object.uid == events[-1].involved_object.uid]
    newest = sorted({_topic(event): event for event in events}.values(), key=lambda event: event.time)
    return [
        Event(e.reason, e.message, f"{e.involved_object.kind}/{e.involved_object.name}", e.time)
        for e in newest[-_MOST_EVENTS:]
    ]


def _topic(event: cluster.Event) -> tuple[str, str]:
    """An enforcer's Event begins with the name of its container."""
    return event.reason, event.message.partition(":")[0] * event.message.startswith("Container ")


def _names(controller: Owner) -> tuple[str, ...]:
    """A ReplicaSet is named after its Deployment, and a Job after its CronJob."""
    has_suffix = controller.kind in ("ReplicaSet", "Job")
    return (controller.name, controller.name.rpartition("-")[0]) if has_suffix else (controller.name,)
