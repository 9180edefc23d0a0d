"""The extender at Kubernetes' own limits, 5,000 nodes and 150,000 pods, on a real API server."""

import asyncio
import itertools
import random
import time
from collections.abc import Iterator
from typing import NamedTuple

import aiohttp
import msgspec
import numpy as np

from benchmarks.cluster import (
    PODS,
    SIZES_MIB,
    assignment,
    cpu_seconds,
    filter_bodies,
    peak_mib,
    pool_labels,
    set_policy,
    start_bare_extender,
)
from benchmarks.figure import Figure
from benchmarks.residents import add_residents, running_pod
from gpuslice.core.request import keys
from gpuslice.kube.api import Api, connect
from gpuslice.kube.records import UNFINISHED
from gpuslice.lab.cluster import Lab
from gpuslice.lab.controlplane.handmade_nodes import HandMadeNode
from gpuslice.lab.waiting import wait_for

_GPUS, _PLAIN, _SLICED = 8, 17, 13  # on each node
_CALLS, _CALLS_PER_SECOND = 2000, 80
_EVENTS_PER_SECOND = 90
_READY_TIMES = 0.86  # of the time that only fetching the pods takes


class _Result(NamedTuple):
    ready_seconds: float
    busy_seconds: float
    server_seconds: float
    listing_seconds: float
    pod_bytes: float
    peak_mib: float
    filter: "_Timing"
    bare: "_Timing"


class _Timing(NamedTuple):
    median_ms: float
    p99_ms: float
    longest_ms: float
    events_per_second: float

    def __str__(self) -> str:
        return f"p99 {self.p99_ms:.1f} ms, median {self.median_ms:.1f}, longest {self.longest_ms:.0f}"


class _Reply(msgspec.Struct, rename="pascal"):
    node_names: list[str]


def measure() -> Iterator[Figure]:
    small, large = (asyncio.run(_measure(nodes)) for nodes in (500, 5000))
    yield Figure(
        f"filter at 5,000 nodes, with {large.filter.events_per_second:.0f} pod events a second",
        str(large.filter),
        f"a bare extender: {large.bare}; 500 nodes: {small.filter}",
        "p99 ≤ 10 ms",
        large.filter.p99_ms <= 10,
    )
    yield Figure(
        "Extender's peak memory there",
        f"{large.peak_mib:.0f} MiB",
        f"500 nodes: {small.peak_mib:.0f} MiB",
        "≤ 500 MiB",
        large.peak_mib <= 500,
    )
    yield Figure(
        f"Extender ready there, with pods of {large.pod_bytes / 1000:.1f} kB",
        f"{large.ready_seconds:.1f} s: {large.ready_seconds / large.listing_seconds:.2f} times, "
        f"using {large.busy_seconds:.1f} s of CPU",
        f"only fetching the pods: {large.listing_seconds:.1f} s; "
        f"etcd and the API server used {large.server_seconds:.1f} s of CPU",
        f"≤ {_READY_TIMES} times",
        large.ready_seconds <= _READY_TIMES * large.listing_seconds,
    )


async def _measure(nodes: int) -> _Result:
    names = [f"node-{number:04}" for number in range(nodes)]
    with Lab(controllers=False, watch_cache=True) as lab:
        added = []
        set_policy(lab)
        for number, name in enumerate(names):
            size = SIZES_MIB[number % len(SIZES_MIB)]
            added.append(lab.add_node(name, [size] * _GPUS, model=str(size), labels=pool_labels(number)))
        add_residents(lab, names, _GPUS, _PLAIN, _SLICED)
        async with connect(lab.kubeconfig) as api:
            started = time.perf_counter()
            pages = api.pages(PODS, {"fieldSelector": UNFINISHED})
            sizes = [len(item) async for page in pages for item in page.items or ()]
            listing_seconds = time.perf_counter() - started
            if len(sizes) != nodes * (_PLAIN + _SLICED):
                raise RuntimeError(f"the API server lists only {len(sizes)} pods")

            servers = lab.plane.etcd.pid, lab.plane.api_server.pid
            started, before = time.perf_counter(), sum(map(cpu_seconds, servers))
            extender = lab.start_extender()
            server_seconds = sum(map(cpu_seconds, servers)) - before
            ready_seconds, busy_seconds = time.perf_counter() - started, cpu_seconds(extender.pid)

            wait_for(lambda: _is_idle(lab.plane.api_server.pid), "the extender's last listing to end", 120)
            ours = await _under_churn(api, extender.url, added, is_bare=False)
            memory = peak_mib(extender.pid)
            extender.kill()
            bare = await _under_churn(api, start_bare_extender(lab).url, added, is_bare=True)
    pod_bytes = sum(sizes) / len(sizes)
    return _Result(
        ready_seconds, busy_seconds, server_seconds, listing_seconds, pod_bytes, memory, ours, bare
    )


async def _under_churn(api: Api, url: str, nodes: list[HandMadeNode], *, is_bare: bool) -> _Timing:
    events: list[None] = []
    async with asyncio.TaskGroup() as tasks:
        started, churn = time.perf_counter(), tasks.create_task(_churn(api, nodes, events, f"{is_bare:d}"))
        seconds = await _call_filter(url, [node.name for node in nodes], is_bare=is_bare)
        rate = len(events) / (time.perf_counter() - started)
        churn.cancel()
    median_ms, p99_ms, longest_ms = np.percentile(seconds, [50, 99, 100]) * 1000
    return _Timing(median_ms, p99_ms, longest_ms, rate)


def _is_idle(pid: int) -> bool:
    before = cpu_seconds(pid)
    time.sleep(1)
    return cpu_seconds(pid) - before < 0.1


async def _churn(api: Api, nodes: list[HandMadeNode], events: list[None], run: str) -> None:
    """Sliced pods appear on nodes, start and go. Once a second, a GPU fails."""
    rng, started = random.Random(0), time.perf_counter()
    for number in itertools.count():
        chosen, name = rng.choice(nodes), f"churn-{run}-{number}"
        if number % (_EVENTS_PER_SECOND // 3) == 0:
            chosen.inventory["gpus"][0]["healthy"] = False
            inventory = {keys.INVENTORY: msgspec.json.encode(chosen.inventory).decode()}
            await api.patch(chosen.path, {"metadata": {"annotations": inventory}})
        node = chosen.name
        body, status = running_pod(name, node, assignment(node, _GPUS - 1, 4096))
        await api.call("POST", PODS, body)
        await api.patch(f"{PODS}/{name}/status", status)
        await api.call("DELETE", f"{PODS}/{name}", {"gracePeriodSeconds": 0})
        events += [None] * 3
        await asyncio.sleep(started + len(events) / _EVENTS_PER_SECOND - time.perf_counter())


async def _call_filter(url: str, names: list[str], *, is_bare: bool) -> list[float]:
    """Time each call as kube-scheduler would see it."""
    seconds = []
    async with aiohttp.ClientSession() as session:
        for call, fits in filter_bodies(names, _GPUS, _CALLS):
            started = time.perf_counter()
            async with session.post(f"{url}/filter", data=call) as response:
                reply = await response.read()
            seconds.append(time.perf_counter() - started)
            if bool(msgspec.json.decode(reply, type=_Reply).node_names) != (fits or is_bare):
                raise RuntimeError(f"filter gave the wrong answer: {reply[:300]!r}")
            await asyncio.sleep(1 / _CALLS_PER_SECOND)
    return seconds
