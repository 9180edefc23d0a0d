"""Carries out orders: holds the room, records that, evicts, and follows each pod to its new place."""

import logging
from collections.abc import Callable

import msgspec
from cachetools import TTLCache

from gpuslice.cache.orders import OrderBook, new_key
from gpuslice.cache.reach import Reach
from gpuslice.core.planning.moving.moves import pin_of, stand_in_for
from gpuslice.core.planning.moving.orders import SECONDS_TO_BEGIN, CannotMove, Order, Part, Stage, holds_for
from gpuslice.core.planning.moving.pins import Pin
from gpuslice.core.planning.plan import Notice, Plan
from gpuslice.core.state.claim import Claim, State
from gpuslice.kube.api import Api, ApiError
from gpuslice_extender import replacements
from gpuslice_extender.controllers.borrowing import Borrower
from gpuslice_extender.controllers.evictor import Evictor
from gpuslice_extender.controllers.notifier import Notifier
from gpuslice_extender.state import SchedulerState

log = logging.getLogger(__name__)

_SECONDS_ON_SHOW = 60  # for the command to read how its order ended
_SECONDS_BETWEEN_TRIES = 600  # for one pod, so that one which never takes its room cannot churn the fleet


class Inbox:
    """The stored orders. Every replica follows them, so that a new leader has them at once."""

    def __init__(self, api: Api, namespace: str, clock: Callable[[], float]) -> None:
        self.book = OrderBook(api, namespace)
        self.orders: dict[str, Order] = {}
        # By order: the UIDs of the waiting pods that any leader has lately tried to make room for.
        self.tries: TTLCache[str, list[str]] = TTLCache(100_000, _SECONDS_BETWEEN_TRIES, clock)
        # Readiness does not wait for it, so an extender without this right still places pods.
        self.watch = self.book.watch(self._see)

    def note_try(self, key: str, order: Order) -> None:
        self.tries[key] = [part.pod.uid for part in order.parts if part.waits]

    def _see(self, orders: dict[str, Order]) -> None:
        for key in orders.keys() - self.orders.keys():
            self.note_try(key, orders[key])
        self.orders = orders


