"""The metrics that say who pays for what: owners, exact times, closed memory and whole-GPU pods."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gpuslice.core.policy.chargeback import metric_label
from gpuslice.core.request.quantity import BYTES_PER_MIB
from gpuslice_enforcer.controllers.usage import UNMEASURED, Reading
from gpuslice_enforcer.controllers.whole_gpus import Readings, live_grants
from gpuslice_enforcer.host.kubelet import Grant
from gpuslice_enforcer.state.containers import Tenant, Tenants
from gpuslice_enforcer.state.node import NodeState
from gpuslice_enforcer.state.pods import Origin

SLICE_LABELS = ("namespace", "pod", "container", "gpu", "sharing_mode")

_SEEN = "The time of this scrape, so that the last one tells when the container ended."
_OF_SLICES = {
    "closed_ratio": "Free memory that the pod's maxNeighbours closes to others, as a part of the GPU.",
    "since_timestamp_seconds": "When this enforcer first saw the container.",
    "seen_timestamp_seconds": _SEEN,
}
_OF_WHOLE_GPUS = {
    "info": "A GPU that a container has from the device plugin, and whose it is.",
    "memory_request_bytes": "The memory of that GPU, or of the container's replicas of it.",
    "memory_used_bytes": "GPU memory that is in use there.",
    "memory_peak_bytes": "The most that was seen in use, since the pod or the enforcer started.",
    "compute_ratio": "How much of the last few seconds the GPU was busy.",
    "share_ratio": "1 for a GPU. Less for a MIG instance, or for the device plugin's replicas.",
    "since_timestamp_seconds": "When the pod was placed.",
    "seen_timestamp_seconds": _SEEN,
}

_Sample = tuple[str, Mapping[str, str], float | None]  # a figure's name, labels and value


def slice_labels(tenant: Tenant, uuid: str) -> tuple[str, ...]:
    """The values of SLICE_LABELS."""
    pod = tenant.process.pod
    return pod.namespace, pod.name, tenant.process.container, uuid, tenant.sharing.value


def owner_labels(node: NodeState, origin: Origin) -> dict[str, str]:
    """As they are now, so that a later change of team or label leaves the past as it was."""
    policy = node.policy.current
    return {
        "workload_kind": origin.workload_kind,
        "workload": origin.workload,
        "class": origin.class_name,
        **{metric_label(key): origin.labels.get(key, "") for key in policy.report_labels},
    }


@dataclass(eq=False)
class ChargebackMetrics(Collector):
    node: NodeState
    tenants: Tenants
    readings: Callable[[], Readings]
    patience: float  # for how many seconds a measurement counts, should the driver hang

    def collect(self) -> Iterator[Metric]:
        for kind, figures, samples in (
            ("slice", _OF_SLICES, self._slices()),
            ("whole_gpu", _OF_WHOLE_GPUS, self._whole_gpus()),
        ):
            gauges = {
                name: GaugeMetricFamily(f"gpuslice_{kind}_{name}", text, labels=())
                for name, text in figures.items()
            }
            for name, labels, value in samples:
                if value is not None:
                    gauges[name].add_sample(gauges[name].name, dict(labels), value)
            yield from gauges.values()

    def _slices(self) -> Iterator[_Sample]:
        now = time.time()
        for uuid, device in self.node.survey.devices.items():
            tenants = self.tenants.on(uuid)
            closed = self._closed_mib(tenants, device.usable_mib or 0)
            card_mib = self.node.survey.card_mib(uuid)
            for tenant in tenants:
                pod, container = tenant.process.pod, tenant.process.container
                labels = {"namespace": pod.namespace, "pod": pod.name, "container": container, "gpu": uuid}
                if tenant in closed and card_mib:
                    yield "closed_ratio", labels, closed[tenant] / card_mib
                since = round(now - (time.monotonic() - tenant.seen_at), 2)
                yield "since_timestamp_seconds", labels | {"uid": pod.uid}, since
                yield "seen_timestamp_seconds", labels | {"uid": pod.uid}, round(now, 2)

    def _closed_mib(self, tenants: list[Tenant], usable_mib: int) -> dict[Tenant, float]:
        """The free memory, shared among the pods that allow no more neighbours. So no GPU is billed twice."""

        def closes(tenant: Tenant) -> bool:
            uid = tenant.process.pod.uid
            most = origin.max_neighbours if (origin := self.node.origin(uid)) else None
            return most is not None and sum(other.process.pod.uid != uid for other in tenants) >= most

        closers = list(filter(closes, tenants))
        free_mib = max(usable_mib - sum(tenant.slices.request_mib for tenant in tenants), 0)
        return {tenant: free_mib / len(closers) for tenant in closers}

    def _whole_gpus(self) -> Iterator[_Sample]:
        node, readings = self.node, self.readings()
        is_fresh = time.monotonic() - node.survey.taken_at < self.patience
        for uid, grant in live_grants(node):
            reading = readings.get((uid, grant), UNMEASURED)
            if origin := node.origin(uid):
                reading = reading if is_fresh else Reading(peak_bytes=reading.peak_bytes)
                yield from self._whole_gpu(uid, origin, grant, reading)

    def _whole_gpu(self, uid: str, origin: Origin, grant: Grant, reading: Reading) -> Iterator[_Sample]:
        device, card_mib = self.node.survey.devices.get(grant.uuid), self.node.survey.card_mib(grant.uuid)
        if not (device and card_mib and (mib := (device.usable_mib or card_mib) * grant.share)):
            return
        labels = {
            "namespace": grant.namespace,
            "pod": grant.pod,
            "container": grant.container,
            "gpu": grant.uuid,
        }
        place = {"uid": uid, "node": self.node.name, "model": device.model}
        yield "info", labels | place | owner_labels(self.node, origin), 1
        yield "memory_request_bytes", labels, mib * BYTES_PER_MIB
        yield "memory_used_bytes", labels, reading.used_bytes
        yield "memory_peak_bytes", labels, reading.peak_bytes
        yield "compute_ratio", labels, reading.compute_ratio
        yield "share_ratio", labels, min(mib / card_mib, 1)
        yield "since_timestamp_seconds", labels | {"uid": uid}, origin.placed_at
        yield "seen_timestamp_seconds", labels | {"uid": uid}, round(time.time(), 2)
