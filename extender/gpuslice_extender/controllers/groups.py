"""Counts the members that a group need not wait for, and evicts groups that stay partly bound."""

import contextlib
import itertools
from urllib.parse import quote

from gpuslice.core.planning.partial_groups import PartialGroupPlanner, farewells
from gpuslice.core.request.assignment import has_slices
from gpuslice.core.request.group import Group
from gpuslice.core.request.values import BadAnnotation
from gpuslice.kube.api import Api
from gpuslice.kube.records import Pod
from gpuslice_extender.controllers.evictor import Evictor
from gpuslice_extender.state import SchedulerState

_LOOKS_PER_ROUND = 5


class GroupKeeper:
    def __init__(self, cluster: SchedulerState, api: Api, evictor: Evictor) -> None:
        self._cluster = cluster
        self._api = api
        self._evictor = evictor
        self._planner = PartialGroupPlanner()

    async def check(self) -> None:
        cluster, placer, queue = self._cluster, self._cluster.placer, self._cluster.queue
        cluster.catch_up()
        short = self._planner.worth_a_look(placer, queue, cluster.clock())
        for group in list(itertools.islice(short, _LOOKS_PER_ROUND)):
            await self._count_excused(group)
        for group in self._planner.overdue(placer, queue, cluster.clock()):
            await self._count_excused(group)
            self._planner.postpone(group)
            # If only some went, their replacements would join the rest, and be evicted again.
            notices = farewells(placer, queue, group, self._evictor.rules())
            if await self._evictor.could_evict(notices):
                await self._evictor.evict(notices)

    async def _count_excused(self, group: Group) -> None:
        path = f"/api/v1/namespaces/{quote(group.namespace, safe='')}/pods"
        only = {} if group.counts_all else {"fieldSelector": "status.phase=Succeeded"}
        pods = await self._api.items(path, Pod, **only)
        # A group's name can be used again, so a success counts only for a controller that is still at work.
        running = [claim for claim in self._cluster.ledger.members(group) if claim.is_running]
        controllers = {claim.workload.controller for claim in running}
        waiting = (pod.workload.controller for pod in self._cluster.queue.members(group))
        controllers.update(filter(None, waiting))  # bare pods count only beside one that runs
        self._cluster.queue.excuse(group, sum(_is_excused(pod, group, controllers) for pod in pods))


def _is_excused(pod: Pod, group: Group, controllers: set[str | None]) -> bool:
    with contextlib.suppress(BadAnnotation):
        if pod.group() != group:
            return False
        if pod.finished:
            return pod.status.phase == "Succeeded" and pod.controller in controllers
        return group.counts_all and not has_slices(pod.metadata.annotations) and pod.applicant() is None
    return False
