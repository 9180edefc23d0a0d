"""Gives room that has come free to the waiting pods, in the queue's order, as holds in the ledger.

kube-scheduler retries pods in an order of its own. Filter therefore lets this catch up before it answers, so
that whichever pod comes first finds the room of those ahead of it already taken. Running pods that want
to grow are answered in the same order, among the waiting ones.
"""

import functools
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from gpuslice.core.placement.placer import Placer
from gpuslice.core.placement.table import Mask
from gpuslice.core.planning.free_room import free_room
from gpuslice.core.planning.glance import Glance
from gpuslice.core.planning.groups import Unit, hardest_first, has_its_turn, lacks_members, nodes_for, units
from gpuslice.core.planning.holds import change_holds, handed_on
from gpuslice.core.planning.order import in_order, place_of, place_of_growth
from gpuslice.core.planning.plan import Plan, Steps
from gpuslice.core.planning.snapshot import Snapshot
from gpuslice.core.request.refusal import Cause, Refusal
from gpuslice.core.state.claim import Claim, Hold, State
from gpuslice.core.state.queue import AT_ONCE, UNEXAMINED, PendingPod, Queue, Wait

_SEARCHES_IN_A_HURRY = 32  # a few milliseconds of one filter call
_GLANCES_PER_STEP = 500
_PASSING = (Cause.PREEMPTING, Cause.BINDING, Cause.GROUP_INCOMPLETE, Cause.GROUP_NO_ROOM)


class Growth(NamedTuple):
    """A running pod that waits for an answer to its resize."""

    claim: Claim
    since: float
    answer: Callable[[float], None]  # it takes the time, and books the room if there is any


class Turns:
    """Filter and a controller can both advance a round, because each step leaves the ledger true."""

    def __init__(
        self, placer: Placer, queue: Queue, growths: Callable[[float], Iterable[Growth]] = lambda _: ()
    ) -> None:
        self._placer = placer
        self._queue = queue
        self._growths = growths
        self._round: _Round | None = None

    @property
    def are_settled(self) -> bool:
        return self._round is None and self._queue.examined_at >= self._placer.table.last_gain

    def uncontested(self) -> Mask:
        """The nodes that every waiting pod has had a look at."""
        return np.asarray(self._placer.table.gained_at <= self._queue.examined_at)

    def hurry(self, now: float) -> bool:
        """Return whether that settled them."""
        for _ in itertools.islice(self._settle_and_grow(now), _SEARCHES_IN_A_HURRY):
            pass
        return self.are_settled

    def _settle_and_grow(self, now: float) -> Steps[None]:
        yield from self.settle(now)
        for growth in self._in_order(now):  # no waiting pod can use the room that is left
            growth.answer(now)
        yield from self.settle(now)

    def _in_order(self, now: float) -> list[Growth]:
        return sorted(
            self._growths(now), key=lambda each: place_of_growth(self._placer, each.claim, each.since)
        )

    def finish_round(self, now: float) -> Steps[None]:
        """The one under way, or a new one. In a busy fleet there may always be a next."""
        for _ in self.settle(now):
            if self._round is None:
                return
            yield

    def settle(self, now: float) -> Steps[None]:
        while not self.are_settled:
            self._placer.catch_up(now)
            self._round = self._round or _Round(self._placer, self._queue, self._in_order(now))
            if not self._round.advance(now):
                self._round = None
            yield


