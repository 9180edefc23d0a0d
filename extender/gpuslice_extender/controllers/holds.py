"""Holds GPUs for pods that have waited long, and records holds on their pods."""

from gpuslice.core.planning.aging import AgingPlanner
from gpuslice.core.request import keys
from gpuslice.core.state.claim import Claim, Hold, PodRef
from gpuslice.core.state.queue import RecordedHold
from gpuslice.kube import clock
from gpuslice.kube.api import STRATEGIC_MERGE_PATCH, Api, ignoring
from gpuslice_extender.controllers.notifier import Notifier
from gpuslice_extender.controllers.requeue import Requeuer
from gpuslice_extender.state import SchedulerState
from gpuslice_extender.turns import in_turns


class HoldKeeper:
    def __init__(self, cluster: SchedulerState, api: Api, notifier: Notifier, requeuer: Requeuer) -> None:
        self._cluster = cluster
        self._api = api
        self._notifier = notifier
        self._requeuer = requeuer
        self._planner = AgingPlanner()
        self._recorded = {
            pod.ref: pod.recorded_hold._replace(since=0) for pod in cluster.queue if pod.recorded_hold
        }

    async def hold(self) -> None:
        cluster, placer = self._cluster, self._cluster.placer
        cluster.catch_up()
        plan = await in_turns(self._planner.plan(placer, cluster.queue, cluster.clock()))
        # A pod may have been given other room meanwhile.
        plan.holds = [hold for hold in plan.holds if not placer.is_served(hold.uid)]
        plan.ended_holds = [uid for uid in plan.ended_holds if not placer.is_served(uid)]
        cluster.change_holds(plan)
        await self._requeuer.wake(plan.wake)
        for notice in plan.notices:
            await self._notifier.tell(notice)

    async def record(self) -> None:
        """In the status, which a pod's author cannot write. Commands and the next leader read it there."""
        promised = self._cluster.ledger.promised
        wanted = {
            hold.ref: RecordedHold(kind, hold.node, tuple(sorted(map(str, hold.gpus))))
            for hold in promised.values()
            if (kind := self._recorded_kind(hold))
        }
        for pod, record in wanted.items():
            if self._recorded.get(pod) != record:
                fields = {"status": "True", "reason": record.kind, "message": record.message}
                await self._write(pod, fields | {"lastTransitionTime": clock.stamp(self._cluster.clock())})
                self._recorded[pod] = record
        for pod in self._recorded.keys() - wanted.keys():
            if pod.uid not in promised:  # a write now would make its Binding fail
                await self._write(pod, {"$patch": "delete"})
                del self._recorded[pod]

    def _recorded_kind(self, hold: Claim) -> Hold | None:
        if hold.hold is Hold.MOVE and (pod := self._cluster.queue.get(hold.uid)) and pod.wait:
            return Hold.CLEARING
        return hold.hold if hold.hold in (Hold.AGED, Hold.CLEARING) else None

    async def _write(self, pod: PodRef, condition: dict[str, str]) -> None:
        patch = {
            "metadata": {"uid": pod.uid},
            "status": {"conditions": [{"type": keys.HELD_CONDITION, **condition}]},
        }
        with ignoring(404, 409, 422):  # it is gone, or another pod has its name
            await self._api.call("PATCH", f"{pod.path}/status", patch, content_type=STRATEGIC_MERGE_PATCH)
