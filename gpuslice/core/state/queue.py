"""The one store of pods that have a valid request and no node. The pod watch and filter both feed it."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gpuslice.core.policy.resolve import Applicant, Need
from gpuslice.core.policy.terms import UNBOUNDED, Bounds
from gpuslice.core.request.group import Group
from gpuslice.core.request.refusal import Refusal
from gpuslice.core.state.claim import Hold, PodRef, Resources, Workload

# kube-scheduler retries a waiting pod every five minutes. One that filter stops seeing fails other checks.
_WAIT_SECONDS = 900
# Its copy of a pod can outlive the pod, and then the watch never mentions that pod again.
_UNWATCHED_SECONDS = 60
_SECONDS_FOR_A_GPU_APART = 15

UNEXAMINED = -1  # a generation before any node's
AT_ONCE = 0  # a time to retry


class Offer(NamedTuple):
    """The nodes that kube-scheduler offered. Thousands of pods may wait, so the table packs the names."""

    columns: bytes
    as_of: int  # a node that got one of these columns later is not meant
    others: frozenset[str] = frozenset()  # the names that had no column


class NodeRules(NamedTuple):
    """As the pod's spec has them."""

    selector: Mapping[str, str] = {}
    required_terms: Sequence[Any] = ()
    tolerations: Sequence[Any] = ()


class RecordedHold(NamedTuple):
    """As the pod's status has it, for commands and for the next leader."""

    kind: Hold
    node: str
    gpus: tuple[str, ...]
    since: float = 0

    @property
    def message(self) -> str:
        return f"{self.node}: {', '.join(self.gpus)}"


@dataclass(slots=True, eq=False)
class Wait:
    """Filter found no node for a pod. While this lasts, the pod has a place in the queue."""

    since: float
    offer: Offer | None = None  # None if an earlier leader refused it
    refusals: frozenset[Refusal] = frozenset()
    generation: int = UNEXAMINED  # of the table, when the pod last did not fit
    bounds: Bounds = UNBOUNDED  # those that it was near at that time
    retry_at: float | None = None  # when to have kube-scheduler try again
    reported: bool = False
    woken_at: float | None = None  # when kube-scheduler was asked to try again


@dataclass(slots=True, eq=False)
class PendingPod:
    ref: PodRef
    applicant: Applicant
    resources: Resources = field(default_factory=Resources)
    priority: int = 0
    created_at: float = 0
    version: str = ""  # the resourceVersion that all this was read from
    scheduler: str = ""
    node_rules: NodeRules = NodeRules()  # noqa: RUF009
    may_preempt: bool = True
    repels: bool = False  # where its replicas run can rule nodes out
    one_per_node: bool = False  # no two of its replicas may share one
    keeps_name: bool = False  # a replacement would have the same one
    workload: Workload = Workload()  # noqa: RUF009
    grace_seconds: int = 0

    # From its status.
    unschedulable: bool = False  # filter never sees some such pods
    refused_by_filter: bool = False
    nominated_node: str = ""  # where kube-scheduler is evicting for it
    recorded_hold: RecordedHold | None = None

    # The queue carries these from one version of the pod to the next.
    watched: bool = False
    first_filtered_at: float | None = None  # in this leader's term
    preempt_after: float = 0  # until then, evicting for it is left to kube-scheduler
    wait: Wait | None = None

    need: Need = field(init=False)  # every waiting pod's is read whenever room comes free

    def __post_init__(self) -> None:
        self.need = self.applicant.need

    @property
    def uid(self) -> str:
        return self.ref.uid

    @property
    def rank(self) -> tuple[int, float]:
        """By priority, and then by age."""
        return -self.priority, self.created_at

    @property
    def apart_until(self) -> float:
        """Until then a replica that should be spread may wait for a GPU of its own to be borrowed."""
        return (self.first_filtered_at or 0) + _SECONDS_FOR_A_GPU_APART

    @property
    def group(self) -> Group | None:
        return self.workload.group