class _Round:
    """It shares out the room that there was when it began. Later room is for the next, from the top."""

    def __init__(self, placer: Placer, queue: Queue, growths: Iterable[Growth]) -> None:
        self._placer = placer
        self._queue = queue
        self._growths = deque(growths)
        self._now = 0.0
        self._began = placer.table.generation
        self._glances: dict[int, Glance] = {}  # at the nodes that have gained since each generation
        self._misfits: dict[object, int] = {}  # such a pod fits no node that has gained since then
        self._steps = self._run()

    def advance(self, now: float) -> bool:
        """Return False once it has ended."""
        self._now = now
        return next(self._steps, False) is None

    def _run(self) -> Steps[None]:
        placer, queue = self._placer, self._queue
        behind = self._concerned()
        # Noted first, so that a pod which is to be checked again in mid-round is left for the next.
        since = {pod.uid: self._note_look(pod, pod.wait) for pod in behind if pod.wait}
        for count, found in enumerate(units(placer, queue, in_order(placer, queue, behind)), 1):
            yield from self._grow(ahead_of=found[0])
            unit = [pod for pod in map(queue.get, (each.uid for each in found)) if pod and pod.wait]
            generation = min(since.get(pod.uid, self._began) for pod in found)
            if len(unit) == len(found) and not has_its_turn(placer, unit):
                if len(unit) > 1:
                    yield from self._examine_group(unit, generation)
                elif self._examine(unit[0], generation):
                    yield
            if count % _GLANCES_PER_STEP == 0:
                yield
        yield from self._grow(ahead_of=None)
        generations = (wait.generation for _, wait in queue.waiting())
        queue.examined_at = min(generations, default=placer.table.generation)

    def _grow(self, ahead_of: PendingPod | None) -> Steps[None]:
        placer = self._placer
        while self._growths:
            claim, since, answer = self._growths[0]
            if ahead_of and place_of(placer, self._queue, ahead_of) <= place_of_growth(placer, claim, since):
                return
            self._growths.popleft()
            if placer.table.gained_at[placer.table.column(claim.node)] <= self._began:
                answer(self._now)
                yield

    def _concerned(self) -> list[PendingPod]:
        """The pods that the new room may be of use to. The rest, maybe thousands, are done with here."""
        last_gain, found = self._placer.table.last_gain, []
        behind = [(pod, wait) for pod, wait in self._queue.waiting() if wait.generation < last_gain]
        looks = {wait.generation for _, wait in behind} - {UNEXAMINED}
        is_incomplete = functools.cache(functools.partial(lacks_members, self._placer, self._queue))
        glance = self._glance(min(looks, default=self._began))
        for pod, wait in behind:
            if group := pod.workload.group:
                is_concerned = not is_incomplete(group)
            else:
                has_news = wait.generation == UNEXAMINED or wait.bounds or _may_be_outdated(wait.refusals)
                is_concerned = bool(has_news) or glance.may_suit(pod.need)
            if is_concerned:
                found.append(pod)
            else:
                wait.generation = self._began
        return found

    def _note_look(self, pod: PendingPod, wait: Wait) -> int:
        """Return the generation since which nodes may be of new use to the pod."""
        generation, before = wait.generation, wait.bounds
        wait.generation, wait.bounds = self._began, self._placer.bounds_on(pod)
        # Room in a quota or a team can come on any node, and lets the pod use any other.
        return UNEXAMINED if wait.bounds.is_looser_than(before) else generation

    def _note_tighter_bounds(self, pod: PendingPod, wait: Wait) -> None:
        """Pods ahead may have used them up in this round. Looser ones are news for the next, from the top."""
        if not (bounds := self._placer.bounds_on(pod)).is_looser_than(wait.bounds):
            wait.bounds = bounds

    def _gained_since(self, generation: int) -> Mask:
        gained_at = self._placer.table.gained_at
        return np.asarray((gained_at > generation) & (gained_at <= self._began))

    def _glance(self, generation: int) -> Glance:
        if generation not in self._glances:
            self._glances[generation] = Glance(self._placer.table, self._gained_since(generation))
        return self._glances[generation]

    def _examine(self, pod: PendingPod, generation: int) -> bool:
        """Return whether that took a search."""
        placer, wait, own = self._placer, pod.wait, self._placer.promised.get(pod.uid)
        if wait is None or (own and own.state is not State.NOMINATED):
            return False
        if not own and _may_be_outdated(wait.refusals):
            wait.retry_at = AT_ONCE
        if not self._glance(generation).may_suit(pod.need):
            return False
        self._note_tighter_bounds(pod, wait)
        who = pod.applicant.request, pod.ref.namespace, wait.bounds
        asks = who, pod.resources, pod.priority, pod.workload.run_seconds, pod.grace_seconds
        # Pods with holds are alike too, unless the node of the hold is one that has gained.
        is_nearer = own and placer.table.gained_at[placer.table.column(own.node)] > generation
        likeness = asks, wait.offer, own and (own.uid if is_nearer else own.mib)
        if generation >= self._misfits.get(likeness, math.inf):
            return False
        offered = nodes_for(placer, pod) & self._gained_since(generation)
        if own and is_nearer and placer.refit(own, pod.applicant):
            wait.retry_at = AT_ONCE
        elif not (room := free_room(placer, pod, _with_resources(placer, pod, offered), self._now)):
            self._misfits[likeness] = generation
        elif self._now < pod.apart_until and placer.joins_a_replica(room.placement, pod):
            wait.retry_at = wait.retry_at or AT_ONCE  # filter decides whether it waits for a GPU of its own
        else:
            turn = placer.hold_for(pod, room.placement, Hold.TURN)
            self._give([turn, *handed_on(placer, self._queue, pod, turn, self._now)], room.displaced)
        return True

    def _examine_group(self, unit: Unit, generation: int) -> Steps[None]:
        placer, waits = self._placer, [pod.wait for pod in unit if pod.wait]
        if unknown := [wait for wait in waits if wait.offer is None]:  # an earlier leader refused them
            for wait in unknown:
                wait.retry_at = AT_ONCE
            return
        if any(self._glance(generation).may_suit(pod.need) for pod in unit):
            for pod, wait in zip(unit, waits, strict=True):
                self._note_tighter_bounds(pod, wait)
            plan = yield from place_together(placer, unit, self._gained_since(-1), self._now)
            if plan and self._give_together(plan):
                return
        for wait in waits:
            if any(each.cause in (Cause.GROUP_INCOMPLETE, Cause.QUEUED) for each in wait.refusals):
                wait.retry_at = AT_ONCE  # its reason is out of date

    def _give_together(self, plan: Plan) -> bool:
        """The plan was made on a snapshot, while filter went on placing pods."""
        placer, pods = self._placer, [self._queue.get(hold.uid) for hold in plan.holds]
        if not all(pod and pod.wait for pod in pods):
            return False
        self._give(plan.holds, tuple(filter(None, map(placer.hold_of, plan.ended_holds))))
        pairs = zip(pods, plan.holds, strict=True)
        if all(pod and placer.refit(hold, pod.applicant) for pod, hold in pairs):
            return True
        self._give([], tuple(plan.holds))
        return False

    def _give(self, holds: list[Claim], displaced: tuple[Claim, ...]) -> None:
        plan = Plan(holds, [claim.uid for claim in displaced])
        change_holds(self._placer, self._queue, plan)
        self._placer.catch_up(self._now)


