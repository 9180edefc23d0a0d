"""A private directory and the processes that work in it, none of which outlive their owner."""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self

from gpuslice.lab.errors import LabError
from gpuslice.lab.processes import janitor
from gpuslice.lab.processes.ports import Ports
from gpuslice.lab.waiting import wait_for

Command = Sequence[str | Path]


class Workspace:
    def __init__(self) -> None:
        self.processes: list[Process] = []
        self.env: dict[str, str] = {}  # for the processes that are made from now on
        self._counters: dict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))
        self._ports = Ports()
        self.free_port = self._ports.take
        # Outside the terminal's process group, so that Ctrl-C reaches only the owner.
        self._janitor = subprocess.Popen(
            [sys.executable, "-I", "-S", janitor.__file__, tempfile.gettempdir()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            process_group=0,
        )
        assert self._janitor.stdout
        group, _, directory = self._janitor.stdout.readline().rstrip("\n").partition(" ")
        self.process_group, self.dir = int(group), Path(directory)

    def unique(self, name: str) -> str:
        """`name` the first time, then `name-2` and so on."""
        count = next(self._counters[name])
        return name if count == 1 else f"{name}-{count}"

    def write(self, name: str, content: str | Mapping[str, object]) -> Path:
        """Write text, or a mapping as JSON, which also serves wherever YAML is expected."""
        path = self.dir / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content, indent=1))
        return path

    def adopt_cgroup(self, cgroup: Path) -> None:
        print(cgroup, file=self._janitor.stdin, flush=True)

    def close(self) -> None:
        try:
            for process in reversed(self.processes):
                process.kill()
        finally:
            self._janitor.communicate()
            self._ports.close()


class Process:
    """A program that can be stopped and started again, with one log for all its runs."""

    def __init__(
        self,
        workspace: Workspace,
        name: str,
        command: Command,
        *,
        ready: Callable[[], object] = lambda: True,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self.name = workspace.unique(name)
        self.log = workspace.write(f"logs/{self.name}.log", "")
        self._workspace = workspace
        self._command = command
        self._ready = ready
        # Nothing in a lab has a public certificate, and loading the authorities is a tenth of Python's start.
        self._env = {**os.environ, "SSL_CERT_FILE": os.devnull, **workspace.env, **(env or {})}
        self._child: subprocess.Popen[bytes] | None = None
        workspace.processes.append(self)

    @property
    def pid(self) -> int:
        assert self._child, f"{self.name} was never started"
        return self._child.pid

    @property
    def running(self) -> bool:
        return self._child is not None and self._child.poll() is None

    @property
    def returncode(self) -> int | None:
        return self._child.poll() if self._child else None

    def start(self, *, wait: bool = True) -> Self:
        if not self.running:
            with self.log.open("ab") as log:
                self._child = subprocess.Popen(
                    self._command,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    cwd=self._workspace.dir,
                    env=self._env,
                    process_group=self._workspace.process_group,
                )
        if wait:
            self.wait_until_ready()
        return self

    def wait_until_ready(self, timeout: float = 90) -> None:
        def probe() -> object:
            if not self.running:
                raise LabError(f"{self.name} exited with status {self.returncode}. {self._log_tail()}")
            return self._ready()

        try:
            wait_for(probe, f"{self.name} to be ready", timeout)
        except TimeoutError as error:
            raise LabError(f"{error}. {self._log_tail()}") from None

    def send_signal(self, signum: int) -> None:
        if self.running:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signum)

    def stop(self, timeout: float = 15) -> None:
        """Ask the program to end, and kill it if it does not."""
        self.send_signal(signal.SIGTERM)
        if self._child:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._child.wait(timeout)
        self.kill()

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)
        if self._child:
            self._child.wait()

    def _log_tail(self) -> str:
        lines = self.log.read_text(errors="replace").splitlines()[-20:]
        return "\n  ".join(["Its log ends:", *lines]) if lines else "It logged nothing."
