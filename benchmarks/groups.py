"""How soon a large group starts, on a real control plane."""

import asyncio
import time
from collections.abc import Iterator
from statistics import median

from benchmarks.cluster import GPU_MIB, bindings, create_all, delete_all, pod, set_policy
from benchmarks.figure import Figure
from gpuslice.core.request import keys
from gpuslice.kube.api import Api, connect
from gpuslice.lab.cluster import Lab

_NODES, _GPUS, _GROUP, _GROUPS = 100, 8, 64, 5


def measure() -> Iterator[Figure]:
    with Lab(controllers=False, watch_cache=True) as lab:
        seconds = asyncio.run(_groups(lab))
    yield Figure(
        f"Group of {_GROUP} bound after its last member arrives, on {_NODES} nodes",
        f"median {median(seconds):.2f} s, longest {max(seconds):.2f} s",
        "",
        "≤ 5 s",
        max(seconds) <= 5,
    )


async def _groups(lab: Lab) -> list[float]:
    set_policy(lab)
    for number in range(_NODES):
        lab.add_node(f"n{number}", [GPU_MIB] * _GPUS)
    lab.start_scheduler(lab.start_extender())
    async with connect(lab.kubeconfig) as api:
        return [await _one_group(api, f"g{number}") for number in range(_GROUPS)]


async def _one_group(api: Api, name: str) -> float:
    request = {keys.MIB: "40000", keys.GROUP: name, keys.GROUP_SIZE: str(_GROUP)}
    *others, last = (pod(f"{name}-{number}", request) for number in range(_GROUP))
    async with bindings(api) as bound:
        await create_all(api, others)
        await create_all(api, [last])
        arrived = time.perf_counter()
        times = [await bound.get() for _ in range(_GROUP)]
    await delete_all(api, name)
    return times[-1] - arrived
