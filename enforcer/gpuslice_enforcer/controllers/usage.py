"""Works out whose processes use each GPU."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from gpuslice.core.request.types import ComputeMode
from gpuslice_enforcer.host import cgroups
from gpuslice_enforcer.host.mps_daemons import SERVER_PROCESS
from gpuslice_enforcer.host.nvml import Device, Driver
from gpuslice_enforcer.state.containers import Tenant

COMPUTE_WINDOW_SECONDS = 5
_LONGEST_GAP_SECONDS = 60  # between measurements. The driver keeps only its latest samples of work


class Reading(NamedTuple):
    """What one slice does. None stands for a figure that could not be measured."""

    used_bytes: int | None = None
    peak_bytes: int | None = None
    compute_ratio: float | None = None
    idle_seconds: float | None = None  # for how long every measurement has shown no work


UNMEASURED = Reading()


@dataclass
class Usage:
    taken_at: float = field(default_factory=time.monotonic)
    readings: dict[tuple[Tenant, str], Reading] = field(default_factory=dict)  # by tenant and GPU
    unmanaged_bytes: Counter[str] = field(default_factory=Counter)  # by GPU
    mps_server_bytes: Counter[str] = field(default_factory=Counter)  # by GPU
    nested: set[tuple[Tenant, str, Path]] = field(default_factory=set)  # cgroups below a tenant's own
    untraced: set[int] = field(default_factory=set)


def measure(driver: Driver, devices: Iterable[Device], tenants: Iterable[Tenant], last: Usage) -> Usage:
    """Also updates each tenant's `used_bytes`."""
    usage = Usage()
    gap = usage.taken_at - last.taken_at
    by_cgroup = {tenant.cgroup: tenant for tenant in tenants if tenant.cgroup}
    by_gpu = defaultdict(list)
    for tenant in by_cgroup.values():
        for uuid in tenant.slices.gpus:
            by_gpu[uuid].append(tenant)
    for device in devices:
        pids: dict[Tenant, list[int]] = {tenant: [] for tenant in by_gpu[device.uuid]}
        for pid, size in device.used_bytes.items():
            cgroup = cgroups.of_process(pid)
            if cgroup is None:
                usage.untraced.add(pid)
                if pid in last.untraced:  # the first time, it has most likely just exited
                    usage.unmanaged_bytes[device.uuid] += size
                continue
            owner = by_cgroup.get(cgroup) or next(filter(None, map(by_cgroup.get, cgroup.parents)), None)
            if owner and owner in pids:
                pids[owner].append(pid)
                if cgroup != owner.cgroup:
                    usage.nested.add((owner, device.uuid, cgroup))
            elif cgroups.command_of(pid) == SERVER_PROCESS:
                usage.mps_server_bytes[device.uuid] += size
            else:
                usage.unmanaged_bytes[device.uuid] += size
        if not (device.is_watched and pids and device.measured):
            continue
        # It reaches back to the last measurement, so that no work between the two goes unseen.
        window = max(COMPUTE_WINDOW_SECONDS, min(time.monotonic() - last.taken_at, _LONGEST_GAP_SECONDS))
        percents = driver.compute_percent(device.uuid, window)
        if percents and any(percents.get(pid) for pid in usage.untraced & last.untraced):
            percents = None  # that work may be any slice's
        for tenant, own in pids.items():
            before = last.readings.get((tenant, device.uuid), UNMEASURED)
            used = tenant.used_bytes[device.uuid] = sum(device.used_bytes[pid] for pid in own)
            compute = _compute_ratio(tenant, own, percents, before)
            usage.readings[tenant, device.uuid] = Reading(
                used, max(used, before.peak_bytes or 0), compute, _idle_seconds(compute, before, gap)
            )
    for tenant, uuid in last.readings.keys() - usage.readings.keys():
        if tenant in by_gpu[uuid]:  # a peak outlasts a GPU's silence
            usage.readings[tenant, uuid] = Reading(peak_bytes=last.readings[tenant, uuid].peak_bytes)
    return usage


def _compute_ratio(
    tenant: Tenant, pids: list[int], percents: Mapping[int, float] | None, before: Reading
) -> float | None:
    if percents is None:
        return None
    own = [percents[pid] for pid in pids if pid in percents]
    # The driver may charge an MPS client's work to the server. So such a client's lack of samples means
    # "idle" only once it has had some.
    if tenant.slices.mode is ComputeMode.SM_SHARING and not own and before.compute_ratio is None:
        return None
    return min(sum(own) / 100, 1)


def _idle_seconds(compute_ratio: float | None, before: Reading, gap: float) -> float | None:
    if compute_ratio is None:
        return None
    if compute_ratio or before.idle_seconds is None or gap > _LONGEST_GAP_SECONDS:
        return 0
    return before.idle_seconds + gap


def measure_unmanaged(devices: Iterable[Device], sliced_container_ids: Set[str], last: Usage) -> Usage:
    """For a node whose slices another agent runs, so that only pods' statuses say which they are."""
    usage = Usage()
    for device in devices:
        for pid, size in device.used_bytes.items():
            if cgroups.container_ids(pid) & sliced_container_ids:
                continue
            if cgroups.command_of(pid) == SERVER_PROCESS:
                usage.mps_server_bytes[device.uuid] += size
                continue
            usage.untraced.add(pid)
            if pid in last.untraced:  # the first time, its pod's status may just be late
                usage.unmanaged_bytes[device.uuid] += size
    return usage
