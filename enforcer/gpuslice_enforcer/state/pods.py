"""What the enforcer reads from a pod of its node."""

from collections.abc import Mapping
from typing import NamedTuple

from gpuslice.core.request import keys
from gpuslice.core.request.assignment import has_slices, read_tenancy
from gpuslice.core.request.resize import SlicedPod
from gpuslice.kube.clock import seconds_of
from gpuslice.kube.records.detailed_pods import DetailedPod
from gpuslice.kube.records.quantities import nvidia_resources

_REPORTED = (  # as prefixes
    keys.IDLE_SECONDS,
    keys.IDLE_SINCE,
    *(key.format("") for key in (keys.RESIZING_FROM, keys.RESIZE_WAITS, keys.FOLLOWED_REQUEST)),
)


class Origin(NamedTuple):
    """Where a pod comes from. Times are seconds since the epoch."""

    workload_kind: str
    workload: str
    class_name: str
    created_at: float | None
    placed_at: float | None
    namespace: str
    name: str
    labels: Mapping[str, str]
    max_neighbours: int | None


def wants_devices(pod: DetailedPod) -> bool:
    """Whether it asks NVIDIA's device plugin for some."""
    containers = (*pod.spec.init_containers, *pod.spec.containers)
    return any(nvidia_resources(container.resources.limits) for container in containers)


def sliced_container_ids(pod: DetailedPod) -> frozenset[str]:
    return frozenset(
        status.container_id.rpartition("/")[2]
        for status in (*pod.status.init_container_statuses, *pod.status.container_statuses)
        if status.container_id and keys.CONTAINER_DEVICES.format(status.name) in pod.metadata.annotations
    )


def failed_container_ids(pod: DetailedPod) -> frozenset[str]:
    """The runs that failed, as far as the status remembers. One that is stopped for a deletion has not."""
    statuses = (*pod.status.init_container_statuses, *pod.status.container_statuses)
    ends = (state.terminated for status in statuses for state in (status.state, status.last_state))
    failures = (end for end in ends if end and end.exit_code and not pod.metadata.deletion_timestamp)
    return frozenset(end.container_id.rpartition("/")[2] for end in failures)


def needs_reports(pod: SlicedPod) -> bool:
    """Whether it is being resized, follows use or may be marked idle, or still has a mark of one of those."""
    return pod.follows_use() or any(key.startswith(_REPORTED) for key in pod.annotations)


def origin_of(pod: DetailedPod) -> Origin | None:
    """None unless it has slices, or GPUs from the device plugin."""
    meta, placed = pod.metadata, pod.status.holds("PodScheduled")
    if not (has_slices(meta.annotations) or wants_devices(pod)):
        return None
    placed_at = seconds_of(placed.last_transition_time) if placed else None
    return Origin(
        *meta.workload,
        meta.annotations.get(keys.CLASS, ""),
        meta.created_at,
        placed_at,
        meta.namespace,
        meta.name,
        meta.labels,
        read_tenancy(meta.annotations, meta.namespace, None).max_neighbours,
    )
