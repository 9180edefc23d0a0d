"""Plans moves on a copy of the fleet, for `defrag`, `drain`, `why` and the page. It changes nothing."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from enum import StrEnum

import msgspec
from msgspec import Struct

from gpuslice.advice.budgets import in_force, read_budgets
from gpuslice.advice.trial import Trial
from gpuslice.advice.volumes import read_volumes
from gpuslice.cache.reach import Reach
from gpuslice.core.placement.table import Mask
from gpuslice.core.planning.eviction_rules import EvictionRules
from gpuslice.core.planning.groups import units
from gpuslice.core.planning.holds import recorded_holds
from gpuslice.core.planning.moving import goals
from gpuslice.core.planning.moving.board import Board
from gpuslice.core.planning.moving.goals import Moves
from gpuslice.core.planning.moving.moves import Mover, Step
from gpuslice.core.planning.moving.orders import FOR_A_WAITING_POD
from gpuslice.core.planning.moving.pins import Pin
from gpuslice.core.planning.order import queue_order
from gpuslice.core.planning.plan import finish
from gpuslice.core.request.quantity import format_mib
from gpuslice.core.state.claim import Claim
from gpuslice.fleet.gpu_names import GpuNames
from gpuslice.fleet.load import ASK_FOR_THE_ROLE, Fleet
from gpuslice.kube.api import Api
from gpuslice.kube.records import Pod
from gpuslice.kube.records.cluster import DisruptionBudget
from gpuslice.terminal.errors import Failure
from gpuslice.terminal.words import some_of

USUAL_MOST_MOVES = 50
_PLANS_THAT_TRUST_VOLUMES = 3


class Goal(StrEnum):
    PODS = "pods"  # let waiting pods run
    GPUS = "gpus"  # empty GPUs
    NODES = "nodes"  # empty nodes of slices

    @property
    def purpose(self) -> str:
        """As an evicted pod is told it."""
        return {Goal.PODS: FOR_A_WAITING_POD, Goal.NODES: "to empty its node of slices"}.get(
            self, "to empty its GPU"
        )


class Spot(Struct, frozen=True, rename="camel"):
    node: str
    gpus: list[str]  # as people name them, such as GPU 0
    uuids: list[str]


class PlannedPod(Struct, frozen=True, rename="camel"):
    namespace: str
    pod: str
    mib: int
    to: Spot
    source: Spot | None = None  # None for a pod that waits


class PlannedStep(Struct, frozen=True, rename="camel"):
    """Moves that are of use only together, and what they gain."""

    moves: list[PlannedPod]
    lets_run: list[PlannedPod]
    empties: list[Spot]
    borrows: dict[str, int]  # GPUs, by node


class Staying(Struct, frozen=True, rename="camel"):
    namespace: str
    pod: str
    cause: str
    reason: str
    passes: bool  # it is likely to end with nobody's help


class DefragReport(Struct, frozen=True, rename="camel"):
    goal: Goal | None  # None for a drain
    steps: list[PlannedStep]
    emptied_nodes: list[str]  # those left with no slices
    still_waiting: list[str]  # pods that these moves do not help, each as namespace/name
    pinned: dict[str, int]  # how many running pods may not move, by reason
    staying: list[Staying]  # on the GPU that is drained
    is_cut_short: bool  # a further plan may find more


class DefragPlan(Struct, frozen=True):
    report: DefragReport
    steps: list[Step]  # those of the report, as `fleet.moves` hands them to the extender


async def plan_defrag(
    api: Api, fleet: Fleet, goal: Goal | None = None, most_moves: int = USUAL_MOST_MOVES
) -> DefragPlan:
    """With no goal: for the waiting pods if moves would help any, and otherwise to empty GPUs."""
    planner = await _planner_for(api, fleet)
    for pod, _ in fleet.cache.queue.waiting():
        planner.trial.volumes.update(await read_volumes(api, fleet.pods[pod.uid]))
    # In a thread, so that the console goes on serving its pages.
    return await planner.with_volumes(api, lambda: asyncio.to_thread(planner.defrag, goal, most_moves))


async def plan_drain(api: Api, fleet: Fleet, node: str, uuid: str) -> DefragPlan:
    planner = await _planner_for(api, fleet)
    return await planner.with_volumes(api, lambda: asyncio.to_thread(planner.drain, node, uuid))


async def _planner_for(api: Api, fleet: Fleet) -> "Planner":
    if (budgets := await read_budgets(api)) is None:
        raise Failure(f"you may not list disruption budgets, which moves must keep. {ASK_FOR_THE_ROLE}")
    return Planner(Trial(fleet), budgets)


class Planner:
    """It does no I/O, except in `with_volumes`. Without that, a pod with a volume stays on its node."""

    def __init__(self, trial: Trial, budgets: Sequence[DisruptionBudget]) -> None:
        self.trial, self._fleet = trial, trial.fleet
        self._rules = EvictionRules(self._fleet.now(), in_force(budgets))
        self._trusts_volumes = False

    async def with_volumes(self, api: Api, plan: Callable[[], Awaitable[DefragPlan]]) -> DefragPlan:
        """Only the volumes of the pods that would move are read, and then the plan is made again."""
        self._trusts_volumes = True
        for _ in range(_PLANS_THAT_TRUST_VOLUMES):
            found = await plan()
            uids = [move.claim.uid for step in found.steps for move in step.moves]
            if not await self._fleet.cache.mobility.read_volumes(api, uids):
                return found
        self._trusts_volumes = False
        return await plan()

    def defrag(self, goal: Goal | None = None, most_moves: int = USUAL_MOST_MOVES) -> DefragPlan:
        if goal is Goal.PODS or (goal is None and self._fleet.cache.queue.waiting()):
            board = self._board()
            moves = finish(goals.for_waiting(board, self._waiting(board), most_moves))
            if goal or moves.steps:
                return self._plan(Goal.PODS, board, moves)
        board = self._board()
        moves = finish(goals.to_empty(board, most_moves, whole_nodes=goal is Goal.NODES))
        return self._plan(goal or Goal.GPUS, board, moves)

    def for_pod(self, uid: str) -> Step | None:
        """The moves for one waiting pod, or its group, as if no other waited."""
        board = self._board()
        unit = self._waiting(board, only=uid)
        return next(iter(finish(goals.for_waiting(board, unit, USUAL_MOST_MOVES)).steps), None)

    def drain(self, node: str, uuid: str) -> DefragPlan:
        board = self._board()
        uuids = [gpu.uuid for gpu in board.table.node(node).gpus if uuid in (gpu.uuid, gpu.parent)]
        moves = finish(goals.to_clear(board, node, uuids or [uuid]))
        lending = self.trial.fork().plan
        lending.close(node, uuids)
        for move in (move for step in moves.steps for move in step.moves):
            lending.remove(move.claim)
            lending.add(move.hold)
        for at, (claim, pin) in enumerate(moves.staying):
            if pin is Pin.NO_ROOM and (mover := board.mover(claim)):
                lending.remove(claim)
                if lending.place(mover.pod, mover.nodes):
                    moves.staying[at] = claim, Pin.BORROWING
        if lending.borrow:
            moves.steps.append(Step(borrow=dict(lending.borrow)))
        return self._plan(None, board, moves)

    def _board(self) -> Board:
        cache, placer = self._fleet.cache, self.trial.placer
        board = Board(placer, self._rules, Reach(cache.mobility, trusting=self._trusts_volumes))
        for hold in recorded_holds(placer, cache.queue, self._rules.now):
            board.add(hold)
        finish(board.survey())
        return board

    def _waiting(self, board: Board, only: str | None = None) -> Iterator[list[Mover]]:
        """Without the pods that can run as it is, if only on a borrowed GPU."""
        trial, queue, offers = self.trial, self._fleet.cache.queue, dict[object, Mask]()
        for unit in units(board, queue, queue_order(board, queue)):
            if only and all(pod.uid != only for pod in unit):
                continue
            movers = []
            for pending in unit:
                pod = self._fleet.pods[pending.uid]
                likeness = msgspec.json.encode([pod.spec, pod.metadata.labels, pod.metadata.namespace])
                if likeness not in offers:
                    offers[likeness] = board.table.mask(trial.offered(trial.rules_of(pod)))
                movers.append(Mover(pending, offers[likeness]))
            lending = trial.plan.fork()
            if not (all(lending.place(mover.pod, mover.nodes) for mover in movers) and lending.borrow):
                yield movers

    def _plan(self, goal: Goal | None, board: Board, moves: Moves) -> DefragPlan:
        left = {move.claim.node for step in moves.steps for move in step.moves}
        waiting = self._fleet.cache.queue.waiting()
        report = DefragReport(
            goal,
            [self.describe(step) for step in moves.steps],
            sorted(name for name in left if not board.table.node(name).claims),
            [str(pod.ref) for pod, _ in waiting if not board.is_served(pod.uid)],
            {pin.value: count for pin, count in Counter(board.pins.values()).most_common()},
            [
                Staying(
                    claim.namespace, claim.name, pin.name.lower().replace("_", "-"), pin.value, pin.passes
                )
                for claim, pin in moves.staying
            ],
            moves.is_cut_short,
        )
        return DefragPlan(report, moves.steps)

    def describe(self, step: Step) -> PlannedStep:
        def spot(claim: Claim) -> Spot:
            return self._spot(claim.node, [str(charge.gpu) for charge in claim.charges])

        return PlannedStep(
            [PlannedPod(c.namespace, c.name, c.mib, spot(hold), spot(c)) for c, hold in step.moves],
            [PlannedPod(hold.namespace, hold.name, hold.mib, spot(hold)) for hold in step.holds],
            [self._spot(node, [uuid]) for node, uuid in step.emptied],
            dict(step.borrow),
        )

    def _spot(self, node: str, uuids: Collection[str]) -> Spot:
        names = GpuNames(self._fleet.nodes[node])
        return Spot(node, [names[uuid] for uuid in uuids], list(uuids))


def moves_that_help(trial: Trial, pod: Pod, budgets: Sequence[DisruptionBudget] | None) -> Iterator[str]:
    """The remedy for a waiting pod, if there is one."""
    queue, planner = trial.fleet.cache.queue, Planner(trial, budgets or ())
    if not (pending := queue.get(pod.key)) or not (step := planner.for_pod(pod.key)):
        return
    moves = some_of([f"{claim.ref} ({format_mib(claim.mib)}) to {hold.node}" for claim, hold in step.moves])
    doubt = " A disruption budget may forbid that." * (budgets is None)
    outranks = all(claim.priority <= pending.priority for claim, _ in step.moves)
    if trial.fleet.policy.defrag.enabled and pending.may_preempt and outranks:
        yield f"Wait for gpuslice to move {moves}.{doubt}"
    else:
        yield f"Have an admin run gpuslice defrag --apply, which can move {moves}.{doubt}"
