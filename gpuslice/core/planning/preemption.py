"""Decides which waiting pod, or group, has slices evicted for it: idle ones, its team's due, or by priority.

kube-scheduler never preempts for a shortage that only an extender sees, so the extender must.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from gpuslice.core.placement.placer import Placer
from gpuslice.core.planning import idle
from gpuslice.core.planning.borrowing import BorrowingPlanner
from gpuslice.core.planning.entitlement import is_idle, is_reclaim
from gpuslice.core.planning.eviction_rules import EvictionRules
from gpuslice.core.planning.groups import Unit, hardest_first, nodes_for, units
from gpuslice.core.planning.holds import HOLD_SECONDS, will_be_met
from gpuslice.core.planning.order import in_order
from gpuslice.core.planning.plan import Notice, Plan, Steps
from gpuslice.core.planning.snapshot import Snapshot
from gpuslice.core.planning.victims import Room, cheapest_room
from gpuslice.core.policy.terms import UNBOUNDED, Bounds
from gpuslice.core.state.claim import Claim, Hold
from gpuslice.core.state.queue import PendingPod, Queue
from gpuslice.core.state.team_use import Counting

FRESH_SECONDS = 5  # how long kube-scheduler's word on where a pod may run is taken to hold
_FRESH_SECONDS_PER_MATE = 0.05  # it takes that long to bring each member of a group again
_SECONDS_BETWEEN_PLANS = 1  # for one pod


class _Miss(NamedTuple):
    """When a search found nothing. Only nodes that have changed since are worth another."""

    generation: int = -1
    bounds: Bounds = UNBOUNDED
    surpluses: tuple[int, ...] = ()  # negative for the pod's own teams, so that a rise always helps it
    until: float = math.inf  # when a pod becomes old enough to be reclaimed


class PreemptionPlanner:
    def __init__(self, borrowing: BorrowingPlanner) -> None:
        self._borrowing = borrowing
        self._misses: dict[object, _Miss] = {}  # by all that the search knew of the pod, so replicas share
        self._under: object = None  # the policy and rules of those searches
        self._settled: object = None  # the inputs of the last pass, if it left nothing to do
        self._ripening = math.inf  # when the next pod becomes old enough to be reclaimed
        self._planned: dict[str, float] = {}  # when each pod last had room found for it
        self._held_for: dict[str, float] = {}  # when each controller last had a hold

    def plan(self, placer: Placer, queue: Queue, rules: EvictionRules) -> Steps[Plan | None]:
        """For the first pod or group that can be helped."""
        self._note_holds(placer, queue, rules.now)
        self._planned = {
            uid: at for uid, at in self._planned.items() if rules.now < at + _SECONDS_BETWEEN_PLANS
        }
        under, revision = (placer.policy, rules.revision), queue.revision
        inputs = under, placer.table.generation, revision
        if (inputs == self._settled and rules.now < self._ripening) or not (urgent := _urgent(placer, queue)):
            return None
        if under != self._under:
            self._under, self._misses = under, {}
        fleet, is_complete, self._settled = Snapshot(placer), True, None
        fleet.earmarks = {}  # nobody is evicted to keep one
        self._ripening = _next_ripening(fleet, urgent, rules.now)
        for likeness, unit in self._in_turn(fleet, list(units(fleet, queue, in_order(fleet, queue, urgent)))):
            if self._must_pause(unit, rules.now):
                is_complete = False
            elif plan := (yield from self._search(fleet, unit, rules, likeness)):
                self._planned[unit[0].uid], is_complete = rules.now, False
                if len(unit) > 1 or not self._borrowing.could_provide(placer, unit[0]):
                    return Plan(wake=stale) if (stale := _stale(unit, rules.now)) else plan
            if queue.revision != revision:
                return None  # so that a newcomer does not wait for a long pass
            yield
        self._settled = inputs if is_complete else None
        return None

    def _must_pause(self, unit: Unit, now: float) -> bool:
        pod = unit[0]
        # A replica's hold, which kube-scheduler cannot see, may come to rule this pod's nodes out.
        may_be_repelled = len(unit) == 1 and pod.repels and pod.applicant.controller in self._held_for
        return may_be_repelled or pod.uid in self._planned or any(now < each.preempt_after for each in unit)

    def _note_holds(self, placer: Placer, queue: Queue, now: float) -> None:
        self._held_for = {uid: at for uid, at in self._held_for.items() if now < at + FRESH_SECONDS}
        for hold in placer.promised.values():
            if hold.workload.controller and hold.hold in (Hold.TURN, Hold.CLEARING) and hold.uid in queue:
                self._held_for[hold.workload.controller] = now

    def _in_turn(self, fleet: Snapshot, urgent: Sequence[Unit]) -> list[tuple[object, Unit]]:
        """New pods first, and then those whose last search is oldest, each in the queue's order."""

        def look(pod: PendingPod) -> object:
            offer, own = pod.wait and pod.wait.offer, pod.uid in fleet.promised and pod.uid
            return (
                pod.applicant,
                pod.priority,
                pod.resources,
                pod.group,
                offer,
                own,
                idle.replaces_an_idle_pod(fleet, pod),
            )

        def needs_room(pod: PendingPod) -> bool:
            return all(claim.hold in (Hold.AGED, Hold.CLEARING) for claim in fleet.own(pod.uid))

        wanting = (unit for unit in urgent if all(pod.may_preempt and needs_room(pod) for pod in unit))
        alike: list[tuple[object, Unit]] = [(tuple(map(look, unit)), unit) for unit in wanting]
        misses = [self._misses.get(likeness, _Miss()) for likeness, _ in alike]
        self._misses = {likeness: miss for (likeness, _), miss in zip(alike, misses, strict=True)}
        return [alike[at] for at in sorted(range(len(alike)), key=lambda at: misses[at].generation)]

    def _search(
        self, fleet: Snapshot, unit: Unit, rules: EvictionRules, likeness: object
    ) -> Steps[Plan | None]:
        table, pod, miss = fleet.table, unit[0], self._misses[likeness]
        if miss.generation == table.generation and rules.now < miss.until:
            return None
        today = _Miss(table.generation, fleet.bounds(pod.applicant), _surpluses(fleet, pod), self._ripening)
        has_more = any(now > before for now, before in zip(today.surpluses, miss.surpluses, strict=False))
        if has_more or rules.now >= miss.until or today.bounds.is_looser_than(miss.bounds):
            miss = _Miss()
        holds = [hold for each in unit if (hold := fleet.hold_of(each.uid)) and hold.hold is Hold.CLEARING]
        if len(holds) == len(unit):  # only room that comes sooner is of use
            rules = rules.quick
            if all(will_be_met(fleet, each, hold, rules) for each, hold in zip(unit, holds, strict=True)):
                return None
        plan = None
        if len(unit) > 1:
            plan = yield from self._for_group(fleet, unit, rules)
        elif pod.applicant.least_mib <= max(table.sizes.values):
            changed = (table.changed_at > miss.generation) & nodes_for(fleet, pod)
            if room := (yield from cheapest_room(fleet, pod, rules, table.names(changed))):
                plan = _taking(fleet, [(pod, room)], rules.now)
        if plan is None:
            self._misses[likeness] = today
        return plan

    def _for_group(self, fleet: Snapshot, unit: Unit, rules: EvictionRules) -> Steps[Plan | None]:
        """Members take free room first, then GPUs that can be borrowed, and only then victims' room."""
        trial, evicted = self._borrowing.snapshot(fleet), set(rules.evicted)
        rules, victims = replace(rules, evicted=evicted), list[Claim]()
        for pod in unit:
            for hold in trial.own(pod.uid):
                trial.remove(hold)
        nodes, rooms, needs_help = list[str](), list[tuple[PendingPod, Room]](), False
        for pod in hardest_first(trial, unit):
            offered = nodes_for(trial, pod, nodes)
            if found := trial.place(pod, offered):
                room = Room(found)
            elif taken := (yield from cheapest_room(trial, pod, rules, trial.table.names(offered), victims)):
                room, needs_help = taken, True
                victims += room.victims
                evicted.update(victim.uid for victim in room.victims)
                for other in room.displaced:
                    trial.remove(other)
                trial.add(trial.hold_for(pod, room.placement, Hold.CLEARING))
            else:
                return None
            nodes.append(room.placement.node)
            rooms.append((pod, room))
            yield
        return _taking(fleet, rooms, rules.now) if needs_help and not _overreaches(trial, rooms) else None


