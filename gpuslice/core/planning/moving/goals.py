"""Plans moves for a goal: to let waiting pods run, to empty GPUs or nodes, or to clear one GPU."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from gpuslice.core.planning.moving.board import MOST_MOVES, Board
from gpuslice.core.planning.moving.moves import Move, Mover, Step
from gpuslice.core.planning.moving.pins import Pin
from gpuslice.core.planning.moving.search import Found, MoveSearch
from gpuslice.core.planning.plan import Steps
from gpuslice.core.state.claim import Claim
from gpuslice.core.state.node import Node

MOST_UNITS = 200  # from the head of the queue
_LARGEST_GROUP = 64
_MOST_OUSTED_BY_A_DRAIN = 3  # bystanders, for each attempt


@dataclass
class Moves:
    steps: list[Step] = field(default_factory=list)
    staying: list[tuple[Claim, Pin]] = field(default_factory=list)  # on the GPU that is to be cleared
    missed: list[str] = field(default_factory=list)  # the UIDs of waiting pods for which it found nothing
    is_cut_short: bool = False  # a further plan may find more


def for_waiting(
    board: Board,
    units: Iterable[Sequence[Mover]],
    most_moves: int,
    *,
    by_priority: bool = False,
    hurried: bool = False,
) -> Steps[Moves]:
    """In the queue's order, each unit gets the fewest moves that the units before it leave possible.

    With `by_priority`, no pod moves for one of lower priority. A `hurried` plan ends at its first miss after
    a step: a search in vain is slow, and the steps would go stale.
    """
    search, plan, hopeless = MoveSearch(board), Moves(), set[object]()
    for count, unit in enumerate(units):
        if count == MOST_UNITS or search.is_exhausted or len(search.moves) >= most_moves:
            plan.is_cut_short = True
            break
        likeness = tuple((m.pod.applicant, m.pod.resources, m.pod.priority, m.nodes.tobytes()) for m in unit)
        if likeness in hopeless:
            plan.missed += (mover.pod.uid for mover in unit)
            continue
        mark = board.mark()
        for hold in [hold for mover in unit for hold in board.own(mover.pod.uid)]:
            board.remove(hold)
        if by_priority:
            search.highest = min(mover.pod.priority for mover in unit)
        found = None
        if _could_ever_fit(board, unit):
            found = yield from search.house(unit, min(MOST_MOVES, most_moves - len(search.moves)))
        if found is None:
            board.undo(mark)
            hopeless.add(likeness)
            plan.missed += (mover.pod.uid for mover in unit)
            if hurried and plan.steps:
                plan.is_cut_short = True
                break
        elif len(found) > len(unit):
            plan.steps.append(_step(found))
        yield
    plan.is_cut_short |= search.is_exhausted
    return plan


def _could_ever_fit(board: Board, unit: Sequence[Mover]) -> bool:
    """This spares a long search for a pod that is too large, or on a fleet that is simply full."""
    table, least_mib = board.table, 0
    if len(unit) > _LARGEST_GROUP:
        return False
    most_free = table.free_mib + board.tenants.sum(axis=0)
    for mover in unit:
        needs, gpu_count = board.needs(mover.pod.applicant), mover.pod.applicant.request.gpu_count
        if not (mover.nodes & ((needs <= most_free).sum(axis=0) >= gpu_count)).any():
            return False
        least_mib += int(needs.min()) * gpu_count
    has_sizes = len(set(table.sizes.values[1:])) > 1  # then a portion can take less where it moves to
    return has_sizes or least_mib <= int(table.free_mib.sum())


def to_empty(board: Board, most_moves: int, *, whole_nodes: bool) -> Steps[Moves]:
    """Those with the fewest pods come first. Pods go only to GPUs, or nodes, that have slices already."""
    search, plan, targets = MoveSearch(board), Moves(), list[tuple[list[Claim], str, list[str]]]()
    for node in list(board.table.nodes):
        idle = []
        for uuids in _parts(node, whole_nodes):
            if not (tenants := _tenants(node, uuids)):
                idle += uuids
            elif all(claim.uid in board.movable for claim in tenants):
                targets.append((tenants, node.name, uuids))
        if idle:
            board.close(node.name, idle)
        yield
    board.settle()
    room_mib = board.table.free_mib.max()

    def rank(target: tuple[list[Claim], str, list[str]]) -> tuple[bool, int, int, str]:
        """A slice that is larger than any gap could move only as a portion of a smaller GPU."""
        sizes = [charge.mib for claim in target[0] for charge in claim.charges]
        return max(sizes) > room_mib, len(target[0]), sum(sizes), target[1]

    targets.sort(key=rank)
    for at, (_, name, uuids) in enumerate(targets):  # a pod that arrives keeps a GPU from being emptied
        slots = [slot for slot, gpu in enumerate(board.table.node(name).gpus) if gpu.uuid in uuids]
        board.reluctance[slots, board.table.column(name)] = len(targets) - at
    for before, name, uuids in targets:
        if search.is_exhausted or len(search.moves) + len(before) > most_moves:
            plan.is_cut_short = True
            break
        tenants = _tenants(board.table.node(name), uuids)
        if tenants and (found := (yield from _clear(search, tenants, 0, closing=uuids))):
            plan.steps.append(_step(found, _newly_empty(board, name, tenants)))
        yield
    return plan


def to_clear(board: Board, name: str, uuids: Collection[str]) -> Steps[Moves]:
    """All of the pods in one step if that can be done, and otherwise as many as can go."""
    search, plan = MoveSearch(board), Moves()
    search.keeps_apart = False
    board.close(name, uuids)
    board.settle()
    tenants = [claim for claim in _tenants(board.table.node(name), uuids) if claim.is_running]
    plan.staying = [(claim, board.pins[claim.uid]) for claim in tenants if claim.uid in board.pins]
    movable = sorted((c for c in tenants if c.uid in board.movable), key=lambda claim: -claim.mib)
    if len(movable) > 1 and (found := (yield from _clear(search, movable, _MOST_OUSTED_BY_A_DRAIN))):
        plan.steps.append(_step(found))
        return plan
    for claim in movable:
        if found := (yield from _clear(search, [claim], _MOST_OUSTED_BY_A_DRAIN)):
            plan.steps.append(_step(found))
        elif claim in board.table.node(name).claims:
            plan.staying.append((claim, _why_it_stays(search, claim)))
    return plan


def _why_it_stays(search: MoveSearch, claim: Claim) -> Pin:
    if (mover := search.board.mover(claim)) is None:
        return Pin.UNREADABLE
    if search.may_go([mover]):
        return Pin.NO_ROOM
    return Pin.ONE_BY_ONE if mover.pod.repels else Pin.BUDGET


def _clear(
    search: MoveSearch, tenants: Sequence[Claim], most_ousted: int, closing: Collection[str] = ()
) -> Steps[Found | None]:
    board, name = search.board, tenants[0].node
    present = {claim.uid for claim in board.table.node(name).claims} & board.movable
    movers = [mover for claim in tenants if claim.uid in present and (mover := board.mover(claim))]
    if len(movers) < len(tenants):
        return None
    mark = board.mark()
    board.take_off(tenants)
    if closing:
        board.close(name, closing)
    if (found := (yield from search.house(movers, most_ousted))) is None:
        board.undo(mark)
    return found


def _parts(node: Node, whole: bool) -> Iterator[list[str]]:
    uuids = [gpu.uuid for gpu in node.gpus]
    yield from [uuids] if whole else ([uuid] for uuid in uuids)


def _tenants(node: Node, uuids: Collection[str]) -> list[Claim]:
    return [claim for claim in node.claims if any(charge.gpu in uuids for charge in claim.charges)]


def _newly_empty(board: Board, name: str, gone: Sequence[Claim]) -> tuple[tuple[str, str], ...]:
    """A pod with several GPUs can leave more of them empty than was meant. Those stay empty too."""
    left = {uuid for claim in gone for uuid in claim.gpus}
    uuids = [gpu.uuid for gpu in board.table.node(name).gpus if gpu.uuid in left and not gpu.clients]
    board.close(name, uuids)
    return tuple((name, uuid) for uuid in uuids)


def _step(found: Found, emptied: tuple[tuple[str, str], ...] = ()) -> Step:
    moves = tuple(Move(mover.claim, hold) for mover, hold in found if mover.claim)
    return Step(moves, tuple(hold for mover, hold in found if not mover.claim), emptied)
