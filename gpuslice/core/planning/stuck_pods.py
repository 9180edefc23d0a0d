"""Finds the bound pods that cannot stay where they are."""

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass

from gpuslice.core.planning.plan import Notice, Plan
from gpuslice.core.policy.node_settings import OverLimit
from gpuslice.core.policy.spec import Policy
from gpuslice.core.state.claim import PodRef, State
from gpuslice.core.state.node import Node


@dataclass(slots=True)
class RefusedPod:
    """It has a container that its node's enforcer will not create."""

    pod: PodRef
    since: float
    message: str | None  # None while the kubelet shows its back-off instead


def plan_refused(refused: Iterable[RefusedPod], since_before: float) -> Plan:
    """The kubelet would retry a refused container for ever, while the pod holds its room."""
    reason = "Evicting this pod, because its node keeps refusing it"
    overdue = (each for each in refused if each.message and each.since <= since_before)
    return Plan(
        evictions=[Notice(each.pod, "RefusedByNode", f"{reason}: {each.message}") for each in overdue]
    )


def plan_unheld(dependants: Iterable[tuple[PodRef, frozenset[str]]], live_holders: Container[str]) -> Plan:
    """No new holder can be sure to get the same GPU, and the kubelet may hand it to another pod."""
    message = "Evicting this pod, because the holder of its GPU is gone, so that GPU is no longer shared."
    unheld = (pod for pod, holders in dependants if not all(uid in live_holders for uid in holders))
    return Plan(evictions=[Notice(pod, "GpuHolderLost", message) for pod in unheld])


def plan_node(node: Node, policy: Policy) -> Plan:
    """A node's word counts only for its own slices, and only where the policy evicts for a limit."""
    evicts = policy.for_pool(node.traits.pool).advisory.over_limit is OverLimit.EVICT
    running = (claim for claim in node.claims if claim.is_running)
    over = [claim.ref for claim in running if evicts and claim.uid in node.over_limit]
    message = "Evicting this pod, because it uses more GPU memory than its limit. Ask for a larger slice."
    return Plan(
        evictions=[Notice(pod, "GpuMemoryOverLimit", message) for pod in over], notices=[*_stranded(node)]
    )


def _stranded(node: Node) -> Iterator[Notice]:
    present = {None, *(gpu.uuid for gpu in node.gpus)}
    for claim in node.claims:
        if claim.state is not State.BOUND or not node.gpus:
            continue
        if gone := sorted(map(str, claim.gpus - present)):
            message = f"Node {node.name} no longer has {', '.join(gone)}. Delete this pod to get another GPU."
            yield Notice(claim.ref, "GpuMissing", message)
        elif any(charge.mode is None for charge in claim.charges):
            message = (
                f"This pod has a GPU request with no readable assignment, so GPUs of {node.name} count as "
                "full. A request cannot be added or changed once a pod is on a node. Undo that, or delete it."
            )
            yield Notice(claim.ref, "UnreadableAssignment", message)
