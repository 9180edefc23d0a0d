import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from gpuslice.lab.node.namespaces import cgroup2_mount
from gpuslice.lab.processes.ports import Ports
from gpuslice.lab.programs import cache
from gpuslice.lab.waiting import wait_for
from tests.conftest import require_node_level

OWNER = """
import signal, sys
from gpuslice.lab.cluster import Lab
from tests.lab.pods import run

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
with Lab(controllers=False) as lab:
    if sys.argv[1] == "node":
        lab.start_real_node()
        run(lab, "idle")
    print(lab.dir, flush=True)
    sys.stdin.read()
"""


def living() -> dict[int, int]:
    """The parent of every process that has not ended."""
    parents = {}
    for entry in Path("/proc").iterdir():
        with contextlib.suppress(OSError, ValueError):
            state, parent, *_ = (entry / "stat").read_bytes().rpartition(b")")[2].split()
            if state != b"Z":
                parents[int(entry.name)] = int(parent)
    return parents


def descendants(pid: int, parents: dict[int, int]) -> set[int]:
    children = {child for child, parent in parents.items() if parent == pid}
    return children.union(*(descendants(child, parents) for child in children))


@pytest.mark.long
@pytest.mark.parametrize(
    ("level", "signum"),
    [
        ("control-plane", signal.SIGINT),
        ("control-plane", signal.SIGTERM),
        ("control-plane", signal.SIGKILL),
        ("node", signal.SIGINT),
        ("node", signal.SIGKILL),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_nothing_outlives_the_owner(level: str, signum: int) -> None:
    if level == "node":
        require_node_level()
    with subprocess.Popen(
        [sys.executable, "-c", OWNER, level],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        cwd=Path(__file__).parents[2],
        process_group=0,
    ) as owner:
        assert owner.stdout
        directory = Path(owner.stdout.readline().strip())
        assert directory.name.startswith("gpuslice-lab-")
        processes = descendants(owner.pid, living())
        os.killpg(owner.pid, signum)  # the whole group, as a terminal does
        owner.wait()

    def leftovers() -> list[object]:
        mount = cgroup2_mount()
        return [
            *directory.parent.glob(directory.name),
            *(mount.glob(f"{directory.name}*") if mount else ()),
            *(line for line in Path("/proc/mounts").read_text().splitlines() if directory.name in line),
            *(processes & living().keys()),
        ]

    if signum == signal.SIGKILL:  # the owner had no chance to wait for the clean-up
        wait_for(lambda: not leftovers(), "the janitor to finish")
    assert leftovers() == []


def test_an_interrupted_fetch_starts_afresh(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    def interrupted(directory: Path) -> None:
        (directory / "half").touch()
        raise KeyboardInterrupt

    monkeypatch.setenv("GPUSLICE_CACHE", str(tmp_path))
    with pytest.raises(KeyboardInterrupt):
        cache.entry("tool", interrupted)
    cache.entry("tool", lambda directory: (directory / "whole").touch())

    assert [path.name for path in cache.entry("tool", interrupted).glob("[a-z]*")] == ["whole"]


def test_labs_that_run_at_once_are_never_given_one_port() -> None:
    """Nothing listens on these, as when a program is between two runs."""
    with contextlib.closing(Ports()) as one, contextlib.closing(Ports()) as other:
        taken = [ports.take() for _ in range(2000) for ports in (one, other)]
    assert len(set(taken)) == len(taken)
