"""Checks running containers against their slices, and repairs, stops or reports those that differ."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from gpuslice.core.policy.node_settings import OverLimit
from gpuslice.core.request import keys
from gpuslice.core.request.quantity import in_one_unit, to_mib
from gpuslice.core.request.types import ComputeMode, SharingMode
from gpuslice.core.state.claim import PodRef
from gpuslice.kube import events
from gpuslice.kube.api import Api
from gpuslice_enforcer.controllers.usage import Usage
from gpuslice_enforcer.errors import Refused
from gpuslice_enforcer.host import dmem
from gpuslice_enforcer.host.limits import Limits, describe, limit_for
from gpuslice_enforcer.host.mps import Mps
from gpuslice_enforcer.host.nvml import NO_LIMIT, Device, DriverError, Limit
from gpuslice_enforcer.state.containers import Process, Sizing, Tenant, Tenants
from gpuslice_enforcer.state.node import NodeState
from gpuslice_enforcer.state.peaks import Peaks

log = logging.getLogger(__name__)

_MOST_UNSENT_EVENTS = 1000
REPAIRED, STOPPED, OVER_LIMIT = "GpuLimitRepaired", "GpuContainerStopped", "GpuMemoryOverLimit"
MISSED_MPS = "GpuMpsNotJoined"


class Evictor(StrEnum):
    """Who evicts a pod that has exceeded its limit, where the policy asks for that."""

    ENFORCER = "enforcer"
    EXTENDER = "extender"
    NONE = "none"


@dataclass
class Auditor:
    """Acting on the node never waits for the API server: Events are queued, and sent by `notify`."""

    api: Api
    node: NodeState
    tenants: Tenants
    limits: Limits
    mps: Mps
    evictor: Evictor

    def __post_init__(self) -> None:
        self._unsent: list[tuple[PodRef, str, str]] = []  # each with its reason and message
        self.interventions = Counter(dict.fromkeys((REPAIRED, STOPPED, OVER_LIMIT, MISSED_MPS), 0))
        self.verified: dict[tuple[Tenant, str], bool] = {}  # whether each slice's limit read back right
        self.checked_at = time.monotonic()
        self._peaks = Peaks()

    def stop_unprepared(self) -> None:
        for container_id, process in list(self.tenants.unprepared.items()):
            if self.node.shares or process.borrows:
                del self.tenants.unprepared[container_id]
                self._stop(process, "it started while the enforcer was down, so it missed its GPU set-up")

    async def check_limits(self, usage: Usage) -> None:
        tenants, trees = list(self.tenants), list(self.tenants.trees)
        devices = self.node.survey.devices
        self._peaks.note(self.tenants)

        def check_all() -> dict[tuple[Tenant, str], bool]:
            verified = {
                (tenant, uuid): self._check(tenant, devices.get(uuid), tenant.cgroup, usage)
                for tenant in tenants
                for uuid in tenant.slices.gpus
                if tenant.cgroup
            }
            self.limits.repair_soft_totals(trees)
            return verified

        self.verified, self.checked_at = await asyncio.to_thread(check_all), time.monotonic()

    async def clear_inherited_limits(self) -> None:
        while self.tenants.uncapped and not self.node.survey.problem:
            process, devices = self.tenants.uncapped.popleft(), self.node.survey.devices.values()
            await asyncio.to_thread(self._uncap, process, devices)

    async def notify(self) -> None:
        policy = self.node.own_policy.advisory.over_limit
        evicts = policy is OverLimit.EVICT and self.evictor is not Evictor.NONE
        over = [tenant for tenant in self.tenants if tenant.is_over_limit]
        self.node.over_limit = {tenant.process.pod.uid for tenant in over if evicts}
        for tenant in over:
            if not tenant.reported:
                self._report(tenant, ", so the pod is evicted" if evicts else "")
            if evicts and self.evictor is Evictor.ENFORCER and not tenant.evicted:
                tenant.evicted = await events.evict(self.api, tenant.process.pod)
        for tenant, peak_mib in self._peaks.take_failed(self.node.pods):
            peak, limit = in_one_unit(peak_mib, tenant.slices.limit_mib)
            message = f"it failed after using up to {peak} of GPU memory, with a limit of {limit}"
            self._tell(tenant.process, keys.PEAK_EVENT, message)
        while self._unsent and await events.warn(self.api, *self._unsent[0], source="gpuslice-enforcer"):
            del self._unsent[0]

    def _check(self, tenant: Tenant, device: Device | None, cgroup: Path, usage: Usage) -> bool:
        """Return whether the limit is now known to be in force."""
        if device is None or not device.is_watched or tenant.sharing is not SharingMode.ENFORCED:
            return False
        wanted = limit_for(tenant.slices, device)
        nested = [path for owner, uuid, path in usage.nested if (owner, uuid) == (tenant, device.uuid)]
        try:
            found = self.limits.read(device.uuid, cgroup)
            if _may_be_a_resize(tenant.sizing, found, wanted):
                return False
            if found != wanted and tenant.process.find_cgroup():
                holds_nothing = device.measured and not tenant.used_bytes.get(device.uuid)
                if dmem.in_use() or found != NO_LIMIT or holds_nothing:
                    self.limits.apply(device.uuid, cgroup, wanted)
                else:  # the misc back end never counts memory from before a limit
                    verb = "took" if device.measured else "may have taken"
                    raise Refused(f"it {verb} memory on {device.uuid} while it had no limit")
                message = (
                    f"its limit on {device.uuid} read as {describe(found)}, and was set to {describe(wanted)}"
                )
                self.note(tenant.process, REPAIRED, message)
                found = wanted
            # On misc a child cgroup with an entry of its own, which may be a stale one, escapes its parent.
            may_escape = nested if nested and not dmem.in_use() else ()
            if any(self.limits.read(device.uuid, path) != wanted for path in may_escape):
                raise Refused(f"it has processes in a nested cgroup with another limit on {device.uuid}")
            return found == wanted
        except Refused as refusal:
            self.drain_and_stop(tenant, str(refusal))
        except DriverError as error:
            # An unanswered question is no evidence, and is usual for a container that has just ended.
            if tenant.process.find_cgroup():
                log.warning("could not read the limit of %s: %s", tenant.process.pod, error)
        return False

    def _uncap(self, process: Process, devices: Iterable[Device]) -> None:
        cgroup = process.find_cgroup()
        for device in devices:
            with contextlib.suppress(DriverError):  # the GPU is sick, or the container has ended
                if cgroup and device.takes_limits and self.limits.clear_inherited(device.uuid, cgroup):
                    message = f"it had the limit of an earlier container on {device.uuid}, which was cleared"
                    self.note(process, REPAIRED, message)

    def _report(self, tenant: Tenant, outcome: str) -> None:
        tenant.reported = True
        uuid, used = max(tenant.used_bytes.items(), key=lambda entry: entry[1])
        size, limit = in_one_unit(to_mib(used), tenant.slices.limit_mib)
        message = f"it uses {size} on {uuid}, above its limit of {limit}{outcome}. Ask for a larger slice"
        self.note(tenant.process, OVER_LIMIT, message)

    def drain_and_stop(self, tenant: Tenant, cause: str) -> None:
        """This blocks."""
        shares_sms = tenant.slices.mode is ComputeMode.SM_SHARING
        drained = bool(shares_sms and tenant.cgroup and self.mps.drain(tenant.cgroup))
        self._stop(tenant.process, cause, drained=drained)

    def _stop(self, process: Process, cause: str, *, drained: bool = False) -> None:
        if process.kill() or drained:  # a drained process may have exited by itself
            self.note(process, STOPPED, f"it was stopped, because {cause}")

    def note(self, process: Process, reason: str, message: str) -> None:
        log.warning("container %s of %s: %s", process.container, process.pod, message)
        self.interventions[reason] += 1
        self._tell(process, reason, message)

    def _tell(self, process: Process, reason: str, message: str) -> None:
        if len(self._unsent) < _MOST_UNSENT_EVENTS:
            self._unsent.append((process.pod, reason, f"Container {process.container}: {message}."))


def _may_be_a_resize(sizing: Sizing, found: Limit, wanted: Limit) -> bool:
    """To undo one could end a container that has used its new memory."""
    if found == wanted or sizing is Sizing.SETTLED or found.hard_bytes == NO_LIMIT.hard_bytes:
        return False
    return sizing is Sizing.UNKNOWN or found.hard_bytes <= wanted.hard_bytes
