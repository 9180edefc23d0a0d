"""What to tell a node, and its pods, about GPUs that are unhealthy or cordoned."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from gpuslice.core.planning.plan import Notice
from gpuslice.core.request.refusal import Cause, Refusal
from gpuslice.core.state.node import Node

_REASONS = {Cause.UNHEALTHY: "GpuUnhealthy", Cause.CORDONED: "GpuCordoned"}
BACK_IN_SERVICE = "GpuBackInService"


class Change(NamedTuple):
    """An Event for a node."""

    gpu: str
    fault: Refusal | None
    reason: str
    message: str


def tenants_notices(node: Node) -> Iterator[Notice]:
    """Nothing is evicted: work may go on, and an admin may rather let it finish."""
    for gpu in node.gpus:
        if not gpu.fault:
            continue
        advice = "It keeps running there, and an admin may move it."
        if gpu.fault.cause is Cause.UNHEALTHY:
            advice = "Its work may fail, and no container can start there. Delete it to get another GPU."
        message = f"This pod has {gpu.uuid} of {node.name}, which {_state(gpu.fault)}. {advice}"
        for claim in node.claims:
            if claim.is_running and gpu.uuid in claim.gpus:
                yield Notice(claim.ref, _REASONS[gpu.fault.cause], message)


def changes(node: Node, told: Mapping[str, Refusal]) -> Iterator[Change]:
    """`told` has the faults that the node's Events last showed, by UUID. A MIG instance counts as a GPU."""
    for gpu in node.gpus:
        if gpu.fault == told.get(gpu.uuid):
            continue
        if gpu.fault:
            message = f"{gpu.uuid} {_state(gpu.fault)}. It takes no new slices."
            yield Change(gpu.uuid, gpu.fault, _REASONS[gpu.fault.cause], message)
        else:
            yield Change(gpu.uuid, None, BACK_IN_SERVICE, f"{gpu.uuid} is healthy and not cordoned.")


def _state(fault: Refusal) -> str:
    if fault.cause is Cause.CORDONED:
        return "is cordoned"
    return f"is unhealthy: {fault.detail}" if fault.detail else "is unhealthy"
