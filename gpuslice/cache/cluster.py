"""The ledger and the queue, and the watch handlers that keep them true. Commands use these too."""

import contextlib
import functools
import sys
from collections.abc import Callable, Set
from typing import Any

from gpuslice.cache.holders import HolderIndex
from gpuslice.cache.mobility import MobilityIndex
from gpuslice.cache.pending import enqueue
from gpuslice.cache.whole_gpus import WholeGpuIndex
from gpuslice.core.request import keys
from gpuslice.core.request.assignment import Charge, has_slices, read_charges, read_tenancy
from gpuslice.core.request.values import BadAnnotation
from gpuslice.core.state import node
from gpuslice.core.state.claim import Claim, Labels, State, Workload
from gpuslice.core.state.ledger import Ledger
from gpuslice.core.state.queue import Queue
from gpuslice.kube.api import leases_path
from gpuslice.kube.clock import seconds_of
from gpuslice.kube.policy import PolicyInForce
from gpuslice.kube.records import UNFINISHED, Lease, Node, Pod
from gpuslice.kube.watch import Watch

_NO_WORKLOAD = Workload()


class ClusterCache:
    def __init__(self, clock: Callable[[], float], namespace: str) -> None:
        self.clock = clock  # the API server's time, because Leases and pods are stamped with it
        self._namespace = namespace
        self.ledger = Ledger()
        self.holder_index = HolderIndex(namespace, clock)
        self.whole_gpus = WholeGpuIndex(namespace)
        self.mobility = MobilityIndex(clock)
        self.queue = Queue()
        self._reported: dict[str, node.Node] = {}  # before their holders and the policy are considered
        self.policy = PolicyInForce()
        self._applied = self.policy.current  # to the ledger's nodes
        self._leases: set[str] = set()
        self.time_sliced: set[str] = set()  # the nodes where the device plugin shares the GPUs

    def watches(self) -> list[Watch[Any]]:
        return [
            self.policy.watch,
            Watch(
                path="/api/v1/pods",
                kind=Pod,
                selector=UNFINISHED,
                only_lists_select=True,
                put=self.put_pod,
                drop=self.drop_pod,
                keep_only=self.keep_pods,
                after_batch=self.catch_up,
            ),
            Watch(
                path="/api/v1/nodes",
                kind=Node,
                put=self.put_node,
                drop=self.drop_node,
                keep_only=self.keep_nodes,
                after_batch=self.catch_up,
            ),
            Watch(
                path=leases_path(self._namespace),
                kind=Lease,
                put=self.put_lease,
                drop=self.drop_lease,
                keep_only=self.keep_leases,
                after_batch=self.catch_up,
            ),
        ]

    def catch_up(self) -> None:
        """Done as events arrive, so that no scheduler's call pays for a backlog."""
        if self._applied is not self.policy.current:
            self._applied = self.policy.current
            for name in self._reported:
                self._review_node(name)
        self.ledger.expire(self.clock())

    def put_pod(self, pod: Pod) -> None:
        if pod.finished:
            self.drop_pod(pod.key)
            return
        self._review_node(self.holder_index.put(pod))
        self.whole_gpus.put(pod)
        if pod.spec.node_name:
            self._put_bound(pod, claim := _claim_of(pod))
            self.mobility.put(pod, is_sliced=bool(claim.charges))
        if pod.spec.node_name or pod.metadata.deletion_timestamp:
            self.queue.drop(pod.key)
            return
        with contextlib.suppress(BadAnnotation):  # filter tells the pod
            if pending := enqueue(self.queue, pod):
                pending.watched = True
                self.queue.inherit(pending, self.clock())

    def drop_pod(self, uid: str, *, for_good: bool = True) -> None:
        self._review_node(self.holder_index.drop(uid, for_good=for_good))
        self.whole_gpus.drop(uid)
        self.mobility.drop(uid)
        self.queue.drop(uid)
        self.ledger.drop(uid)

    def keep_pods(self, uids: Set[str]) -> None:
        # A claim that is not yet bound may be newer than the listing. It expires or is settled.
        gone = {c.uid for c in self.ledger.claims() if c.state is State.BOUND and c.uid not in uids}
        for uid in gone | self.holder_index.missing_from(uids):
            self.drop_pod(uid, for_good=False)
        self.whole_gpus.keep_only(uids)
        for pod in self.queue:
            if pod.watched and pod.uid not in uids:
                self.queue.drop(pod.uid)
                self.ledger.drop(pod.uid, only=State.NOMINATED)

    def put_node(self, record: Node) -> None:
        empty = self._reported[record.key] = record.when_empty()
        (self.time_sliced.add if empty.time_sliced else self.time_sliced.discard)(record.key)
        self._review_node(record.key)
        self.whole_gpus.put_node(record)
        self.mobility.put_node(record)

    def drop_node(self, name: str) -> None:
        self._reported.pop(name, None)
        self.time_sliced.discard(name)
        self.ledger.set_node(name, None)
        self.whole_gpus.drop_node(name)
        self.mobility.drop_node(name)

    def keep_nodes(self, names: Set[str]) -> None:
        for name in set(self.ledger.node_names()) - names:
            self.drop_node(name)

    def put_lease(self, lease: Lease) -> None:
        self._leases.add(lease.key)
        self.ledger.set_lease(lease.key, lease.expiry)

    def drop_lease(self, name: str) -> None:
        self._leases.discard(name)
        self.ledger.set_lease(name, None)

    def keep_leases(self, names: Set[str]) -> None:
        for name in self._leases - names:
            self.drop_lease(name)

    def _review_node(self, name: str | None) -> None:
        if name and (empty := self._reported.get(name)):
            empty = node.as_held(empty, self.holder_index.holds)
            empty = node.as_recalled(empty, self.holder_index.is_recalled)
            self.ledger.set_node(name, node.in_pool(empty, self._applied))

    def _put_bound(self, pod: Pod, claim: Claim) -> None:
        """The extender overrides this, and needs the pod too."""
        self.ledger.put(claim)


def _claim_of(pod: Pod) -> Claim:
    meta = pod.metadata
    name, namespace = sys.intern(pod.spec.node_name), sys.intern(meta.namespace)
    charges: tuple[Charge, ...] = ()
    labels: Labels = ()
    if has_slices(meta.annotations):
        tenancy = read_tenancy(meta.annotations, namespace, pod.controller)
        charges = read_charges(meta.annotations, pod.containers(), tenancy)
    ends_by, workload, started_at = None, _NO_WORKLOAD, 0.0
    if charges:
        group = None
        with contextlib.suppress(BadAnnotation):  # its author has edited it
            group = pod.group()
        workload, started_at = pod.workload(group), pod.bound_at
        labels = _shared(tuple(meta.labels.items()))
        if meta.deletion_timestamp:  # it is the end of the grace period
            ends_by = seconds_of(meta.deletion_timestamp)
    where = meta.uid, name, State.BOUND, charges, pod.resources(), None
    return Claim(
        *where,
        namespace,
        meta.name,
        pod.spec.priority,
        labels,
        ends_by,
        pod.spec.termination_grace_period_seconds,
        idle=bool(charges) and keys.IDLE_SINCE in meta.annotations and keys.IDLE_SECONDS in meta.annotations,
        workload=workload,
        started_at=started_at,
    )


@functools.lru_cache(maxsize=4096)
def _shared(labels: Labels) -> Labels:
    """Replicas have equal labels, which need be kept only once."""
    return labels
