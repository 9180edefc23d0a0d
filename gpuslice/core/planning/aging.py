"""Holds GPUs for pods that have waited long, so that a stream of smaller pods cannot starve them."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import structs

from gpuslice.core.placement.packing import Packing, least_charge
from gpuslice.core.placement.placer import Placement, Placer
from gpuslice.core.placement.table import Mask
from gpuslice.core.planning.earmarks import earmarks
from gpuslice.core.planning.groups import Unit, hardest_first, nodes_for, units
from gpuslice.core.planning.hold_order import SoonDue, in_order_for_holds
from gpuslice.core.planning.holds import ABOUT_NEIGHBOURS, a_hold_could_cure, aged_hold
from gpuslice.core.planning.outlook import Clearing, Outlook, Outlooks, clearing, is_awaited
from gpuslice.core.planning.plan import Notice, Plan, Steps
from gpuslice.core.planning.snapshot import Snapshot
from gpuslice.core.state.claim import Claim, Hold
from gpuslice.core.state.node import Gpu, Node
from gpuslice.core.state.queue import PendingPod, Queue

_NODES_COMPARED = 32  # those with the most free memory


class AgingPlanner:
    def __init__(self) -> None:
        self._outlooks = Outlooks()
        self._settled: object = None
        # The grounds on which each unit's holds were last kept, by its first pod's UID.
        self._sound: dict[str, object] = {}

    def plan(self, placer: Placer, queue: Queue, now: float) -> Steps[Plan]:
        settings = placer.policy.queue
        old = [pod for pod, _ in queue.waiting() if pod.created_at + settings.hold_after_seconds <= now]
        held = {uid: hold for uid, hold in placer.promised.items() if hold.hold is Hold.AGED}
        inputs = placer.policy, placer.table.generation, queue.revision, len(old)
        if inputs == self._settled or not (held or placer.earmarks or (old and settings.max_held_percent)):
            return Plan()
        self._settled = inputs
        outlook = yield from self._outlooks.of(Snapshot(placer))
        plan = Plan(earmarks=(yield from earmarks(outlook, queue, old if settings.max_held_percent else [])))
        soon_due = SoonDue(placer, queue, now - settings.hold_after_seconds, held.values())
        this_round = _Round(plan, outlook, soon_due, self._sound, now)
        self._sound = this_round.sound
        # Only a higher priority takes a hold from another pod, which would have to begin again.
        line = in_order_for_holds(placer, queue, old)
        for unit in units(placer, queue, sorted(line, key=lambda pod: (-pod.priority, pod.uid not in held))):
            holds = [held.pop(pod.uid) for pod in unit if pod.uid in held]
            if holds and this_round.keep_or_end(unit, holds):
                yield
            elif this_round.allowance.gpus_left:
                yield from this_round.seek_holds(unit)
        plan.ended_holds += held
        return plan


class _Round:
    """Fills in a plan, one unit after another. Each gets what those before it have left."""

    def __init__(
        self, plan: Plan, outlook: Outlook, soon_due: SoonDue, known: Mapping[str, object], now: float
    ) -> None:
        """`known` is what the last round found `sound`."""
        self._plan, self._outlook, self._soon_due = plan, outlook, soon_due
        self._known, self._now = known, now
        self._hopeless: set[object] = set()
        self.allowance = _Allowance(outlook.present)
        self.sound: dict[str, object] = {}

    def keep_or_end(self, unit: Unit, holds: Sequence[Claim]) -> bool:
        """Return whether the unit keeps its holds."""
        outlook, grounds = self._outlook, _grounds(self._outlook.present, unit, holds)
        is_known = grounds is not None and grounds == self._known.get(unit[0].uid)
        if not ((is_known or _will_be_met(outlook, unit, holds)) and self.allowance.take(holds)):
            for hold in holds:
                outlook.remove(hold)
                self._plan.ended_holds.append(hold.uid)
            return False
        if not is_known and (redated := _redated(outlook, holds, self._now)):
            self._plan.holds += redated
        else:
            self.sound[unit[0].uid] = grounds
        return True

    def seek_holds(self, unit: Unit) -> Steps[None]:
        outlook, allowance = self._outlook, self.allowance
        likeness = tuple((pod.applicant, pod.wait and pod.wait.offer) for pod in unit)
        if likeness in self._hopeless or not _could_use_a_hold(outlook, unit):
            return
        if allowance.gpus_left <= self._soon_due.saved_from(unit[0]):
            self._hopeless.add(likeness)
        elif holds := (yield from _holds_for(outlook, unit, allowance, self._now)):
            # An earlier leader refused these, so only kube-scheduler knows where they may run.
            if inherited := [pod for pod in unit if pod.wait and pod.wait.offer is None]:
                self._plan.wake += inherited
            else:
                self._plan.holds += holds
                self._plan.notices += map(_news, holds)
            self._soon_due.note_hold_for(unit[0])
        else:
            self._hopeless.add(likeness)
            yield from _save_up_for(outlook, unit, allowance, self._now)


class _Allowance:
    """How many more GPUs of each pool may be held."""

    def __init__(self, fleet: Placer) -> None:
        self._fleet, table, gpus = fleet, fleet.table, Counter[str]()
        for kind, nodes in zip(table.kinds.values, np.bincount(table.kind).tolist(), strict=False):
            gpus[kind.traits.pool] += nodes * len(kind.gpus)
        percent = fleet.policy.queue.max_held_percent
        self._left = Counter({pool: math.ceil(count * percent / 100) for pool, count in gpus.items()})
        self._held: set[str | None] = set()

    @property
    def is_in_use(self) -> bool:
        return bool(self._held)

    @property
    def gpus_left(self) -> int:
        return self._left.total()

    def may_fall_short_of(self, gpus: int) -> bool:
        return self.is_in_use and any(0 < left < gpus for left in self._left.values())

    def close_pools_of(self, holds: Iterable[Claim]) -> None:
        for hold in holds:
            self._left[self._fleet.table.node(hold.node).traits.pool] = 0

    def pools(self) -> Mask:
        """The nodes of the pools where more GPUs may be held."""
        table = self._fleet.table
        return np.array([self._left[kind.traits.pool] > 0 for kind in table.kinds.values]).take(table.kind)

    def allows(self, holds: Iterable[Claim]) -> bool:
        return self._new_by_pool(holds) <= self._left

    def take(self, holds: Sequence[Claim]) -> bool:
        if is_allowed := self.allows(holds):
            self._left -= self._new_by_pool(holds)
            self._held.update(uuid for hold in holds for uuid in hold.gpus)
        return is_allowed

    def _new_by_pool(self, holds: Iterable[Claim]) -> Counter[str]:
        node = self._fleet.table.node
        return Counter(
            {uuid: node(h.node).traits.pool for h in holds for uuid in h.gpus - self._held}.values()
        )


def _grounds(fleet: Placer, unit: Unit, holds: Sequence[Claim]) -> object:
    """All that decides whether the holds will be met, and when. Near a bound, that is the whole fleet."""
    if any(fleet.near_bounds(pod.applicant) for pod in unit):
        return None
    pods = [(pod.uid, pod.applicant, pod.resources, pod.wait and pod.wait.offer) for pod in unit]
    return fleet.policy, pods, holds, [fleet.table.node(hold.node) for hold in holds]


def _will_be_met(outlook: Outlook, unit: Unit, holds: Sequence[Claim]) -> bool:
    pairs = zip(unit, holds, strict=False)
    return len(holds) == len(unit) and all(
        _may_still_run_on(outlook.present, pod, hold.node) and outlook.refit(hold, pod.applicant)
        for pod, hold in pairs
    )


def _may_still_run_on(fleet: Placer, pod: PendingPod, name: str) -> bool:
    """kube-scheduler also stops offering a node while it is short of CPU or memory, and that will pass."""
    if not (pod.wait and pod.wait.offer) or fleet.table.is_offered(pod.wait.offer, name):
        return True
    return not fleet.table.node(name).free.covers(pod.resources)


def _could_use_a_hold(outlook: Outlook, unit: Unit) -> bool:
    refusals = [each for pod in unit if pod.wait for each in pod.wait.refusals]
    return a_hold_could_cure(refusals) and not any(outlook.present.own(pod.uid) for pod in unit)


def _holds_for(outlook: Outlook, unit: Unit, allowance: _Allowance, now: float) -> Steps[list[Claim]]:
    """For all of the unit, and added to the outlook, or for none."""
    trial, holds = outlook.fork() if len(unit) > 1 else outlook, list[Claim]()
    for pod in hardest_first(outlook, unit):
        yield
        nodes = _roomiest(
            trial, pod, nodes_for(trial, pod, [hold.node for hold in holds]) & allowance.pools()
        )
        if len(unit) == 1 and _order_is_enough(trial, pod, nodes):
            return []
        choices = []
        for node in nodes:
            choice = _soonest_on(trial, pod, node, now, allowance.is_in_use)
            if choice and allowance.allows([*holds, choice[1]]):
                choices.append(choice)
            yield
        if not choices:
            return []
        holds.append(_dated(trial, min(choices, key=lambda choice: choice[0])[1], now))
        if trial is not outlook:
            trial.add(holds[-1])
    allowance.take(holds)
    for hold in holds:
        outlook.add(hold)
    return holds


def _save_up_for(outlook: Outlook, unit: Unit, allowance: _Allowance, now: float) -> Steps[None]:
    """Holds end one at a time, so later pods would take each before there were enough for this unit."""
    if allowance.may_fall_short_of(sum(pod.applicant.request.gpu_count for pod in unit)):
        with_all_of_it = yield from _holds_for(outlook.fork(), unit, _Allowance(outlook.present), now)
        allowance.close_pools_of(with_all_of_it)


def _roomiest(outlook: Outlook, pod: PendingPod, offered: Mask) -> list[Node]:
    """As they are now: some of the nodes where the pod will fit."""
    if pod.applicant.least_mib > outlook.table.free_mib.max():
        return []
    table, columns = outlook.present.table, np.flatnonzero(outlook.find(pod.applicant, offered).fitting())
    by_room = columns[np.argsort(-table.free_mib[:, columns].max(axis=0), kind="stable")]
    return [table.nodes[column] for column in by_room[:_NODES_COMPARED].tolist()]


def _order_is_enough(outlook: Outlook, pod: PendingPod, nodes: Sequence[Node]) -> bool:
    """Whether any pod that ends there leaves room for this one. A backlog of those would use up the holds."""
    causes = {each.cause for each in pod.wait.refusals} if pod.wait else set()
    if pod.applicant.request.gpu_count > 1 or causes & ABOUT_NEIGHBOURS:
        return False
    for node in nodes:
        request, _ = outlook.case(node, pod.applicant)
        needs = {gpu.uuid: least_charge(request, gpu.usable_mib) for gpu in node.gpus}
        charges = (each for claim in node.claims if is_awaited(claim) for each in claim.charges)
        if any(each.mib < needs.get(each.gpu or "", 0) for each in charges):
            return False
    return True


class _Drawbacks(NamedTuple):
    """Why one of a backlog's few holds would do less good on a GPU, however soon it clears."""

    comes_anyway: bool = False  # one pod will leave the room, so the queue's order is enough
    evens_out_less: bool = False  # it has a pod of a team that is no further above its share


