"""Runs workloads on this machine, each in a cgroup of its own, limited as the enforcer would."""

import asyncio
import contextlib
import ctypes
import itertools
import os
import secrets
import shutil
import signal
import socket
import sys
import tempfile
import time
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

from gpuslice.core.request.ceiling import percent_of
from gpuslice.core.request.quantity import BYTES_PER_MIB
from gpuslice.core.request.types import ComputeMode
from gpuslice.core.state.inventory import LEGACY_MPS_CAVEAT
from gpuslice.qualify.results import Subject, Verdict
from gpuslice.qualify.stage import SECONDS_TO_END, WORKLOADS, Health, Own, Part, Slice, Stopped, Tenant
from gpuslice.terminal.errors import Failure
from gpuslice_enforcer.errors import Refused
from gpuslice_enforcer.host import cgroups, dmem, mps
from gpuslice_enforcer.host.limits import Limits
from gpuslice_enforcer.host.mps_daemons import COMMAND, SERVER_PROCESS, MpsError
from gpuslice_enforcer.host.nvlinks import read_links
from gpuslice_enforcer.host.nvml import NO_LIMIT, Device, Driver, DriverError, Limit
from gpuslice_enforcer.host.xids import FATAL, HealthEvents
from gpuslice_enforcer.nri.mps_access import legacy_limits

_CGROUP_PREFIX = "gpuslice-qualify"
CGROUPS = cgroups.ROOT / f"{_CGROUP_PREFIX}-*"

