"""Puts holds in the ledger, keeps them while they are of use, and finds again those of an earlier leader."""

import functools
from collections.abc import Collection, Iterable, Iterator

from msgspec import structs

from gpuslice.core.placement.packing import Packing
from gpuslice.core.placement.placer import Placement, Placer
from gpuslice.core.planning.eviction_rules import EvictionRules
from gpuslice.core.planning.groups import has_its_turn, unit_of
from gpuslice.core.planning.plan import Plan, Steps
from gpuslice.core.planning.snapshot import Snapshot
from gpuslice.core.planning.victims import NO_VICTIMS, VictimSearch
from gpuslice.core.request.refusal import Cause, Refusal
from gpuslice.core.state.claim import Claim, Hold, Resources, State
from gpuslice.core.state.queue import AT_ONCE, PendingPod, Queue

HOLD_SECONDS = 15  # for a pod to come once its room is free; kube-scheduler backs off for 10 at most
ABOUT_NEIGHBOURS = {
    *(Cause.MODE_CLASH, Cause.CHANGING_MODE, Cause.OTHER_NAMESPACE, Cause.CLIENT_CAP),
    *(Cause.NEIGHBOURS, Cause.NOT_LINKED, Cause.NO_COMPUTE),
}
_CURED_BY_A_HOLD = {Cause.NO_ROOM, Cause.GROUP_NO_ROOM, Cause.HELD, Cause.PREEMPTING, *ABOUT_NEIGHBOURS}


def change_holds(placer: Placer, queue: Queue, plan: Plan) -> None:
    if plan.earmarks is not None and plan.earmarks != placer.earmarks:
        placer.earmarks = plan.earmarks
        for waiting, _ in queue.waiting():
            if placer.policy.is_bounded(waiting.ref.namespace):
                queue.recheck(waiting)
    for uid in plan.ended_holds:
        placer.ledger.drop(uid, only=State.NOMINATED)
        if pod := queue.get(uid):
            queue.recheck(pod)
    for hold in plan.holds:
        if pod := queue.get(hold.uid):  # it may have gone while the plan was made
            is_new = placer.hold_of(pod.uid) is None or placer.promised[pod.uid].charges != hold.charges
            placer.ledger.put(hold)
            if hold.hold is Hold.TURN and pod.wait:
                pod.wait.retry_at = AT_ONCE
            elif is_new:
                queue.recheck(pod)  # its room may be free already


def a_hold_could_cure(refusals: Collection[Refusal]) -> bool:
    """There are none if it was an earlier leader that refused the pod."""
    return not refusals or any(each.cause in _CURED_BY_A_HOLD for each in refusals)


def aged_hold(placer: Placer, pod: PendingPod, where: Placement, since: float) -> Claim:
    """It takes no CPU or memory, since it would count beside that of the pods which it waits for."""
    return structs.replace(
        placer.hold_for(pod, where, Hold.AGED), resources=Resources(), started_at=int(since)
    )


def handed_on(placer: Placer, queue: Queue, pod: PendingPod, turn: Claim, now: float) -> list[Claim]:
    """An aged hold that its pod has no more use for goes to a like pod, or small ones would refill it."""
    hold = placer.hold_of(pod.uid)
    if hold is None or hold.hold is not Hold.AGED or hold.gpus & turn.gpus:
        return []
    born_by, asks = now - placer.policy.queue.hold_after_seconds, (pod.applicant.request, pod.ref.namespace)
    if _another_team_comes_first(placer, queue, hold, born_by):
        return []
    for heir, wait in queue.waiting():
        is_due = heir.created_at <= born_by and not heir.group and heir.uid not in placer.promised
        is_alike = is_due and (heir.applicant.request, heir.ref.namespace) == asks
        if is_alike and placer.table.is_offered(wait.offer, hold.node):
            _, name, uid = heir.ref
            return [structs.replace(hold, uid=uid, name=name, priority=heir.priority, workload=heir.workload)]
    return []


def _another_team_comes_first(placer: Placer, queue: Queue, hold: Claim, born_by: float) -> bool:
    """Whether a team that is further below its share lacks a hold. Holds are few, so this one must end."""
    policy, pool = placer.policy, placer.table.node(hold.node).traits.pool
    if not policy.teams:
        return False
    standing = functools.cache(lambda namespace: placer.teams.standing(policy.team_of(namespace, pool)))
    rivals = {
        (wait.offer, wait.refusals)
        for pod, wait in queue.waiting()
        if pod.created_at <= born_by and pod.priority >= hold.priority and pod.uid not in placer.promised
        if standing(pod.ref.namespace) < standing(hold.namespace)
    }
    return any(
        a_hold_could_cure(refusals) and placer.table.is_offered(offer, hold.node)
        for offer, refusals in rivals
    )


