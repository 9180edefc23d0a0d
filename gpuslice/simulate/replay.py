"""Replays a workload through the extender's own ledger and placement, with kube-scheduler modelled.

Pods are offered one at a time. One that fits anywhere is placed; one that does not is dropped.
"""

import heapq
import math
import random
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from msgspec import structs

from gpuslice.core.placement.expected_waste import ExpectedWaste
from gpuslice.core.placement.placer import Placement, Placer
from gpuslice.core.placement.scorer import Demand, Options, Scorer
from gpuslice.core.placement.table import UNKNOWN_NODE, Mask
from gpuslice.core.policy.resolve import Applicant
from gpuslice.core.request.assignment import charges_of
from gpuslice.core.request.types import WHOLE, Ask, Portion, Request
from gpuslice.core.state.claim import Claim, Hold, State
from gpuslice.core.state.ledger import Ledger
from gpuslice.core.state.node import Node
from gpuslice.simulate.baselines import BestFit, Fgd
from gpuslice.simulate.workload import Job, Workload

DEFAULT = "gpuslice"
NO_SHARING = "no-sharing"

_NOTHING = Ask("", Portion(Fraction(0), "0"), Portion(Fraction(0), "0"))


def _demands(workload: Workload) -> Iterator[Demand]:
    for job in workload.jobs:
        asks, count = (job.request.asks, job.request.gpu_count) if job.request else ((_NOTHING,), 0)
        yield from (Demand.of(ask, count, job.resources, job.models) for ask in asks)


# Each is made from the workload that the arrivals are drawn from.
CHOOSERS: dict[str, Callable[[Workload], Scorer]] = {
    DEFAULT: lambda _: ExpectedWaste(),
    "fgd": lambda workload: Fgd(_demands(workload)),
    "best-fit": lambda _: BestFit(),
    NO_SHARING: lambda _: ExpectedWaste(),
}


class Step(NamedTuple):
    """The fleet just after a pod has come or gone. Amounts are in GPUs."""

    time: float
    job: Job
    placed: bool  # False for a departure too
    offered: float  # asked for by all the arrivals so far
    allocated: float  # asked for by the pods now placed
    in_use: int  # GPUs that hold anything
    unshared: int  # GPUs that the pods now placed would take without sharing


def replay(
    arrivals: Workload, chooser: Scorer, *, sharing: bool = True, chooser_places_all: bool = False
) -> list[Step]:
    """Pods with no GPU go where kube-scheduler would put them, unless `chooser_places_all`."""
    fleet = SimulatedFleet(arrivals.nodes, chooser, chooser_places_all)
    gpu_mib, gpu_count = arrivals.mean_gpu_mib, arrivals.gpu_count
    leaving: list[tuple[float, int, Job]] = []
    steps: list[Step] = []
    offered, allocated, unshared = 0.0, 0.0, 0

    def record(time: float, job: Job, sign: int) -> None:
        nonlocal allocated, unshared
        allocated += sign * job.gpus(gpu_mib)
        unshared += sign * job.whole_gpus
        steps.append(Step(time, job, sign > 0, offered, allocated, gpu_count - fleet.idle_gpus(), unshared))

    def leave_until(now: float) -> None:
        while leaving and leaving[0][0] <= now:
            time, number, job = heapq.heappop(leaving)
            fleet.remove(number)
            record(time, job, -1)

    for number, job in enumerate(arrivals.jobs):
        leave_until(job.arrives)
        offered += job.gpus(gpu_mib)
        placed = fleet.place(number, job, sharing=sharing) is not None
        record(job.arrives, job, placed)
        if placed and job.leaves < math.inf:
            heapq.heappush(leaving, (job.leaves, number, job))
    leave_until(math.inf)
    return steps


class SimulatedFleet:
    def __init__(self, nodes: Sequence[Node], chooser: Scorer, chooser_places_all: bool = False) -> None:
        self._ledger = Ledger()
        for node in nodes:
            self._ledger.set_node(node.name, node)
            self._ledger.set_lease(node.name, math.inf)
        self.placer = Placer(self._ledger, chooser)
        self.placer.catch_up(0)
        self._table = table = self.placer.table
        self._chooser_places_all = chooser_places_all
        self._allocatable = np.maximum([table.cpu_milli, table.memory_mib], 1)
        self._selected: dict[frozenset[str] | None, Mask] = {}
        self._ties = random.Random(0)

    def idle_gpus(self) -> int:
        self.placer.catch_up(0)
        return int(self._table.idle_gpus.sum())

    def remove(self, number: int) -> None:
        self._ledger.drop(str(number))

    def offered(self, job: Job) -> Mask:
        """The nodes that pass kube-scheduler's checks, which cannot see what holds take."""
        table, wants = self._table, job.resources
        offered = table.covers(wants)
        holds = [hold for hold in self._ledger.promised.values() if hold.hold is not Hold.AGED]
        for name in {hold.node for hold in holds}:
            free = sum((hold.resources for hold in holds if hold.node == name), table.node(name).free)
            offered[table.column(name)] = free.covers(wants)
        return self._select(job.models) & offered

    def place(self, number: int, job: Job, *, sharing: bool = True) -> Placement | None:
        self.placer.catch_up(0)
        table, wants, offered = self._table, job.resources, self.offered(job)
        if not offered.any():
            return None  # kube-scheduler would not call the extender
        best: Placement | None
        if job.request is None:
            column = (
                self._by_chooser(job, offered) if self._chooser_places_all else self._by_scores(job, offered)
            )
            best = Placement(table.nodes[column].name, ())
        else:
            request = job.request
            if not sharing:
                offered &= table.largest_mib >= max(
                    a.size if isinstance(a.size, int) else 0 for a in request.asks
                )
                request = _unshared(request)
            search = self.placer.find(Applicant(request), offered)
            search.observe(wants, selective=job.models is not None)
            best = search.best(wants)
        if best:
            self._ledger.put(Claim(str(number), best.node, State.BOUND, charges_of(best.assignment), wants))
        return best

    def _select(self, models: frozenset[str] | None) -> Mask:
        if models not in self._selected:
            self._selected[models] = np.array(
                [models is None or node.model in models for node in self._table.nodes]
            )
            self._selected[models][UNKNOWN_NODE] = False
        return self._selected[models]

    def _by_chooser(self, job: Job, offered: Mask) -> int:
        demand = Demand.of(_NOTHING, 0, job.resources, None)
        options = Options(self._table, demand, np.int32(0), np.ones_like(self._table.mode, np.bool_), offered)
        _, costs = self.placer.scorer.rank(options)
        return int(np.where(offered, costs, np.inf).argmin())

    def _by_scores(self, job: Job, offered: Mask) -> int:
        """kube-scheduler's defaults: least allocated plus balanced allocation, with ties broken at random."""
        wants = np.array([[job.resources.cpu_milli], [job.resources.memory_mib]])
        free = (np.array([self._table.cpu_milli, self._table.memory_mib]) - wants) / self._allocatable
        scores = np.floor(100 * free).sum(axis=0) // 2 + np.floor(100 * (1 - abs(free[0] - free[1]) / 2))
        return int(self._ties.choice(np.flatnonzero(offered & (scores == scores[offered].max())).tolist()))


def _unshared(request: Request) -> Request:
    asks = tuple(structs.replace(ask, size=WHOLE, limit=WHOLE) for ask in request.asks)
    return structs.replace(request, asks=asks)
