"""Evicts slices of lower priority for waiting pods, and holds their room."""

import asyncio

from gpuslice.core.planning import idle
from gpuslice.core.planning.borrowing import BorrowingPlanner
from gpuslice.core.planning.holds import plan_holds, will_be_met
from gpuslice.core.planning.plan import Plan
from gpuslice.core.planning.preemption import PreemptionPlanner
from gpuslice.core.state.claim import Hold
from gpuslice.kube.api import Api
from gpuslice_extender.controllers.evictor import Evictor, still_waits
from gpuslice_extender.controllers.notifier import Notifier
from gpuslice_extender.controllers.requeue import Requeuer
from gpuslice_extender.state import SchedulerState
from gpuslice_extender.turns import in_turns


class Preemptor:
    def __init__(
        self,
        cluster: SchedulerState,
        api: Api,
        evictor: Evictor,
        notifier: Notifier,
        requeuer: Requeuer,
        borrowing: BorrowingPlanner,
    ) -> None:
        self._cluster = cluster
        self._api = api
        self._evictor = evictor
        self._notifier = notifier
        self._requeuer = requeuer
        self._planner = PreemptionPlanner(borrowing)
        # A renewal would end a hold whose victims are not evicted yet, or put back one that has moved.
        self._changing_holds = asyncio.Lock()

    async def renew_holds(self) -> None:
        cluster = self._cluster
        async with self._changing_holds:
            cluster.catch_up()
            steps = plan_holds(cluster.placer, cluster.queue, self._evictor.rules())
            cluster.change_holds(await in_turns(steps))

    async def preempt(self) -> None:
        while plan := await self._next_plan():
            await self._requeuer.wake(plan.wake)
            if plan.holds:
                await self._take(plan)

    async def _next_plan(self) -> Plan | None:
        cluster = self._cluster
        cluster.catch_up()
        steps = self._planner.plan(cluster.placer, cluster.queue, self._evictor.rules())
        return await in_turns(steps)

    async def _take(self, plan: Plan) -> None:
        """Nobody is evicted until all the victims can be, and the pods are known to want their room still."""
        for hold in plan.holds:
            if not await still_waits(self._api, hold.ref):
                self._cluster.queue.drop(hold.uid)
                return
        if await self._evictor.could_evict(plan.evictions):
            async with self._changing_holds:
                if not self._still_works(plan):
                    return
                self._cluster.change_holds(plan)
                evicted = await self._evictor.evict(plan.evictions)
            for notice in plan.notices if evicted else ():
                await self._notifier.tell(notice)

    def _still_works(self, plan: Plan) -> bool:
        """The plan was made on a snapshot."""
        cluster, rules = self._cluster, self._evictor.rules()
        cluster.catch_up()
        if any(
            each.reason == idle.EVICTED and each.pod.uid not in cluster.ledger.idle for each in plan.evictions
        ):
            return False  # it has gone back to work
        uids = [*plan.ended_holds, *(notice.pod.uid for notice in plan.evictions)]
        going = list(filter(None, map(cluster.ledger.claim, uids)))
        for hold in plan.holds:
            pod, claim = cluster.queue.get(hold.uid), cluster.ledger.claim(hold.uid)
            if pod is None or rules.now < pod.preempt_after or (claim and claim.hold in (None, Hold.TURN)):
                return False
            if not will_be_met(cluster.placer, pod, hold, rules, going):
                return False
        return True
