"""The filter verb. It reserves room or notes that the pod waits, and writes nothing."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from gpuslice.cache.pending import enqueue
from gpuslice.core.placement.placer import FilterResult, Placement
from gpuslice.core.placement.table import Mask, Table
from gpuslice.core.planning.free_room import FreeRoom, free_room, held_from, past_holds
from gpuslice.core.planning.groups import has_its_turn, unit_of, waits_for_others
from gpuslice.core.planning.plan import Plan, finish
from gpuslice.core.request.refusal import Cause, Refusal
from gpuslice.core.request.types import Request
from gpuslice.core.request.values import BadAnnotation
from gpuslice.core.state.claim import Hold, State
from gpuslice.core.state.queue import UNEXAMINED, PendingPod, Wait
from gpuslice.kube.records import Pod
from gpuslice_extender.state import SchedulerState

RESERVE_SECONDS = 10.0
# kube-scheduler provisions volumes between filter and bind, for up to ten minutes.
RESERVE_SECONDS_WITH_VOLUMES = 630.0
# Waiting pods are retried after every bind, and the full text for each node would be most of that cost.
_NODES_TOLD_IN_FULL = 100
_BOUND = "gpuslice: the pod is already bound"


class Verdict(NamedTuple):
    passed: Sequence[str]
    refused: dict[str, str]  # node -> reason


def filter_nodes(cluster: SchedulerState, pod: Pod, names: Sequence[str]) -> Verdict:
    cluster.catch_up()
    cluster.ledger.drop(pod.key, only=State.RESERVED)
    claim = cluster.ledger.claim(pod.key)
    if claim and claim.state is State.BOUND:  # kube-scheduler's copy is out of date
        return Verdict([claim.node], {}) if claim.node in names else Verdict([], dict.fromkeys(names, _BOUND))
    try:
        pending = enqueue(cluster.queue, pod)
    except BadAnnotation as error:
        cluster.ledger.drop(pod.key, only=State.NOMINATED)
        return Verdict([], dict.fromkeys(names, f"gpuslice: {error}"))
    if pending is None:
        cluster.ledger.drop(pod.key, only=State.NOMINATED)
        return Verdict(names, {})
    cluster.replacements.welcome(pending)
    call = _Call(cluster, pod, pending, names)
    if claim and claim.state is State.BINDING:
        if claim.node not in names:  # a Binding for that node may still land, so no other is safe
            return call.wait_for(Refusal(Cause.BINDING))
        cluster.queue.set_wait(pending, None)
        return Verdict([claim.node], {})
    return call.with_its_group() if waits_for_others(cluster.placer, cluster.queue, pending) else call.alone()


class _Call:
    """Nothing is awaited in it, so the ledger changes only as it says."""

    def __init__(self, cluster: SchedulerState, pod: Pod, pending: PendingPod, names: Sequence[str]) -> None:
        self._cluster, self._placer, self._now = cluster, cluster.placer, cluster.clock()
        self._pod, self._pending, self._names = pod, pending, names
        self._placer.catch_up(self._now)
        self._is_settled = cluster.turns.hurry(self._now)
        self._offered = self._placer.table.mask_of_many(names)
        self._result = self._find()
        finish(cluster.warmup.observe(self._placer))
        if pending.first_filtered_at is None:
            pending.first_filtered_at = self._now
            self._result.observe(pending.resources, selective=pod.selects_nodes)

    def _find(self) -> FilterResult:
        return self._placer.find(self._pending.applicant, self._offered, self._placer.own(self._pending.uid))

    def alone(self) -> Verdict:
        placer, pod = self._placer, self._pending
        best, hold = self._held_room(), placer.hold_of(pod.uid)
        if best is None:
            best = self._result.best(pod.resources)
            room = FreeRoom(best) if best else past_holds(placer, pod, self._offered, self._now)
            if room is None:
                return self.wait_for(Refusal(Cause.PREEMPTING)) if hold else self._wait(self._why_no_room())
            if not self._is_settled and (room := self._uncontested_room()) is None:
                return self.wait_for(Refusal(Cause.QUEUED), examined=False)
            self._cluster.change_holds(Plan(ended_holds=[other.uid for other in room.displaced]))
            best = room.placement
        if hold and hold.hold is not Hold.TURN:  # it goes where the room was made
            return self._reserve(best, [best.node])
        deadline = pod.apart_until
        if self._now < deadline and _may_keep_apart(self._cluster, best, pod, self._offered):
            self._end_hold()
            return self._wait([(Refusal(Cause.NOT_BORROWED), self._offered)], retry_at=deadline)
        passed = [best.node]
        if self._is_settled and (self._pod.has_soft_preferences or self._result.any_discouraged()):
            fitting = self._result.fitting() | placer.table.mask(passed)
            fits = fitting[placer.table.columns(self._names)].tolist()
            passed = list(itertools.compress(self._names, fits))
        return self._reserve(best, passed)

    def with_its_group(self) -> Verdict:
        placer, queue, pod = self._placer, self._cluster.queue, self._pending
        if not (best := self._turn_with_its_group()):
            # It needs a place in the queue to be planned with the others.
            before, offer = pod.wait, placer.table.offer(self._offered, self._names)
            if before is None or before.offer != offer or before.generation == UNEXAMINED:
                queue.set_wait(pod, Wait(self._now, offer))
            self._is_settled = self._cluster.turns.hurry(self._now)
            best = self._turn_with_its_group()
        if best:
            return self._reserve(best, [best.node])
        size = str(pod.group.size if pod.group else 1)
        if not unit_of(placer, queue, pod):
            return self.wait_for(Refusal(Cause.GROUP_INCOMPLETE, size))
        if placer.hold_of(pod.uid):
            return self.wait_for(Refusal(Cause.PREEMPTING))
        self._result = self._find()
        if self._result.fitting().any():
            return self.wait_for(Refusal(Cause.GROUP_NO_ROOM if self._is_settled else Cause.QUEUED, size))
        return self._wait(self._why_no_room())

    def _turn_with_its_group(self) -> Placement | None:
        best = self._held_room()
        unit = unit_of(self._placer, self._cluster.queue, self._pending)
        return best if has_its_turn(self._placer, unit) else None

    def _held_room(self) -> Placement | None:
        """A hold ends if its room is there and the pod may not have it, or if a turn's room has gone."""
        if (hold := self._placer.hold_of(self._pending.uid)) is None:
            return None
        met = self._placer.refit(hold, self._pending.applicant)
        if met and hold.node in self._names:
            return met
        if hold.hold is Hold.TURN or (met and hold.hold is Hold.AGED):
            self._end_hold()
        return None

    def _end_hold(self) -> None:
        self._cluster.change_holds(Plan(ended_holds=[self._pending.uid]))
        self._placer.catch_up(self._now)
        self._result = self._find()

    def _uncontested_room(self) -> FreeRoom | None:
        """Under a quota or a maximum, room on any node can be at the cost of a pod that is ahead."""
        if self._placer.policy.is_bounded(self._pending.ref.namespace):
            return None
        return free_room(
            self._placer, self._pending, self._offered & self._cluster.turns.uncontested(), self._now
        )

    def _reserve(self, best: Placement, passed: Sequence[str]) -> Verdict:
        seconds = RESERVE_SECONDS_WITH_VOLUMES if self._pod.has_volume_claims else RESERVE_SECONDS
        self._cluster.ledger.put(
            self._placer.claim_for(self._pending, best, State.RESERVED, self._now + seconds)
        )
        self._cluster.queue.set_wait(self._pending, None)
        return Verdict(passed, {})

    def _why_no_room(self) -> Iterable[tuple[Refusal, Mask]]:
        if not (names := held_from(self._placer, self._pending, self._offered)):
            return self._result.refusals()
        held = self._placer.table.mask(names)
        others = ((refusal, nodes & ~held) for refusal, nodes in self._result.refusals())
        return [(Refusal(Cause.HELD), held), *((refusal, nodes) for refusal, nodes in others if nodes.any())]

    def wait_for(self, refusal: Refusal, *, examined: bool = True) -> Verdict:
        return self._wait([(refusal, self._offered)], examined=examined)

    def _wait(
        self, reasons: Iterable[tuple[Refusal, Mask]], *, retry_at: float | None = None, examined: bool = True
    ) -> Verdict:
        placer, pod, before = self._placer, self._pending, self._pending.wait
        refusals, texts = _explain(reasons, pod.applicant.asked(placer.policy), self._names, placer.table)
        # One member's search says nothing about its group.
        is_examined = examined and (self._is_settled or not pod.group)
        wait = Wait(
            self._now,
            placer.table.offer(self._offered, self._names),
            refusals,
            placer.table.generation if is_examined else UNEXAMINED,
            placer.bounds_on(pod),
            retry_at,
            reported=bool(before and before.reported and before.refusals == refusals),
        )
        self._cluster.queue.set_wait(pod, wait)
        return Verdict([], texts)


