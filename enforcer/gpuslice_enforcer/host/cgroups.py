"""Finds the cgroups and processes of containers. This needs the host's PID and cgroup namespaces."""

import contextlib
import functools
import os
import re
import signal
from pathlib import Path

ROOT = Path("/sys/fs/cgroup")
PROC = Path("/proc")

_POD = re.compile(r"pod[0-9a-f_-]{32,36}(\.slice)?$")  # the kubelet's name for a pod's cgroup


def read(file: Path | str) -> str:
    """Empty if it cannot be read, since cgroups and processes come and go."""
    try:
        with open(file, "rb", buffering=0) as stream:  # noqa: PTH123  # read_text takes twice the system calls
            return stream.readall().decode(errors="replace")
    except OSError:
        return ""


def of_process(pid: int | str) -> Path | None:
    """The directory of the cgroup v2 that a process is in; None if it is gone or outside our view."""
    return _named_in(read(f"{PROC}/{pid}/cgroup"), ROOT)


@functools.lru_cache(maxsize=1024)  # each round asks about every process on a GPU, and a Path is slow to make
def _named_in(listing: str, root: Path) -> Path | None:
    lines = listing.splitlines()
    path = next((line.removeprefix("0::") for line in lines if line.startswith("0::")), None)
    if path is None or ".." in path.split("/") or path.endswith(" (deleted)"):
        return None
    return root / path.lstrip("/")


def container_ids(pid: int) -> set[str]:
    """The ids in the path of a process's cgroup. Unlike the path, they show from any cgroup namespace."""
    return set(re.findall(r"[0-9a-f]{64}", read(PROC / str(pid) / "cgroup")))


def of_oci_path(path: str) -> Path:
    """The directory that a runtime's `cgroupsPath` names, for either cgroup driver."""
    if path.count(":") != 2 or "/" in path:
        return ROOT / path.lstrip("/")
    slice_name, prefix, name = path.split(":")
    words = [word for word in slice_name.removesuffix(".slice").split("-") if word]
    slices = ["-".join(words[: depth + 1]) + ".slice" for depth in range(len(words))]
    return ROOT.joinpath(*slices, f"{prefix}-{name}.scope")


def of_container(pid: int, oci_path: str) -> Path | None:
    """Where a container's processes really are. crun puts them in a child of the cgroup that it names."""
    cgroup = of_process(pid) if pid and oci_path else None
    # The kubelet of a nested node, as in kind, sees its cgroups under a prefix.
    named = of_oci_path(oci_path).relative_to(ROOT).as_posix()
    return cgroup if cgroup and f"/{named}/" in f"{cgroup}/" else None


def controllers(cgroup: Path) -> list[str]:
    return read(cgroup / "cgroup.controllers").split()


def enable(controller: str, cgroup: Path) -> bool:
    """Hand a controller down to a cgroup, and return whether it lacked it. Raise OSError if that fails."""
    if controller in controllers(cgroup):
        return False
    for ancestor in reversed(cgroup.relative_to(ROOT).parents):
        file = ROOT / ancestor / "cgroup.subtree_control"
        if controller not in file.read_text().split():
            file.write_text(f"+{controller}")
    return True


def above_pod(cgroup: Path) -> Path:
    """The nearest ancestor of a container's cgroup that outlives its pod."""
    return next((each for each in cgroup.parents if _POD.search(each.name)), cgroup).parent


def on_host(path: Path) -> Path:
    """Where this pod sees a file of the node. Unlike a host path, it creates nothing that is missing."""
    return PROC / "1/root" / path.relative_to("/")


def has_device(pid: int, name: str) -> bool:
    return os.access(f"{PROC}/{pid}/root/dev/{name}", os.F_OK)


def command_of(pid: int) -> str:
    return read(PROC / str(pid) / "comm").strip()


def kill_container(pid: int, oci_path: str) -> bool:
    """Kill a container's first process, which ends the rest. Return False if it had already gone."""
    with contextlib.suppress(ProcessLookupError):
        # Opened before the check, so that the signal cannot reach a new process with a recycled pid.
        handle = os.pidfd_open(pid)
        try:
            if of_container(pid, oci_path):
                signal.pidfd_send_signal(handle, signal.SIGKILL)
                return True
        finally:
            os.close(handle)
    return False
