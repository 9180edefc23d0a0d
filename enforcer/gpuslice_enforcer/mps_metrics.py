"""Compute ceilings, and what the enforcer does to keep MPS healthy."""

from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gpuslice.core.request.ceiling import percent_of
from gpuslice.core.request.types import ComputeMode
from gpuslice_enforcer.chargeback import SLICE_LABELS, slice_labels
from gpuslice_enforcer.controllers.drain import Drainer
from gpuslice_enforcer.controllers.mps_audit import MpsAuditor
from gpuslice_enforcer.state.containers import Tenants
from gpuslice_enforcer.state.node import NodeState


@dataclass(eq=False)
class MpsMetrics(Collector):
    node: NodeState
    tenants: Tenants
    auditor: MpsAuditor
    drainer: Drainer

    def collect(self) -> Iterator[Metric]:
        yield from self._slices()
        ready = GaugeMetricFamily(
            "gpuslice_enforcer_mps_ready", "1 while the node offers sm-sharing.", labels=["node"]
        )
        ready.add_metric([self.node.name], not (self.node.survey.problem or self.node.survey.mps.problem))
        drains = CounterMetricFamily(
            "gpuslice_enforcer_mps_drains",
            "Attempts to end an MPS client's GPU work before its pod is stopped.",
            labels=["node", "outcome"],
        )
        for outcome, count in self.drainer.outcomes.items():
            drains.add_metric([self.node.name, outcome], count)
        yield from (ready, drains)

    def _slices(self) -> Iterator[Metric]:
        ceiling = GaugeMetricFamily(
            "gpuslice_slice_compute_ceiling_ratio",
            "The most of the GPU's SMs that the slice may use, after rounding.",
            labels=SLICE_LABELS,
        )
        verified = GaugeMetricFamily(
            "gpuslice_slice_compute_ceiling_verified",
            "1 if MPS has lately shown the slice's compute ceiling to be in force.",
            labels=SLICE_LABELS,
        )
        per_process = GaugeMetricFamily(
            "gpuslice_slice_legacy_mps",
            "1 for a slice under legacy MPS, whose limits bind each process alone.",
            labels=SLICE_LABELS,
        )
        is_legacy = self.node.survey.mps.legacy
        for tenant in self.tenants:
            slices = tenant.slices
            for uuid in slices.gpus if slices.mode is ComputeMode.SM_SHARING else ():
                labels = slice_labels(tenant, uuid)
                if slices.max_compute:
                    ceiling.add_metric(labels, percent_of(slices.max_compute) / 100)
                if is_legacy:
                    per_process.add_metric(labels, 1)
                elif slices.max_compute:
                    verified.add_metric(labels, tenant in self.auditor.verified)
        yield from (ceiling, verified, per_process)
