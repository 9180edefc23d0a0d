"""Reads a pod that has no node into the queue."""

from gpuslice.core.state.queue import NodeRules, PendingPod, Queue
from gpuslice.kube.records import Pod


def read_pending(pod: Pod) -> PendingPod | None:
    """None if it has no request. Raise BadAnnotation if that is wrong."""
    if (applicant := pod.applicant()) is None:
        return None
    spec, affinity, group = pod.spec, pod.spec.affinity.get("nodeAffinity"), pod.group()
    terms = affinity.required.get("nodeSelectorTerms") if affinity and affinity.required else None
    return PendingPod(
        pod.ref,
        applicant,
        pod.resources(),
        spec.priority,
        created_at=pod.metadata.created_at or 0,
        version=pod.metadata.resource_version,
        scheduler=spec.scheduler_name,
        node_rules=NodeRules(spec.node_selector, terms or (), spec.tolerations),
        may_preempt=spec.preemption_policy != "Never",
        repels=pod.repels,
        one_per_node=bool(group) and pod.one_per_node,
        keeps_name=bool((owner := pod.metadata.controller) and owner.kind == "StatefulSet"),
        workload=pod.workload(group),
        grace_seconds=spec.termination_grace_period_seconds,
        recorded_hold=pod.recorded_hold(),
        unschedulable=pod.unschedulable,
        refused_by_filter=pod.refused_by_filter,
        nominated_node=pod.status.nominated_node_name,
    )


def enqueue(queue: Queue, pod: Pod) -> PendingPod | None:
    """The watch and filter mostly bring the same version, which is read once."""
    known = queue.get(pod.key)
    if known and 0 < int(pod.metadata.resource_version or 0) <= int(known.version or 0):
        return known
    pending = None
    try:
        pending = read_pending(pod)
    finally:
        if pending is None:
            queue.drop(pod.key)
    return pending and queue.put(pending)
