"""Tells the API server about the node: its inventory, the Lease that vouches for it, and KAI's condition."""

import contextlib
import importlib.metadata
import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from gpuslice.core.request import keys
from gpuslice.core.request.quantity import to_mib
from gpuslice.core.request.types import SharingMode
from gpuslice.core.state.inventory import GpuReport, InstanceReport, Inventory, KubeletState
from gpuslice.kube.api import Api, ApiError
from gpuslice.kube.records import Metadata
from gpuslice_enforcer.controllers import kai_condition
from gpuslice_enforcer.controllers.lease import NodeLease
from gpuslice_enforcer.host.nvml import Device
from gpuslice_enforcer.nri.routes import Route, Router
from gpuslice_enforcer.state.node import NodeState

_VERSION = importlib.metadata.version("gpuslice")
# Strangers' use is rounded up to this, so that the Node is not rewritten for every small change.
_UNMANAGED_STEP_MIB = 256
# A start, or a restart of the runtime, is a problem for a moment, and not worth two writes to the Node.
_SECONDS_BEFORE_COMPLAINING = 3
_LONGEST_REASON = 300
# In the inventory, "held" is for gpuslice's own holders. Another scheduler's must keep the extender off.
_TAKEN = (KubeletState.TAKEN, KubeletState.HELD)


def build_inventory(
    node: NodeState, router: Router, unmanaged_bytes: Mapping[str, int], problem: str | None = None
) -> Inventory:
    survey = node.survey
    missing = _operator_lacks(node) if node.inventory_only else survey.missing
    route = router.route(survey.givable) if node.connected and survey.givable else Route(None)
    can_enforce = not (missing or survey.problem)
    return Inventory(
        version=1,
        driver=survey.driver,
        can_enforce=can_enforce,
        missing=missing and missing[:_LONGEST_REASON],
        compute_modes=tuple(mode.value for mode in survey.compute_modes),
        gpus=tuple(
            _report_gpu(device, node, unmanaged_bytes)
            for device in survey.devices.values()
            if not device.instance
        ),
        over_limit=tuple(sorted(node.over_limit)) or None,
        enforcer=_VERSION,
        problem=problem,
        inventory_only=node.inventory_only or None,
        holder_namespace=node.holder_namespace,
        backend=survey.backend,
        nri=None if node.inventory_only else node.connected,
        runtime=str(node.runtime) if node.runtime.name else None,
        injection=route.injection and route.injection.value,
        injection_problem=route.problem,
        injection_fix=route.fix,
        unmatched_id=survey.offers.unmatched_id and survey.offers.unmatched_id[:_LONGEST_REASON],
        mps_problem=survey.mps.problem,
        burst_reclaim=can_enforce and survey.mps.accounts_memory,
        # Under legacy MPS a process keeps the limit that it started with.
        can_resize=not (node.inventory_only or survey.mps.legacy) or None,
        can_cap_compute=not (node.inventory_only or survey.mps.problem) or None,
        legacy_mps=survey.mps.legacy or None,
    )


def _report_gpu(device: Device, node: NodeState, unmanaged_bytes: Mapping[str, int]) -> GpuReport:
    standing, holder = node.survey.standing(device.uuid), node.holder_of(device.uuid)
    taken = standing in _TAKEN
    # Only what is offered shrinks. A container that was placed before the server started may still restart.
    server_mib = min(node.mps_server.mib, device.usable_mib or 0)
    return GpuReport(
        uuid=device.uuid,
        index=device.index,
        model=device.model,
        total_mib=device.total_mib,
        usable_mib=device.usable_mib and device.usable_mib - server_mib,
        mps_server_mib=server_mib or None,
        healthy=device.problem is None,
        problem=device.problem,
        fault=device.fault,
        sends_xids=None if device.sends_xids else False,
        nvlinks=node.survey.links.get(device.uuid),
        kubelet=KubeletState.HELD if holder else KubeletState.TAKEN if taken else standing,
        holder=holder,
        replicated=device.uuid in node.survey.offers.replicated or None,
        # Its whole-GPU pod is no stranger.
        unmanaged_mib=None if taken else _unmanaged_mib(device, unmanaged_bytes),
        virtual=device.virtual or None,
        instances=tuple(_report_instances(device, node, unmanaged_bytes)) if device.partitioned else None,
    )


