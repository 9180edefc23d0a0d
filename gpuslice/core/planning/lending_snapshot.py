"""Places waiting pods one by one on a snapshot, so that a burst borrows no more GPUs than it needs."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Self

import numpy as np
from msgspec import structs

from gpuslice.core.placement.fit import screen
from gpuslice.core.placement.linked_sets import likeliest_lent
from gpuslice.core.placement.packing import Packing
from gpuslice.core.placement.placer import Placement, Placer
from gpuslice.core.placement.search import TRIES_PER_POD
from gpuslice.core.placement.table import Mask
from gpuslice.core.planning.snapshot import Snapshot
from gpuslice.core.request.assignment import Slices
from gpuslice.core.request.types import Request
from gpuslice.core.state.claim import State
from gpuslice.core.state.node import HOLDER_WANTS, Node, opened
from gpuslice.core.state.queue import PendingPod

_NOTHING = Request(())


class LendingSnapshot(Snapshot):
    def __init__(self, of: Placer, coming: Mapping[str, int], barred: Iterable[str], allowance: int) -> None:
        """`coming` counts each node's holders that have no GPU yet. `barred` nodes are not asked for more."""
        super().__init__(of)
        self._barred = self.table.mask(list(barred))
        self._hopeless: set[object] = set()
        self.allowance = allowance  # how many more GPUs may be borrowed
        self.borrow: Counter[str] = Counter()  # by node
        self.taken: set[str | None] = set()  # the GPUs that pods were placed on
        self.kept: set[str] = set()  # borrowed GPUs that must not go back yet, although they may be idle
        self.coming: set[str] = set()  # the GPUs that stand for those on their way
        for name, count in coming.items():
            if uuids := [gpu.uuid for gpu in likeliest_lent(self.table.node(name))][:count]:
                self.coming.update(uuids)
                self.open(name, uuids, new_holders=False)

    def fork(self) -> Self:
        other = super().fork()
        for name in ("_barred", "_hopeless", "borrow", "taken", "kept"):
            setattr(other, name, getattr(self, name).copy())
        return other

    def place(self, pod: PendingPod, offered: Mask) -> Placement | None:
        """Where the pod has room, now or once the GPUs are borrowed."""
        if (found := self._find(pod, offered)) is None:
            return None
        if borrowed := _to_borrow(self.table.node(found.node), found.assignment):
            self.open(found.node, borrowed, new_holders=True)
            self.borrow[found.node] += len(borrowed)
            self.allowance -= len(borrowed)
        self.add(claim := self.claim_for(pod, found, State.RESERVED))
        self.taken |= claim.gpus
        node = self.table.node(found.node)
        if pod.applicant.request.needs_nvlink and (borrowed or claim.gpus & self.coming):
            # A holder may get any free GPU. One that was no use is kept, or the next could get it again.
            self.kept.update(gpu.uuid for gpu in node.gpus if gpu.holder)
        return found

    def could_place(self, pod: PendingPod, offered: Mask) -> bool:
        return self._find(pod, offered) is not None

    def bar(self, name: str) -> None:
        self._barred[self.table.column(name)] = True

    def spares(self, count: int) -> Counter[str]:
        """Where to borrow idle GPUs: on untainted nodes that already share some, if possible."""
        table, spares, count = self.table, Counter[str](), min(count, self.allowance)
        columns = np.flatnonzero((table.lendable > 0) & ~self._barred & (count > 0))
        for column in sorted(
            columns, key=lambda at: (table.nodes[at].tainted, not table.open_gpus[at], table.lendable[at])
        ):
            node = table.nodes[column]
            if count and not screen(
                node.traits, _NOTHING, self.policy.for_pool(node.traits.pool).terms(_NOTHING)
            ):
                spares[node.name] = min(count, int(table.lendable[column]))
                count -= spares[node.name]
        return spares

    def _find(self, pod: PendingPod, offered: Mask) -> Placement | None:
        table, wants = self.table, pod.resources
        own = self.own(pod.uid)
        likeness = pod.applicant, wants, offered.tobytes(), bool(own)
        if likeness in self._hopeless or pod.applicant.least_mib > max(table.sizes.values):
            return None
        offered = offered & table.covers(wants)
        found = self.find(pod.applicant, offered, own).best(wants)
        if found is None or self.joins_a_replica(found, pod):
            found = next(self._by_borrowing(pod, offered & ~self._barred), found)
        if found is None:
            self._hopeless.add(likeness)
        return found

    def _by_borrowing(self, pod: PendingPod, offered: Mask) -> Iterator[Placement]:
        """Nodes with few free GPUs come first, which leaves the emptier ones to pods that want many."""
        table, tries = self.table, 0
        has_memory = table.memory_mib >= (pod.resources + HOLDER_WANTS).memory_mib
        if choice := pod.applicant.request.choice:
            offered = offered & np.any(table.admits(choice) & (table.size_code > 0), axis=0)
        columns = np.flatnonzero(offered & has_memory & (table.lendable > 0) & (self.allowance > 0))
        looks = np.stack([table.lendable, -table.lendable_mib, -table.total_level, table.kind])[:, columns]
        needs_nvlink = pod.applicant.request.needs_nvlink
        if needs_nvlink:  # it matters which GPUs are free, and not only how many
            patterns = [hash(tuple(gpu.closed for gpu in table.nodes[at].gpus)) for at in columns]
            looks = np.vstack([looks, np.array(patterns, np.int64)])
        for column in columns[np.unique(looks, axis=1, return_index=True)[1]]:
            node = table.nodes[column]
            request, terms = self.case(node, pod.applicant, self.own(pod.uid))
            if screen(node.traits, request, terms):
                continue
            apart = (gpu for gpu in node.gpus if terms.tenancy.replica_of not in gpu.replicas)
            if node.traits.wiring and not needs_nvlink:  # links are no reason to borrow one GPU more
                apart = (structs.replace(gpu, wiring=None) for gpu in apart)
            packing = Packing(opened(sorted(apart, key=lambda gpu: gpu.lendable)), request, terms)
            if (assignment := packing.run()) and len(_to_borrow(node, assignment)) <= self.allowance:
                yield Placement(node.name, assignment)
            if (tries := tries + packing.tries) > TRIES_PER_POD:
                return


def _to_borrow(node: Node, assignment: tuple[Slices, ...]) -> set[str]:
    return {gpu.uuid for gpu in node.gpus if gpu.lendable} & {uuid for s in assignment for uuid in s.gpus}
