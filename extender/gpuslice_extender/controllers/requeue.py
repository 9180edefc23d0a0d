"""Looks after waiting pods: wakes those that would now fit, and tells the others what is free."""

import itertools
from collections.abc import Sequence
from datetime import UTC, datetime

from gpuslice.core.planning.holds import HOLD_SECONDS, useless_holds
from gpuslice.core.planning.plan import Plan
from gpuslice.core.planning.requeue import PODS_PER_ROUND, is_worth_figures, plan_requeue, what_is_free
from gpuslice.core.request import keys
from gpuslice.core.state.queue import AT_ONCE, PendingPod
from gpuslice.kube.api import Api, ApiError
from gpuslice_extender.controllers.notifier import Notifier
from gpuslice_extender.state import SchedulerState
from gpuslice_extender.turns import in_turns


class Requeuer:
    def __init__(self, cluster: SchedulerState, api: Api, notifier: Notifier) -> None:
        self._cluster = cluster
        self._queue = cluster.queue
        self._api = api
        self._notifier = notifier
        self._policy = cluster.policy.current
        self._checked_at = -1  # the table's generation

    async def requeue(self) -> None:
        cluster = self._cluster
        cluster.catch_up()
        if self._policy is not cluster.policy.current:
            self._policy = cluster.policy.current
            for pod, wait in self._queue.waiting():  # its reason may be out of date, even if it must wait on
                self._queue.recheck(pod)
                wait.retry_at = AT_ONCE
        self._queue.drop_absent(cluster.clock() - HOLD_SECONDS)
        cluster.change_holds(
            Plan(ended_holds=list(useless_holds(cluster.placer, self._queue, self._checked_at)))
        )
        self._checked_at = cluster.placer.table.generation
        cluster.catch_up()
        await in_turns(cluster.turns.finish_round(cluster.clock()))
        await self.wake(plan_requeue(cluster.placer, self._queue, cluster.clock()).wake)

    async def wake(self, pods: Sequence[PendingPod]) -> None:
        """Any change to a pod has kube-scheduler try it again."""
        for pod, wait in [(pod, pod.wait) for pod in pods]:
            if wait is None or wait.woken_at is not None:
                continue
            if (queued := self._queue.get(pod.uid)) is None or queued.wait is not wait:
                continue  # it went, or was tried, while the others were woken
            annotations = {keys.WOKEN_AT: datetime.now(UTC).isoformat(timespec="milliseconds")}
            try:
                await self._api.patch(
                    pod.ref.path, {"metadata": {"uid": pod.uid, "annotations": annotations}}
                )
            except ApiError as error:
                if error.is_outage:
                    raise
            wait.woken_at = self._cluster.clock()

    async def report(self) -> None:
        unreported = (
            pod for pod, wait in self._queue.waiting() if not wait.reported and is_worth_figures(wait)
        )
        for uid in [pod.uid for pod in itertools.islice(unreported, PODS_PER_ROUND)]:
            if (pod := self._queue.get(uid)) and (wait := pod.wait):
                self._cluster.catch_up()
                wait.reported = True  # set first, so that a retry during the write inherits it
                wait.reported = await self._notifier.tell(what_is_free(self._cluster.placer, pod, wait))

    async def expire(self) -> None:
        self._queue.expire(self._cluster.clock())
        self._queue.recheck_groups()
