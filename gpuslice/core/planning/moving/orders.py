"""An *order* is one step of a plan, as it is handed to the extender and as the extender reports on it."""

from collections.abc import Iterator
from enum import StrEnum

from msgspec import Struct, structs

from gpuslice.core.placement.placer import Placement, Placer
from gpuslice.core.planning.eviction_rules import EvictionRules
from gpuslice.core.planning.groups import nodes_for
from gpuslice.core.planning.moving.moves import Mobility, Mover, Step, pin_of
from gpuslice.core.planning.moving.pins import Pin
from gpuslice.core.planning.snapshot import Snapshot
from gpuslice.core.request.refusal import Refusal
from gpuslice.core.state.claim import Claim, Hold, PodRef
from gpuslice.core.state.queue import Queue

FOR_A_WAITING_POD = "to make room for a waiting pod"  # whose name may be another tenant's business
SECONDS_TO_BEGIN = 30  # an order that nobody took up must not evict anything hours later
_SECONDS_TO_ARRIVE = 90  # for each pod, once the last of those that are leaving may have ended


class Stage(StrEnum):
    ASKED = "asked"
    MOVING = "moving"
    DONE = "done"
    FAILED = "failed"


class Part(Struct, rename="camel", omit_defaults=True):
    """One pod, and where it or its replacement is to go."""

    pod: PodRef
    node: str
    gpus: tuple[str, ...]
    waits: bool = False  # it is the pod that gets the room, and is not evicted
    # The extender writes the rest.
    hold: Claim | None = None  # while there is one
    evicted: bool = False
    arrived: Claim | None = None


class Order(Struct, rename="camel", omit_defaults=True):
    asked_at: float
    purpose: str  # it ends the sentence "Evicted ..."
    parts: list[Part] = []
    borrow: dict[str, int] = {}
    stage: Stage = Stage.ASKED
    problem: str = ""
    until: float = 0  # when its holds end or, once it has ended, when it is forgotten

    @property
    def has_ended(self) -> bool:
        return self.stage in (Stage.DONE, Stage.FAILED)


class CannotMove(Exception):
    """The fleet has changed since the plan was made. Nothing has been done."""


def order_for(step: Step, purpose: str, now: float) -> Order:
    def part(pod: PodRef, hold: Claim, *, waits: bool) -> Part:
        return Part(pod, hold.node, tuple(str(charge.gpu) for charge in hold.charges), waits)

    parts = [part(move.claim.ref, move.hold, waits=False) for move in step.moves]
    parts += (part(hold.ref, hold, waits=True) for hold in step.holds)
    return Order(now, purpose, parts, dict(step.borrow))


def holds_for(
    order: Order, placer: Placer, queue: Queue, rules: EvictionRules, mobility: Mobility
) -> list[Claim]:
    """One for each part. The plan is not trusted: every rule is checked again, on the fleet as it is now."""
    if len({part.pod.uid for part in order.parts}) < len(order.parts):
        raise CannotMove("it names a pod twice")
    fleet, leaving = Snapshot(placer), rules.quick.leaving_anywhere(placer.ledger)
    movers = list(_movers(order, fleet, queue, rules, mobility))
    going = [mover.claim for mover in movers if mover.claim]
    if rules.budgets and (overdrawn := rules.budgets.overdrawn_by(going)):
        raise CannotMove(f"the disruption budget of {overdrawn[0].ref} does not allow so many evictions")
    for claim in (*leaving, *going, *(hold for mover in movers for hold in fleet.own(mover.pod.uid))):
        fleet.remove(claim)
    nodes = {part.node for part in order.parts}
    awaited = [*going, *(claim for claim in leaving if claim.node in nodes)]
    until = rules.now + max([0, *map(rules.seconds_to_end, awaited)]) + _SECONDS_TO_ARRIVE
    holds = []
    for part, mover in reversed(list(zip(order.parts, movers, strict=True))):  # as they were planned
        holds.append(fleet.hold_for(mover.pod, _placement(fleet, part, mover), Hold.MOVE, until))
        fleet.add(holds[-1])
    return holds[::-1]


def _movers(
    order: Order, fleet: Snapshot, queue: Queue, rules: EvictionRules, mobility: Mobility
) -> Iterator[Mover]:
    for part in order.parts:
        if part.waits:
            if not (pod := queue.get(part.pod.uid)) or not pod.wait or fleet.is_served(pod.uid):
                raise CannotMove(f"{part.pod} no longer waits for room")
            yield Mover(pod, nodes_for(fleet, pod))
            continue
        claim = fleet.ledger.claim(part.pod.uid)
        if not (claim and claim.ref == part.pod and claim.is_running) or claim.uid in rules.evicted:
            raise CannotMove(f"{part.pod} is gone, or is being deleted")
        pin = pin_of(fleet, claim, rules, mobility)
        if pin or not (mover := mobility.mover(fleet, claim)):
            raise CannotMove(f"{part.pod} may not move, because {pin or Pin.UNREADABLE}")
        yield mover


def _placement(fleet: Snapshot, part: Part, mover: Mover) -> Placement:
    node = fleet.table.node(part.node)
    if not (node.name and mover.nodes[fleet.table.column(part.node)]):
        raise CannotMove(f"{part.pod} may not run on {part.node}")
    if not node.free.covers(mover.pod.resources):
        raise CannotMove(f"{part.node} has too little CPU or main memory free for {part.pod}")
    chosen = structs.replace(node, gpus=tuple(gpu for gpu in node.gpus if gpu.uuid in part.gpus))
    if isinstance(outcome := fleet.fit(chosen, mover.pod.applicant), Refusal):
        raise CannotMove(f"{part.pod} does not fit on {part.node}, where {outcome.fact}")
    return Placement(node.name, outcome)
