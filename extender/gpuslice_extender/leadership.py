"""Decides when this replica places pods, and runs the work that only such a replica may do."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from gpuslice.core.state.policy_warnings import caveats
from gpuslice.kube.api import Api
from gpuslice.kube.election import Election
from gpuslice.kube.service import every
from gpuslice.kube.watch import Watch
from gpuslice_extender.controllers.borrowing import Borrower
from gpuslice_extender.controllers.deadlines import set_deadlines
from gpuslice_extender.controllers.defrag import Defragmenter
from gpuslice_extender.controllers.evictor import Evictor
from gpuslice_extender.controllers.groups import GroupKeeper
from gpuslice_extender.controllers.holder_budget import HolderBudget
from gpuslice_extender.controllers.holds import HoldKeeper
from gpuslice_extender.controllers.moves import Dispatcher, Inbox
from gpuslice_extender.controllers.notifier import Notifier
from gpuslice_extender.controllers.pause_pods import PausePods
from gpuslice_extender.controllers.preemption import Preemptor
from gpuslice_extender.controllers.recall import Recaller
from gpuslice_extender.controllers.requeue import Requeuer
from gpuslice_extender.controllers.resize import Resizer
from gpuslice_extender.controllers.scale_up import ScaleUp
from gpuslice_extender.controllers.stuck_pods import StuckPods
from gpuslice_extender.settings import Settings
from gpuslice_extender.state import SchedulerState
from gpuslice_extender.turns import in_turns
from gpuslice_extender.verbs.bind import Binder
from gpuslice_extender.verbs.bind_attempts import WRITE_SECONDS

log = logging.getLogger(__name__)

LEASE = "gpuslice-extender"
_QUICK_SECONDS = 1.0


class Leadership:
    """With no election this is the only replica, and it has one term."""

    def __init__(
        self,
        cluster: SchedulerState,
        watches: Sequence[Watch[Any]],
        api: Api,
        election: Election | None,
        settings: Settings,
    ) -> None:
        self._cluster = cluster
        self._watches = watches
        self._api = api
        self._election = election
        self._settings = settings
        self._started_at = time.monotonic()
        self._caught_up = False  # in this term
        self._term_began = math.inf
        self.binder = Binder(cluster, api, self.places)
        self._notifier = Notifier(api, cluster.clock)
        self.evictor = Evictor(api, self._notifier, cluster.clock)
        self.inbox = Inbox(api, settings.namespace, cluster.clock)

    def places(self) -> bool:
        return self._caught_up and (self._election is None or self._election.may_act())

    def is_slow_to_catch_up(self) -> bool:
        return not self._caught_up and time.monotonic() > self._term_began + _QUICK_SECONDS

    async def run(self) -> None:
        if self._election:
            await self._election.campaign(self._term)
        else:
            await self._term()

    async def hand_over(self) -> None:
        """Call this once `run` has been cancelled."""
        self._caught_up = False
        if self._election:
            await self._election.resign(await self.binder.finish())

    async def _term(self) -> None:
        self._term_began = time.monotonic()
        try:
            if self._election or await self._outwait_the_last_process():
                orders = [self.inbox.watch] if self.inbox.watch.listed.is_set() else []
                await asyncio.gather(*(watch.catch_up(self._api) for watch in (*self._watches, *orders)))
            await self._warm_up()
            self._cluster.new_term()
            self.binder.new_term()
            self._caught_up = True
            log.info("placing pods, after %.1f s of catching up", time.monotonic() - self._term_began)
            async with asyncio.TaskGroup() as tasks:
                for seconds, work in self.controllers():
                    tasks.create_task(every(seconds, work, only_if=self.places))
        finally:
            self._caught_up, self._term_began = False, math.inf

    async def _outwait_the_last_process(self) -> bool:
        """A lone replica has no Lease to say when earlier Bindings have landed. Return whether one may have.

        Only a pod that was listed as unbound or resizing has a write in flight, so most starts do not wait.
        """
        if may_be_binding := bool(self._cluster.queue or self._cluster.resizes):
            await asyncio.sleep(self._started_at + WRITE_SECONDS - time.monotonic())
        return may_be_binding

    async def _warm_up(self) -> None:
        """So that no filter call has to."""
        self._cluster.catch_up()
        await in_turns(self._cluster.warmup.observe(self._cluster.placer))

    def controllers(self) -> list[tuple[float, Callable[[], Awaitable[None]]]]:
        """Each with the seconds between its rounds. They are new in each term."""
        cluster, api = self._cluster, self._api

        async def write_policy_status() -> None:
            cluster.catch_up()
            policy = cluster.placer.policy
            nodes = cluster.placer.table.one_of_each_kind() if policy.pools or policy.classes else []
            await cluster.policy.write_status(api, caveats(policy, nodes))

        pods = PausePods(api, self._settings.namespace, self._settings.image)
        evictor, notifier = self.evictor, self._notifier
        requeuer = Requeuer(cluster, api, notifier)
        stuck = StuckPods(cluster, pods, evictor, notifier, self._settings.evict_refused_after)
        borrower = Borrower(cluster, pods, notifier, requeuer)
        budget = HolderBudget(api, self._settings.namespace, self._settings.holder_budget, cluster.clock)
        scale_up = ScaleUp(cluster, pods, notifier, borrower.planner, self._settings.routing.allowed)
        preemptor = Preemptor(cluster, api, evictor, notifier, requeuer, borrower.planner)
        resizer = Resizer(cluster, api, self.binder, notifier, evictor, self.places)
        holds = HoldKeeper(cluster, api, notifier, requeuer)
        dispatcher = Dispatcher(cluster, api, self.inbox, evictor, notifier, borrower, self.places)
        defragmenter = Defragmenter(cluster, api, evictor, requeuer, borrower.planner, dispatcher)
        return [
            (0.1, resizer.resize),
            (0.5, resizer.evict_idle),
            (1, resizer.settle),
            (0.25, requeuer.requeue),
            (0.5, requeuer.report),
            (10, requeuer.expire),
            (1, self.binder.settle),
            (1, stuck.evict_refused),
            (0.5, stuck.evict_unheld),
            (1, stuck.check_nodes),
            (0.5, Recaller(cluster, api, evictor, notifier, borrower.planner).recall),
            (0.5, borrower.balance),
            (0.5, partial(borrower.protect, budget)),
            (1, borrower.mark_quarantines),
            (5, borrower.sweep),
            (1, scale_up.balance),
            (0.25, preemptor.renew_holds),
            (0.25, preemptor.preempt),
            (1, defragmenter.defragment),
            (0.25, dispatcher.dispatch),
            (0.5, holds.hold),
            (0.5, holds.record),
            (0.5, GroupKeeper(cluster, api, evictor).check),
            (1, partial(set_deadlines, cluster, api)),
            (1, write_policy_status),
            (5, self._warm_up),
        ]