_JOIN_CGROUP = ("sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"')
_SECONDS_FOR_MPS = 20
_SECONDS_FOR_AN_XID, _MOST_EVENTS = 1, 100
_LONGEST_LINE = 2**24
_PR_SET_PDEATHSIG = 1


@dataclass
class _Started:
    cgroup: Path | None
    process: Process | None = None
    follower: asyncio.Task[None] | None = None
    tenant: Tenant | None = None


class Machine:
    def __init__(self, wanted_gpu: str | None, patience: float) -> None:
        self.notes: list[str] = []
        self._patience = patience
        self._driver = Driver()
        self._limits = Limits(self._driver)
        self._events = HealthEvents()
        try:
            self.driver_version, devices = self._driver.survey()
        except DriverError as error:
            raise Failure(f"this machine has no NVIDIA GPU with a working driver: {error}") from None
        self.gpu = _choose(devices, wanted_gpu)
        if others := _users(self.gpu):
            self.notes.append(f"Other processes were using the GPU, which can spoil any result: {others}.")
        self._prefix = f"{_CGROUP_PREFIX}-{secrets.token_hex(3)}"
        self._numbers = itertools.count()
        self._started: list[_Started] = []
        self._mps = mps.Mps(mps.DEFAULT_DIRECTORY)
        self._mps_problem: str | None = None
        self.legacy_mps = False
        self._namespace, self._has_namespace = f"qualify{secrets.token_hex(3)}", False
        self.cannot_limit = self._probe()

    async def start(self, part: Part) -> Tenant:
        env = {
            **os.environ,
            "CUDA_VISIBLE_DEVICES": ",".join((self.gpu.uuid, *part.peers[:1])),
            **await self._mps_variables(part.slice),
            "GPUSLICE_MEMORY_LIMIT_MIB": str(part.slice.limit_mib if part.slice else self.gpu.usable_mib),
            "PYTHONUNBUFFERED": "1",
            **part.env,
        }
        program = part.program
        command = program.command if isinstance(program, Own) else (sys.executable, *WORKLOADS, *program)
        started = _Started(None if self.cannot_limit else self._cgroup_name())
        self._started.append(started)
        try:
            if started.cgroup:
                started.cgroup.mkdir()
                # Even "no limit" is set, since the driver may keep that of a cgroup that is gone.
                self._limits.apply(self.gpu.uuid, started.cgroup, _limit_of(part))
                command = (*_JOIN_CGROUP, str(started.cgroup), *command)
            # In a session of its own, so that Ctrl-C reaches it only through `clear`.
            started.process = await asyncio.create_subprocess_exec(
                *command,
                env=env,
                stdin=DEVNULL,
                stdout=PIPE,
                stderr=PIPE,
                start_new_session=True,
                preexec_fn=_end_with_parent,
                limit=_LONGEST_LINE,
            )
        except Refused as refusal:
            raise Stopped(f"the {part.name} was not started: {refusal}", Verdict.FAIL) from None
        except OSError as error:
            raise Stopped(f"the {part.name} was not started: {error}") from None
        tenant = started.tenant = Tenant(part, self._patience)
        started.follower = asyncio.create_task(_follow(started.process, tenant))
        return tenant

    async def resize(self, tenant: Tenant, mib: int) -> None:
        [cgroup] = (each.cgroup for each in self._started if each.tenant is tenant and each.cgroup)
        try:
            self._limits.apply(self.gpu.uuid, cgroup, Limit(mib * BYTES_PER_MIB, mib * BYTES_PER_MIB))
        except Refused as refusal:
            raise Stopped(f"the {tenant.part.name} was not resized: {refusal}", Verdict.FAIL) from None

    async def peers(self) -> tuple[str, ...]:
        idle = [gpu.uuid for gpu in self._driver.survey()[1] if not (gpu.problem or _users(gpu))]
        return tuple(read_links({self.gpu.uuid, *idle}).get(self.gpu.uuid, ()))

    async def health(self) -> Health:
        xids, uuids = list[int](), {self.gpu.uuid}
        for _ in range(_MOST_EVENTS):
            if not (event := await asyncio.to_thread(self._events.wait, uuids, _SECONDS_FOR_AN_XID)):
                break
            xids += [event.xid] if event.xid and event.xid not in xids else []
        problems = [f"Xid {xid} ({FATAL[xid]})" for xid in xids if xid in FATAL]
        try:
            problems += [gpu.problem for gpu in self._driver.survey()[1] if gpu.uuid in uuids and gpu.problem]
        except DriverError as error:
            problems.append(str(error))
        return Health(next(iter(problems), None), tuple(xids))

    async def settle(self) -> Subject:
        return Subject(
            node=socket.gethostname(),
            gpu=self.gpu.uuid,
            model=self.gpu.model,
            usable_mib=self.gpu.usable_mib or 0,
            driver=self.driver_version,
            runtime="local",
            backend=None if self.cannot_limit else "dmem" if dmem.in_use() else "misc",
            sharing_mode="advisory" if self.cannot_limit else "enforced",
        )

    async def lacks(self, mode: ComputeMode) -> str | None:
        return self._mps_problem if mode is ComputeMode.SM_SHARING else None

    async def stop(self, tenant: Tenant) -> None:
        [started] = [each for each in self._started if each.tenant is tenant]
        await self._end(started)

    async def clear(self) -> None:
        await asyncio.gather(*map(self._end, self._started))
        self._started.clear()
        if self._has_namespace:
            with contextlib.suppress(MpsError):
                await asyncio.to_thread(self._mps.v3.delete, self._namespace)
            self._has_namespace = False

    @contextlib.asynccontextmanager
    async def with_mps(self) -> AsyncIterator[None]:
        """Reclaim and sm-sharing need the daemon. Use the node's, or else run one as its pod would."""
        async with contextlib.AsyncExitStack() as stack:
            deadline = time.monotonic()
            if not self._mps.v3.listens() and shutil.which(COMMAND):
                directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="mps-"))
                self._mps, deadline = mps.Mps(Path(directory)), deadline + _SECONDS_FOR_MPS
                supervisor = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-m", "gpuslice_enforcer.mpsd", "--mps-directory", directory),
                    "--legacy",
                    env={"CUDA_MPS_LOG_DIRECTORY": directory, **os.environ}
                    | {"CUDA_VISIBLE_DEVICES": self.gpu.uuid},
                    stdout=DEVNULL,
                    stderr=DEVNULL,
                    start_new_session=True,
                    preexec_fn=_end_with_parent,
                )
                stack.push_async_callback(_terminate, supervisor)
            while (state := self._mps.look()).problem and time.monotonic() < deadline:
                await asyncio.sleep(0.2)
            if state.problem:
                lack = state.problem if shutil.which(COMMAND) else f"{COMMAND} is not on the PATH"
                self._mps_problem = f"there is no MPS server: {lack}"
                self.notes.append(f"Nothing can reclaim burst memory, because {self._mps_problem}.")
            elif state.legacy:
                self.legacy_mps = True
                self.notes.append(f"This driver has no MPS v3. Under sm-sharing, {LEGACY_MPS_CAVEAT}.")
            yield

    async def _mps_variables(self, share: Slice | None) -> dict[str, str]:
        if self.legacy_mps and share and share.mode is ComputeMode.SM_SHARING:
            limits = legacy_limits([self.gpu.uuid], share.limit_mib, share.max_compute)
            return {"CUDA_MPS_PIPE_DIRECTORY": str(self._mps.legacy.directory), **limits}
        return {"CUDA_MPS_PIPE_DIRECTORY": str(await self._mps_directory(share))}

    async def _mps_directory(self, share: Slice | None) -> Path:
        if not (share and share.max_compute):
            return self._mps.directory_for(share.mode if share else ComputeMode.TIME_SLICING)
        self._has_namespace = True
        try:
            await asyncio.to_thread(self._mps.v3.cap, self._namespace, percent_of(share.max_compute))
        except MpsError as error:
            verdict = Verdict.NOT_MEASURED if os.geteuid() else Verdict.FAIL  # the server may be root's
            raise Stopped(f"the compute ceiling could not be set: {error}", verdict) from None
        return self._mps.v3.directory_of(self._namespace)

    def _probe(self) -> str | None:
        """Unlike the enforcer's probe, this leaves the caller's own cgroup and any limit on it alone."""
        if os.geteuid() != 0:
            return "setting a limit takes root"
        cgroup = self._cgroup_name()
        try:
            _delegate_controllers()
            cgroup.mkdir()
            try:
                self._driver.set_limit(self.gpu.uuid, cgroup, NO_LIMIT)
            finally:
                cgroup.rmdir()
        except OSError as error:
            return f"setting a limit takes a writable cgroup v2 at {cgroups.ROOT}: {error.strerror}"
        except DriverError as error:
            return (
                "limits take driver r615 or later" if error.too_old else f"the driver takes no limit: {error}"
            )
        return None

    def _cgroup_name(self) -> Path:
        return cgroups.ROOT / f"{self._prefix}-{next(self._numbers)}"

    async def _end(self, started: _Started) -> None:
        if process := started.process:
            if started.tenant and not started.tenant.part.graceful and process.returncode is None:
                with contextlib.suppress(MpsError):  # as the enforcer does, and with the same outcome if not
                    await asyncio.to_thread(self._mps.terminate, process.pid, SECONDS_TO_END)
            await _terminate(process)
        if started.follower:
            started.follower.cancel()
        if (cgroup := started.cgroup) and cgroup.exists():
            with contextlib.suppress(DriverError):  # or dmem keeps its request on the books for ever
                self._driver.set_limit(self.gpu.uuid, cgroup, NO_LIMIT)
            with contextlib.suppress(OSError):  # for processes that left its group; it takes Linux 5.14
                (cgroup / "cgroup.kill").write_text("1")
            deadline = time.monotonic() + SECONDS_TO_END
            while (cgroup / "cgroup.procs").read_text() and time.monotonic() < deadline:
                await asyncio.sleep(0.05)
            try:
                cgroup.rmdir()
            except OSError as error:
                raise Failure(f"cannot remove {cgroup}: {error.strerror}") from None


