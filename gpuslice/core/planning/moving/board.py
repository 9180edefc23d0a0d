"""The snapshot on which moves are tried and taken back."""

from collections.abc import Collection

import numpy as np

from gpuslice.core.placement.packing import largest_first
from gpuslice.core.placement.placer import Placer
from gpuslice.core.placement.rules import may_use_each
from gpuslice.core.placement.table import Ints
from gpuslice.core.planning.eviction_rules import EvictionRules
from gpuslice.core.planning.moving.moves import Mobility, Mover, pin_of
from gpuslice.core.planning.moving.pins import Pin
from gpuslice.core.planning.plan import Steps
from gpuslice.core.planning.snapshot import Snapshot
from gpuslice.core.policy.resolve import Applicant
from gpuslice.core.request.refusal import Refusal
from gpuslice.core.state.claim import Claim
from gpuslice.core.state.node import Node

MOST_MOVES = 16  # in one step
NEVER = 2**30  # MiB


class Board(Snapshot):
    """Call `survey` first."""

    def __init__(self, of: Placer, rules: EvictionRules, mobility: Mobility) -> None:
        super().__init__(of)
        self.rules, self._mobility = rules, mobility
        self.movable: set[str] = set()
        self.pins: dict[str, Pin] = {}  # by UID
        # The MiB of each open GPU's movable tenants, the largest first: [rank, slot, column].
        self.tenants: Ints = np.zeros((MOST_MOVES, *self.table.free_mib.shape), np.int32)
        self.widest = np.ones(len(self.table.nodes), np.int32)  # the most GPUs that a movable pod has
        self.reluctance = np.zeros_like(self.table.free_mib, np.int64)  # to move a pod to each GPU
        self._movers: dict[str, Mover | None] = {}
        self._needs: dict[Applicant, Ints] = {}
        self._journal: list[tuple[Node, dict[str, int], dict[str, Claim]]] = []

    def survey(self) -> Steps[None]:
        """Take off the pods that are leaving anyway, and find those that may move."""
        for claim in self.rules.quick.leaving_anywhere(self.ledger):
            self.remove(claim)
        for node in self.table.nodes:
            for claim in node.claims:
                if not claim.is_running:
                    continue
                if pin := pin_of(self, claim, self.rules, self._mobility):
                    self.pins[claim.uid] = pin
                else:
                    self.movable.add(claim.uid)
            self.recount(node.name)
            yield
        self.tenants = self.tenants[: max(np.count_nonzero(self.tenants.any(axis=(1, 2))), 1)]
        self.settle()

    def recount(self, name: str) -> None:
        node, column = self.table.node(name), self.table.column(name)
        sizes: dict[str | None, list[int]] = {gpu.uuid: [] for gpu in node.gpus if not gpu.closed}
        for claim in node.claims:
            if claim.uid in self.movable:
                for charge in claim.charges:
                    sizes.get(charge.gpu, []).append(charge.mib)
                if len(claim.charges) > 1:
                    self.widest[column] = max(self.widest[column], len(claim.charges))
        self.tenants[:, :, column] = 0
        for slot, gpu in enumerate(node.gpus):
            largest = sorted(sizes.get(gpu.uuid, ()), reverse=True)[: len(self.tenants)]
            self.tenants[: len(largest), slot, column] = largest

    def mover(self, claim: Claim) -> Mover | None:
        if claim.uid not in self._movers:
            self._movers[claim.uid] = self._mobility.mover(self, claim)
        return self._movers[claim.uid]

    def needs(self, applicant: Applicant) -> Ints:
        """For each GPU, the MiB of the pod's largest container, or NEVER where the pod may not go."""
        if applicant not in self._needs:
            table, needs = self.table, np.full_like(self.table.free_mib, NEVER)
            for case, kinds in self.terms_by_kind(applicant).items():
                if not isinstance(case, Refusal):
                    usable = kinds.take(table.kind) & (table.size_code > 0) & may_use_each(table, *case)
                    mib = np.minimum(table.resolve(largest_first(case[0])[0].size), NEVER)
                    needs = np.where(usable, mib, needs)
            self._needs[applicant] = needs
        return self._needs[applicant]

    def mark(self) -> int:
        return len(self._journal)

    def undo(self, mark: int) -> None:
        while len(self._journal) > mark:
            node, self.used, self.promised = self._journal.pop()
            super()._set(node.name, node)

    def settle(self) -> None:
        """What has been done can no longer be undone."""
        self._journal.clear()

    def take_off(self, claims: Collection[Claim]) -> None:
        """Running pods of one node."""
        if claims:
            node = self.table.node(next(iter(claims)).node)
            self._set(node.name, node.without({claim.uid for claim in claims}))
        for claim in claims:
            self.used[claim.namespace] -= claim.mib

    def _set(self, name: str, node: Node | None, *, gained: bool = False) -> None:
        """A snapshot changes a node before the totals, so these are the totals from before."""
        self._journal.append((self.table.node(name), self.used.copy(), self.promised.copy()))
        super()._set(name, node, gained=gained)
