"""The places that one pod could have, if a given number of pods made way for it."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import structs

from gpuslice.core.placement.packing import Packing, least_charge
from gpuslice.core.placement.placer import Placement
from gpuslice.core.placement.table import Ints
from gpuslice.core.planning.moving.board import NEVER, Board
from gpuslice.core.planning.moving.moves import Mover
from gpuslice.core.policy.resolve import Case
from gpuslice.core.state.claim import Claim
from gpuslice.core.state.node import Gpu, Node, claimed

_NODES_TRIED = 24
_SETS_TRIED = 64  # of one GPU's tenants, and of one node's GPUs
_GRADES = 3
_TOO_MANY = 1000


class Way(NamedTuple):
    placement: Placement
    ousted: tuple[Claim, ...] = ()


def ways(board: Board, mover: Mover, count: int, *, apart: bool, is_last: bool) -> Iterator[Way | None]:
    """Each ousts exactly `count` pods, and needs to oust them all. None stands for a node that was looked at.

    With `apart`, a replica that is spread does not join another. If it `is_last`, those that it ousts can
    oust nobody in their turn.
    """
    likely = _likeliest(board, mover, count, is_last) if count else [(n, 0) for n in _with_room(board, mover)]
    for node, largest_mib in likely:
        yield None
        request, terms = case = board.case(node, mover.pod.applicant)
        kin = terms.tenancy.replica_of if apart and mover.claim else None
        gpus = [gpu for gpu in _preferred(board, node, count) if not gpu.closed and kin not in gpu.replicas]
        if not count and len(request.asks) > 1 and (assignment := Packing(gpus, *case).run()):
            yield Way(Placement(node.name, assignment))  # its containers may need different GPUs
        movable = [c for c in node.claims if c.uid in board.movable and c.charges[0].mib <= largest_mib]
        options = {gpu.uuid: sets for gpu in gpus if (sets := _oustings(node, gpu, case, movable, count))}
        for uuids, ousted in _choices(options, request.gpu_count, count):
            free = sum((claim.resources for claim in ousted), node.free)
            if free.covers(mover.pod.resources) and (
                found := Packing(_without(node, uuids, ousted), *case).run()
            ):
                yield Way(Placement(node.name, found), ousted)


def _without(node: Node, uuids: Collection[str], ousted: Collection[Claim]) -> tuple[Gpu, ...]:
    """As `Node.without`, but only for some GPUs, which is several times as quick."""
    if not ousted:
        return tuple(gpu for gpu in node.gpus if gpu.uuid in uuids)
    gone = {claim.uid for claim in ousted}
    staying = [c for c in node.claims if c.uid not in gone and any(each.gpu in uuids for each in c.charges)]
    return claimed(tuple(gpu for gpu in node.empty_gpus if gpu.uuid in uuids), staying)


def _preferred(board: Board, node: Node, count: int) -> list[Gpu]:
    """The tightest first for a pod that ousts nobody, and otherwise the roomiest."""
    reluctance = board.reluctance[:, board.table.column(node.name)].tolist()
    pairs = zip(reluctance, node.gpus, strict=False)
    return [gpu for _, gpu in sorted(pairs, key=lambda p: (p[0], -p[1].free_mib if count else p[1].free_mib))]


def _with_room(board: Board, mover: Mover) -> list[Node]:
    """The tightest fit first."""
    table, pod = board.table, mover.pod
    left = table.free_mib - board.needs(pod.applicant)
    offered = mover.nodes & (left >= 0).any(axis=0) & table.covers(pod.resources)
    if np.count_nonzero(offered) > _NODES_TRIED:
        offered = board.find(pod.applicant, offered).fitting()
    columns = np.flatnonzero(offered)
    tightness = np.where(left >= 0, board.reluctance * NEVER + left, NEVER**2).min(axis=0)[columns]
    return [table.nodes[at] for at in columns[np.argsort(tightness, kind="stable")[:_NODES_TRIED]].tolist()]


def _likeliest(board: Board, mover: Mover, count: int, is_last: bool) -> list[tuple[Node, int]]:
    """Each with the largest slice to oust there. Of many nodes, those where small slices are enough."""
    table, gpu_count = board.table, mover.pod.applicant.request.gpu_count
    short = np.maximum(board.needs(mover.pod.applicant) - table.free_mib, 0)

    def is_enough(tenants: Ints) -> np.ndarray:
        freed, least = np.zeros_like(short), np.zeros_like(short)
        for sizes in tenants:
            least += (freed < short) & (sizes > 0)
            freed += sizes
        least[freed < short] = _TOO_MANY
        best = np.sort(least, axis=0)[:gpu_count] if gpu_count > 1 else least.min(axis=0, keepdims=True)
        return np.asarray(np.maximum(best[-1], best.sum(axis=0) / board.widest) <= count)

    columns = np.flatnonzero(mover.nodes & board.tenants[0].any(axis=0) & is_enough(board.tenants))
    if len(columns) <= _NODES_TRIED:
        return [(table.nodes[at], NEVER) for at in columns.tolist()]
    # A pod that is ousted should fit a gap, or else be easier to place than this one.
    gap_mib, own_mib = int(table.free_mib.max()), int(board.needs(mover.pod.applicant).min())
    limits = np.full(len(table.nodes), NEVER)
    for mib in [gap_mib] if is_last else np.linspace(max(gap_mib, own_mib), gap_mib, _GRADES):
        limits[is_enough(board.tenants * (board.tenants <= mib))] = mib
    columns = columns[limits[columns] < NEVER]
    columns = columns[np.lexsort((short.min(axis=0)[columns], limits[columns]))]
    return [(table.nodes[at], int(limits[at])) for at in columns[:_NODES_TRIED].tolist()]


def _oustings(
    node: Node, gpu: Gpu, case: Case, movable: Sequence[Claim], most: int
) -> list[frozenset[Claim]]:
    """The sets of tenants that would leave room on one GPU, and have no pod to spare. The smallest first."""
    request, terms = structs.replace(case[0], gpu_count=1, needs_nvlink=False), case[1]
    short_mib = least_charge(request, gpu.usable_mib) - gpu.free_mib
    here = {claim: each.mib for claim in movable for each in claim.charges if each.gpu == gpu.uuid}
    if sum(here.values()) < short_mib:
        return []
    lacks_only_memory = Packing([structs.replace(gpu, free_mib=gpu.usable_mib)], request, terms).run()
    if lacks_only_memory and short_mib <= 0:
        return [frozenset()]
    tenants, found = sorted(here, key=here.__getitem__), list[frozenset[Claim]]()
    for size in range(1, min(most, len(tenants)) + 1):
        for ousted in _sets(tenants, size):
            if sum(here[claim] for claim in ousted) < short_mib or any(each < ousted for each in found):
                continue
            if lacks_only_memory or Packing(_without(node, [gpu.uuid], ousted), request, terms).run():
                found.append(ousted)
    return found


def _sets(by_size: Sequence[Claim], size: int) -> list[frozenset[Claim]]:
    """Of a crowd, some sets of the smallest pods, which move most easily, and some of the largest."""
    ends = (itertools.combinations(order, size) for order in (by_size, by_size[::-1]))
    return list(
        dict.fromkeys(frozenset(s) for sets in ends for s in itertools.islice(sets, _SETS_TRIED // 2))
    )


def _choices(
    options: dict[str, list[frozenset[Claim]]], gpu_count: int, count: int
) -> Iterator[tuple[tuple[str, ...], tuple[Claim, ...]]]:
    cheapest = sorted(options, key=lambda uuid: len(options[uuid][0]))
    choices = (
        (uuids, frozenset[Claim]().union(*sets))
        for uuids in itertools.combinations(cheapest, gpu_count)
        for sets in itertools.product(*map(options.__getitem__, uuids))
    )
    for uuids, ousted in itertools.islice(choices, _SETS_TRIED * gpu_count):
        if len(ousted) == count:
            yield uuids, tuple(sorted(ousted, key=lambda claim: claim.ref))
