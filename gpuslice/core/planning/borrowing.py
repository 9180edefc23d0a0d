"""Decides which GPUs to borrow from the device plugin for waiting pods, and which idle ones to give back.

Each round starts from the pods and inventories as they are, so a new leader needs nothing from the old one.
"""

from collections import Counter
from collections.abc import Container, Mapping, Sequence, Set

from cachetools import TTLCache

from gpuslice.core.placement.placer import Placer
from gpuslice.core.placement.table import Mask
from gpuslice.core.planning.groups import Unit, hardest_first, nodes_for, units
from gpuslice.core.planning.lending_snapshot import LendingSnapshot
from gpuslice.core.planning.order import in_order
from gpuslice.core.planning.plan import Plan, Steps
from gpuslice.core.state.node import Gpu
from gpuslice.core.state.pause_pods import Holder
from gpuslice.core.state.queue import PendingPod, Queue

_SECONDS_TO_BE_SCHEDULED = 15
_SECONDS_TO_SHOW_IN_INVENTORY = 120
_SECONDS_BARRED = 30  # for a node where a holder got no GPU
_SECONDS_SHUNNED = 600  # for a node where a pod did not come to the GPU that was borrowed for it
_PODS_PLANNED_PER_ROUND = 500


class BorrowingPlanner:
    def __init__(self, queue: Queue, holders: Mapping[str, Holder], relied_on: Container[str]) -> None:
        """The caller keeps all three up to date. `relied_on` has the holders with slices."""
        self._queue = queue
        self._holders = holders
        self._relied_on = relied_on
        self._now = 0.0
        self._since: dict[tuple[str, bool], float] = {}  # when a holder was first seen idle, or with no GPU
        self._coming: dict[str, Holder] = {}
        self._barred: TTLCache[str, None] = TTLCache(10_000, _SECONDS_BARRED, lambda: self._now)
        self._meant_for: dict[str, str] = {}  # pod to node
        self._shunned: TTLCache[str, frozenset[str]] = TTLCache(100_000, _SECONDS_SHUNNED, lambda: self._now)
        self._last: tuple[object, LendingSnapshot, list[PendingPod]] | None = None
        self.provided_for: dict[str, PendingPod] = {}  # waiting pods that need no new node
        self.kept_free: Set[str] = set()  # nodes whose free GPUs are owed to whole-GPU pods

    def allowance(self, placer: Placer) -> int:
        """How many more GPUs the policy lets it borrow."""
        return max(placer.policy.borrowing.max_gpus - len(self._holders), 0)

    def plan(self, placer: Placer, now: float) -> Steps[Plan]:
        self._now = now
        if not (self._holders or self._coming or placer.table.lendable.any()):
            self.provided_for, self._last = {}, None
            return Plan()
        self._note_coming(placer)
        inputs = placer.policy, placer.table.generation, self._queue.revision, self.allowance(placer)
        memory = set(self._coming), {*self._barred, *self.kept_free}, dict(self._shunned)
        if not self._last or self._last[0] != (inputs, memory):
            fleet = self.snapshot(placer)
            self._last = (inputs, memory), fleet, (yield from self._place_waiting(fleet))
        _, fleet, unsure = self._last

        # Nothing yields from here on, so no slice can arrive on a GPU that goes.
        placer.catch_up(now)
        spares = placer.policy.borrowing.spare_gpus if placer.policy.shares_anywhere else 0
        idle, kept = self._idle(placer, fleet, spares)
        more = fleet.spares(spares - kept - len(fleet.coming - fleet.taken))
        return Plan(borrow=fleet.borrow + more, give_back=idle, wake=unsure)

    def expect(self, holder: Holder) -> None:
        """For one that was just made, and may fail before the next round."""
        self._coming[holder.pod.uid] = holder

    def awaited(self) -> dict[str, int]:
        """By node, the highest priority among the waiting pods that were planned there."""
        pods = sorted(self.provided_for.values(), key=lambda pod: pod.priority)
        return {self._meant_for[pod.uid]: pod.priority for pod in pods if pod.uid in self._meant_for}

    def could_provide(self, placer: Placer, pod: PendingPod) -> bool:
        """Whether the pod fits now, or would on a borrowed GPU."""
        fleet = self.snapshot(placer)
        return fleet.could_place(pod, self._offered(fleet, pod))

    def snapshot(self, placer: Placer) -> LendingSnapshot:
        coming = Counter(holder.node for holder in self._coming.values())
        return LendingSnapshot(placer, coming, {*self._barred, *self.kept_free}, self.allowance(placer))

    def _note_coming(self, placer: Placer) -> None:
        for uid, holder in self._coming.items():
            if uid not in self._holders:
                self._barred[holder.node] = None  # it failed, as when the inventory hid a GPU's user
        self._coming = {
            uid: holder
            for uid, holder in self._holders.items()
            if not holder.leaving and gpu_of(placer, holder) is None
        }

    def _place_waiting(self, fleet: LendingSnapshot) -> Steps[list[PendingPod]]:
        """Return the pods that could be helped, but of which only kube-scheduler knows where they may run."""
        self._meant_for = {uid: node for uid, node in self._meant_for.items() if uid in self._queue}
        planned, unsure = dict[str, PendingPod](), list[PendingPod]()
        for unit in units(
            fleet, self._queue, in_order(fleet, self._queue, [pod for pod, _ in self._queue.waiting()])
        ):
            pods = [pod for pod in hardest_first(fleet, unit) if not fleet.is_served(pod.uid)]
            if unknown := [pod for pod in pods if pod.wait and pod.wait.offer is None]:
                unsure += (pod for pod in unknown if fleet.could_place(pod, fleet.table.offered(None)))
            elif len(pods) < 2 or len((yield from self._place_each(fleet.fork(), pods))) == len(pods):
                nodes = yield from self._place_each(fleet, pods)
                for pod, node in zip(pods, nodes, strict=False):
                    self._meant_for[pod.uid], planned[pod.uid] = node, pod
            for pod in pods:
                if pod.uid not in planned and not unknown:
                    self._meant_for.pop(pod.uid, None)
            if len(planned) + len(unsure) >= _PODS_PLANNED_PER_ROUND:
                break
            yield
        self.provided_for = planned
        return unsure

    def _place_each(self, fleet: LendingSnapshot, pods: Unit) -> Steps[list[str]]:
        """Their nodes, up to the first that has none."""
        nodes = list[str]()
        for pod in pods:
            if not (found := fleet.place(pod, self._offered(fleet, pod, nodes))):
                break
            nodes.append(found.node)
            yield
        return nodes

    def _offered(self, fleet: LendingSnapshot, pod: PendingPod, of_its_mates: Sequence[str] = ()) -> Mask:
        offered = nodes_for(fleet, pod, of_its_mates)
        offered[fleet.table.columns(list(self._shunned.get(pod.uid, ())))] = False
        return offered

    def _shun(self, node: str) -> None:
        """A pod may not fit beside its holder, as when that takes the node's last place for a pod.

        One that still shows our own refusal has only not been tried again, as when kube-scheduler is down.
        """
        for uid in [uid for uid, meant in self._meant_for.items() if meant == node]:
            pod = self._queue.get(uid)
            if pod and pod.unschedulable and not (uid in self.provided_for or pod.refused_by_filter):
                self._shunned[uid] = frozenset([*self._shunned.get(uid, ()), self._meant_for.pop(uid)])

    def _idle(self, placer: Placer, fleet: LendingSnapshot, spares: int) -> tuple[list[Holder], int]:
        """The holders to let go, and how many idle ones stay as spares."""
        rules, going, since, kept = placer.policy.borrowing, [], {}, 0
        excess = sum(not holder.leaving for holder in self._holders.values()) - rules.max_gpus
        for uid, holder in self._holders.items():
            if holder.leaving or uid in self._relied_on:
                continue
            gpu, node = gpu_of(placer, holder), placer.table.node(holder.node)
            if gpu and (gpu.clients or gpu.uuid in fleet.taken or gpu.uuid in fleet.kept):
                continue
            if is_quarantine(placer, holder):
                continue
            state = uid, gpu is None
            since[state] = self._since.get(state, self._now)
            patience: float = rules.return_after_seconds
            if not node.name or node.cordoned or excess > 0:
                patience = 0
            elif gpu is None:
                patience = _SECONDS_TO_SHOW_IN_INVENTORY if holder.bound else _SECONDS_TO_BE_SCHEDULED
            elif kept < spares and not (gpu.closed or node.traits.closed):
                kept += 1
                continue
            if self._now - since[state] >= patience:
                excess -= 1
                going.append(holder)
                if gpu and patience:
                    self._shun(holder.node)
        self._since = since
        return going, kept


def gpu_of(placer: Placer, holder: Holder) -> Gpu | None:
    return next((gpu for gpu in placer.table.node(holder.node).gpus if gpu.holder == holder.pod.uid), None)


def is_quarantine(placer: Placer, holder: Holder) -> bool:
    """Whether it keeps a bad GPU from whole-GPU pods. Such a GPU may drop out of the inventory."""
    if gpu := gpu_of(placer, holder):
        return gpu.fault is not None
    return holder.quarantine and bool(placer.table.node(holder.node).name)


def needs_protection(placer: Placer, holder: Holder, relied_on: Container[str]) -> bool:
    """Whether a drain must wait for its slices. A driver upgrade evicts only holders, and would for ever."""
    if placer.table.node(holder.node).upgrading:
        return False
    # A slice that is being deleted still runs, and has its claim.
    return holder.pod.uid in relied_on or bool(
        holder.protected and (gpu := gpu_of(placer, holder)) and gpu.clients
    )