def place_together(placer: Placer, unit: Unit, allowed: Mask, now: float) -> Steps[Plan | None]:
    """A turn for every member, or None. Those whose holds have been met keep that room."""
    fleet, plan = Snapshot(placer), Plan()
    earlier = {pod.uid: hold for pod in unit if (hold := fleet.hold_of(pod.uid))}
    for hold in earlier.values():
        fleet.remove(hold)
    rest = []
    for pod in hardest_first(fleet, unit):
        old = earlier.get(pod.uid)
        is_offered = old and old.node in fleet.table.names(_with_resources(fleet, pod, nodes_for(fleet, pod)))
        if old and is_offered and (met := fleet.refit(old, pod.applicant)):
            plan.holds.append(fleet.hold_for(pod, met, Hold.TURN))
            fleet.add(plan.holds[-1])
        else:
            rest.append(pod)
    for pod in rest:
        offered = allowed & nodes_for(fleet, pod, [hold.node for hold in plan.holds])
        room = free_room(fleet, pod, _with_resources(fleet, pod, offered), now)
        yield
        if room is None:
            return None
        for other in room.displaced:
            fleet.remove(other)
            plan.ended_holds.append(other.uid)
        plan.holds.append(fleet.hold_for(pod, room.placement, Hold.TURN))
        fleet.add(plan.holds[-1])
    return plan


@functools.lru_cache(maxsize=256)
def _may_be_outdated(refusals: frozenset[Refusal]) -> bool:
    """Such a reason is no longer true of a pod that goes alone and has no claim."""
    return any(each.cause in _PASSING for each in refusals)


def _with_resources(placer: Placer, pod: PendingPod, offered: Mask) -> Mask:
    """kube-scheduler offered these nodes before the turns of other pods took CPU and memory there."""
    return offered & placer.table.covers(pod.resources)
