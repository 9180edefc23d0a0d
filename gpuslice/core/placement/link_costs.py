"""What NVLink adds to the choice of a node, for all of a table's nodes at once."""

import functools
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from gpuslice.core.placement.scorer import Options
from gpuslice.core.placement.table import LEVELS, Floats, Indices, Mask, Table
from gpuslice.core.state.wiring import Wiring

# Costs are in GPUs, as the scorer's are.
_PER_IDLE_PEER = np.float32(2**-17)  # so little that it only breaks ties
_PER_UNLINKED_GPU = 40  # more than any gap is worth, even to pods that ask in MiB
_PER_UNLINKED_GPU_IF_SPREAD = 1  # less than to join a replica


def has_links(table: Table) -> bool:
    return any(kind.traits.wiring for kind in table.kinds.values)


def largest_linked(table: Table, gpus: Mask) -> Floats:
    """For each node, the most of these GPUs of which every two are linked. At least 1."""
    largest = np.ones(len(table.nodes), np.float32)
    for wiring, columns in _by_wiring(table):
        members = _matrices(wiring)[0] @ gpus[: len(wiring.counts), columns].astype(np.float32)
        largest[columns] = members.max(axis=0, initial=1)
    return largest


def with_links(options: Options, costs: tuple[Floats, Floats], *, spread: bool) -> tuple[Floats, Floats]:
    """Spare GPUs that have idle peers, if others cost the same. Prefer a node that has a linked set."""
    table, count, (gpu_costs, node_costs) = options.table, options.demand.gpu_count, costs
    idle, sparing = (table.level == LEVELS).astype(np.float32), gpu_costs.copy()
    for wiring, columns in _by_wiring(table):
        here = idle[: len(wiring.counts), columns]
        sparing[: len(here), columns] += _PER_IDLE_PEER * here * (_matrices(wiring)[1] @ here)
    extra = np.zeros(len(table.nodes), np.float32)
    np.subtract(options.cheapest(sparing), options.cheapest(gpu_costs), out=extra, where=options.nodes)
    if count > 1:
        unlinked = np.maximum(count - largest_linked(table, options.gpus), 0)
        extra += unlinked * (_PER_UNLINKED_GPU_IF_SPREAD if spread else _PER_UNLINKED_GPU)
    return sparing, node_costs + extra


def _by_wiring(table: Table) -> Iterator[tuple[Wiring, Indices]]:
    """Each wiring, with the columns of its nodes."""
    kinds = table.kinds.values
    has_it: dict[Wiring, Mask] = defaultdict(lambda: np.zeros(len(kinds), np.bool_))
    for code, kind in enumerate(kinds):
        if kind.traits.wiring:
            has_it[kind.traits.wiring][code] = True
    for wiring, by_kind in has_it.items():
        yield wiring, np.flatnonzero(by_kind.take(table.kind))


@functools.lru_cache(maxsize=256)
def _matrices(wiring: Wiring) -> tuple[Floats, Floats]:
    """Ones and zeros: the slots of each linked set, and the peers of each slot."""
    sets = [[slot in each for slot in range(len(wiring.counts))] for each in wiring.sets]
    return np.array(sets, np.float32), (np.array(wiring.counts) > 0).astype(np.float32)
