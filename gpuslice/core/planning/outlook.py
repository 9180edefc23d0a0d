"""The fleet as it will be once every pod with a reason to end has ended, and when that is likely to be."""

import itertools
import math
import operator
from collections.abc import Collection
from typing import NamedTuple, Self

from gpuslice.core.placement.placer import Placer
from gpuslice.core.placement.table import Table
from gpuslice.core.planning.plan import Steps
from gpuslice.core.planning.snapshot import Snapshot
from gpuslice.core.policy.resolve import Applicant
from gpuslice.core.policy.terms import Bounds
from gpuslice.core.state.claim import Claim, Hold, State
from gpuslice.core.state.node import Gpu, Node

_USUAL_SECONDS = 3600  # for which a young pod with no deadline is expected to go on


class Clearing(NamedTuple):
    """What it takes for one GPU to have some room. Less is better."""

    expected_at: float = 0
    pods: int = 0
    short_mib: int = 0
    at_the_latest: float = 0  # infinite unless all of those pods have deadlines


def is_awaited(claim: Claim) -> bool:
    return claim.may_end and claim.hold is not Hold.AGED


def clearing(node: Node, gpu: Gpu, mib: int, now: float, *, but: str = "") -> Clearing:
    """`but` is the UID of a hold to leave out."""
    tenants = {
        c: sum(each.mib for each in c.charges if each.gpu == gpu.uuid)
        for c in node.claims
        if gpu.uuid in c.gpus
    }
    short_mib = mib - gpu.free_mib - sum(held for claim, held in tenants.items() if claim.uid == but)
    found, freed = Clearing(short_mib=max(short_mib, 0)), 0
    for claim in sorted(
        filter(is_awaited, tenants), key=lambda claim: (_expected_end(claim, now), -tenants[claim])
    ):
        if freed >= short_mib:
            break
        freed += tenants[claim]
        latest = max(found.at_the_latest, _latest_end(claim))
        found = Clearing(_expected_end(claim, now), found.pods + 1, short_mib, latest)
    return found


def _latest_end(claim: Claim) -> float:
    if claim.ends_by is not None:
        return claim.ends_by
    seconds = claim.workload.run_seconds
    return claim.started_at + seconds if seconds and claim.state is State.BOUND else math.inf


def _expected_end(claim: Claim, now: float) -> float:
    """With no deadline, a pod is taken to run for as long again as it has run."""
    age = now - claim.started_at if claim.state is State.BOUND else 0
    return latest if (latest := _latest_end(claim)) < math.inf else now + max(age, _USUAL_SECONDS)


class Outlook(Snapshot):
    """Its table lacks the pods that will end. Quotas and maximums are judged as they are at `present`."""

    def __init__(self, of: Placer, table: Table) -> None:
        super().__init__(of)
        self.present, self.table = Snapshot(of), table.copy()

    def fork(self) -> Self:
        other = super().fork()
        other.present = self.present.fork()
        return other

    def bounds(self, applicant: Applicant, going: Collection[Claim] = ()) -> Bounds:
        return self.present.bounds(applicant, going)

    def add(self, claim: Claim) -> None:
        super().add(claim)
        self.present.add(claim)

    def remove(self, claim: Claim) -> None:
        self.present.remove(claim)
        super().remove(claim)


class Outlooks:
    """Makes one after another, working only on the nodes that have changed."""

    def __init__(self) -> None:
        self._table = Table()
        self._seen: list[Node | None] = []

    def of(self, fleet: Snapshot) -> Steps[Outlook]:
        nodes = fleet.table.nodes
        # Not by generation, since forks of one fleet give the same generations to different changes.
        changed = list(itertools.compress(range(len(nodes)), map(operator.is_not, nodes, self._seen)))
        renamed = (nodes[at].name != self._table.nodes[at].name for at in changed)
        if len(nodes) != len(self._seen) or any(renamed):
            self._table, self._seen = fleet.table.copy(), [None] * len(nodes)
            changed = list(range(len(nodes)))
        for column in changed:
            node, seen = nodes[column], self._seen[column]
            self._seen[column] = node
            if node.name and (
                seen is None or (seen.gpus, seen.traits, seen.claims) != (node.gpus, node.traits, node.claims)
            ):
                self._table.set(node.name, node.without({c.uid for c in node.claims if is_awaited(c)}))
                yield
        self._table.tidy()
        return Outlook(fleet, self._table)
