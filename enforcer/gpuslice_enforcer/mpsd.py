"""`python -m gpuslice_enforcer.mpsd` runs NVIDIA's MPS daemon, and restarts it when it dies or hangs.

It has a pod of its own, because sm-sharing work ends with the daemon and must outlive an enforcer.
"""

import asyncio
import contextlib
import logging
import os
import signal
import stat
import tempfile
import time
from asyncio.subprocess import PIPE, STDOUT, Process
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NoReturn

import typer
from aiohttp import web
from typer import Option

from gpuslice.core.state.inventory import MPS_HANGS
from gpuslice.kube import service
from gpuslice.kube.service import Address, CannotStart, address_option, serving
from gpuslice_enforcer.host import selinux
from gpuslice_enforcer.host.mps import DEFAULT_DIRECTORY, TOO_OLD, Mps
from gpuslice_enforcer.host.mps_canary import Canary
from gpuslice_enforcer.host.mps_daemons import (
    COMMAND,
    LONGEST_SOCKET_PATH,
    NO_COMMAND,
    SERVER,
    Daemon,
    LegacyDaemon,
    MpsError,
)

log = logging.getLogger(__name__)

# The top-level socket only accounts for memory, so that time-slicing clients keep their own contexts.
CONFIGURATION = f"""\
[features.memacct]
enabled = true
audit_log = true

[features.context-share]
enabled = true
default_socket = "off"

[servers.{SERVER}]
"""
_LOG_DIRECTORY = "/var/log/nvidia-mps"
_SHARED_MEMORY = Path("/dev/shm")
_FOR_EVERYONE = 0o1777
_NO_MULTIUSER = "its NVIDIA driver's legacy MPS has no -multiuser-server, which containers need"
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 60.0
_LOOKS_PER_PATIENCE = 12
_SECONDS_TO_QUIT = 60  # it waits for its clients' work to drain


class Supervisor:
    def __init__(self, mps: Mps, configuration: Path, patience: float, *, legacy: bool = False) -> None:
        self._mps = mps
        self._allows_legacy = legacy
        self._configuration = configuration
        self._patience = patience
        self._interval = patience / _LOOKS_PER_PATIENCE
        self._pause = _FIRST_PAUSE
        self._problem: str | None = "the MPS daemon has not been started yet"

    def app(self) -> web.Application:
        async def probe(request: web.Request) -> web.Response:
            # A node with an old driver has nothing to wait for, and must not hold up an install.
            well = self._problem is None or (
                request.path == "/readyz" and self._problem in (TOO_OLD, _NO_MULTIUSER)
            )
            return web.Response(status=200 if well else 503, text=f"{self._problem or 'ok'}\n")

        application = web.Application()
        application.add_routes([web.get("/healthz", probe), web.get("/readyz", probe)])
        return application

    async def run(self) -> NoReturn:
        """Give up without the command, since only a new container can be given it."""
        deadline = time.monotonic() + self._patience
        while True:
            if self._problem == NO_COMMAND and time.monotonic() > deadline:
                raise CannotStart(f"{NO_COMMAND}. If it has that, NVIDIA's toolkit was not ready")
            if self._mps.daemon():  # someone else's, which may have clients
                await self._look()
                await asyncio.sleep(self._interval)
            else:
                # v3 is tried first each time, so a node moves to it when its driver is upgraded.
                ending = await self._run_daemon(
                    self._mps.v3, "-p", "3", "-m", "-f", "-a", self._configuration
                )
                if ending == TOO_OLD and self._allows_legacy:
                    ending = await self._run_daemon(self._mps.legacy, "-f", "-multiuser-server")
                self._note(ending)
                await asyncio.sleep(self._pause)
                self._pause = min(self._pause * 2, _LONGEST_PAUSE)

    async def _run_daemon(self, daemon: Daemon, *arguments: str | Path) -> str:
        """Run it once, and say why that ended."""
        try:
            process = await self._start(daemon, *arguments)
        except FileNotFoundError:
            return NO_COMMAND
        except OSError as error:
            return f"the MPS daemon cannot be started: {error}"
        output = asyncio.create_task(_log_output(process))
        canary = Canary(daemon, timeout=self._patience / 2, interval=self._patience)
        trying = asyncio.create_task(canary.watch(self._mps, self._interval))
        try:
            fault = await self._watch(process, daemon, canary)
        except asyncio.CancelledError:
            await _ask_to_quit(process, daemon)
            raise
        finally:
            trying.cancel()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its servers can outlive it
            await process.wait()
            await asyncio.wait([output, trying], timeout=1)
        if fault:
            return f"the MPS daemon was killed, because {fault}"
        # An old driver rejects an option that it lacks by printing its usage, and reports success.
        if process.returncode == 0 and output.done() and output.result():
            return _NO_MULTIUSER if isinstance(daemon, LegacyDaemon) else TOO_OLD
        return f"the MPS daemon exited with status {process.returncode}"

    async def _start(self, daemon: Daemon, *arguments: str | Path) -> Process:
        for leftover in self._mps.sockets():
            leftover.unlink(missing_ok=True)  # not the directories, which running containers have mounted
        self._mps.mark(hangs=False)
        if isinstance(daemon, LegacyDaemon):
            _open_to_clients(daemon.directory)
            _open_to_clients(_SHARED_MEMORY)
        selinux.share(self._mps.root)
        return await asyncio.create_subprocess_exec(
            COMMAND,
            *arguments,
            env={"CUDA_MPS_LOG_DIRECTORY": _LOG_DIRECTORY, **daemon.environment()},
            stdin=PIPE,  # it exits at the end of its input
            stdout=PIPE,
            stderr=STDOUT,
            start_new_session=True,
        )

    async def _watch(self, process: Process, daemon: Daemon, canary: Canary) -> str | None:
        """Return None when the daemon has exited, or the reason why it is past hope."""
        deadline = time.monotonic() + self._patience
        while not await _exits_within(process, min(self._interval, 1) if self._problem else self._interval):
            if isinstance(daemon, LegacyDaemon) and self._problem:
                with contextlib.suppress(MpsError):  # the look below tells of that
                    await asyncio.to_thread(daemon.start_server)
            if await self._look():
                self._pause = _FIRST_PAUSE
            elif self._problem == MPS_HANGS and not await self._serves_clients(daemon, canary):
                return MPS_HANGS
            elif time.monotonic() < deadline:
                continue
            elif await self._serves_clients(daemon, canary):
                # A server that faulted on one GPU may still serve the others, and a restart would end that.
                log.warning("the MPS server is not ready, but still has clients, so it is left running")
            else:
                return f"its server was not ready for {self._patience:g} s"
            deadline = time.monotonic() + self._patience
        return None

    async def _serves_clients(self, daemon: Daemon, canary: Canary) -> bool:
        try:
            return bool(canary.served(await asyncio.to_thread(daemon.clients)))
        except MpsError:
            # If it hangs clients, it has only just answered. So it is asked again before any work is lost.
            return self._problem == MPS_HANGS

    async def _look(self) -> bool:
        self._note((await asyncio.to_thread(self._mps.look)).problem)
        return self._problem is None

    def _note(self, problem: str | None) -> None:
        if problem != self._problem:
            log.log(logging.WARNING if problem else logging.INFO, "%s", problem or "the MPS server is ready")
        self._problem = problem


