"""Asks NVML about GPUs and their limits. Every call may block, so none is made on the event loop."""

import contextlib
import functools
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import pynvml

from gpuslice.core.request.quantity import BYTES_PER_MIB
from gpuslice.core.state.inventory import Fault
from gpuslice_enforcer.host import cgroups

T = TypeVar("T")

# A vGPU's guest, and a GPU in MIG mode, keep some answers back for want of permission.
_NOT_OFFERED = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_NO_PERMISSION,
)
_BROKEN = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)
# Other recovery actions concern links between GPUs, and leave the GPU itself usable.
_HARMLESS_ACTIONS = (0, 3, 5)


class DriverError(Exception):
    def __init__(self, code: int, message: str) -> None:
        super().__init__(f"{message} (NVML error {code})")
        self.too_old = code == pynvml.NVML_ERROR_FUNCTION_NOT_FOUND
        self.no_library = code == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND
        self.no_permission = code == pynvml.NVML_ERROR_NO_PERMISSION


class Limit(NamedTuple):
    soft_bytes: int
    hard_bytes: int


NO_LIMIT = Limit(0, 2**64 - 1)


@dataclass(frozen=True)
class Device:
    """A GPU, or one of its MIG instances, which has its GPU's index, model and health."""

    uuid: str
    index: int
    model: str = ""
    file: str | None = None  # under /dev: a container that has it can use the device
    total_mib: int | None = None
    usable_mib: int | None = None
    problem: str | None = None
    fault: Fault | None = None  # the Xid behind its problem
    sends_xids: bool = True
    used_bytes: dict[int, int] = field(default_factory=dict)  # by pid
    measured: bool = True  # False if the driver does not say what each process holds
    virtual: bool = False  # a vGPU
    partitioned: bool = False  # it is in MIG mode, so only its instances run anything
    instance: "Instance | None" = None

    @property
    def takes_limits(self) -> bool:
        """Whether any driver could limit memory on it. Only a probe tells whether this one does."""
        return not (self.partitioned or self.instance)

    @property
    def is_watched(self) -> bool:
        """Containers may work on after an Xid, so their limits and use matter while the GPU answers."""
        return not self.problem or bool(self.fault and self.total_mib)

    @property
    def place(self) -> str:
        """Its name by index, as NVIDIA's programs write it."""
        return f"{self.index}:{self.instance.place}" if self.instance else str(self.index)


class Instance(NamedTuple):
    parent: str  # the GPU's UUID
    place: int  # its index on that GPU
    profile: str  # such as 1g.10gb


