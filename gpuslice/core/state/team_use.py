"""What each team is charged: its slices' requests, and the memory that they close to other teams."""

import copy
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from enum import Enum, auto
from typing import NamedTuple

from gpuslice.core.policy.resolve import Applicant
from gpuslice.core.policy.spec import Policy
from gpuslice.core.policy.teams import Team
from gpuslice.core.request.assignment import Charge
from gpuslice.core.request.types import ComputeMode
from gpuslice.core.state.claim import Claim, Hold
from gpuslice.core.state.node import Node


class Counting(Enum):
    RUNNING = auto()  # what a guarantee protects
    FIRM = auto()  # that, and what is ending or about to start: it decides the order, and who may reclaim
    ALL = auto()  # what a maximum bounds


_COUNTS: dict[Counting, Callable[[Claim], bool]] = {
    Counting.RUNNING: lambda claim: claim.is_running,
    Counting.FIRM: lambda claim: claim.hold is not Hold.AGED,
    Counting.ALL: lambda _: True,
}


class Earmark(NamedTuple):
    """A part of a team's maximum that is kept for a pod which has waited long."""

    mib: int
    spent_by: frozenset[Applicant]  # that pod, and those ahead of it


def share_of_gpu(mib: int, usable_mib: int, max_neighbours: int | None) -> int:
    """A slice that lets only N others onto its GPU counts as one of N + 1 equal parts, or more."""
    return mib if max_neighbours is None else max(mib, usable_mib // (max_neighbours + 1))


def charges(policy: Policy, node: Node, claims: Iterable[Claim]) -> Counter[str]:
    """In MiB by the team's name, if these were all the claims on the node."""
    usable, pool = {gpu.uuid: gpu.usable_mib for gpu in node.gpus}, node.traits.pool
    mixes_namespaces = policy.for_pool(pool).sm_sharing_across_namespaces
    on_gpus: defaultdict[tuple[str, str], int] = defaultdict(int)
    for claim in claims:
        team = policy.team_of(claim.namespace, pool).name
        for each in claim.charges:
            if each.gpu in usable:
                is_exclusive = each.mode is ComputeMode.SM_SHARING and not mixes_namespaces
                neighbours = 0 if is_exclusive else each.tenancy.max_neighbours
                on_gpus[team, each.gpu] += share_of_gpu(each.mib, usable[each.gpu], neighbours)
    totals = Counter[str]()
    for (team, uuid), mib in on_gpus.items():
        totals[team] += min(mib, usable[uuid])
    return totals


class _Sum(NamedTuple):
    of: list[tuple[str, tuple[Charge, ...]]]  # with their namespaces
    mib: Counter[str]


class _Entry(NamedTuple):
    node: Node
    sums: dict[Counting, _Sum]


_NO_SUMS = dict.fromkeys(Counting, _Sum([], Counter()))


class TeamUse:
    """Under one policy. It follows the nodes that it is shown, and keeps nothing if there are no teams."""

    def __init__(self, policy: Policy, nodes: Iterable[Node] = ()) -> None:
        self.policy = policy
        self._nodes: dict[str, _Entry] = {}
        self._totals = {counting: Counter[str]() for counting in Counting}
        for node in nodes if policy.teams else ():
            self.set(node.name, node)

    def copy(self) -> "TeamUse":
        other = copy.copy(self)
        other._nodes = self._nodes.copy()
        other._totals = {counting: totals.copy() for counting, totals in self._totals.items()}
        return other

    def mib(self, team: Team, counting: Counting = Counting.ALL, without: Collection[Claim] = ()) -> int:
        """With `without`, as it would be once those claims had gone."""
        total, uids = self._totals[counting][team.name], {claim.uid for claim in without}
        for name in {claim.node for claim in without} & self._nodes.keys():
            node, before = self._nodes[name]
            staying = (claim for claim in node.claims if claim.uid not in uids and _COUNTS[counting](claim))
            total += charges(self.policy, node, staying)[team.name] - before[counting].mib[team.name]
        return total

    def node_names(self) -> list[str]:
        """Of the nodes on which someone is charged."""
        return list(self._nodes)

    def standing(self, team: Team) -> float:
        return team.standing(self._totals[Counting.FIRM][team.name])

    def set(self, name: str, node: Node | None) -> None:
        if not self.policy.teams:
            return
        known = self._nodes.pop(name, None)
        before = known.sums if known else _NO_SUMS
        if known and node and node.gpus is known.node.gpus and node.claims == known.node.claims:
            self._nodes[name] = known  # a pod with no slices came or went
        elif node and node.claims:
            old = known and known.node
            is_same_node = old and (old.empty_gpus, old.traits) == (node.empty_gpus, node.traits)
            self._nodes[name] = _Entry(node, self._sums(node, before.values() if is_same_node else ()))
        after = self._nodes[name].sums if name in self._nodes else _NO_SUMS
        for counting, totals in self._totals.items():
            if after[counting] is not before[counting]:
                totals.subtract(before[counting].mib)
                totals.update(after[counting].mib)

    def _sums(self, node: Node, earlier: Iterable[_Sum]) -> dict[Counting, _Sum]:
        """A pod changes state three times on its way to a node, and one sum serves for all of them."""
        sums, known = {}, list(earlier)
        for counting, counts in _COUNTS.items():
            claims = list(filter(counts, node.claims))
            of = [(claim.namespace, claim.charges) for claim in claims]
            if (found := next((each for each in known if each.of == of), None)) is None:
                known.append(found := _Sum(of, charges(self.policy, node, claims)))
            sums[counting] = found
        return sums
