"""NVIDIA's two kinds of MPS daemon, as seen through their command. Asking one blocks."""

import errno
import os
import socket
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gpuslice.core.request.quantity import parse_count, parse_number

COMMAND = "nvidia-cuda-mps-control"
SERVER_PROCESS = "nvidia-cuda-mps"  # its name, as the kernel shortens it
SERVER, DEFAULT_NAMESPACE = "shared", "default"
NO_COMMAND = f"{COMMAND} is not on the PATH. Give the pod NVIDIA_DRIVER_CAPABILITIES=compute,utility"
LONGEST_SOCKET_PATH = 104  # the daemon fails without a word when a path does not fit

_TIMEOUT_SECONDS = 2
_BARE_CSV = "--format=csv,noheader"
_ON_SERVER = f"--server={SERVER}"


class MpsError(Exception):
    """The daemon could not be asked, or did not do as it was told."""


class CommandFailed(MpsError):
    """The daemon answered, with a refusal."""


@dataclass(frozen=True)
class Daemon(ABC):
    directory: Path  # its pipe directory

    def environment(self) -> dict[str, str]:
        return {**os.environ, "CUDA_MPS_PIPE_DIRECTORY": str(self.directory)}

    def listens(self) -> bool:
        return _has_listener(self.directory)

    @abstractmethod
    def directory_of(self, namespace: str = DEFAULT_NAMESPACE) -> Path:
        """What a client of the server has as its pipe directory."""

    @abstractmethod
    def is_ready(self) -> bool:
        """Whether its server says so. A socket alone proves nothing."""

    @abstractmethod
    def clients(self) -> dict[int, Path]:
        """The pipe directory through which each of the server's clients came, by pid."""

    @abstractmethod
    def terminate(self, pid: int, seconds: float) -> None:
        """Stop a client from starting GPU work, and wait for the work that it has in flight."""

    def _run(self, *words: str, text: str = "", seconds: float = _TIMEOUT_SECONDS) -> str:
        try:
            result = subprocess.run(
                [COMMAND, *words],
                env=self.environment(),
                input=text.encode(),
                capture_output=True,
                timeout=seconds,
            )
        except FileNotFoundError:
            raise MpsError(NO_COMMAND) from None
        except (OSError, subprocess.TimeoutExpired):
            raise MpsError("the MPS daemon does not answer") from None
        if result.returncode:
            answer = (result.stderr + result.stdout).decode(errors="replace").strip()
            raise CommandFailed(f"MPS refused `{' '.join(words) or text.strip()}`: {answer[:200]}")
        return result.stdout.decode(errors="replace").strip()


class V3Daemon(Daemon):
    """From driver r615. Its server has namespaces, each with a socket and a compute ceiling of its own."""

    def environment(self) -> dict[str, str]:
        return {**super().environment(), "CUDA_MPS_PROTOCOL_VERSION": "3"}

    def directory_of(self, namespace: str = DEFAULT_NAMESPACE) -> Path:
        return self.directory / SERVER / namespace

    def is_ready(self) -> bool:
        status = self._unless_refused("server", "get", SERVER, "status")
        return status.lower() == "ready" and _has_listener(self.directory_of())

    def accounts_memory(self) -> bool:
        return self._unless_refused("feature", "describe", "memacct", _BARE_CSV).startswith("memacct,enabled")

    def clients(self) -> dict[int, Path]:
        rows = self._rows("client", columns=4)
        return {pid: self.directory_of(row[3]) for row in rows if (pid := parse_count(row[0]))}

    def terminate(self, pid: int, seconds: float) -> None:
        self._run("client", "terminate", str(pid), seconds=seconds)

    def percents(self) -> dict[str, float]:
        """Each namespace's ceiling. One that cannot be read is taken to have none."""
        return {row[0]: float(parse_number(row[4]) or 100) for row in self._rows("namespace", columns=5)}

    def cap(self, namespace: str, percent: int) -> None:
        """Create the namespace if need be, set its ceiling, and read that back. It must have no client."""
        if len(os.fsencode(self.directory_of(namespace) / "control")) > LONGEST_SOCKET_PATH:
            raise MpsError(f"the path {self.directory} is too long to hold the sockets of namespaces")
        self._unless_refused("namespace", "create", namespace, _ON_SERVER)  # it may be there
        self._run("namespace", "set", namespace, _ON_SERVER, f"--active-thread-percentage={percent}")
        if (found := self.percents().get(namespace)) != percent:
            raise CommandFailed(
                f"MPS was given {percent}%, and shows {f'{found:g}%' if found else 'nothing'}"
            )
        if not _has_listener(self.directory_of(namespace)):
            raise CommandFailed(f"MPS does not listen in {self.directory_of(namespace)}")

    def delete(self, namespace: str) -> None:
        self._run("namespace", "delete", namespace, _ON_SERVER)

    def _rows(self, module: str, columns: int) -> Iterator[list[str]]:
        """As CSV, because the table cuts pids short."""
        lines = self._run(module, "list", _ON_SERVER, _BARE_CSV).splitlines()
        rows = ([cell.strip() for cell in line.split(",")] for line in lines)
        return (row for row in rows if len(row) >= columns)

    def _unless_refused(self, *words: str) -> str:
        try:
            return self._run(*words)
        except CommandFailed:
            return ""


class LegacyDaemon(Daemon):
    """Before r615. It has one socket, and each client sets its own limits through its variables."""

    def directory_of(self, namespace: str = DEFAULT_NAMESPACE) -> Path:
        return self.directory

    def is_ready(self) -> bool:
        statuses = [self._tell(f"get_server_status {server}").upper() for server in self._servers()]
        return bool(statuses) and not any(status in ("INITIALIZING", "FAULT") for status in statuses)

    def clients(self) -> dict[int, Path]:
        return {pid: self.directory for server in self._servers() for pid in self._clients_of(server)}

    def terminate(self, pid: int, seconds: float) -> None:
        for server in self._servers():
            if pid in self._clients_of(server):
                answer = self._tell(f"terminate_client {server} {pid}", seconds)
                if answer != "0":  # CUDA_SUCCESS
                    raise CommandFailed(f"MPS did not terminate client {pid}: {answer[:200]}")

    def start_server(self) -> None:
        """It would start with its first client, and only then show how much memory it takes."""
        if not self._servers():
            self._tell("start_server -uid 0")

    def quit(self, seconds: float) -> None:
        self._tell("quit", seconds)

    def _servers(self) -> list[int]:
        return _pids(self._tell("get_server_list"))

    def _clients_of(self, server: int) -> list[int]:
        return _pids(self._tell(f"get_client_list {server}"))

    def _tell(self, command: str, seconds: float = _TIMEOUT_SECONDS) -> str:
        return self._run(text=f"{command}\n", seconds=seconds)


def _pids(text: str) -> list[int]:
    return [pid for line in text.splitlines() if (pid := parse_count(line.strip()))]


def _has_listener(directory: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            # A live socket of another type, or with a full backlog, is a listener too.
            return probe.connect_ex(str(directory / "control")) in (0, errno.EPROTOTYPE, errno.EAGAIN)
        except OSError:
            return False
