"""Finds room that a pod may take now, with no eviction, although some of it may be held for another.

A pod may pass a hold of lower priority, unless that is an aged one within another team's guarantee. It may
pass an aged hold that cannot be met before its own deadline, and run beside one in memory that the waiting
pod will not need. Beside another team's hold, it must not delay that pod either. Held room that has already
come free is only for a higher priority.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import structs

from gpuslice.core.placement.fit import screen
from gpuslice.core.placement.packing import Packing
from gpuslice.core.placement.placer import Placement, Placer
from gpuslice.core.placement.table import Mask
from gpuslice.core.planning.glance import Glance
from gpuslice.core.planning.outlook import is_awaited
from gpuslice.core.request.refusal import Cause
from gpuslice.core.state.claim import Claim, Hold, State
from gpuslice.core.state.node import Gpu, Node, claimed
from gpuslice.core.state.queue import PendingPod

_NODES_TRIED = 32  # of those with holds


class FreeRoom(NamedTuple):
    placement: Placement
    displaced: tuple[Claim, ...] = ()  # turns of pods behind it, which must find other room


def free_room(placer: Placer, pod: PendingPod, offered: Mask, now: float) -> FreeRoom | None:
    best = placer.find(pod.applicant, offered, placer.own(pod.uid)).best(pod.resources)
    return FreeRoom(best) if best else past_holds(placer, pod, offered, now)


def past_holds(placer: Placer, pod: PendingPod, offered: Mask, now: float) -> FreeRoom | None:
    """For a pod that fits nowhere as the ledger stands."""
    is_bounded = bool(placer.near_bounds(pod.applicant))
    there = _worth_passing(placer, pod, offered)
    # A hold on any node may be what takes the pod's bound.
    holds = [claim for claim in placer.promised.values() if claim.hold] if is_bounded else there
    passed = [hold for hold in holds if hold.uid == pod.uid or _may_pass(placer, pod, hold, now)]
    found, uids = None, {hold.uid for hold in passed}
    if is_bounded and uids - {pod.uid}:
        found = placer.find(pod.applicant, offered, passed).best(pod.resources)
    yielding = [hold for hold in there if hold.uid in uids or hold.hold is Hold.AGED]
    if not (found := found or next(_placements(placer, pod, yielding, passed), None)):
        return None
    gpus = {uuid for slices in found.assignment for uuid in slices.gpus}
    team = placer.policy.team_of(pod.ref.namespace, placer.table.node(found.node).traits.pool)

    def is_displaced(hold: Claim) -> bool:
        shares_a_bound = hold.namespace == pod.ref.namespace or (team.max and placer.team_of(hold) is team)
        return bool(hold.gpus & gpus or (is_bounded and shares_a_bound))

    turns = (hold for hold in passed if hold.hold is Hold.TURN and hold.uid != pod.uid)
    return FreeRoom(found, tuple(filter(is_displaced, turns)))


def held_from(placer: Placer, pod: PendingPod, offered: Mask) -> list[str]:
    """Some of the nodes where the pod would fit, were it not for an aged hold."""
    aged = [hold for hold in _worth_passing(placer, pod, offered) if hold.hold is Hold.AGED]
    return [found.node for found in _placements(placer, pod, aged, aged)]


def _holds_on(placer: Placer, nodes: Mask) -> list[Claim]:
    """Every refused pod asks, so this reads the nodes or the promised claims, whichever are fewer."""
    table = placer.table
    if np.count_nonzero(nodes) < len(placer.promised):
        columns = np.flatnonzero(nodes).tolist()
        return [claim for column in columns for claim in table.nodes[column].claims if claim.hold]
    holds = [claim for claim in placer.promised.values() if claim.hold]
    is_there = nodes[table.columns([hold.node for hold in holds])].tolist()
    return list(itertools.compress(holds, is_there))


def _worth_passing(placer: Placer, pod: PendingPod, offered: Mask) -> list[Claim]:
    """The holds on the nodes that might have room for the pod without them."""
    table = placer.table
    held = offered & (table.unheld_mib > table.free_mib).any(axis=0)
    return _holds_on(placer, Glance(table, held).suited(pod.need)) if held.any() else []


def _may_pass(placer: Placer, pod: PendingPod, hold: Claim, now: float) -> bool:
    if hold.hold is Hold.TURN:  # a group's turn is for all of its members or none
        return hold.priority < pod.priority and not hold.workload.group
    if hold.hold is not Hold.AGED:
        return False
    if hold.priority < pod.priority and not placer.is_owed(hold, by=pod.ref.namespace):
        return True
    seconds = hold.met_by and _longest_stay(placer, pod)
    return bool(hold.met_by and seconds and now + seconds <= hold.met_by) and not _is_met(placer, hold)


def _is_met(placer: Placer, hold: Claim) -> bool:
    """Pods may end well before their deadlines."""
    return all(gpu.free_mib >= 0 for gpu in placer.table.node(hold.node).gpus if gpu.uuid in hold.gpus)


def _longest_stay(placer: Placer, pod: PendingPod) -> int | None:
    chosen = pod.applicant.service_class(placer.policy)
    deadlines = pod.workload.run_seconds, chosen.max_run_seconds if chosen else None
    deadline = min(filter(None, deadlines), default=None)
    return deadline and deadline + pod.grace_seconds


def _placements(
    placer: Placer, pod: PendingPod, holds: Sequence[Claim], passed: Sequence[Claim]
) -> Iterator[Placement]:
    if not (names := list(dict.fromkeys(hold.node for hold in holds))):
        return
    bounds, uids = placer.near_bounds(pod.applicant, passed), {hold.uid for hold in passed}
    for node in map(placer.table.node, names[:_NODES_TRIED]):
        case = pod.applicant.case(placer.policy, node.traits.pool, node.model, bounds)
        claims = tuple(claim for claim in node.claims if claim.uid not in uids)
        gpus = _beside_aged_holds(node.empty_gpus, claims, _held_by_others(placer, pod, node, claims))
        if not screen(node.traits, *case) and (assignment := Packing(gpus, *case).run()):
            yield Placement(node.name, assignment)


def _held_by_others(
    placer: Placer, pod: PendingPod, node: Node, claims: Iterable[Claim]
) -> frozenset[str | None]:
    """The GPUs on which another team has an aged hold."""
    team = placer.policy.team_of(pod.ref.namespace, node.traits.pool)
    theirs = (claim for claim in claims if claim.hold is Hold.AGED and placer.team_of(claim) is not team)
    return frozenset(uuid for hold in theirs for uuid in hold.gpus)


@functools.lru_cache(maxsize=256)  # every waiting pod asks
def _beside_aged_holds(
    empty: tuple[Gpu, ...], claims: tuple[Claim, ...], not_to_delay: frozenset[str | None]
) -> tuple[Gpu, ...]:
    """What is free both now and once the holds are met. A pod that came after a hold is not waited for."""
    now = claimed(empty, [claim for claim in claims if claim.hold is not Hold.AGED])
    if not (aged := [claim for claim in claims if claim.hold is Hold.AGED]):
        return now
    since, held = min(hold.started_at for hold in aged), {uuid for hold in aged for uuid in hold.gpus}
    staying = [c for c in claims if c.state is not State.BOUND or not c.may_end or c.started_at >= since]

    def beside(gpu: Gpu, later: Gpu, booked: Gpu) -> Gpu:
        if gpu.uuid not in held:
            return gpu
        gpu, short_mib = _tighter(gpu, later), -booked.free_mib
        if short_mib <= 0:  # the waiting pods only have to come
            return structs.replace(gpu, free_mib=booked.free_mib)
        return _without_delay(gpu, claims, short_mib) if gpu.uuid in not_to_delay else gpu

    return tuple(map(beside, now, claimed(empty, staying), claimed(empty, claims)))


def _without_delay(gpu: Gpu, claims: Iterable[Claim], short_mib: int) -> Gpu:
    """With only the memory that will be left over when its holds are met, whichever pods end first."""
    if gpu.free_mib <= 0:  # a pod that was bound by hand can claim any size, and the bits would fill memory
        return gpu
    sums = 1  # bit N is set if some of the pods would free N MiB between them
    for claim in filter(is_awaited, claims):
        sums |= sums << sum(each.mib for each in claim.charges if each.gpu == gpu.uuid)
    enough = sums >> short_mib
    spare_mib = max((enough & -enough).bit_length() - 1, 0)  # its lowest bit
    return structs.replace(gpu, free_mib=min(gpu.free_mib, spare_mib))


def _tighter(now: Gpu, later: Gpu) -> Gpu:
    return structs.replace(
        later,
        closed=now.closed
        or later.closed
        or (None if now.mode in (None, later.mode) else Cause.CHANGING_MODE),
        free_mib=min(now.free_mib, later.free_mib),
        clients=max(now.clients, later.clients),
        max_clients=min(now.max_clients, later.max_clients),
        ceilings=max(now.ceilings, later.ceilings),
        namespace=later.namespace if not now.clients or now.namespace == later.namespace else None,
    )
