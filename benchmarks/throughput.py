"""Scheduling speed on a real control plane, with 1,000 nodes of 8 GPUs that are half full."""

import asyncio
import itertools
import time
from collections.abc import Iterator
from enum import Enum, auto
from statistics import median
from typing import NamedTuple

import numpy as np

from benchmarks.cluster import (
    GPU_MIB,
    PODS,
    assignment,
    bindings,
    cpu_seconds,
    create_all,
    delete_all,
    pod,
    pool_labels,
    set_policy,
    start_bare_extender,
)
from benchmarks.figure import Figure
from gpuslice.core.request import keys
from gpuslice.kube.api import Api, connect
from gpuslice.lab.api import Json
from gpuslice.lab.cluster import Lab
from gpuslice.lab.waiting import wait_for

_NODES, _GPUS = 1000, 8
_ROUNDS, _PODS_PER_RUN, _STANDING = 5, 1000, 2
_WAITING, _PROBES = 1000, 40
_PORTIONS = ("0.1", "0.25", "0.33", "0.5", "0.81")


class _Kind(Enum):
    OURS = auto()
    BARE = auto()
    ALONE = auto()  # kube-scheduler, with whole GPUs


class _Run(NamedTuple):
    rate: float
    extender_ms: float  # of CPU, for each pod
    scheduler_ms: float


def measure() -> Iterator[Figure]:
    with Lab(controllers=False, watch_cache=True) as lab:
        yield from asyncio.run(_measure(lab))


async def _measure(lab: Lab) -> list[Figure]:
    async with connect(lab.kubeconfig) as api:
        await _fill(lab, api)
        rounds = [[await _run(lab, api, kind) for kind in _Kind] for _ in range(_ROUNDS)]
        quiet, crowded = await _latencies(lab, api)
    ours, bare, alone = (_Run(*map(median, zip(*runs, strict=True))) for runs in zip(*rounds, strict=True))
    ratios = sorted(first.rate / second.rate for first, second, _ in rounds)
    costs = sorted(run.extender_ms / run.scheduler_ms for run, *_ in rounds)
    return [
        Figure(
            "Pods bound per second",
            f"{ours.rate:.0f}: {median(ratios):.2f} times ({ratios[0]:.2f} to {ratios[-1]:.2f})",
            f"a bare extender {bare.rate:.0f}; kube-scheduler alone {alone.rate:.0f}",
            "≥ 0.9 times the bare one",
            median(ratios) >= 0.9,
        ),
        Figure(
            "The extender's CPU time for each pod",
            f"{ours.extender_ms:.2f} ms: {median(costs):.2f} times ({costs[0]:.2f} to {costs[-1]:.2f})",
            f"kube-scheduler {ours.scheduler_ms:.2f} ms; the bare extender {bare.extender_ms:.2f} ms",
            "≤ 0.3 times kube-scheduler's",
            median(costs) <= 0.3,
        ),
        Figure(
            f"Time to bind while {_WAITING:,} wait",
            f"median {median(crowded):.3f} s, longest {max(crowded):.2f} s",
            f"with none waiting {median(quiet):.3f} s",
            "median ≤ 1 s",
            median(crowded) <= 1,
        ),
    ]


async def _fill(lab: Lab, api: Api) -> None:
    """Each resident has a whole GPU both ways, so that both schedulers see the same half-full fleet."""
    names = [f"node-{number:04}" for number in range(_NODES)]
    offer = {keys.GPU_RESOURCE: str(_GPUS)}
    set_policy(lab, queue={"holdAfterSeconds": 0})
    for number, name in enumerate(names):
        node = lab.add_node(name, [GPU_MIB] * _GPUS, labels=pool_labels(number))
        lab.api.patch(f"{node.path}/status", {"status": {"capacity": offer, "allocatable": offer}})
    await create_all(
        api,
        (
            pod(f"resident-{name}-{index}", assignment(name, index, GPU_MIB), whole_gpus=1, nodeName=name)
            for name in names
            for index in range(_GPUS // 2)
        ),
    )


def _arrivals(label: str, count: int, *, sliced: bool = True) -> Iterator[Json]:
    for number, portion in zip(range(count), itertools.cycle(_PORTIONS)):
        yield pod(
            f"{label}-{number}", {keys.PORTION: portion} if sliced else {}, whole_gpus=0 if sliced else 1
        )


async def _run(lab: Lab, api: Api, kind: _Kind) -> _Run:
    """Queue the pods, then start a scheduler and measure from its first binding to its last."""
    if kind is _Kind.OURS:  # these wait throughout, for held GPUs or for the rest of their group
        member = {keys.PORTION: "0.5", keys.GROUP: "incomplete", keys.GROUP_SIZE: "64"}
        requests = [{keys.WHOLE_GPUS: str(_GPUS)}, member] * _STANDING
        await create_all(api, (pod(f"run-0-{number}", each) for number, each in enumerate(requests)))
    await create_all(api, _arrivals("run", _PODS_PER_RUN, sliced=kind is not _Kind.ALONE))
    with lab.scope():
        extender = None
        if kind is not _Kind.ALONE:
            extender = lab.start_extender() if kind is _Kind.OURS else start_bare_extender(lab)
        async with bindings(api) as bound:
            scheduler = await asyncio.to_thread(lab.start_scheduler, extender)

            def cpu() -> np.ndarray:
                return np.array([cpu_seconds(each.pid) if each else 0 for each in (extender, scheduler)])

            first = await bound.get()
            before, counted = cpu(), _PODS_PER_RUN - 1 - bound.qsize()
            *_, last = [await bound.get() for _ in range(_PODS_PER_RUN - 1)]
            spent_ms = (cpu() - before) * 1000 / counted
    await delete_all(api, "run")
    return _Run((_PODS_PER_RUN - 1) / (last - first), *spent_ms.tolist())


async def _latencies(lab: Lab, api: Api) -> tuple[list[float], list[float]]:
    lab.start_scheduler(lab.start_extender())

    async def probe(label: str) -> list[float]:
        seconds = []
        async with bindings(api) as bound:
            for each in _arrivals(label, _PROBES):
                started = time.perf_counter()
                await api.call("POST", PODS, each)
                seconds.append(await bound.get() - started)
                await asyncio.sleep(0.25)  # so that the retries that a bind sets off have begun
        return seconds

    def all_refused() -> bool:
        return all(
            each["status"].get("conditions") for each in lab.api.items(f"{PODS}?labelSelector=set=big")
        )

    quiet = await probe("quiet")
    await create_all(api, (pod(f"big-{number}", {keys.WHOLE_GPUS: str(_GPUS)}) for number in range(_WAITING)))
    await asyncio.to_thread(wait_for, all_refused, "the large pods to be refused", 300)
    return quiet, await probe("crowded")
