"""Remedies for a node that has the GPU memory, and fails one of kube-scheduler's checks."""

from msgspec import structs

from gpuslice.advice import spread, volumes
from gpuslice.advice.obstacle import Obstacle
from gpuslice.advice.scheduler_checks import format_cpu
from gpuslice.advice.trial import Trial
from gpuslice.core.policy.resolve import Applicant
from gpuslice.core.request.quantity import format_mib
from gpuslice.core.state.node import HOLDER_WANTS
from gpuslice.kube.records import Node, Pod
from gpuslice.kube.records.nodes import CORDON

_AFFINITIES = {
    "node-affinity": "nodeAffinity",
    "pod-affinity": "podAffinity",
    "pod-anti-affinity": "podAntiAffinity",
}


def cure(trial: Trial, pod: Pod, applicant: Applicant, name: str, obstacle: Obstacle) -> str | None:
    """None if the pod would still not run, as when it is another pod's anti-affinity that keeps it off."""
    changed = structs.replace(
        pod, spec=structs.replace(pod.spec, **_edits(pod, trial.fleet.nodes[name], obstacle))
    )
    rules, node, text = trial.rules_of(changed), trial.node(name), obstacle.text
    if obstacle.cause == "cpu":
        rules.wants = structs.replace(rules.wants, cpu_milli=node.free.cpu_milli)
        text = f"{obstacle.fact}. Request at most {format_cpu(node.free.cpu_milli)} CPU"
    elif obstacle.cause == "memory":
        for_holders = HOLDER_WANTS.memory_mib * sum(gpu.lendable for gpu in node.gpus)
        rules.wants = structs.replace(rules.wants, memory_mib=node.free.memory_mib - for_holders)
        text = f"{obstacle.fact}. Request at most {format_mib(rules.wants.memory_mib)} of main memory"
    elif obstacle.cause == "pod-count":
        trial = trial.with_a_place(name)
    if {"cpu": rules.wants.cpu_milli, "memory": rules.wants.memory_mib}.get(obstacle.cause, 1) <= 0:
        return None
    return f"{name} has the GPU memory, but {text}." if trial.can_run(changed, applicant, rules) else None


def _edits(pod: Pod, node: Node, obstacle: Obstacle) -> dict[str, object]:
    """The changes to the pod's spec that have the same effect as the obstacle's advice."""
    spec, labels = pod.spec, node.metadata.labels
    match obstacle.cause:
        case "node-selector":
            return {"node_selector": {k: v for k, v in spec.node_selector.items() if labels.get(k) == v}}
        case "taint" | "node-cordoned":
            taints = node.spec.taints if obstacle.cause == "taint" else [CORDON]
            added = ({"key": taint.key, "operator": "Exists"} for taint in taints)
            return {"tolerations": [*spec.tolerations, *added]}
        case spread.CAUSE:
            return {"topology_spread_constraints": []}
        case volumes.CAUSE:
            return {"volumes": []}
    return {"affinity": {k: v for k, v in spec.affinity.items() if k != _AFFINITIES.get(obstacle.cause)}}
