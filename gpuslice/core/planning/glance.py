"""Rules out most pods and nodes without a search. Held memory counts as free, since a pod may pass a hold."""

import numpy as np

from gpuslice.core.placement.table import Mask, Table
from gpuslice.core.policy.resolve import Need


class Glance:
    """At some of a table's nodes."""

    def __init__(self, table: Table, nodes: Mask) -> None:
        self._nodes, columns = nodes, np.flatnonzero(nodes)
        free = table.unheld_mib[:, columns]
        sizes = np.take(table.sizes.values, table.size_code[:, columns])
        shares = (free + 1) / np.maximum(sizes, 1)  # a portion is rounded down
        # Each node's emptiest GPU comes first.
        self._mib, self._share = np.sort(free, axis=0)[::-1], np.sort(shares, axis=0)[::-1]
        self._most_mib = self._mib.max(axis=1, initial=0).tolist()
        self._most_share = self._share.max(axis=1, initial=0).tolist()

    def may_suit(self, need: Need) -> bool:
        if (at := need.gpus - 1) >= len(self._most_mib):
            return False
        return bool(need.mib <= self._most_mib[at] and need.share < self._most_share[at])

    def suited(self, need: Need) -> Mask:
        nodes, at = np.zeros_like(self._nodes), need.gpus - 1
        if self.may_suit(need):
            nodes[self._nodes] = (need.mib <= self._mib[at]) & (need.share < self._share[at])
        return nodes
