"""Evicts, or warns, the bound pods that cannot stay where they are."""

import asyncio

from gpuslice.core.planning.stuck_pods import plan_node, plan_refused, plan_unheld
from gpuslice_extender.controllers.bad_gpus import BadGpus
from gpuslice_extender.controllers.evictor import Evictor
from gpuslice_extender.controllers.notifier import Notifier
from gpuslice_extender.controllers.pause_pods import PausePods
from gpuslice_extender.state import SchedulerState

_NODES_PER_ROUND = 500


class StuckPods:
    def __init__(
        self, cluster: SchedulerState, pods: PausePods, evictor: Evictor, notifier: Notifier, patience: float
    ) -> None:
        """`patience` is for how many seconds a node may refuse a pod."""
        self._cluster = cluster
        self._pods = pods
        self._evictor = evictor
        self._notifier = notifier
        self._patience = patience
        self._bad_gpus = BadGpus(notifier)

    async def evict_refused(self) -> None:
        plan = plan_refused(self._cluster.refused.values(), self._cluster.clock() - self._patience)
        await self._evictor.evict(plan.evictions, must_go=True)

    async def evict_unheld(self) -> None:
        index = self._cluster.holder_index
        if not (lost := index.relied_on.keys() - index.holders.keys()):
            return
        suspects = [(pod, uids) for pod, uids in index.dependants.values() if uids & lost]
        if suspects := [(pod, uids) for pod, uids in suspects if self._evictor.is_due(pod)]:
            # A listing under way shows pods in order of name, so the watch's word alone is not enough.
            listed = await self._pods.listed()
            live = {pod.key for pod in listed if not (pod.finished or pod.metadata.deletion_timestamp)}
            await self._evictor.evict(plan_unheld(suspects, live).evictions, must_go=True)

    async def check_nodes(self) -> None:
        cluster, suspects = self._cluster, self._cluster.suspect_nodes
        for name in list(suspects)[:_NODES_PER_ROUND]:
            cluster.catch_up()  # news of this node may have come while the last was checked
            suspects.pop(name, None)
            plan = plan_node(node := cluster.placer.table.node(name), cluster.placer.policy)
            await self._evictor.evict(plan.evictions, must_go=True)
            if (
                not all([await self._notifier.tell_once(notice) for notice in plan.notices])
                or not await self._bad_gpus.tell(node)
                or node.over_limit
            ):
                suspects[name] = None
            await asyncio.sleep(0)  # a sound node awaits nothing, and hundreds would hold up filter
