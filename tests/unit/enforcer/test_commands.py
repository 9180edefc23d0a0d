"""The node's two commands, given what the lab's stand-ins never give them."""

import asyncio
import os
import select
import socket
import time
from pathlib import Path
from unittest.mock import Mock

import pynvml
import pytest
from aiohttp.test_utils import TestClient, TestServer
from typer.testing import CliRunner

from gpuslice.kube.service import CannotStart
from gpuslice_enforcer import mpsd, run
from gpuslice_enforcer.host.mps import Mps
from gpuslice_enforcer.host.mps_daemons import COMMAND, NO_COMMAND


@pytest.mark.parametrize(
    ("app", "arguments", "complaint"),
    [
        (run.app, ["--node=n", "--inventory-only", "--ready-condition"], "Drop it"),
        (run.app, ["--node=n", "--inventory-only", "--holder-namespace=kai"], "Drop it"),
        (run.app, ["--node=n", "--holder-namespace="], "is not a namespace's name"),
        (mpsd.app, [f"--mps-directory=/{'d' * 90}"], "Choose a shorter path"),
    ],
)
def test_flags_that_cannot_work_are_refused(app, arguments, complaint):
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 2
    assert complaint in result.output


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes a shell script the only nvidia-cuda-mps-control."""
    monkeypatch.chdir(tmp_path)  # a socket's path must be short
    monkeypatch.setenv("PATH", str(tmp_path))

    def install(script):
        (tmp_path / COMMAND).write_text(f"#!/bin/sh\nPATH={os.defpath}\n{script}\n")
        (tmp_path / COMMAND).chmod(0o755)

    return install


@pytest.fixture
def mps(install):
    return Mps(Path())


async def supervise_until(mps, reason):
    """Return the status of /readyz once it gives the reason."""
    supervisor = mpsd.Supervisor(mps, mps.root / "mps.toml", patience=60)
    running = asyncio.create_task(supervisor.run())
    try:
        async with TestClient(TestServer(supervisor.app())) as client, asyncio.timeout(30):
            while reason not in await (response := await client.get("/readyz")).text():
                await asyncio.sleep(0.01)
            return response.status
    finally:
        running.cancel()
        await asyncio.wait([running])


async def test_a_pod_without_the_drivers_command_is_told_how_to_get_it(mps):
    assert await supervise_until(mps, NO_COMMAND) == 503


async def test_a_supervisor_without_the_drivers_command_exits_to_get_a_new_container(mps):
    with pytest.raises(CannotStart, match="toolkit was not ready"):
        await asyncio.wait_for(mpsd.Supervisor(mps, Path("mps.toml"), patience=0.1).run(), 30)


@pytest.mark.parametrize(
    ("code", "liveness"),
    [(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, 503), (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, 200)],
)
async def test_an_enforcer_asks_for_a_restart_only_if_it_lacks_the_library(
    monkeypatch, tmp_path, code, liveness
):
    monkeypatch.setattr(pynvml, "nvmlInit", Mock(side_effect=pynvml.NVMLError(code)))
    paths = {"mps_directory": tmp_path, "kubelet_socket": tmp_path / "none"}
    enforcer = run._Enforcer(
        Mock(node="n", namespace="gpuslice", lease_seconds=40, **paths), Mock(clock=time.time)
    )
    async with TestClient(TestServer(enforcer.app())) as client:
        assert (await client.get("/healthz")).status == 200
        await enforcer._survey()
        assert (await client.get("/healthz")).status == liveness
        assert (await client.get("/readyz")).status == 503


async def test_a_quiet_exit_is_not_taken_for_an_old_driver(install, mps):
    install("exit 0")
    assert await supervise_until(mps, "exited with status 0") == 503


async def test_a_server_does_not_outlive_its_daemon(install, mps):
    os.mkfifo("held")
    held = os.open("held", os.O_RDONLY | os.O_NONBLOCK)
    install("exec 3> held; sleep 600 & exit 3")
    await supervise_until(mps, "exited with status 3")
    assert select.select([held], [], [], 30)[0]  # its last writer has gone
    os.close(held)


@pytest.mark.parametrize(
    ("status", "feature", "ready", "accounts"),
    [
        ("Ready", "memacct,enabled (default),memacct,-", True, True),
        ("Ready", "memacct,disabled,memacct,-", True, False),
        ("Not Ready", "memacct,enabled,memacct,-", False, True),
        ("Usage: the legacy command", "Usage: the legacy command", False, False),
    ],
)
def test_the_server_and_the_accounting_are_judged_apart(install, mps, status, feature, ready, accounts):
    install(f'[ $1 = server ] && echo "{status}" || echo "{feature}"')
    (mps.root / "shared/default").mkdir(parents=True)
    with socket.socket(socket.AF_UNIX) as daemon, socket.socket(socket.AF_UNIX) as server:
        for listener, path in ((daemon, "control"), (server, "shared/default/control")):
            listener.bind(path)
            listener.listen()
        state = mps.look()
    assert (state.problem is None, state.accounts_memory) == (ready, accounts)