class Driver:
    def __init__(self) -> None:
        self._open = False
        self._last_seen: dict[int, Device] = {}
        self.lacks_library = False
        # Until the next survey. Otherwise every question about a limit would be two calls to the driver.
        self._handle = functools.cache(pynvml.nvmlDeviceGetHandleByUUID)

    def survey(self) -> tuple[str, list[Device]]:
        """The driver's version and every device. NVML stays open, since limits die with its state."""
        try:
            with _translated():
                if not self._open:
                    pynvml.nvmlInit()
                    self._open = True
                self._handle.cache_clear()
                version = str(pynvml.nvmlSystemGetDriverVersion())
                devices = [each for index in range(pynvml.nvmlDeviceGetCount()) for each in self._at(index)]
        except DriverError as error:
            self.lacks_library = error.no_library
            self._close()  # a reloaded driver needs a fresh start
            raise
        self.lacks_library = False
        self._last_seen = {device.index: device for device in devices if not device.instance}
        return version, list({device.uuid: device for device in devices}.values())

    def set_limit(self, uuid: str, cgroup: Path, limit: Limit) -> None:
        if not 0 <= limit.soft_bytes <= limit.hard_bytes <= NO_LIMIT.hard_bytes:
            raise ValueError(f"{limit} would wrap around, and might mean no limit at all")
        struct = pynvml.c_nvmlSetMemoryLimits_v1_t()
        struct.nameSpace, (struct.softLimit, struct.hardLimit) = str(cgroup), limit
        with _translated():
            pynvml.nvmlDeviceSetMemoryLimits_v1(self._handle(uuid), struct)

    def get_limit(self, uuid: str, cgroup: Path) -> Limit | None:
        entry = self._limit_entry(uuid, cgroup)
        return None if entry is None else Limit(entry.softLimit, entry.hardLimit)

    def charged_bytes(self, uuid: str, cgroup: Path) -> int:
        """The use that counts against the cgroup's limit."""
        entry = self._limit_entry(uuid, cgroup)
        return 0 if entry is None else int(entry.currentUsed)

    def compute_percent(self, uuid: str, seconds: float) -> dict[int, float] | None:
        """How busy each process has lately kept the GPU; idle ones are left out. None if it is not known."""
        since_microseconds = int((time.time() - seconds) * 1e6)
        try:
            handle = self._handle(uuid)
        except pynvml.NVMLError:
            return None
        try:
            samples = pynvml.nvmlDeviceGetProcessUtilization(handle, since_microseconds)
        except pynvml.NVMLError as error:
            # Both mean "no samples". The binding raises even success, when that comes with an empty list.
            return {} if error.value in (pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_SUCCESS) else None
        by_pid = defaultdict(list)
        for sample in samples:
            by_pid[sample.pid].append(max(sample.smUtil, sample.encUtil, sample.decUtil))  # video is work too
        return {pid: statistics.fmean(percents) for pid, percents in by_pid.items()}

    def _limit_entry(self, uuid: str, cgroup: Path) -> Any:
        """None if the driver has no entry. The misc back end reports that as "not supported"."""
        struct = pynvml.c_nvmlGetMemoryLimits_v1_t()
        struct.nameSpace = str(cgroup)
        with _translated():
            handle = self._handle(uuid)
            try:
                pynvml.nvmlDeviceGetMemoryLimits_v1(handle, struct)
            except (pynvml.NVMLError_NotSupported, pynvml.NVMLError_NotFound):
                return None
        return struct

    def _close(self) -> None:
        if self._open:
            self._open = False
            self._handle.cache_clear()
            with contextlib.suppress(pynvml.NVMLError):
                pynvml.nvmlShutdown()

    def _at(self, index: int) -> list[Device]:
        """A GPU, and then its instances."""
        known = last = self._last_seen.get(index)
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            known = Device(pynvml.nvmlDeviceGetUUID(handle), index, pynvml.nvmlDeviceGetName(handle))
            return _describe(handle, known)
        except pynvml.NVMLError as error:
            if known is None:
                return []
            # A lost GPU cannot even say who it is, so it keeps its last names. GKE's for it is its file.
            file = last.file if last and last.uuid == known.uuid else None
            return [Device(known.uuid, index, known.model, file=file, problem=f"the driver says: {error}")]


def _describe(handle: Any, gpu: Device) -> list[Device]:
    minor = _if_offered(pynvml.nvmlDeviceGetMinorNumber, handle)  # it need not equal the index
    mode = _optional(pynvml.nvmlDeviceGetVirtualizationMode, handle)
    virtual = mode == pynvml.NVML_GPU_VIRTUALIZATION_MODE_VGPU
    file = None if minor is None else f"nvidia{minor}"
    gpu = replace(gpu, file=file, virtual=virtual, problem=_problem(handle, virtual=virtual))
    mig_now, _after_reset = _if_offered(pynvml.nvmlDeviceGetMigMode, handle) or (False, False)
    if not mig_now:
        return [_with_processes(handle, _with_size(handle, gpu))]
    # The GPU's own list of processes would only repeat those of its instances.
    parent = replace(_with_size(handle, gpu), usable_mib=0, measured=False, partitioned=True)
    return [parent, *_instances(handle, gpu, minor)]