def _choose(devices: list[Device], wanted: str | None) -> Device:
    """Reclaim fills the GPU, so one that is in use is taken only by name."""
    states = []
    for gpu in devices:
        problem = gpu.problem or (None if gpu.usable_mib else "it has no memory to share, as under MIG")
        if not problem and (wanted in (gpu.uuid, str(gpu.index)) if wanted else not _users(gpu)):
            return gpu
        states.append(f"{gpu.index} ({problem or _users(gpu) or 'idle'})")
    what = f"no usable GPU is {wanted}" if wanted else "no GPU is idle. End its work, or name it with --gpu"
    raise Failure(f"{what}. This machine has: {', '.join(states) or 'none'}")


def _users(gpu: Device) -> str:
    commands = {pid: cgroups.command_of(pid) for pid in gpu.used_bytes}
    others = (f"{name or 'process'} {pid}" for pid, name in commands.items() if name != SERVER_PROCESS)
    return ", ".join(others)


def _limit_of(part: Part) -> Limit:
    share = part.slice
    return Limit(share.request_mib * BYTES_PER_MIB, share.limit_mib * BYTES_PER_MIB) if share else NO_LIMIT


def _delegate_controllers() -> None:
    """The driver ignores the limit of a cgroup that lacks its controller."""
    enabled = cgroups.ROOT / "cgroup.subtree_control"
    for name in {"misc", "dmem"} & set(cgroups.controllers(cgroups.ROOT)) - set(enabled.read_text().split()):
        enabled.write_text(f"+{name}")


async def _follow(process: Process, tenant: Tenant) -> None:
    async def listen(stream: asyncio.StreamReader | None) -> None:
        assert stream
        async for line in stream:
            tenant.hear(line)

    try:  # apart, so that a progress bar on one cannot break a line on the other
        await asyncio.gather(listen(process.stdout), listen(process.stderr))
    except ValueError:
        tenant.end(f"printed a line of over {_LONGEST_LINE >> 20}Mi")
    tenant.exited(await process.wait())


def _end_with_parent() -> None:
    """Otherwise a command that is killed would leave its MPS daemon and its workloads on the GPU for ever."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGTERM))


async def _terminate(process: Process) -> None:
    def lives() -> bool:
        """A script that started the workload may have gone, but the workload still holds its output."""
        return process.returncode is None or bool(process.stdout and not process.stdout.at_eof())

    for signum in signal.SIGTERM, signal.SIGKILL:
        deadline = time.monotonic() + SECONDS_TO_END
        with contextlib.suppress(ProcessLookupError):
            if lives():
                os.killpg(process.pid, signum)
            while lives() and time.monotonic() < deadline:
                await asyncio.sleep(0.02)
