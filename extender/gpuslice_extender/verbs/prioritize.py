"""The prioritize verb."""

from collections.abc import Sequence

from gpuslice.core.request.values import BadAnnotation
from gpuslice.kube.records import Pod
from gpuslice_extender.state import SchedulerState


def best_node(cluster: SchedulerState, pod: Pod, names: Sequence[str]) -> str | None:
    """The one that filter chose, if it is still on offer."""
    if (claim := cluster.ledger.claim(pod.key)) and claim.node in names:
        return claim.node
    try:
        applicant = pod.applicant()
    except BadAnnotation:
        return None
    cluster.catch_up()
    offered = cluster.placer.table.mask_of_many(names)
    best = applicant and cluster.placer.find(applicant, offered).best(pod.resources())
    return best.node if best else None