def _open_to_clients(directory: Path) -> None:
    """Legacy clients of any user write there. A machine's own /dev/shm is open already, and is left alone."""
    directory.mkdir(exist_ok=True)
    if stat.S_IMODE(directory.stat().st_mode) != _FOR_EVERYONE:
        selinux.share(directory)
        directory.chmod(_FOR_EVERYONE)


async def _log_output(process: Process) -> bool:
    """Return whether it printed its usage."""
    assert process.stdout
    printed_usage = False
    while output := await process.stdout.read(2**16):
        printed_usage |= b"usage" in output.lower()
        for line in output.decode(errors="replace").splitlines():
            log.info("%s: %s", COMMAND, line)
    return printed_usage


async def _exits_within(process: Process, seconds: float) -> bool:
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(process.wait(), seconds)
    return process.returncode is not None


async def _ask_to_quit(process: Process, daemon: Daemon) -> None:
    deadline = time.monotonic() + _SECONDS_TO_QUIT
    if isinstance(daemon, LegacyDaemon):
        with contextlib.suppress(MpsError):
            await asyncio.to_thread(daemon.quit, _SECONDS_TO_QUIT)
    elif process.stdin and not process.stdin.is_closing():
        process.stdin.write(b"quit\n")
    await _exits_within(process, deadline - time.monotonic())


@dataclass(frozen=True)
class Settings:
    """Run NVIDIA's MPS v3 daemon with one shared server and memory accounting, and keep it running."""

    mps_directory: Annotated[Path, Option(help="The MPS daemon's pipe directory.")] = DEFAULT_DIRECTORY
    listen: Annotated[Address | None, address_option("Serve probes.")] = None
    patience: Annotated[
        float,
        Option(min=1, metavar="SECONDS", help="Restart a daemon whose server is not ready for so long."),
    ] = 60
    legacy: Annotated[
        bool,
        Option("--legacy", help="Run legacy MPS on a driver older than r615. It limits each process alone."),
    ] = False


async def supervise(settings: Settings) -> None:
    mps = Mps(settings.mps_directory)
    # The daemon fails without a word when a socket's path does not fit.
    if max(len(os.fsencode(path)) for path in mps.sockets()) > LONGEST_SOCKET_PATH:
        raise typer.BadParameter("--mps-directory is too long to hold sockets. Choose a shorter path")
    async with contextlib.AsyncExitStack() as stack:
        try:
            mps.root.mkdir(parents=True, exist_ok=True)
            configuration = Path(stack.enter_context(tempfile.TemporaryDirectory()), "mps.toml")
            configuration.write_text(CONFIGURATION)
        except OSError as error:
            raise CannotStart(f"{error}. Make {mps.root} and /tmp writable directories") from error
        supervisor = Supervisor(mps, configuration, settings.patience, legacy=settings.legacy)
        if settings.listen:
            await stack.enter_async_context(serving(supervisor.app(), settings.listen))
        await supervisor.run()


app = service.command(Settings, supervise)

if __name__ == "__main__":
    app()