def _report_instances(
    gpu: Device, node: NodeState, unmanaged_bytes: Mapping[str, int]
) -> Iterator[InstanceReport]:
    for device in node.survey.instances_of(gpu.uuid):
        standing = node.survey.standing(device.uuid)
        taken = standing in _TAKEN or device.uuid in node.survey.offers.holder_names
        yield InstanceReport(
            uuid=device.uuid,
            profile=device.instance.profile if device.instance else "",
            total_mib=device.usable_mib or 0,
            kubelet=KubeletState.TAKEN if taken else standing,  # an instance is never borrowed
            unmanaged_mib=None if taken else _unmanaged_mib(device, unmanaged_bytes),
        )


def _unmanaged_mib(device: Device, unmanaged_bytes: Mapping[str, int]) -> int | None:
    steps = math.ceil(to_mib(unmanaged_bytes.get(device.uuid, 0)) / _UNMANAGED_STEP_MIB)
    return steps * _UNMANAGED_STEP_MIB or None


def _operator_lacks(node: NodeState) -> str | None:
    if node.condition and node.condition.status == "True":
        return None
    cause = node.condition.reason if node.condition else f"it has no condition {keys.READY_CONDITION}"
    return f"NVIDIA's gpu-fractioning operator is not ready there ({cause})"


@dataclass
class Reporter:
    api: Api
    node: NodeState
    router: Router
    lease: NodeLease
    keep_condition: bool
    unmanaged_bytes: Mapping[str, int] | None = None  # once it is known which processes are slices'
    _well_at: float = field(default_factory=time.monotonic)
    _complaint: str | None = None  # the inventory that last told of a problem

    async def report(self) -> None:
        metadata, problem = self.node.metadata, self._problem()
        if problem or metadata is None:
            await self.lease.release()
            if problem and metadata:
                await self._complain(metadata, problem)
            return
        self._well_at, self._complaint = time.monotonic(), None
        if self.unmanaged_bytes is not None and not self.lease.superseded:
            # The inventory goes first, so that the Lease never vouches for an old one.
            await self._write_inventory(metadata, self._inventory(None))
            await self.lease.keep(metadata)
            if not self.lease.superseded:  # a renewal may be the first to find that out
                await self._write_condition(self._obstacle())

    async def leave(self) -> None:
        was_ours = await self.lease.release()
        if self.keep_condition and self.node.metadata and (was_ours or not await self._has_successor()):
            await self._write_condition("its enforcer has stopped")

    async def _has_successor(self) -> bool:
        """It may have come only a moment ago. If the Lease cannot be read, the watch's word must do."""
        with contextlib.suppress(ApiError):
            await self.lease.refresh()
        return self.lease.held_by_another

    def _problem(self) -> str | None:
        stalled = time.monotonic() - self.node.survey.taken_at > self.lease.seconds
        return self.node.not_ready() or ("the NVIDIA driver has stopped answering" if stalled else None)

    def _obstacle(self) -> str | None:
        """Why a ready enforcer would still refuse every slice."""
        node = self.node
        if not node.shares:
            return f"the node has no label {keys.DEDICATED}=true, and its enforcer no --holder-namespace"
        if not node.inventory_only and (problem := self.router.route(node.survey.givable).problem):
            return problem
        return None if node.own_policy.sharing_mode is SharingMode.ADVISORY else node.survey.missing

    async def _complain(self, metadata: Metadata, problem: str) -> None:
        """Say what is wrong, unless another enforcer speaks for the node. Once, or two would take turns."""
        if self.lease.held_by_another:
            self._complaint = None
        elif time.monotonic() - self._well_at > _SECONDS_BEFORE_COMPLAINING:
            inventory = self._inventory(problem)
            if inventory != self._complaint and not await self._has_successor():
                await self._write_inventory(metadata, inventory)
                await self._write_condition(problem)
                self._complaint = inventory

    def _inventory(self, problem: str | None) -> str:
        return build_inventory(self.node, self.router, self.unmanaged_bytes or {}, problem).to_annotation()

    async def _write_inventory(self, metadata: Metadata, inventory: str) -> None:
        if metadata.annotations.get(keys.INVENTORY) != inventory:
            patch = {"metadata": {"annotations": {keys.INVENTORY: inventory}}}
            await self.api.patch(f"/api/v1/nodes/{metadata.name}", patch)
            metadata.annotations[keys.INVENTORY] = inventory  # spares a second write while the watch lags

    async def _write_condition(self, obstacle: str | None) -> None:
        wanted = kai_condition.saying(obstacle)
        if self.keep_condition and self.node.condition != wanted:
            await kai_condition.write(self.api, self.node.name, wanted, self.node.condition)
            self.node.condition = wanted