def _overreaches(after: Snapshot, rooms: Sequence[tuple[PendingPod, Room]]) -> bool:
    """Whether a member reclaims, although the whole group would exceed its team's guarantee."""
    for pod, room in rooms:
        team = after.policy.team_of(pod.ref.namespace, after.table.node(room.placement.node).traits.pool)
        pairs = zip(room.victims, room.prices, strict=True)
        reclaims = any(is_reclaim(price) and victim.priority >= pod.priority for victim, price in pairs)
        if reclaims and after.teams.standing(team) > 0:
            return True
    return False


def _urgent(placer: Placer, queue: Queue) -> list[PendingPod]:
    """The waiting pods that outrank some pod, or whose teams are short. All, if some slice is idle."""
    lowest, use = min(placer.priorities, default=math.inf), placer.teams
    short = {name for team in placer.policy.teams if use.standing(team) < 0 for name in team.namespaces}
    return [
        pod
        for pod, _ in queue.waiting()
        if pod.may_preempt and (placer.ledger.idle or pod.priority > lowest or pod.ref.namespace in short)
    ]


def _surpluses(fleet: Snapshot, pod: PendingPod) -> tuple[int, ...]:
    return tuple(
        -fleet.teams.mib(team, Counting.FIRM)
        if pod.ref.namespace in team.namespaces
        else max(fleet.teams.mib(team, Counting.RUNNING) - team.guaranteed_mib, 0)
        for team in fleet.policy.teams
        if team.guaranteed_mib
    )