def _instances(parent: Any, gpu: Device, minor: int | None) -> list[Device]:
    found: list[tuple[int, Device]] = []
    files = _capability_files()
    for index in range(_if_offered(pynvml.nvmlDeviceGetMaxMigDeviceCount, parent) or 0):
        # A place may be empty, and an admin may destroy an instance between two calls.
        with contextlib.suppress(
            pynvml.NVMLError_NotFound, pynvml.NVMLError_InvalidArgument, pynvml.NVMLError_NoPermission
        ):
            handle = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(parent, index)
            gi, ci = pynvml.nvmlDeviceGetGpuInstanceId(handle), pynvml.nvmlDeviceGetComputeInstanceId(handle)
            device = replace(
                gpu,
                uuid=pynvml.nvmlDeviceGetUUID(handle),
                file=files.get(f"gpu{minor}/gi{gi}/ci{ci}/access"),
                instance=Instance(gpu.uuid, index, pynvml.nvmlDeviceGetName(handle).rpartition("MIG ")[2]),
            )
            found.append((gi, _with_processes(handle, _with_size(handle, device))))
    # The compute instances of one GPU instance each report all of the memory that they share.
    sharers = Counter(gi for gi, _ in found)
    return [replace(each, usable_mib=(each.usable_mib or 0) // sharers[gi]) for gi, each in found]


def _capability_files() -> dict[str, str]:
    """The device file that grants each MIG capability."""
    words = cgroups.read(cgroups.PROC / "driver/nvidia-caps/mig-minors").split()
    return {name: f"nvidia-caps/nvidia-cap{n}" for name, n in zip(words[::2], words[1::2], strict=False)}


def _with_size(handle: Any, device: Device) -> Device:
    memory = _if_offered(lambda: pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2))
    if memory is None or not memory.total:
        return device
    total, usable = memory.total, memory.total - memory.reserved
    return replace(device, total_mib=total // BYTES_PER_MIB, usable_mib=usable // BYTES_PER_MIB)


def _problem(handle: Any, *, virtual: bool) -> str | None:
    """What the driver says whenever it is asked, so it survives a restart and clears by itself."""
    fields = _optional(pynvml.nvmlDeviceGetFieldValues, handle, [pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION])
    if (
        fields
        and fields[0].nvmlReturn == pynvml.NVML_SUCCESS
        and fields[0].value.uiVal not in _HARMLESS_ACTIONS
    ):
        return "the driver asks for a reset or a reboot"
    # The rows are the host's business, and a guest's kernel may log each question about them.
    if not virtual and (rows := _optional(pynvml.nvmlDeviceGetRemappedRows, handle)):
        _corrected, _uncorrected, pending, failed = rows
        if pending or failed:
            return "its memory has faulty rows that are not remapped"
    return None


def _with_processes(handle: Any, device: Device) -> Device:
    compute, *others = (
        _optional(call, handle)
        for call in (
            pynvml.nvmlDeviceGetComputeRunningProcesses,
            pynvml.nvmlDeviceGetGraphicsRunningProcesses,
            pynvml.nvmlDeviceGetMPSComputeRunningProcesses,
        )
    )
    used: dict[int, int] = {}
    for process in (process for listed in (compute, *others) for process in listed or ()):
        used[process.pid] = max(used.get(process.pid, 0), process.usedGpuMemory or 0)
    measured = compute is not None and all(process.usedGpuMemory is not None for process in compute)
    return replace(device, used_bytes=used, measured=measured)


def _if_offered(call: Callable[..., T], *arguments: Any) -> T | None:
    try:
        return call(*arguments)
    except pynvml.NVMLError as error:
        if error.value in _NOT_OFFERED:
            return None
        raise


def _optional(call: Callable[..., T], *arguments: Any) -> T | None:
    """For a figure that slices can do without. Only an error about the GPU itself closes it."""
    try:
        return call(*arguments)
    except pynvml.NVMLError as error:
        if error.value in _BROKEN:
            raise
        return None


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except pynvml.NVMLError as error:
        raise DriverError(error.value, str(error)) from error