def _drawbacks(fleet: Placer, pod: PendingPod, node: Node, gpu: Gpu, wait: Clearing) -> _Drawbacks:
    def standing(namespace: str) -> float:
        return fleet.teams.standing(fleet.policy.team_of(namespace, node.traits.pool))

    if not wait.pods:
        return _Drawbacks()
    tenants = {claim.namespace for claim in node.claims if is_awaited(claim) and gpu.uuid in claim.gpus}
    return _Drawbacks(wait.pods == 1, min(map(standing, tenants)) <= standing(pod.ref.namespace))


def _soonest_on(
    outlook: Outlook, pod: PendingPod, node: Node, now: float, is_backlog: bool
) -> tuple[tuple[_Drawbacks, Clearing], Claim] | None:
    request, terms = outlook.case(node, pod.applicant)
    is_choosy, waits = is_backlog and request.gpu_count == 1 and not pod.group, {}
    for gpu in node.gpus:
        wait = clearing(node, gpu, least_charge(request, gpu.usable_mib) // request.gpu_count, now)
        drawbacks = _drawbacks(outlook.present, pod, node, gpu, wait) if is_choosy else _Drawbacks()
        waits[gpu.uuid] = drawbacks, wait
    gpus = sorted(outlook.table.node(node.name).gpus, key=lambda gpu: waits[gpu.uuid])
    if not (assignment := Packing(gpus, request, terms).run()):
        return None
    hold = aged_hold(outlook, pod, Placement(node.name, assignment), now)
    return max(waits[str(uuid)] for uuid in hold.gpus), hold


def _redated(outlook: Outlook, holds: Iterable[Claim], now: float) -> list[Claim]:
    return [new for hold in holds if (new := _dated(outlook, hold, now)) != hold]


def _dated(outlook: Outlook, hold: Claim, now: float) -> Claim:
    """With the time by which it will be met, if that is known."""
    node, mib = outlook.present.table.node(hold.node), {each.gpu: each.mib for each in hold.charges}
    waits = (clearing(node, gpu, mib[gpu.uuid], now, but=hold.uid) for gpu in node.gpus if gpu.uuid in mib)
    latest = max((each.at_the_latest for each in waits), default=0)
    return structs.replace(hold, met_by=latest if 0 < latest < math.inf else None)


def _news(hold: Claim) -> Notice:
    gpus = ", ".join(sorted(map(str, hold.gpus)))
    message = f"Room on {gpus} of {hold.node} is held for this pod until the pods there end."
    return Notice(hold.ref, "RoomHeld", message)
