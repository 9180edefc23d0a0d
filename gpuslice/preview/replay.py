"""A cluster at one moment, from which a ledger can be made under any policy."""

import math

from gpuslice.core.policy.spec import Policy
from gpuslice.core.request.refusal import Cause, Refusal
from gpuslice.fleet.load import Fleet


class Replay:
    def __init__(self, fleet: Fleet) -> None:
        """This is quick, and afterwards the fleet may change."""
        self.policy, self._now, self._namespace = fleet.policy, fleet.now(), fleet.install_namespace
        self._pods, self._nodes = fleet.pods.copy(), fleet.nodes.copy()
        nodes = fleet.ledger_nodes()
        self._fresh = [node.name for node in nodes if node.traits.closed != Refusal(Cause.STALE)]

    def under(self, policy: Policy) -> Fleet:
        fleet = Fleet(self._namespace, lambda: self._now)
        fleet.cache.policy.current = policy
        fleet.cache.catch_up()
        fleet.pods |= self._pods
        fleet.nodes |= self._nodes
        for name in self._fresh:
            fleet.cache.ledger.set_lease(name, math.inf)
        for pod in self._pods.values():
            fleet.cache.put_pod(pod)
        for node in self._nodes.values():
            fleet.cache.put_node(node)
        return fleet
