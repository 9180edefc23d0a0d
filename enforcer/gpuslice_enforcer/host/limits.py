"""Sets memory limits, and believes only what it reads back. Every method blocks on the driver."""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path

from gpuslice.core.request.assignment import Slices
from gpuslice.core.request.quantity import BYTES_PER_MIB
from gpuslice_enforcer.errors import Refused
from gpuslice_enforcer.host import cgroups, dmem
from gpuslice_enforcer.host.nvml import NO_LIMIT, Device, Driver, DriverError, Limit


def limit_for(slices: Slices, device: Device) -> Limit:
    """The driver refuses a limit above the GPU's size."""
    hard_mib = min(slices.limit_mib, device.total_mib or slices.limit_mib)
    return Limit(min(slices.request_mib, hard_mib) * BYTES_PER_MIB, hard_mib * BYTES_PER_MIB)


class Limits:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._soft_totals = threading.Lock()
        self.enables_dmem = False  # the runtime left it off for some container, as crun does

    def read(self, uuid: str, cgroup: Path) -> Limit:
        return self._driver.get_limit(uuid, cgroup) or NO_LIMIT

    def used_bytes(self, uuid: str, cgroup: Path) -> int:
        return self._driver.charged_bytes(uuid, cgroup)

    def apply(self, uuid: str, cgroup: Path, limit: Limit) -> None:
        """Raise Refused unless the limit is in force afterwards."""
        on_dmem = dmem.in_use()
        if not on_dmem and _lacks_misc(cgroup):
            raise Refused(
                f"the misc controller is not enabled for {cgroup}, so the driver would ignore its limit. "
                "Ask an admin to delegate misc to the kubelet's cgroups"
            )
        try:
            if on_dmem:
                self._enable_dmem(cgroup)
        except OSError as error:
            raise Refused(f"the dmem controller could not be enabled for {cgroup}: {error}") from error
        try:
            with self._soft_totals:
                self._driver.set_limit(uuid, cgroup, limit)
            found = self.read(uuid, cgroup)
        except DriverError as error:
            raise Refused(f"its memory limit on {uuid} could not be set and read back: {error}") from error
        if found != limit:
            raise Refused(
                f"its memory limit on {uuid} was set to {describe(limit)} but reads as {describe(found)}"
            )

    def clear_inherited(self, uuid: str, cgroup: Path) -> bool:
        """The misc back end seems to keep a deleted cgroup's limit, for the next one at the same address.

        Reading gives the nearest limit. One that an admin has put above the pod must stay in force, while
        the pod's own cgroup is as new as the container's.
        """
        admins = self.read(uuid, cgroups.above_pod(cgroup))
        inherited = self.read(uuid, cgroup) not in (NO_LIMIT, admins)
        if inherited:
            self._driver.set_limit(uuid, cgroup, admins)
        return inherited

    def probe(self, device: Device) -> str | None:
        """Try a harmless limit, and name the missing prerequisite if that fails. Versions prove nothing."""
        try:
            with _own_cgroup() as cgroup:
                if dmem.in_use():
                    self._enable_dmem(cgroup)
                self._driver.set_limit(device.uuid, cgroup, NO_LIMIT)
                self._driver.get_limit(device.uuid, cgroup)
        except DriverError as error:
            if error.too_old:
                return "its NVIDIA driver is older than r615"
            if error.no_permission:
                return "its enforcer is not privileged"
            if device.virtual:
                return f"its vGPU takes none, or it lacks cgroup v2 with the dmem or misc controller: {error}"
            return f"its driver refuses them, which takes cgroup v2 with the dmem or misc controller: {error}"
        except OSError:
            return f"its enforcer has no writable cgroup v2 at {cgroups.ROOT}"
        return None

    def repair_soft_totals(self, trees: Iterable[Path]) -> None:
        if dmem.in_use():
            for tree in trees:
                dmem.repair(tree, self._soft_totals)

    def _enable_dmem(self, cgroup: Path) -> None:
        if cgroups.enable("dmem", cgroup):
            self.enables_dmem = True


def describe(limit: Limit) -> str:
    if limit.hard_bytes == NO_LIMIT.hard_bytes:
        return "no limit"
    return f"{limit.hard_bytes // BYTES_PER_MIB}Mi (request {limit.soft_bytes // BYTES_PER_MIB}Mi)"


def _lacks_misc(cgroup: Path) -> bool:
    """On the misc back end, calls for such a cgroup succeed and land on an ancestor."""
    return "misc" not in cgroups.controllers(cgroup) and "misc" in cgroups.controllers(cgroups.ROOT)


@contextlib.contextmanager
def _own_cgroup() -> Iterator[Path]:
    """Clearing the limit on our own cgroup also ensures that NVML shows us each GPU's true size."""
    cgroup = cgroups.of_process("self")
    if cgroup and cgroup != cgroups.ROOT:
        yield cgroup
        return
    scratch = cgroups.ROOT / "gpuslice-probe"  # the root cgroup takes no limits
    scratch.mkdir(exist_ok=True)
    try:
        yield scratch
    finally:
        scratch.rmdir()
