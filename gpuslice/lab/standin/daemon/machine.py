"""The state of the NVIDIA side of a node. The daemon's control socket calls it, and its public parts."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import uuid as uuids
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from gpuslice.lab.standin import paths
from gpuslice.lab.standin.driver import kernel
from gpuslice.lab.standin.driver.cgroup_mirror import Mirror
from gpuslice.lab.standin.driver.events import RECOVERY_ACTION, Event
from gpuslice.lab.standin.driver.model import (
    MIB,
    UNLIMITED,
    Allocation,
    Backend,
    Driver,
    Gpu,
    Health,
    NvmlError,
)
from gpuslice.lab.standin.driver.mps import Mps
from gpuslice.lab.standin.driver.nvml import Nvml
from gpuslice.lab.standin.platforms import PLATFORMS
from gpuslice.lab.standin.toolkit import oci_spec, wiring
from gpuslice.lab.standin.toolkit.installation import LIMIT_HOOK, Installation
from gpuslice.lab.standin.toolkit.oci_spec import Json

FailingCall = Literal["set", "get", "version", "processes", "utilization", "needs-reset"]


@dataclass(frozen=True)
class Container:
    """One run of a container, as the runtime and the driver saw it."""

    cgroup: str
    namespace: str
    pod: str
    name: str
    annotations: dict[str, str]  # includes the pod's under nvidia.com/ and gpuslice.dev/
    running: bool
    reaches: list[str]
    limits: dict[str, list[int]]  # soft and hard on its own cgroup, by UUID
    unlimited_bytes: int  # what it has ever allocated while no limit bound it
    named: Sequence[str] = ()  # the GPUs that it asked for one by one
    joined: Sequence[str] = ()  # the cgroups of the containers that ran with any of those when it was created
    compute_percent: int = 0  # the largest part of a GPU's SMs that any of its processes with memory has now


class Machine:
    def __init__(
        self,
        *,
        backend: Backend,
        platform: str,
        as_crun: bool,
        reserved_mib: int,
        gpus: dict[str, int],
        built: list[str],
    ) -> None:
        # Minor numbers are never the index, so that code which confuses the two fails.
        cards = [
            Gpu(uuid, index, minor=index + 1, total=total_mib * MIB, reserved=reserved_mib * MIB)
            for index, (uuid, total_mib) in enumerate(gpus.items())
        ]
        self.driver = Driver(backend, cards)
        self.mirror = Mirror(self.driver, paths.CGROUPS, paths.CGROUP_MIRROR, as_crun=as_crun)
        self.nvml = Nvml(self.driver)
        self.mps = Mps(self.driver)
        self._platform = PLATFORMS[platform]
        self.installation = Installation(self._platform, self.driver, map(Path, built))
        self._as_crun = as_crun
        self._containers: dict[str, Json] = {}  # by cgroup, kept after they end
        self._prepared: dict[str, tuple[Json, list[str]]] = {}  # by bundle: its spec, and the GPUs named
        self._stale: list[tuple[str, int, int]] = []  # limits that the next container inherits
        self._strangers: dict[int, subprocess.Popen[bytes]] = {}
        self.mps.start()

    # For the stand-in runtime.

    def prepare(self, handler: str, bundle: str) -> None:
        """Make the bundle's OCI spec the one that runc should get."""
        spec = json.loads((config := Path(bundle, "config.json")).read_text())
        files = {device["path"] for device in spec["linux"].get("devices", [])}
        names = []
        if handler in self._platform.nvidia_handlers and self._platform.toolkit_file:
            names = oci_spec.modify(spec, self._platform.toolkit_file, self.installation.spec)
        wiring.wire(spec)
        if self._as_crun:
            spec["linux"]["cgroupsPath"] += "/container"
        config.write_text(json.dumps(spec))
        named = [
            gpu.uuid
            for gpu in self.driver.devices
            if {gpu.uuid, str(gpu.index)} & set(names)
            or (files >= set(gpu.files) and not oci_spec.is_privileged(spec))
        ]
        self._prepared[bundle] = spec, named

    def created(self, bundle: str) -> None:
        spec, named = self._prepared.pop(bundle)
        cgroup, annotations = spec["linux"]["cgroupsPath"], spec.get("annotations", {})
        self.mirror.follow_cgroups()
        if annotations.get("io.kubernetes.cri.container-type") == "container":
            while self._stale:
                self.driver.set_limit(cgroup, *self._stale.pop())
            self._run_limit_hooks(spec, cgroup)
            self._containers[cgroup] = {
                "cgroup": cgroup,
                "namespace": annotations["io.kubernetes.cri.sandbox-namespace"],
                "pod": annotations["io.kubernetes.cri.sandbox-name"],
                "name": annotations["io.kubernetes.cri.container-name"],
                "annotations": annotations,
                "joined": [
                    other
                    for other, identity in self._containers.items()
                    if set(identity["named"]) & set(named) and kernel.workload_in(other)
                ],
                "named": named,
            }

    # For looking.

    def gpus(self) -> list[Gpu]:
        return list(self.driver.gpus.values())

    def instances(self) -> list[Gpu]:
        return list(self.driver.instances.values())

    def allocations(self) -> list[Allocation]:
        return self.driver.allocations

    def soft_total(self, cgroup: str, uuid: str) -> int:
        """dmem.min: the cgroup's own soft limit and all that its descendants have added."""
        return self.driver.soft[cgroup, uuid]

    def mps_clients(self) -> list[int]:
        """The server's clients that hold memory, so not the one with which the supervisor tries it."""
        holders = {each.pid for each in self.driver.allocations}
        return [pid for pid in self.mps.server_clients() if pid in holders]

    def mps_drained(self) -> list[int]:
        """The processes that `client terminate` has ended."""
        return self.mps.drained

    def containers(self) -> list[Container]:
        """All since the last reset, oldest first. No limit changes between seeing one and reading its own."""
        driver = self.driver
        seen = []
        for cgroup, identity in self._containers.items():
            pid = kernel.workload_in(cgroup)
            state: Json = {
                "running": pid is not None,
                "reaches": [gpu.uuid for gpu in kernel.reachable(pid, driver.devices)] if pid else [],
                "limits": {each.uuid: each[2:] for each in driver.limits() if each.cgroup == cgroup},
                "unlimited_bytes": sum(a.size for a in driver.unlimited_allocations if a.cgroup == cgroup),
            }
            clients = (self.mps.client(each.pid) for each in driver.allocations if each.cgroup == cgroup)
            state["compute_percent"] = max((each.percent if each else 100 for each in clients), default=0)
            # A process that ended halfway through that would seem to have lost its GPUs.
            if pid and pid not in kernel.processes_in(cgroup):
                state |= {"running": False, "reaches": []}
            seen.append(Container(**identity, **state))
        return seen

    # For causing trouble, and undoing it.

    def leave_stale_limit(self, uuid: str, size: int) -> None:
        """Give the next container a limit from the start, as misc does when a cgroup's address is reused."""
        self._stale.append((uuid, size, size))

    def forget_unlimited_allocations(self) -> None:
        """Clear the checker's evidence, after a test has provoked such an allocation."""
        self.driver.unlimited_allocations.clear()

    def set_health(self, uuid: str, health: Health) -> None:
        gpu = self.driver.gpus[uuid]
        if (gpu.health == "needs-reset") != (health == "needs-reset"):
            self.nvml.events.send(Event(uuid, RECOVERY_ACTION, int(health == "needs-reset")))
        gpu.health = health

    def replace_gpu(self, uuid: str) -> str:
        """Swap a GPU for another, and return the new one's UUID."""
        new_uuid = f"GPU-{uuids.uuid5(uuids.NAMESPACE_OID, uuid)}"
        self.driver.replace_gpu(uuid, new_uuid)
        self.installation.describe_devices()
        return new_uuid

    def partition(self, uuid: str, profiles: list[str] | None) -> list[str]:
        """Turn MIG on until the next reset, with instances such as 1g.4gb, and return their UUIDs."""
        self.driver.partition(uuid, profiles)
        self.installation.describe_devices()
        return [instance.uuid for instance in self.instances() if instance.parent == uuid]

    def virtualize(self, uuid: str, takes_limits: bool = True) -> str:
        """Swap a GPU for one that is a vGPU until the next reset, and return its UUID."""
        gpu = self.driver.answering(self.replace_gpu(uuid))
        gpu.virtual, gpu.takes_limits = True, takes_limits
        return gpu.uuid

    def hide_size(self, uuid: str) -> None:
        """Until the next reset the GPU reports no memory size and takes no limits, as a GB10 does."""
        gpu = self.driver.gpus[uuid]
        gpu.reports_size = gpu.takes_limits = False

    def upgrade(self, version: str) -> None:
        """Replace the driver's libraries until the next reset. The device plugin's CDI spec ages."""
        if version != self.driver.version:
            self.mps.unload_legacy()
            self.driver.version = version
            self.installation.install_driver()

    def fail(self, call: FailingCall, code: int | None) -> None:
        """Make a call return this NVML code, or work again."""
        self.nvml.failures[call] = code

    def set_compute(self, pid: int, percent: int) -> None:
        """Make a process seem this busy, on each GPU where it holds memory. Others are idle."""
        self.nvml.compute_percent[pid] = percent

    def ignore_sets(self, ignore: bool) -> None:
        """Make Set succeed and store nothing."""
        self.nvml.ignores_sets = ignore

    def ignore_limits(self, ignore: bool) -> None:
        """Let allocations exceed limits that still read back as they were set."""
        self.driver.ignores_limits = ignore

    def stall(self, stalled: bool) -> None:
        """Make Set hang. Calls that are waiting take effect when the stall ends."""
        if stalled:
            self.nvml.not_stalled.clear()
        else:
            self.nvml.not_stalled.set()

    def hold_as_stranger(self, uuid: str, mib: int) -> int:
        """Start a process outside every container that holds GPU memory, and return its pid."""
        return self._hold("sleep", uuid, mib)

    def hold_as_mps_server(self, uuid: str, mib: int) -> int:
        """The same, with the name of an MPS server. The stand-in MPS takes no memory otherwise."""
        program = paths.HOME / "nvidia-cuda-mps-server"
        if not program.exists():
            program.symlink_to(shutil.which("sleep") or "/bin/sleep")
        return self._hold(str(program), uuid, mib)

    def _hold(self, program: str, uuid: str, mib: int) -> int:
        process = subprocess.Popen(["sleep", "infinity"], executable=program)
        self._strangers[process.pid] = process
        if not self.driver.allocate(process.pid, kernel.cgroup_of(process.pid), uuid, mib * MIB):
            self.release_stranger(process.pid)
            raise ValueError(f"{uuid} has less than {mib} MiB free")
        return process.pid

    def release_stranger(self, pid: int) -> None:
        if process := self._strangers.pop(pid, None):
            process.kill()
            process.wait()
            self.driver.free(pid)

    def kill_containers(self) -> None:
        for cgroup in self._containers:
            _kill(cgroup)

    def restore(self) -> None:
        """Go back to a healthy, idle machine. A replaced GPU stays replaced."""
        for pid in list(self._strangers):
            self.release_stranger(pid)
        for gpu in self.driver.gpus.values():
            gpu.health, gpu.virtual, gpu.takes_limits, gpu.reports_size = "ok", False, True, True
            if gpu.partitioned:
                self.partition(gpu.uuid, None)
        self.upgrade(self.driver.usual_version)
        self.installation.configure_toolkit(self._platform.toolkit_settings)
        self.nvml.failures.clear()
        self.nvml.links.remove_all()
        self._stale.clear()
        self.nvml.compute_percent.clear()
        self.ignore_sets(False)
        self.ignore_limits(False)
        self.stall(False)
        self.mps.stop()
        self.mps.start()
        self.driver.forget_limits()
        self.forget_unlimited_allocations()
        self._containers = {key: each for key, each in self._containers.items() if kernel.processes_in(key)}

    def _run_limit_hooks(self, spec: Json, cgroup: str) -> None:
        """The toolkit's hook fails the container on any error."""
        variables = oci_spec.variables(spec)
        request, limit = (variables.get(f"NVIDIA_GPU_MEMORY_{name}") for name in ("REQUEST", "LIMIT"))
        hooks = (hook["args"] for hook in spec.get("hooks", {}).get("createRuntime", []))
        for uuid in (args[1] for args in hooks if args[0] == LIMIT_HOOK and (request or limit)):
            hard = int(limit) * MIB if limit else UNLIMITED
            try:
                self.driver.set_limit(cgroup, uuid, int(request) * MIB if request else hard, hard)
            except NvmlError as error:
                _kill(cgroup)
                raise ValueError(f"the hook {LIMIT_HOOK} failed with NVML error {error.code}") from None


def _kill(cgroup: str) -> None:
    for pid in kernel.processes_in(cgroup):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
