"""Orders moves for waiting pods, where the policy allows that."""

from gpuslice.cache.reach import Reach
from gpuslice.core.planning.borrowing import BorrowingPlanner
from gpuslice.core.planning.groups import Unit, nodes_for, units
from gpuslice.core.planning.idle import replaces_an_idle_pod
from gpuslice.core.planning.moving.board import MOST_MOVES, Board
from gpuslice.core.planning.moving.goals import MOST_UNITS, Moves, for_waiting
from gpuslice.core.planning.moving.moves import Mover
from gpuslice.core.planning.moving.orders import FOR_A_WAITING_POD, order_for
from gpuslice.core.planning.moving.pins import Pin
from gpuslice.core.planning.order import queue_order
from gpuslice.kube.api import Api
from gpuslice_extender.controllers.evictor import Evictor
from gpuslice_extender.controllers.moves import Dispatcher
from gpuslice_extender.controllers.requeue import Requeuer
from gpuslice_extender.state import SchedulerState
from gpuslice_extender.turns import in_turns

WAIT_SECONDS = 10  # room often comes free by itself, and preemption goes first
_FRESH_SECONDS = 30  # how long kube-scheduler's word on where a pod may run is taken to hold
# After a plan that found nothing. A long one mostly rests already, so it gets a twelfth of a core.
_LEAST_PAUSE, _PAUSE_PER_SECOND = 5, 2


class Defragmenter:
    def __init__(
        self,
        cluster: SchedulerState,
        api: Api,
        evictor: Evictor,
        requeuer: Requeuer,
        borrowing: BorrowingPlanner,
        dispatcher: Dispatcher,
    ) -> None:
        self._cluster, self._api, self._evictor = cluster, api, evictor
        self._requeuer, self._borrowing, self._dispatcher = requeuer, borrowing, dispatcher
        self._passed_over: set[str] = set()  # in this pass through a queue that is too long for one plan
        self._settled: object = None  # the inputs of the last plan, if only a change can give another
        self._pause_until = 0.0

    async def defragment(self) -> None:
        cluster, placer, queue = self._cluster, self._cluster.placer, self._cluster.queue
        cluster.catch_up()
        now = cluster.clock()
        if not placer.policy.defrag.enabled or self._dispatcher.is_busy or now < self._pause_until:
            return
        left_out = self._dispatcher.lately_tried() | self._passed_over
        in_order = units(placer, queue, queue_order(placer, queue))
        wanting = [unit for unit in in_order if self._is_due(unit, left_out, now)]
        rules = self._evictor.rules()
        inputs = placer.policy, placer.table.generation, queue.revision, rules.revision, len(wanting)
        if not wanting:
            self._passed_over.clear()
        if not wanting or inputs == self._settled or rules.budgets is None:
            return
        board = Board(placer, rules, Reach(cluster.mobility, trusting=True))
        movers = [[Mover(pod, nodes_for(board, pod)) for pod in unit] for unit in wanting[: MOST_UNITS + 1]]
        await in_turns(board.survey())
        plan = await in_turns(for_waiting(board, movers, MOST_MOVES, by_priority=True, hurried=True))
        if plan.steps:
            await self._order(plan)
            return
        is_final = not (plan.is_cut_short or self._passed_over or Pin.YOUNG in board.pins.values())
        self._passed_over = (
            self._passed_over.union(plan.missed) if plan.is_cut_short and plan.missed else set()
        )
        self._settled = inputs if is_final else None
        self._pause_until = cluster.clock() + max(_LEAST_PAUSE, _PAUSE_PER_SECOND * (cluster.clock() - now))

    def _is_due(self, unit: Unit, left_out: set[str], now: float) -> bool:
        return all(
            pod.may_preempt
            and pod.created_at + WAIT_SECONDS <= now
            and pod.uid not in left_out
            and pod.uid not in self._borrowing.provided_for  # to borrow a GPU disturbs nobody
            and not self._cluster.placer.is_served(pod.uid)
            and pod.uid not in self._cluster.replacements.welcomed  # or two could move each other for ever
            and not replaces_an_idle_pod(self._cluster.placer, pod)
            for pod in unit
        )

    async def _order(self, plan: Moves) -> None:
        """Unless the plan rests on something unknown. That is then found out, for the next round."""
        cluster = self._cluster
        moving = [move.claim.uid for step in plan.steps for move in step.moves]
        pods = [pod for step in plan.steps for hold in step.holds if (pod := cluster.queue.get(hold.uid))]
        oldest = cluster.clock() - _FRESH_SECONDS
        stale = [pod for pod in pods if not (pod.wait and pod.wait.offer and pod.wait.since > oldest)]
        await self._requeuer.wake(stale)
        if await cluster.mobility.read_volumes(self._api, moving) or stale:
            return
        for step in plan.steps:
            self._dispatcher.add(order_for(step, FOR_A_WAITING_POD, cluster.clock()))
