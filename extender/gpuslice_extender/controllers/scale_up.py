"""Creates and deletes the placeholders that an autoscaler sees."""

from collections.abc import Set

from gpuslice.core.planning.borrowing import BorrowingPlanner
from gpuslice.core.planning.placeholders import Wanted
from gpuslice.core.planning.plan import Notice
from gpuslice.core.planning.scale_up import ScaleUpPlanner
from gpuslice.core.request import keys
from gpuslice.kube.api import ApiError
from gpuslice.kube.records import Pod
from gpuslice_extender.controllers.notifier import Notifier
from gpuslice_extender.controllers.pause_pods import PausePods
from gpuslice_extender.state import SchedulerState
from gpuslice_extender.turns import in_turns


class ScaleUp:
    def __init__(
        self,
        cluster: SchedulerState,
        pods: PausePods,
        notifier: Notifier,
        borrowing: BorrowingPlanner,
        other_schedulers: Set[str],
    ) -> None:
        self._cluster = cluster
        self._pods = pods
        self._notifier = notifier
        self._borrowing = borrowing
        self._planner = ScaleUpPlanner(cluster.queue, cluster.holder_index.placeholders, other_schedulers)

    async def balance(self) -> None:
        cluster, borrowing = self._cluster, self._borrowing
        cluster.catch_up()
        allowance = borrowing.allowance(cluster.placer)
        plan = await in_turns(
            self._planner.plan(cluster.placer, cluster.clock(), allowance, borrowing.provided_for)
        )
        await self._tell(plan.notices)
        for pod in plan.deletions:
            await self._pods.delete(pod)
            cluster.drop_pod(pod.uid)
        for node, group in plan.signposts:
            self._expect(await self._pods.create_signpost(node, group))
        for wanted in plan.placeholders:
            await self._create(wanted)

    async def _create(self, wanted: Wanted) -> None:
        gpus, wants = len(wanted.bundle.gpus), wanted.bundle.resources
        try:
            pod = await self._pods.create(
                keys.PLACEHOLDER, {keys.SHAPE: wanted.shape}, gpus, wants, wanted.spec
            )
        except ApiError as error:
            if error.is_outage:
                raise
            await self._tell(self._planner.refused(wanted, str(error)))
            return
        self._expect(pod)

    def _expect(self, pod: Pod) -> None:
        """Unless the watch was quicker, and has a later version."""
        if pod.key not in self._cluster.holder_index.placeholders:
            self._cluster.put_pod(pod)

    async def _tell(self, notices: list[Notice]) -> None:
        for notice in notices:
            await self._notifier.tell(notice)
