"""Starts and deletes holders, and keeps their disruption budget."""

import itertools
import logging

from gpuslice.core.planning.borrowing import BorrowingPlanner, is_quarantine, needs_protection
from gpuslice.core.planning.plan import Notice
from gpuslice.core.request import keys
from gpuslice.core.state.pause_pods import Holder
from gpuslice.kube.api import ApiError
from gpuslice_extender.controllers.holder_budget import HolderBudget
from gpuslice_extender.controllers.notifier import Notifier
from gpuslice_extender.controllers.pause_pods import PausePods
from gpuslice_extender.controllers.requeue import Requeuer
from gpuslice_extender.state import SchedulerState
from gpuslice_extender.turns import in_turns

log = logging.getLogger(__name__)

_PODS_TOLD_PER_ROUND = 10


class Borrower:
    def __init__(
        self, cluster: SchedulerState, pods: PausePods, notifier: Notifier, requeuer: Requeuer
    ) -> None:
        self._cluster = cluster
        self._index = index = cluster.holder_index
        self._pods = pods
        self._notifier = notifier
        self._requeuer = requeuer
        self.planner = BorrowingPlanner(cluster.queue, index.holders, index.relied_on)

    async def balance(self) -> None:
        cluster = self._cluster
        cluster.catch_up()
        plan = await in_turns(self.planner.plan(cluster.placer, cluster.clock()))
        for holder in plan.give_back:
            cluster.release(holder)
        for holder in [holder for holder in self._index.holders.values() if holder.leaving]:
            log.info("giving a GPU of %s back", holder.node)
            await self._pods.delete(holder.pod)
            cluster.drop_pod(holder.pod.uid)
        await self._requeuer.wake(plan.wake)
        for node in plan.borrow.elements():
            await self.start_holder(node)

    async def protect(self, budget: HolderBudget) -> None:
        """Keep the disruption budget on the holders that have slices, and on no others."""
        self._cluster.catch_up()
        busy, idle = list[Holder](), list[Holder]()
        for holder in self._index.holders.values():
            is_busy = needs_protection(self._cluster.placer, holder, self._index.relied_on)
            (busy if is_busy else idle).append(holder)
        # In this order the budget never covers more holders than it counts, which would let one be evicted.
        await self._label(idle, protected=False)
        try:
            await budget.cover(len(busy))
        except ApiError:  # not `finally`, since a leader whose term has ended must write nothing
            await self._label(busy, protected=True)  # an earlier release's budget may cover them
            raise
        await self._label(busy, protected=True)

    async def mark_quarantines(self) -> None:
        """So that the next leader keeps such a holder too, even if no inventory shows its GPU by then."""
        self._cluster.catch_up()
        for holder in list(self._index.holders.values()):
            wanted = is_quarantine(self._cluster.placer, holder)
            if wanted != holder.quarantine and self._index.holds(holder.pod.uid):
                labels = {keys.QUARANTINE: "true" if wanted else None}
                await self._pods.api.patch(holder.pod.path, {"metadata": {"labels": labels}})
                holder.quarantine = wanted

    async def sweep(self) -> None:
        """Delete pause pods that have failed."""
        if not self._index.litter:
            return
        self._index.litter = False
        try:
            for pod in await self._pods.listed():
                if pod.finished:
                    await self._pods.delete(pod.ref)
        except ApiError:
            self._index.litter = True
            raise

    async def _label(self, holders: list[Holder], *, protected: bool) -> None:
        for holder in holders:
            if protected != holder.protected and self._index.holds(holder.pod.uid):
                labels = {keys.IN_USE: str(protected).lower()}
                await self._pods.api.patch(holder.pod.path, {"metadata": {"labels": labels}})
                holder.protected = protected

    async def start_holder(self, node: str) -> None:
        log.info("borrowing a GPU of %s", node)
        try:
            holder = await self._pods.create_holder(node)
        except ApiError as error:
            message = f"No GPU could be borrowed for this pod, because {error}. Ask an admin to fix that."
            notices = (
                Notice(pod.ref, "CannotBorrowGpu", message) for pod in self.planner.provided_for.values()
            )
            untold = itertools.filterfalse(self._notifier.has_told, notices)
            for notice in itertools.islice(untold, _PODS_TOLD_PER_ROUND):
                await self._notifier.tell_once(notice)
            raise
        self._cluster.put_pod(holder)  # or the next round, if the watch lags, would borrow again
        self.planner.expect(Holder(holder.ref, node))
