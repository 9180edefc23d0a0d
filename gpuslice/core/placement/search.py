"""One request and its terms against many nodes: the table narrows, the scorer ranks, packing decides."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from gpuslice.core.placement.fit import why_not
from gpuslice.core.placement.link_costs import has_links, largest_linked, with_links
from gpuslice.core.placement.packing import Packing, largest_first, least_charge
from gpuslice.core.placement.rules import Met, may_use_each, rules_for
from gpuslice.core.placement.scorer import Demand, Options, Scorer
from gpuslice.core.placement.table import LEVELS, Floats, Mask, Table
from gpuslice.core.policy.terms import Terms
from gpuslice.core.request.assignment import Slices
from gpuslice.core.request.refusal import Refusal
from gpuslice.core.request.types import Ask, Request, Role
from gpuslice.core.state.claim import Resources
from gpuslice.core.state.node import Gpu

# Nodes must be packed one by one for a pod with several containers, and the search holds up all other calls.
TRIES_PER_POD = 1200
_CHEAPEST_TRIED = 3


class Placement(NamedTuple):
    node: str
    assignment: tuple[Slices, ...]


@dataclass
class Search:
    """One request against some nodes that pass its screen. It is valid until the ledger next changes."""

    table: Table
    scorer: Scorer
    offered: Mask
    request: Request
    terms: Terms
    tries: int = TRIES_PER_POD
    controller: str | None = None  # whose other pods it may have to keep away from

    @cached_property
    def _lead(self) -> Ask:
        return largest_first(self.request)[0]

    def models(self) -> frozenset[str] | None:
        """Of the GPUs on offer. kube-scheduler does not say why it left nodes out, so these must serve."""
        codes = np.unique(self.table.model[self.offered & (self.table.open_gpus > 0)])
        return frozenset(self.table.models.values[code] for code in codes) or None

    def cheapest(self, resources: Resources) -> tuple[float, Placement] | None:
        if not self._candidates.any():
            return None
        demand = Demand.of(self._lead, self.request.gpu_count, resources, None)
        options = Options(
            self.table, demand, self.table.resolve(self._lead.size), self._gpus, self._candidates
        )
        rank = self._spread if self.terms.spread else self.scorer.rank
        gpu_costs, node_costs = rank(options)
        if has_links(self.table):
            gpu_costs, node_costs = with_links(options, (gpu_costs, node_costs), spread=self.terms.spread)
        for column in self._worth_trying(node_costs):
            node = self.table.nodes[column]
            costs = gpu_costs[: len(node.gpus), column].tolist()
            preferred = [node.gpus[slot] for slot in sorted(range(len(costs)), key=costs.__getitem__)]
            brief = Packing(preferred, self.request, self.terms, self.tries // (2 * _CHEAPEST_TRIED))
            if assignment := brief.run() or (self.fitting[column] and self._packing(column).run()):
                return float(node_costs[column]), Placement(node.name, assignment)
        return None

    def _packing(self, column: int) -> Packing:
        return Packing(self.table.nodes[column].gpus, self.request, self.terms, self.tries)

    def _spread(self, options: Options) -> tuple[Floats, Floats]:
        """The fewest replicas of the pod, and then the most free memory."""
        replicas = self.table.replicas(self.controller)
        costs = ((2 * replicas + 1) * LEVELS - self.table.level).astype(np.float32) / np.float32(LEVELS)
        return costs, options.cheapest(costs)

    def _worth_trying(self, costs: Floats) -> Iterator[int]:
        left = np.where(self._candidates, costs, np.inf)
        for _ in range(min(_CHEAPEST_TRIED, int(np.count_nonzero(self._candidates)))):
            yield (column := int(left.argmin()))  # the first is nearly always the only one needed
            left[column] = np.inf
        if self.fitting.any():
            yield int(np.where(self.fitting, costs, np.inf).argmin())

    @cached_property
    def fitting(self) -> Mask:
        """The columns of the offered nodes that fit. The roomiest are tried first, in case tries run out."""
        if self._candidates_are_certain:
            return self._candidates
        fitting, tries = np.zeros_like(self._candidates), 0
        verdicts: dict[object, bool] = {}
        columns = np.flatnonzero(self._candidates)
        for column in columns[np.argsort(-self.table.free_mib.sum(axis=0)[columns], kind="stable")].tolist():
            packing = self._packing(column)
            if (state := packing.state()) not in verdicts:
                verdicts[state] = packing.run() is not None
                tries += packing.tries
            fitting[column] = verdicts[state]
            if (tries := tries + 1) >= self.tries:
                break
        return fitting

    def any_discouraged(self) -> bool:
        return bool((self.table.discouraged * self._candidates).any())

    def refusals(self) -> Iterator[tuple[Refusal, Mask]]:
        """Nodes that agree in kind, and in which rules their GPUs meet, share a reason. It is sought once."""
        table, refused = self.table, self.offered & ~self.fitting
        gpus = self._admitted & (table.size_code > 0)
        passed = self._enough(gpus).astype(np.int32)
        for rule in (rules := rules_for(self._lead, self.terms)):
            passed += self._enough(gpus := _both(gpus, rule.every(table, self._lead, self.terms)))
        groups = table.kind * (len(rules) + 2) + passed
        for group in np.flatnonzero(np.bincount(groups[refused])):
            members = refused & (groups == group)
            yield why_not(table.nodes[members.argmax()], self.request, self.terms), members

    def most_free(self) -> tuple[str, Gpu] | None:
        """Among the offered nodes, the open GPU with the most free memory."""
        free = self.table.free_mib * (self.offered & self._admitted)
        slot, column = np.unravel_index(free.argmax(), free.shape)
        node = self.table.nodes[column]
        return (node.name, node.gpus[slot]) if free[slot, column] else None

    @cached_property
    def _admitted(self) -> Met:
        return may_use_each(self.table, self.request, self.terms)

    @cached_property
    def _gpus(self) -> Mask:
        gpus = self._able(self._lead)
        if quota := self.terms.quota:
            most_mib = min(max(quota.left_mib, 0) // self.request.gpu_count, 2**30)
            gpus &= self.table.resolve(self._lead.size) <= most_mib
            gpus &= least_charge(self.request, 0) <= quota.left_mib
        return gpus

    @cached_property
    def _candidates(self) -> Mask:
        """The nodes that pass every quick test. No other node can fit the pod."""
        table = self.table
        candidates = self.offered & self._enough(self._gpus)
        if self.request.needs_nvlink:
            candidates &= largest_linked(table, self._gpus) >= self.request.gpu_count
        if len(self.request.asks) == 1:
            return candidates
        smallest, together = np.full_like(table.free_mib, np.iinfo(np.int32).max), 0
        for ask in largest_first(self.request):
            candidates &= self._enough(self._able(ask))
            if ask.role is Role.LASTING:
                # The largest few containers need a place each, even if all were the smallest of them.
                smallest, together = np.minimum(smallest, table.resolve(ask.size)), together + 1
                places = np.minimum(table.free_mib // smallest, together).sum(axis=0)
                candidates &= places >= together * self.request.gpu_count
        return candidates

    @cached_property
    def _candidates_are_certain(self) -> bool:
        if len(self.request.asks) > 1 or (self.terms.team_max and self.request.gpu_count > 1):
            return False
        if self.request.gpu_count == 1 or not self._lead.needs_one_size:
            return True
        return all(len({size for size, *_ in kind.gpus}) <= 1 for kind in self.table.kinds.values)

    def _able(self, ask: Ask) -> Mask:
        met = (rule.every(self.table, ask, self.terms) for rule in rules_for(ask, self.terms))
        return np.asarray(reduce(_both, met, self._admitted))

    def _enough(self, gpus: Mask) -> Mask:
        count = self.request.gpu_count
        return np.asarray(gpus.any(axis=0) if count == 1 else gpus.sum(axis=0, dtype=np.int8) >= count)


def _both(first: Met, second: Met) -> Met:
    return second if first is True else first if second is True else first & second