def _may_keep_apart(cluster: SchedulerState, best: Placement, pod: PendingPod, offered: Mask) -> bool:
    """Whether a replica that would join another could have a borrowed GPU instead."""
    if not (cluster.placer.joins_a_replica(best, pod) and cluster.placer.table.lendable[offered].any()):
        return False
    return len(cluster.holder_index.relied_on) < cluster.placer.policy.borrowing.max_gpus


def _explain(
    reasons: Iterable[tuple[Refusal, Mask]], request: Request, names: Sequence[str], table: Table
) -> tuple[frozenset[Refusal], dict[str, str]]:
    refused: dict[Refusal, Mask] = {}
    for refusal, nodes in reasons:
        refused[refusal] = refused[refusal] | nodes if refusal in refused else nodes
    texts: dict[str, str] = {}
    for refusal, nodes in sorted(refused.items(), key=lambda each: -np.count_nonzero(each[1])):
        unknown, first = table.unknown(nodes, names), table.names(nodes, _NODES_TOLD_IN_FULL)
        # The commonest is written for all, which spares looking up thousands of names.
        texts |= dict.fromkeys([*table.names(nodes), *unknown] if texts else names, refusal.summary)
        texts |= dict.fromkeys([*first, *unknown][:_NODES_TOLD_IN_FULL], refusal.text(request))
    return frozenset(refused), texts
