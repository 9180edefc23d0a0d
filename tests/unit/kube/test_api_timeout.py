"""Calls to an API server that stops answering."""

import asyncio
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from gpuslice.kube.api import ApiError, connect

SECONDS = 60


@pytest.fixture(params=["before the headers", "in the body"])
async def overdue_call(request, tmp_path):
    """A function that starts a call, and returns its task just as the call's time has run out."""
    asked, loop = asyncio.Event(), asyncio.get_running_loop()

    async def stall(call):
        if request.param == "in the body":
            await web.StreamResponse().prepare(call)
        asked.set()
        await asyncio.Future()

    async def start():
        task = asyncio.create_task(api.call("GET", "/version", timeout=SECONDS))
        await asked.wait()
        loop.time = lambda now=loop.time: now() + 2 * SECONDS
        return task

    async with RawTestServer(stall) as server:
        config = {
            "current-context": "it",
            "contexts": [{"name": "it", "context": {"cluster": "it"}}],
            "clusters": [{"name": "it", "cluster": {"server": str(server.make_url(""))}}],
        }
        (tmp_path / "config").write_text(json.dumps(config))
        async with connect(tmp_path / "config") as api:
            yield start


async def test_a_call_times_out(overdue_call):
    with pytest.raises(ApiError, match="no answer from the API server: timed out"):
        await (await overdue_call())


async def test_a_call_that_is_cancelled_as_it_times_out_stays_cancelled(overdue_call):
    task = await overdue_call()
    asyncio.get_running_loop().call_soon(task.cancel)  # in the same turn of the loop as the timer
    await asyncio.wait([task])
    assert task.cancelled()
