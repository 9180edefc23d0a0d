"""Empties borrowed GPUs, and gives them back, for whole-GPU pods of higher priority."""

from gpuslice.core.planning.borrowing import BorrowingPlanner
from gpuslice.core.planning.recall import RecallPlanner, farewells, news
from gpuslice.core.planning.recall_search import Recall
from gpuslice.kube.api import Api
from gpuslice_extender.controllers.evictor import Evictor, still_waits
from gpuslice_extender.controllers.notifier import Notifier
from gpuslice_extender.state import SchedulerState
from gpuslice_extender.turns import in_turns


class Recaller:
    def __init__(
        self,
        cluster: SchedulerState,
        api: Api,
        evictor: Evictor,
        notifier: Notifier,
        borrowing: BorrowingPlanner,
    ) -> None:
        self._cluster = cluster
        self._api = api
        self._evictor = evictor
        self._notifier = notifier
        self._borrowing = borrowing
        index = cluster.holder_index
        self._planner = RecallPlanner(cluster.whole_gpus.state, index.holders, index.relied_on)

    async def recall(self) -> None:
        cluster = self._cluster
        cluster.catch_up()
        steps = self._planner.plan(cluster.placer, self._evictor.rules(), self._borrowing.awaited())
        if (plan := await in_turns(steps)) is None:
            return
        self._borrowing.kept_free = plan.barred
        for holder in plan.give_back:
            cluster.release(holder)  # the borrower deletes it
        cluster.recall({holder.pod.uid for each in plan.recalls for holder in each.holders})
        for each in plan.evictions:
            await self._evict(each)
        for notice in plan.notices:
            await self._notifier.tell(notice)

    async def _evict(self, recall: Recall) -> None:
        """Nobody is evicted until all the victims can be, and the pod is known to want their GPUs still."""
        notices = farewells(recall)
        if not await still_waits(self._api, recall.pod.ref):
            return
        if await self._evictor.could_evict(notices) and await self._evictor.evict(notices):
            self._planner.evicted_for(recall.pod)
            await self._notifier.tell(news(recall))
