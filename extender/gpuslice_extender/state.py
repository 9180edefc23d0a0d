"""The cluster's cache, and what else the extender keeps in order to place pods. No I/O happens here."""

import time
from collections.abc import Callable, Container
from functools import partial

from gpuslice.cache.cluster import ClusterCache
from gpuslice.cache.warmup import ScorerWarmup
from gpuslice.core.placement.placer import Placer
from gpuslice.core.planning.groups import has_begun
from gpuslice.core.planning.holds import change_holds, recorded_holds
from gpuslice.core.planning.plan import Plan
from gpuslice.core.planning.stuck_pods import RefusedPod
from gpuslice.core.planning.turns import Turns
from gpuslice.core.request import keys
from gpuslice.core.request.quantity import parse_count
from gpuslice.core.request.refusal import node_refusal_in
from gpuslice.core.state.claim import Claim, PodRef, State
from gpuslice.core.state.pause_pods import Holder
from gpuslice.kube.records import Node, Pod
from gpuslice_extender.replacements import Replacements
from gpuslice_extender.resizes import Resizes


class SchedulerState(ClusterCache):
    def __init__(self, clock: Callable[[], float] = time.time, namespace: str = "gpuslice") -> None:
        super().__init__(clock, namespace)
        self.placer = Placer(self.ledger)
        self.resizes = Resizes(self.placer)
        self.replacements = Replacements(self.ledger)
        self.turns = Turns(self.placer, self.queue, self.resizes.due)
        self.warmup = ScorerWarmup()
        self.refused: dict[str, RefusedPod] = {}
        self.undated: dict[str, tuple[PodRef, int]] = {}  # bound pods that lack their class's deadline
        self.suspect_nodes: dict[str, None] = {}  # in turn: a pod there may be unable to stay
        self.on_end: Callable[[Pod], None] = lambda _: None  # told once of each bound pod with slices

    def catch_up(self) -> None:
        super().catch_up()
        self.placer.policy = self.policy.current
        self.placer.catch_up(self.clock())

    def change_holds(self, plan: Plan) -> None:
        change_holds(self.placer, self.queue, plan)

    def put_pod(self, pod: Pod) -> None:
        if pod.finished and (claim := self.ledger.claim(pod.key)) and claim.charges and pod.spec.node_name:
            self.on_end(pod)
        super().put_pod(pod)

    def drop_pod(self, uid: str, *, for_good: bool = True) -> None:
        super().drop_pod(uid, for_good=for_good)
        self.refused.pop(uid, None)
        self.resizes.drop(uid)
        self.undated.pop(uid, None)

    def release(self, holder: Holder) -> None:
        """Take a holder's GPU out of the ledger, which must happen before the holder is deleted."""
        holder.leaving = True
        self._review_node(holder.node)

    def recall(self, uids: Container[str]) -> None:
        """Close the GPUs of these holders to new slices, and open those that were closed before."""
        for uid, holder in self.holder_index.holders.items():
            if holder.recalled != (uid in uids):
                holder.recalled = not holder.recalled
                self._review_node(holder.node)

    def new_term(self) -> None:
        self.queue.new_term(self.clock(), partial(has_begun, self.placer, self.queue))
        self.placer.earmarks = {}
        self.resizes.new_term()
        # Another leader may have put slices on a GPU that this replica had meant to give back.
        for holder in self.holder_index.holders.values():
            holder.leaving = holder.recalled = False
            self._review_node(holder.node)
        for uid in list(self.ledger.promised):
            self.ledger.drop(uid, only=State.NOMINATED)
        self.catch_up()
        self.change_holds(Plan(list(recorded_holds(self.placer, self.queue, self.clock()))))

    def put_node(self, record: Node) -> None:
        super().put_node(record)
        self.suspect_nodes[record.key] = None

    def drop_node(self, name: str) -> None:
        super().drop_node(name)
        self.suspect_nodes.pop(name, None)  # a standby never checks them

    def _put_bound(self, pod: Pod, claim: Claim) -> None:
        if claim.charges:
            if self.ledger.claim(claim.uid) is None:
                self.suspect_nodes[claim.node] = None
                self.warmup.note(pod)
            if any(charge.mode is None for charge in claim.charges):
                self.suspect_nodes[claim.node] = None
            self._note_refusal(pod)
            self._note_deadline(pod)
            claim = self.resizes.note(pod, claim, self.clock())
        super()._put_bound(pod, claim)

    def _note_deadline(self, pod: Pod) -> None:
        seconds = parse_count(pod.metadata.annotations.get(keys.MAX_RUN_SECONDS, ""))
        if seconds and seconds < (pod.spec.active_deadline_seconds or 2**31):
            self.undated[pod.key] = pod.ref, seconds
        else:
            self.undated.pop(pod.key, None)

    def _note_refusal(self, pod: Pod) -> None:
        messages = pod.waiting_messages()
        refusal = next(filter(None, map(node_refusal_in, messages)), None)
        if not messages or pod.metadata.deletion_timestamp:
            self.refused.pop(pod.key, None)
        elif known := self.refused.get(pod.key):
            known.message = refusal
        elif refusal:
            self.refused[pod.key] = RefusedPod(pod.ref, self.clock(), refusal)
