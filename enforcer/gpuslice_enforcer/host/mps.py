"""MPS on this node: where its directories are, and what its daemon says of itself. Asking it blocks.

The compute mode is no driver setting: it is decided by which MPS directory a container is shown.
"""

import contextlib
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from gpuslice.core.request.types import ComputeMode
from gpuslice.core.state.inventory import MPS_HANGS
from gpuslice_enforcer.host import cgroups
from gpuslice_enforcer.host.mps_daemons import SERVER, Daemon, LegacyDaemon, MpsError, V3Daemon

DEFAULT_DIRECTORY = Path("/run/nvidia-mps")
TOO_OLD = "its NVIDIA driver has no MPS v3, which takes r615 or later"
# What a legacy server and its clients all have as /dev/shm. A job that filled /run would stop the runtime.
LEGACY_SHARED_MEMORY = Path("/dev/shm/gpuslice-mps")

_SECONDS_TO_DRAIN = 5  # meanwhile the container runs without its limit
_OUR_NAMESPACE = re.compile(r"gs[0-9a-f]{12}")


@dataclass(frozen=True)
class MpsState:
    problem: str | None = None  # why the shared server would take no client
    accounts_memory: bool = False  # so the daemon can end a bursting client for a neighbour's sake
    legacy: bool = False


@dataclass(frozen=True)
class Mps:
    root: Path  # at the same path on the host and in this pod

    @property
    def v3(self) -> V3Daemon:
        return V3Daemon(self.root)

    @property
    def legacy(self) -> LegacyDaemon:
        """It has a directory of its own, so no daemon is taken for it that an admin did not ask for."""
        return LegacyDaemon(self.root / "legacy")

    def daemon(self) -> Daemon | None:
        return next((each for each in (self.v3, self.legacy) if each.listens()), None)

    def directory_for(self, mode: ComputeMode) -> Path:
        """The pipe directory of a process with no ceiling, under MPS v3."""
        return self.v3.directory_of() if mode is ComputeMode.SM_SHARING else self.root

    def sockets(self) -> list[Path]:
        directories = (self.root, self.root / SERVER, self.v3.directory_of(), self.legacy.directory)
        return [directory / "control" for directory in (*directories, *self.namespace_directories())]

    def namespace_directories(self) -> list[Path]:
        """Of containers with ceilings. A daemon that ends leaves them behind."""
        return [path for path in (self.root / SERVER).glob("*") if _OUR_NAMESPACE.fullmatch(path.name)]

    def look(self) -> MpsState:
        """A client that cannot reach the server silently time-slices, so the server is asked."""
        if (daemon := self.daemon()) is None:
            return MpsState(f"no MPS daemon listens in {self.root}")
        legacy = isinstance(daemon, LegacyDaemon)
        try:
            is_ready, accounts_memory = daemon.is_ready(), not legacy and self.v3.accounts_memory()
        except MpsError as error:
            return MpsState(str(error), legacy=legacy)
        problem = MPS_HANGS if self._is_marked(daemon) else None
        if not is_ready:
            problem = f"the MPS daemon has no server {'' if legacy else f'named {SERVER} '}that is ready"
        return MpsState(problem, accounts_memory, legacy)

    def mark(self, *, hangs: bool) -> None:
        """How the supervisor tells the enforcer what the server will not say itself."""
        if hangs:
            self._mark.touch()
        else:
            self._mark.unlink(missing_ok=True)

    def clients(self) -> dict[int, Path]:
        """The pipe directory of each of the server's clients, by pid. Raise MpsError if it is not known."""
        return daemon.clients() if (daemon := self.daemon()) else {}

    def terminate(self, pid: int, seconds: float) -> None:
        if daemon := self.daemon():
            daemon.terminate(pid, seconds)

    def drain(self, cgroup: Path) -> bool:
        """End the GPU work of a container's clients, and return whether it had any.

        A client that is killed with work in flight can fault its neighbours, or hang the server.
        """
        pids, deadline = [], time.monotonic() + _SECONDS_TO_DRAIN
        with contextlib.suppress(MpsError):
            pids = in_cgroup(self.clients(), cgroup)
        for pid in pids:
            with contextlib.suppress(MpsError):
                self.terminate(pid, deadline - time.monotonic())
        return bool(pids)

    @property
    def _mark(self) -> Path:
        return self.root / "clients-hang"

    def _is_marked(self, daemon: Daemon) -> bool:
        """A mark that is older than the socket was meant for an earlier daemon."""
        try:
            return self._mark.stat().st_mtime >= (daemon.directory / "control").stat().st_mtime
        except OSError:
            return False


def namespace_of(container_id: str) -> str:
    """Short and alphanumeric, which is all that every daemon was seen to take."""
    return f"gs{container_id[:12]}"


def in_cgroup(pids: Iterable[int], cgroup: Path) -> list[int]:
    return [pid for pid in pids if (home := cgroups.of_process(pid)) and home.is_relative_to(cgroup)]