class Queue:
    def __init__(self) -> None:
        self._pods: dict[str, PendingPod] = {}
        self._waiting: list[tuple[PendingPod, Wait]] | None = None
        self._places: dict[str, int] = {}  # in that list, by UID
        # Rises when who waits, for what, or among which nodes changes. A retry with the same end does not.
        self.revision = 0
        self._members: dict[Group, set[str]] = {}
        # Members that a group need not wait for: they have succeeded, or have no slices.
        self.excused: dict[Group, int] = {}
        self.examined_at = 0  # every waiting pod has had a look at the room that there was at this generation

    def __iter__(self) -> Iterator[PendingPod]:
        return iter(list(self._pods.values()))

    def __len__(self) -> int:
        return len(self._pods)

    def __contains__(self, uid: str) -> bool:
        return uid in self._pods

    def get(self, uid: str) -> PendingPod | None:
        return self._pods.get(uid)

    def waiting(self) -> Sequence[tuple[PendingPod, Wait]]:
        """In order of rank."""
        if self._waiting is None:
            waiting = ((pod, pod.wait) for pod in self._pods.values() if pod.wait)
            self._waiting = sorted(waiting, key=lambda entry: entry[0].rank)
            self._places = {pod.uid: place for place, (pod, _) in enumerate(self._waiting)}
        return self._waiting

    def groups(self) -> list[Group]:
        return list(self._members)

    def count(self, group: Group) -> int:
        return len(self._members.get(group, ()))

    def members(self, group: Group) -> list[PendingPod]:
        """The oldest first."""
        pods = (self._pods[uid] for uid in self._members.get(group, ()))
        return sorted(pods, key=lambda pod: (pod.created_at, pod.ref))

    def put(self, pod: PendingPod) -> PendingPod:
        """Keep the newer of this and the stored version of the pod, and return it."""
        if old := self._pods.get(pod.uid):
            if int(pod.version or 0) < int(old.version or 0):
                return old
            pod.watched, pod.first_filtered_at, pod.wait = old.watched, old.first_filtered_at, old.wait
            pod.preempt_after = old.preempt_after
            self._leave_group(old)
        self._pods[pod.uid] = pod
        if pod.group:
            self._members.setdefault(pod.group, set()).add(pod.uid)
        if old and pod.wait:
            self._replace(pod, pod.wait)
            if (pod.applicant, pod.resources, pod.workload) != (old.applicant, old.resources, old.workload):
                self.revision += 1
                self.recheck(pod)
            # It was woken, and kube-scheduler then refused it without asking filter.
            if (
                pod.wait.woken_at
                and old.refused_by_filter
                and pod.unschedulable
                and not pod.refused_by_filter
            ):
                self.set_wait(pod, None)
        return pod

    def drop(self, uid: str) -> None:
        if pod := self._pods.get(uid):
            self.set_wait(pod, None)
            self._leave_group(self._pods.pop(uid))
            if pod.group and pod.group not in self._members:
                self.excused.pop(pod.group, None)

    def _leave_group(self, pod: PendingPod) -> None:
        if pod.group:
            self._members[pod.group].remove(pod.uid)
            if not self._members[pod.group]:
                del self._members[pod.group]

    def set_wait(self, pod: PendingPod, wait: Wait | None) -> None:
        if old := pod.wait:
            self.revision += wait is None or wait.offer != old.offer
        else:
            self.revision += wait is not None
        pod.wait = wait
        if old and wait:
            self._replace(pod, wait)
        elif old or wait:
            self._waiting = None
        if wait:
            self.examined_at = min(self.examined_at, wait.generation)

    def _replace(self, pod: PendingPod, wait: Wait) -> None:
        """A retry changes neither a pod's priority nor its age, so thousands need not be sorted again."""
        if self._waiting is not None and self._pods.get(pod.uid) is pod:
            self._waiting[self._places[pod.uid]] = pod, wait

    def excuse(self, group: Group, count: int) -> None:
        if count != self.excused.get(group, 0) and group in self._members:
            self.excused[group] = count
            self.revision += 1
            for pod in self.members(group):
                self.recheck(pod)

    def recheck(self, pod: PendingPod) -> None:
        """Give the pod another look at every node, although none has gained room."""
        if pod.wait:
            pod.wait.generation = self.examined_at = UNEXAMINED

    def recheck_groups(self) -> None:
        """A group may lack only CPU or memory. When those come free, no room for slices or offer changes."""
        for uid in itertools.chain(*self._members.values()):
            self.recheck(self._pods[uid])

    def inherit(self, pod: PendingPod, now: float) -> None:
        """Take on a pod that an earlier leader refused. kube-scheduler would not mention it for minutes."""
        if pod.refused_by_filter and pod.first_filtered_at is None:
            pod.first_filtered_at = now
            self.set_wait(pod, Wait(now, reported=True))

    def drop_absent(self, woken_before: float) -> None:
        """A pod that was woken and did not come loses its place, until kube-scheduler brings it again."""
        for pod, wait in self.waiting():
            if wait.woken_at is not None and wait.woken_at <= woken_before:
                self.set_wait(pod, None)

    def new_term(self, now: float, has_begun: Callable[[Group], bool]) -> None:
        """What filter saw in an earlier term is out of date."""
        for pod in self:
            pod.first_filtered_at = None
            self.set_wait(pod, None)
            self.inherit(pod, now)
            if pod.wait is None and pod.group and has_begun(pod.group):  # it was about to be bound
                self.set_wait(pod, Wait(now, reported=True))

    def expire(self, now: float) -> None:
        for pod in self:
            if not pod.watched and (pod.first_filtered_at or 0) < now - _UNWATCHED_SECONDS:
                self.drop(pod.uid)
            elif pod.wait and pod.wait.since < now - _WAIT_SECONDS:
                self.set_wait(pod, None)
