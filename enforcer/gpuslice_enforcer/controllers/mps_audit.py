"""Checks that sm-sharing containers are where they should be on the MPS server, under their ceilings.

A process that misses its socket runs with the whole GPU, and CUDA reports no error.
"""

import asyncio
import contextlib
import logging
import shutil
from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from pathlib import Path

from gpuslice.core.request.ceiling import percent_of
from gpuslice.core.request.types import ComputeMode
from gpuslice_enforcer.controllers.audit import MISSED_MPS, REPAIRED, Auditor
from gpuslice_enforcer.host.mps import Mps, in_cgroup, namespace_of
from gpuslice_enforcer.host.mps_daemons import CommandFailed, MpsError
from gpuslice_enforcer.nri import mps_access
from gpuslice_enforcer.state.containers import Tenant, Tenants
from gpuslice_enforcer.state.node import NodeState

log = logging.getLogger(__name__)

_SECONDS_TO_A_SECOND_LOOK = 1  # by then a process that was only exiting has gone
_SECONDS_TO_BE_CLAIMED = 5  # a namespace is made before its container is known
_ADVICE = "Leave CUDA_MPS_PIPE_DIRECTORY as it is. If MPS was restarting, restart the container"


@dataclass
class MpsAuditor:
    """Processes, clients and namespaces are listed at different moments, so only what lasts counts."""

    node: NodeState
    tenants: Tenants
    mps: Mps
    auditor: Auditor
    verified: set[Tenant] = field(default_factory=set)  # those whose ceiling was in force at the last check
    _surveyed_at: float = 0
    # Each with the time of the survey that first showed it.
    _strays: dict[int, float] = field(default_factory=dict)
    _orphans: dict[str, float] = field(default_factory=dict)
    _told: set[Tenant] = field(default_factory=set)

    async def check(self) -> None:
        self._surveyed_at = self.node.survey.taken_at
        sharing = {key: t for key, t in self.tenants.by_id.items() if t.slices.mode is ComputeMode.SM_SHARING}
        self._told &= set(sharing.values())
        known_strays = self._strays
        try:
            self.verified = await asyncio.to_thread(self._check, sharing)
        except MpsError as error:  # an unanswered question is no evidence
            self.verified = set()
            log.warning("the containers on the MPS server cannot be checked: %s", error)
        if self._strays.keys() - known_strays.keys():
            asyncio.get_running_loop().call_later(_SECONDS_TO_A_SECOND_LOOK, self.node.changed.set)

    def _check(self, sharing: Mapping[str, Tenant]) -> set[Tenant]:
        capped = {namespace_of(key): tenant for key, tenant in sharing.items() if tenant.slices.max_compute}
        if self.node.survey.mps.legacy:  # it has no namespaces, and a ceiling cannot be read back
            self._check_processes(sharing)
            return set()
        return set(filter(self._is_seen, self._check_namespaces(capped) - self._check_processes(sharing)))

    def _is_seen(self, tenant: Tenant) -> bool:
        """Where the driver lists no processes, one that missed its namespace would not show."""
        devices = map(self.node.survey.devices.get, tenant.slices.gpus)
        return all(device and device.measured and device.is_watched for device in devices)

    def _check_namespaces(self, capped: Mapping[str, Tenant]) -> set[Tenant]:
        """Return the containers whose namespace has their ceiling."""
        ours = {path.name for path in self.mps.namespace_directories()}
        if not ((capped or ours) and self.mps.v3.listens() and self.mps.v3.is_ready()):
            return set()
        percents = self.mps.v3.percents()
        self._remove_orphans(ours - capped.keys(), percents.keys())
        return {t for name, t in capped.items() if t.cgroup and self._keep_cap(t, name, percents.get(name))}

    def _remove_orphans(self, names: Set[str], listed: Set[str]) -> None:
        self._orphans = {name: self._orphans.get(name, self._surveyed_at) for name in names}
        for name, since in self._orphans.items():
            if self._surveyed_at - since < _SECONDS_TO_BE_CLAIMED:
                continue
            if name in listed:
                with contextlib.suppress(CommandFailed):  # it still has a client
                    self.mps.v3.delete(name)
            else:  # an earlier daemon left its directory
                shutil.rmtree(self.mps.v3.directory_of(name), ignore_errors=True)

    def _keep_cap(self, tenant: Tenant, namespace: str, found: float | None) -> bool:
        """A daemon that restarts forgets its namespaces, and root in a container can change one."""
        wanted = percent_of(tenant.slices.max_compute)
        if found == wanted:
            return True
        was = "was gone" if found is None else f"read as {found:g}%"
        try:
            self.mps.v3.cap(namespace, wanted)
        except CommandFailed as failure:
            if self.mps.v3.is_ready():  # or the daemon has just ended, and the next one can be told
                cause = f"its compute ceiling {was}, and could not be set to {wanted}%: {failure}"
                self.auditor.drain_and_stop(tenant, cause)
            return False
        self.auditor.note(tenant.process, REPAIRED, f"its compute ceiling {was}, and was set to {wanted}%")
        return True

    def _check_processes(self, sharing: Mapping[str, Tenant]) -> set[Tenant]:
        """Return the containers that have a process on a GPU which did not come through their directory."""
        survey, clients = self.node.survey, self.mps.clients() if sharing else {}
        strays: dict[int, Tenant] = {}
        for key, tenant in sharing.items():
            if tenant.cgroup:
                own = mps_access.directory_of(self.mps, survey.mps, key, tenant.slices)
                strays |= dict.fromkeys(in_cgroup(self._outside(own, tenant, clients), tenant.cgroup), tenant)
        self._strays = {pid: self._strays.get(pid, self._surveyed_at) for pid in strays}
        old_enough = self._surveyed_at - _SECONDS_TO_A_SECOND_LOOK
        for tenant in {strays[pid] for pid, since in self._strays.items() if since <= old_enough}:
            self._deal_with_stray(tenant)
        return set(strays.values())

    def _outside(self, directory: Path, tenant: Tenant, clients: Mapping[int, Path]) -> set[int]:
        """A process that has been drained is no client either, but can do no more work."""
        devices = filter(None, map(self.node.survey.devices.get, tenant.slices.gpus))
        pids = {pid for device in devices for pid in device.used_bytes} - tenant.drained
        return {pid for pid in pids if clients.get(pid) != directory}

    def _deal_with_stray(self, tenant: Tenant) -> None:
        if tenant.slices.max_compute:
            cause = f"one of its processes uses the GPU outside its compute ceiling. {_ADVICE}"
            self.auditor.drain_and_stop(tenant, cause)
        elif tenant not in self._told:
            self._told.add(tenant)
            loss = " and has no memory limit" if self.node.survey.mps.legacy else ""
            message = f"one of its processes did not join the MPS server, so it takes turns on the GPU{loss}"
            self.auditor.note(tenant.process, MISSED_MPS, f"{message}. {_ADVICE}")