class Dispatcher:
    """During a term its own copy of an order is the true one, since the watch lags behind its writes."""

    def __init__(
        self,
        cluster: SchedulerState,
        api: Api,
        inbox: Inbox,
        evictor: Evictor,
        notifier: Notifier,
        borrower: Borrower,
        may_act: Callable[[], bool],
    ) -> None:
        self._cluster, self._api, self._inbox = cluster, api, inbox
        self._evictor, self._notifier, self._borrower, self._may_act = evictor, notifier, borrower, may_act
        self._orders: dict[str, Order] = {}
        self._written: dict[str, bytes] = {}
        cluster.replacements.awaited.clear()
        self._take_up()  # before any pod is placed in this term

    @property
    def is_busy(self) -> bool:
        return not all(order.has_ended for order in self._orders.values())

    def lately_tried(self) -> set[str]:
        """The UIDs of the waiting pods for which nothing more may move yet."""
        return {uid for uids in self._inbox.tries.values() for uid in uids}

    def add(self, order: Order) -> None:
        key = new_key(order.asked_at + len(self._orders) / 1e6)
        self._orders[key] = order
        self._inbox.note_try(key, order)

    async def dispatch(self) -> None:
        self._take_up()
        for key, order in list(self._orders.items()):
            if order.stage is Stage.ASKED and self._may_act():
                await self._begin(order)
            if order.stage is Stage.MOVING:
                await self._store(key, order)  # nothing is evicted until the next leader could carry on
                await self._evict(order)
                await self._follow(order)
            await self._store(key, order)
            if order.has_ended and order.until < self._cluster.clock():
                await self._forget(key, order)

    async def _forget(self, key: str, order: Order) -> None:
        await self._inbox.book.remove(key)
        if key in self._inbox.orders:  # it would be taken up again
            return
        del self._orders[key], self._written[key]
        # An eviction that got no answer may have landed, which the watch has shown by now.
        if all(part.waits or (not part.evicted and self._is_running(part)) for part in order.parts):
            self._inbox.tries.pop(key, None)

    def _is_running(self, part: Part) -> bool:
        claim = self._cluster.ledger.claim(part.pod.uid)
        return claim is not None and claim.is_running

    def _take_up(self) -> None:
        for key, stored in self._inbox.orders.items():
            if key not in self._orders:
                self._written[key] = msgspec.json.encode(stored)
                order = self._orders[key] = msgspec.json.decode(self._written[key], type=Order)
                for part in order.parts if order.stage is Stage.MOVING else ():
                    self._resume(order, part)

    def _resume(self, order: Order, part: Part) -> None:
        """The last leader may have evicted the pod, and even placed its replacement, and not said so."""
        cluster, hold = self._cluster, part.hold
        if hold is None or part.arrived:
            return
        if hold.uid != stand_in_for(part.pod.uid):
            cluster.change_holds(Plan([hold]))
            if not part.waits:
                cluster.replacements.welcomed[hold.uid] = None
            return
        part.evicted = not self._is_running(part)
        for claim in cluster.ledger.sliced_claims(part.node) if part.evicted else ():
            is_heir = claim.workload.controller == hold.workload.controller and claim.gpus == hold.gpus
            is_counted = any(each.arrived and each.arrived.uid == claim.uid for each in order.parts)
            if is_heir and claim.is_running and claim.started_at >= int(order.asked_at) and not is_counted:
                part.hold, part.arrived = None, claim
                return
        cluster.ledger.put(hold)
        if part.evicted:
            cluster.replacements.awaited[part.pod.uid] = part

    async def _begin(self, order: Order) -> None:
        cluster, moving = self._cluster, [part for part in order.parts if not part.waits]
        try:
            if order.asked_at + SECONDS_TO_BEGIN < cluster.clock():
                raise CannotMove(f"it was not taken up within {SECONDS_TO_BEGIN} seconds")
            await self._borrow(order)
            await cluster.mobility.read_volumes(self._api, [part.pod.uid for part in moving])
            self._holds_for(order)
            if not await self._evictor.could_evict(_farewell(order, part) for part in moving):
                raise CannotMove("the API server would refuse an eviction, as for a disruption budget")
            holds = self._holds_for(order)  # again, with no await between this and the booking
        except CannotMove as error:
            cluster.replacements.endings[replacements.CALLED_OFF] += len(moving)
            order.problem = str(error)
            self._end(order)
            return
        for part, hold in zip(order.parts, holds, strict=True):
            part.hold, order.until = hold, hold.until or 0
            cluster.ledger.put(hold)
        order.stage = Stage.MOVING

    def _holds_for(self, order: Order) -> list[Claim]:
        cluster = self._cluster
        cluster.catch_up()
        reach = Reach(cluster.mobility, trusting=False)
        return holds_for(order, cluster.placer, cluster.queue, self._evictor.rules(), reach)

    async def _borrow(self, order: Order) -> None:
        placer = self._cluster.placer
        if sum(order.borrow.values()) > self._borrower.planner.allowance(placer):
            raise CannotMove("no more GPUs may be borrowed")
        for node, count in order.borrow.items():
            if count > sum(gpu.lendable for gpu in placer.table.node(node).gpus):
                raise CannotMove(f"{node} has no GPU to borrow")
            try:
                for _ in range(count):
                    await self._borrower.start_holder(node)
            except ApiError as error:
                raise CannotMove(f"no GPU of {node} could be borrowed: {error}") from error

    async def _evict(self, order: Order) -> None:
        cluster, ledger, evicted = self._cluster, self._cluster.ledger, 0
        for part in [each for each in order.parts if each.hold and not (each.waits or each.evicted)]:
            if not self._may_act():
                return
            cluster.catch_up()
            if lost := next((p for p in order.parts if p.hold and not ledger.claim(p.hold.uid)), None):
                self._call_off(order, f"the room that was held for {lost.pod} is no longer held")
                return
            if pin := self._pin_of(part):
                self._call_off(order, f"{part.pod} may not move, because {pin}")
                return
            cluster.replacements.awaited[part.pod.uid] = part  # it can come before the API server's answer
            if not await self._evictor.evict([_farewell(order, part)]):
                self._call_off(order, f"the API server refused to evict {part.pod}")
                return
            part.evicted, evicted = True, evicted + 1
        for part in (each for each in order.parts if each.waits and evicted):
            news = f"Room on {part.node} is held for this pod. Pods moved to other GPUs: {evicted}."
            await self._notifier.tell(Notice(part.pod, "MakingRoom", news))

    def _pin_of(self, part: Part) -> Pin | None:
        """Budgets are left to the eviction, since a new leader may not have read them yet."""
        cluster = self._cluster
        if (claim := cluster.ledger.claim(part.pod.uid)) is None:
            return None
        pin = pin_of(cluster.placer, claim, self._evictor.rules(), Reach(cluster.mobility, trusting=False))
        return None if pin is Pin.BUDGET else pin

    def _call_off(self, order: Order, problem: str) -> None:
        """The pods that have been evicted already keep their holds."""
        order.problem = problem
        for part in order.parts:
            if part.hold and not part.evicted:
                self._release(part, replacements.CALLED_OFF)

    async def _follow(self, order: Order) -> None:
        cluster, late = self._cluster, list[Claim]()
        for pod in cluster.queue if cluster.replacements.awaited else ():
            if cluster.replacements.welcome(pod):  # an earlier leader has refused it, so filter won't see it
                cluster.queue.recheck(pod)
        for part in order.parts:
            if not (hold := part.hold):
                continue
            claim = cluster.ledger.claim(hold.uid)
            if claim and claim.state is State.BOUND:
                part.arrived, is_there = claim, claim.gpus == hold.gpus
                self._release(part, replacements.AS_PLANNED if is_there else replacements.ELSEWHERE)
            elif part.waits and not claim and hold.uid not in cluster.queue:  # it has been deleted
                part.hold = None
            elif order.until <= cluster.clock():
                who = str(part.pod) if part.waits else f"the replacement of {part.pod}"
                order.problem = order.problem or f"{who} was not placed in time"
                self._release(part, replacements.NOT_PLACED)
                if hold.uid in cluster.queue:
                    late.append(hold)
        if not any(part.hold for part in order.parts):
            self._end(order)
        for hold in late:
            news = (
                f"Room on {hold.node} was held for this pod, which did not get it. `gpuslice why` says why."
            )
            await self._notifier.tell(Notice(hold.ref, "MoveFailed", news))

    def _release(self, part: Part, ending: str) -> None:
        if part.hold:
            self._cluster.change_holds(Plan(ended_holds=[part.hold.uid]))
        part.hold = None
        self._cluster.replacements.awaited.pop(part.pod.uid, None)
        if not part.waits:
            self._cluster.replacements.endings[ending] += 1

    def _end(self, order: Order) -> None:
        order.stage = Stage.FAILED if order.problem else Stage.DONE
        order.until = self._cluster.clock() + _SECONDS_ON_SHOW
        if order.problem:
            log.warning("moves %s failed: %s", order.purpose, order.problem)

    async def _store(self, key: str, order: Order) -> None:
        if (text := msgspec.json.encode(order)) != self._written.get(key):
            await self._inbox.book.write(key, order)
            self._written[key] = text


def _farewell(order: Order, part: Part) -> Notice:
    message = f"Evicted {order.purpose}. Room for its replacement is held on {part.node}."
    return Notice(part.pod, "Moved", message)
