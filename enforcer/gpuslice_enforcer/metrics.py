"""Each slice's measured use beside its request and limit. What was not measured is absent, never zero."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gpuslice.core.request.quantity import BYTES_PER_MIB
from gpuslice_enforcer.chargeback import SLICE_LABELS, owner_labels, slice_labels
from gpuslice_enforcer.controllers.audit import Auditor
from gpuslice_enforcer.controllers.usage import UNMEASURED, Reading, Usage
from gpuslice_enforcer.controllers.whole_gpus import live_grants
from gpuslice_enforcer.host.xids import FATAL
from gpuslice_enforcer.state.containers import Tenant, Tenants
from gpuslice_enforcer.state.node import NodeState

_POD_LABELS = ("namespace", "pod", "uid")
_FIGURES = {
    "memory_request_bytes": "GPU memory that the slice is charged.",
    "memory_limit_bytes": "GPU memory that the slice may use.",
    "memory_used_bytes": "GPU memory that the slice's processes hold.",
    "memory_peak_bytes": "The most that they were seen to hold, since the container or the enforcer started.",
    "compute_ratio": "How much of the last few seconds the GPU spent on the slice's work.",
    "idle_seconds": "For how long the slice has been seen to do no GPU work.",
    "follows_use": "1 if the slice's pod or class asks for its request to follow use. Otherwise absent.",
    "share_ratio": "The slice's request as a part of its GPU's usable memory.",
    "limit_verified": "1 if the driver has lately shown the slice's limit to be in force.",
}


@dataclass(eq=False)
class Metrics(Collector):
    node: NodeState
    tenants: Tenants
    auditor: Auditor
    usage: Callable[[], Usage]
    patience: float  # for how many seconds a measurement counts, should the driver hang

    def collect(self) -> Iterator[Metric]:
        yield from self._slices()
        yield from self._pods()
        yield from self._enforcer()

    def _slices(self) -> Iterator[Metric]:
        gauges = {
            name: GaugeMetricFamily(f"gpuslice_slice_{name}", description, labels=SLICE_LABELS)
            for name, description in _FIGURES.items()
        }
        info = GaugeMetricFamily("gpuslice_slice_info", "Where the slice is, and whose.", labels=())
        for tenant in self.tenants:
            pod = tenant.process.pod
            origin = self.node.origin(pod.uid)
            for uuid in tenant.slices.gpus:
                labels = slice_labels(tenant, uuid)
                for name, value in self._figures(tenant, uuid).items():
                    if value is not None:
                        gauges[name].add_metric(labels, value)
                if origin:
                    device = self.node.survey.devices.get(uuid)
                    about = dict(zip(SLICE_LABELS, labels, strict=True)) | {
                        "uid": pod.uid,
                        "node": self.node.name,
                        "model": device.model if device else "",
                        "compute_mode": tenant.slices.mode.value,
                    }
                    info.add_sample(info.name, about | owner_labels(self.node, origin), 1)
        yield from (*gauges.values(), info)

    def _figures(self, tenant: Tenant, uuid: str) -> dict[str, float | None]:
        usage, survey, slices = self.usage(), self.node.survey, tenant.slices
        reading = usage.readings.get((tenant, uuid), UNMEASURED)
        if survey.problem or not self._is_recent(usage.taken_at):
            reading = Reading(peak_bytes=reading.peak_bytes)
        verified = self.auditor.verified.get((tenant, uuid))
        whole_mib, pod = survey.card_mib(uuid), self.node.sliced_pod(tenant.process.pod.uid)
        return {
            "memory_request_bytes": slices.request_mib * BYTES_PER_MIB,
            "memory_limit_bytes": slices.limit_mib * BYTES_PER_MIB,
            "memory_used_bytes": reading.used_bytes,
            "memory_peak_bytes": reading.peak_bytes,
            "compute_ratio": reading.compute_ratio,
            "idle_seconds": reading.idle_seconds,
            "follows_use": 1 if pod and pod.follows_use() else None,
            "share_ratio": min(slices.request_mib / whole_mib, 1) if whole_mib else None,
            "limit_verified": verified and self._is_recent(self.auditor.checked_at),
        }

    def _pods(self) -> Iterator[Metric]:
        created, placed = (
            GaugeMetricFamily(
                f"gpuslice_pod_{event}_timestamp_seconds", f"When the pod was {event}.", labels=_POD_LABELS
            )
            for event in ("created", "placed")
        )
        uids = {tenant.process.pod.uid for tenant in self.tenants}
        for uid in uids.union(uid for uid, _ in live_grants(self.node)):
            if (origin := self.node.origin(uid)) and origin.created_at and origin.placed_at:
                pod = origin.namespace, origin.name, uid
                created.add_metric(pod, origin.created_at)
                placed.add_metric(pod, origin.placed_at)
        yield from (created, placed)

    def _enforcer(self) -> Iterator[Metric]:
        node = self.node
        ready = GaugeMetricFamily(
            "gpuslice_enforcer_ready", "1 while the API server, driver and runtime answer.", labels=["node"]
        )
        ready.add_metric([node.name], not node.not_ready() and self._is_recent(node.survey.taken_at))
        interventions = CounterMetricFamily(
            "gpuslice_enforcer_interventions",
            "Running containers that differed from their slices, by the reason of the pod's Event.",
            labels=["node", "reason"],
        )
        for reason, count in self.auditor.interventions.items():
            interventions.add_metric([node.name, reason], count)
        yield from (ready, interventions)

    def _is_recent(self, moment: float) -> bool:
        return time.monotonic() - moment < self.patience


@dataclass(eq=False)
class XidMetrics(Collector):
    node: NodeState
    counts: Mapping[tuple[str, int], int]  # by GPU and Xid

    def collect(self) -> Iterator[Metric]:
        xids = CounterMetricFamily(
            "gpuslice_enforcer_xids",
            "Xid errors that the driver has reported. Only a fatal one closes its GPU.",
            labels=["node", "gpu", "xid", "fatal"],
        )
        for (uuid, xid), count in self.counts.items():
            xids.add_metric([self.node.name, uuid, str(xid), str(xid in FATAL).lower()], count)
        yield xids
