"""Whether the extender's memory stays flat while pods come and go.

Its real routes, watch handlers and controllers run in one process, in virtual time. A model stands in for
the rest of Kubernetes, and keeps nothing of a pod that has gone.
"""

import asyncio
import gc
import logging
import multiprocessing
import statistics
import sys
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, cast

import msgspec
from aiohttp import web

from benchmarks.churn_model import Kubernetes
from benchmarks.figure import Figure
from gpuslice.admission.decide import Routing
from gpuslice.kube.api import Api
from gpuslice.lab.api import Json
from gpuslice_extender.http import webhook
from gpuslice_extender.http.routes import Server
from gpuslice_extender.leadership import Leadership
from gpuslice_extender.metrics.counters import Counters
from gpuslice_extender.settings import Settings
from gpuslice_extender.state import SchedulerState
from gpuslice_extender.tls.identity import Identity, Names

_PODS = 100_000
_WARM_UP = 40_000  # enough to fill the caches, which hold a few thousand entries or a quarter of an hour
# What the caches hold moves the count of objects by thousands, so each figure is a mean over this many pods.
_WINDOW = range(0, 20_000, 1000)
_MOST_GROWTH_MIB = 2
_MOST_BLOCKS_PER_POD = 0.05  # to keep anything of one pod in twenty would take more
_TURNS_PER_SECOND = 40


class Sample(NamedTuple):
    resident_mib: float
    blocks: int  # that Python has allocated: about one for each object


def measure() -> Iterator[Figure]:
    # A new process, or memory that an earlier benchmark had freed would hide growth.
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), logging.disable, (logging.WARNING,)
    ) as pool:
        after_pods = (first + more for first in (_WARM_UP, _PODS) for more in _WINDOW)
        samples, counts = pool.submit(churn, *after_pods).result()
    warm, last = _mean(samples[: len(_WINDOW)]), _mean(samples[len(_WINDOW) :])
    if idle := [
        what for what in ("bound", "woken", "evicted", "holders", "placeholders") if not counts[what]
    ]:
        raise RuntimeError(f"the run no longer exercises the extender: it counted no {idle[0]}")
    blocks_per_pod = (last.blocks - warm.blocks) / (_PODS - _WARM_UP)
    yield Figure(
        f"Extender's memory after {_PODS:,} pods have come and gone",
        f"{last.resident_mib:.1f} MiB, in {last.blocks:,} objects",
        f"after {_WARM_UP:,}: {warm.resident_mib:.1f} MiB, in {warm.blocks:,}",
        f"≤ {_MOST_GROWTH_MIB} MiB more, and ≤ {_MOST_BLOCKS_PER_POD} objects a pod",
        last.resident_mib - warm.resident_mib <= _MOST_GROWTH_MIB and blocks_per_pod <= _MOST_BLOCKS_PER_POD,
    )


def _mean(samples: list[Sample]) -> Sample:
    resident_mib, blocks = map(statistics.fmean, zip(*samples, strict=True))
    return Sample(resident_mib, round(blocks))


def churn(*after_pods: int) -> tuple[list[Sample], Counter[str]]:
    with asyncio.Runner(loop_factory=_VirtualLoop) as runner:
        return runner.run(_churn(after_pods))


class _VirtualLoop(asyncio.SelectorEventLoop):
    now = 0.0

    def time(self) -> float:
        return self.now


class _Call(NamedTuple):
    """As much of an HTTP request as the routes read."""

    body: bytes
    secure: bool = False
    content_length: None = None
    client_max_size: int = 0

    async def read(self) -> bytes:
        return self.body


async def _churn(after_pods: tuple[int, ...]) -> tuple[list[Sample], Counter[str]]:
    loop = cast(_VirtualLoop, asyncio.get_running_loop())
    cluster = SchedulerState(loop.time)
    watches = cluster.watches()

    async def post(route: str, body: Json) -> Any:
        reply = await routes[route](cast(web.Request, _Call(msgspec.json.encode(body))))
        return msgspec.json.decode(cast(bytes, cast(web.Response, reply).body))

    kubernetes = Kubernetes(loop.time, watches, post)
    leadership = Leadership(
        cluster,
        watches,
        cast(Api, kubernetes),
        None,
        Settings(holder_budget="", evict_refused_after=5),
    )
    leadership.evictor.watch.listed.set()  # there are no budgets
    apps = (
        Server(
            cluster, leadership, None, Identity(Names.of("gpuslice"), None), Counters(cluster), lambda: None
        ).app(),
        webhook.build_app(cluster, Routing(), asyncio.Event()),
    )
    routes = {route.get_info()["path"]: route.handler for app in apps for route in app.router.routes()}

    samples = []
    async with asyncio.TaskGroup() as tasks:
        leading = tasks.create_task(leadership.run())
        for pods in after_pods:
            while kubernetes.counts["pods"] < pods:
                loop.now += 1
                for _ in range(_TURNS_PER_SECOND):
                    await asyncio.sleep(0)
                await kubernetes.pass_a_second()
            samples.append(_sample())
        leading.cancel()
    return samples, kubernetes.counts


def _sample() -> Sample:
    gc.collect()
    resident_kib = int(Path("/proc/self/status").read_text().partition("VmRSS:")[2].split()[0])
    return Sample(resident_kib / 1024, sys.getallocatedblocks())
