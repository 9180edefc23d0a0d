"""Who gets the few holds. They are how a team of large pods comes to its share, since no weight evicts."""

import functools
from collections import Counter
from collections.abc import Iterable, Sequence

from gpuslice.core.placement.packing import least_charge
from gpuslice.core.placement.placer import Placer
from gpuslice.core.planning.holds import a_hold_could_cure
from gpuslice.core.planning.order import in_order, place_of
from gpuslice.core.policy.resolve import Applicant
from gpuslice.core.request.types import Request
from gpuslice.core.state.claim import Claim
from gpuslice.core.state.queue import PendingPod, Queue


def in_order_for_holds(placer: Placer, queue: Queue, old: Sequence[PendingPod]) -> Iterable[PendingPod]:
    """In a team, the oldest pod of each size goes first, so that none starves. Then the smaller ones.

    A team's largest pods wait longest, but room for smaller ones clears several times as fast.
    """
    seen, usable_mib = Counter[object](), max(placer.table.sizes.values)

    @functools.cache
    def mib_of(request: Request, namespace: str) -> int:
        return least_charge(Applicant(request, namespace).asked(placer.policy), usable_mib)

    def rank(pod: PendingPod) -> tuple[int, int]:
        mib = mib_of(pod.applicant.request, pod.ref.namespace)
        seen[size := (pod.priority, pod.ref.namespace, mib)] += 1
        return -pod.priority, mib if seen[size] > 1 else 0

    return in_order(placer, queue, sorted(old, key=rank) if placer.policy.teams else old)


class SoonDue:
    """The waiting pods that are too young for holds. Some are saved for them, as none is taken back."""

    def __init__(self, placer: Placer, queue: Queue, born_after: float, holds: Iterable[Claim]) -> None:
        self._placer, self._queue = placer, queue
        self._served = {hold.namespace for hold in holds}
        alike: dict[object, list[PendingPod]] = {}
        for pod, wait in queue.waiting() if placer.policy.teams else ():
            if pod.created_at > born_after and a_hold_could_cure(wait.refusals):
                alike.setdefault((pod.priority, pod.ref.namespace), []).append(pod)
        self._places = [(place_of(placer, queue, pods[0]), len(pods)) for pods in alike.values()]

    def saved_from(self, pod: PendingPod) -> int:
        """One GPU for each of them in a team further below its share. Any namespace may have one hold."""
        if not self._places or pod.ref.namespace not in self._served:
            return 0
        priority, standing, _ = place_of(self._placer, self._queue, pod)
        return sum(count for place, count in self._places if place[0] == priority and place[1] < standing)

    def note_hold_for(self, pod: PendingPod) -> None:
        self._served.add(pod.ref.namespace)