def _next_ripening(fleet: Snapshot, urgent: Sequence[PendingPod], now: float) -> float:
    teams = (team for pod in urgent for team in fleet.policy.teams_of(pod.ref.namespace).values())
    if not any(fleet.teams.standing(team) < 0 for team in teams):
        return math.inf
    seconds = fleet.policy.queue.min_run_seconds
    times = (claim.started_at + seconds for node in fleet.table.nodes for claim in node.claims)
    return min((at for at in times if at > now), default=math.inf)


def _stale(unit: Unit, now: float) -> list[PendingPod]:
    oldest = now - FRESH_SECONDS - _FRESH_SECONDS_PER_MATE * (len(unit) - 1)
    return [pod for pod in unit if not (pod.wait and pod.wait.offer and pod.wait.since > oldest)]


def _taking(fleet: Snapshot, rooms: Sequence[tuple[PendingPod, Room]], now: float) -> Plan:
    plan, count = Plan(), sum(len(room.victims) for _, room in rooms)
    for pod, room in rooms:
        hold = fleet.hold_for(pod, room.placement, Hold.CLEARING, now + HOLD_SECONDS)
        # A GPU that has yet to be borrowed is left to the borrower.
        if not any(gpu.lendable and gpu.uuid in hold.gpus for gpu in fleet.table.node(hold.node).gpus):
            plan.holds.append(hold)
        plan.ended_holds += (other.uid for other in room.displaced)
        plan.evictions += _farewells(fleet, pod, room)
        if count:
            whose = "of other teams" if any(map(is_reclaim, room.prices)) else "of lower priority"
            whose = "with idle slices" if room.prices and all(map(is_idle, room.prices)) else whose
            news = f"Room on {hold.node} is held for this pod. Pods {whose} evicted: {len(room.victims)}."
            plan.notices.append(Notice(pod.ref, "Preempting", news))
    return plan


def _farewells(fleet: Snapshot, pod: PendingPod, room: Room) -> Iterator[Notice]:
    node = fleet.table.node(room.placement.node)
    team = fleet.policy.team_of(pod.ref.namespace, node.traits.pool)
    for victim, price in zip(room.victims, room.prices, strict=True):
        how = "Evicted with its group" if victim.workload.group else "Evicted"
        if is_idle(price):
            yield idle.farewell(victim, node.name)
        elif is_reclaim(price):
            why = f"for the team {team.name}, which has less than its guarantee. This pod ran in surplus room"
            yield Notice(victim.ref, "Reclaimed", f"{how} to make room on {node.name} {why}.")
        else:
            why = f"for a pod of priority {pod.priority}"
            yield Notice(victim.ref, "Preempted", f"{how} to make room on {node.name} {why}.")
