"""How long a scrape of the extender keeps its event loop from kube-scheduler's calls, at 5,000 nodes."""

import asyncio
import random
import time
from collections.abc import Iterator

import numpy as np

from benchmarks.cluster import GPU_MIB, as_stored, assignment, cpu_of_each_turn, pod, reported_node
from benchmarks.figure import Figure
from gpuslice.core.request import keys
from gpuslice_extender.metrics.counters import Counters
from gpuslice_extender.metrics.gauges import gauges
from gpuslice_extender.state import SchedulerState

_NODES, _GPUS, _SLICES = 5000, 8, 13
_SCRAPES = 5


def measure() -> Iterator[Figure]:
    turns, size = asyncio.run(_scrape(_fleet()))
    median_ms, p99_ms, longest_ms = np.percentile(turns, [50, 99, 100]) * 1000
    yield Figure(
        f"A turn of the extender's loop in a scrape of {_NODES * _GPUS:,} GPUs",
        f"p99 {p99_ms:.1f} ms of CPU, median {median_ms:.1f}, longest {longest_ms:.1f}",
        f"the whole scrape: {sum(turns) / _SCRAPES:.2f} s, {size / 1e6:.0f} MB",
        "p99 ≤ 2 ms",
        bool(p99_ms <= 2),
    )


def _fleet() -> SchedulerState:
    cluster, rng = SchedulerState(), random.Random(0)
    for name in (f"node-{number:04}" for number in range(_NODES)):
        cluster.put_node(reported_node(name, {keys.DEDICATED: "true"}, _GPUS))
        cluster.ledger.set_lease(name, time.time() + 3600)
        for slot in range(_SLICES):
            slices = assignment(name, slot // 2, rng.randrange(10_000, GPU_MIB // 2, 1000))
            cluster.put_pod(as_stored(pod(f"{name}-{slot}", slices, nodeName=name)))
    cluster.catch_up()
    return cluster


async def _scrape(cluster: SchedulerState) -> tuple[list[float], float]:
    """The CPU seconds of each turn, and the bytes of one scrape."""

    async def scrape() -> float:
        counters = Counters(cluster)
        return sum([len(text.encode()) for _ in range(_SCRAPES) async for text in gauges(cluster, counters)])

    scraping = asyncio.create_task(scrape())
    return await cpu_of_each_turn(scraping), scraping.result() / _SCRAPES