def recorded_holds(placer: Placer, queue: Queue, now: float) -> Iterator[Claim]:
    """As the pods' statuses have them. The planners soon end any that has become useless."""
    for pod in queue:
        if record := pod.recorded_hold:
            node = placer.table.node(record.node)
            gpus = [gpu for gpu in node.empty_gpus if gpu.uuid in record.gpus]
            assignment = Packing(gpus, *pod.applicant.case(placer.policy, node.traits.pool, node.model)).run()
            if assignment and record.kind is Hold.AGED:
                yield aged_hold(placer, pod, Placement(node.name, assignment), record.since)
            elif assignment:
                yield placer.hold_for(
                    pod, Placement(node.name, assignment), Hold.CLEARING, now + HOLD_SECONDS
                )


def useless_holds(placer: Placer, queue: Queue, checked_at: int) -> Iterator[str]:
    """Those of pods that have lost their place, and turns that cannot be taken."""
    changed = set(placer.table.names(placer.table.changed_at > checked_at)) if placer.promised else ()
    whole = {}
    for hold in placer.promised.values():
        if hold.hold not in (Hold.TURN, Hold.AGED):
            continue
        pod = queue.get(hold.uid)
        if pod is None or pod.wait is None or not placer.table.node(hold.node).name:
            yield hold.uid
        elif hold.hold is Hold.TURN:
            if pod.group and pod.group not in whole:
                whole[pod.group] = has_its_turn(placer, unit_of(placer, queue, pod))
            if (pod.group and not whole[pod.group]) or (
                hold.node in changed and not placer.refit(hold, pod.applicant)
            ):
                yield hold.uid


def will_be_met(
    placer: Placer, pod: PendingPod, hold: Claim, rules: EvictionRules, going: Iterable[Claim] = ()
) -> bool:
    leaving = rules.leaving(placer.table.node(hold.node))
    if placer.policy.is_bounded(hold.namespace):
        leaving = rules.leaving_anywhere(placer.ledger)
    return placer.refit(hold, pod.applicant, [*leaving, *going]) is not None


def plan_holds(placer: Placer, queue: Queue, rules: EvictionRules) -> Steps[Plan]:
    """Keep a hold for as long as pods are leaving for it, be the evictions ours or kube-scheduler's."""
    plan = Plan()
    cleared_for = {uid for uid, hold in placer.promised.items() if hold.hold is Hold.CLEARING}
    if not (pods := [pod for pod in queue if pod.nominated_node or pod.ref.uid in cleared_for]):
        return plan
    fleet, until = Snapshot(placer), rules.now + HOLD_SECONDS
    kept, renewed = list[Claim](), set[object]()
    for pod in sorted(pods, key=lambda pod: -pod.priority):
        if hold := _clearing_hold(fleet, pod):
            if pod.nominated_node not in ("", hold.node) or not will_be_met(fleet, pod, hold, rules):
                fleet.remove(hold)
                plan.ended_holds.append(pod.uid)
            else:
                kept.append(hold)
                if pod.nominated_node or _is_clearing(fleet, pod, hold, rules):
                    renewed.add(pod.group or pod.uid)
        if pod.nominated_node and not fleet.is_served(pod.uid):
            search = VictimSearch(fleet, pod, rules)
            if room := (yield from search.on(fleet.table.node(pod.nominated_node), below=NO_VICTIMS)):
                for other in room.displaced:
                    fleet.remove(other)
                    plan.ended_holds.append(other.uid)
                fleet.add(hold := fleet.hold_for(pod, room.placement, Hold.CLEARING, until))
                plan.holds.append(hold)
        yield
    for hold in kept:  # unless it has become a turn meanwhile
        is_unchanged = placer.promised.get(hold.uid) is hold and hold.uid not in plan.ended_holds
        if is_unchanged and (hold.workload.group or hold.uid) in renewed:
            plan.holds.append(structs.replace(hold, until=until))
    return plan


def _clearing_hold(placer: Placer, pod: PendingPod) -> Claim | None:
    hold = placer.promised.get(pod.uid)
    return hold if hold and hold.hold is Hold.CLEARING else None


def _is_clearing(fleet: Snapshot, pod: PendingPod, hold: Claim, rules: EvictionRules) -> bool:
    if pod.wait is None or not fleet.table.is_offered(pod.wait.offer, hold.node):
        return False
    is_emptying = any(other.gpus & hold.gpus for other in rules.leaving(fleet.table.node(hold.node)))
    return is_emptying or not fleet.refit(hold, pod.applicant)  # its team's pods may be leaving other nodes
