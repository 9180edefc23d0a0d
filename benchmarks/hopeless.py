"""What the extender spends on waiting pods that nothing can help."""

import asyncio
import time
from collections.abc import Iterator

from benchmarks.cluster import GPU_MIB, assignment, cpu_seconds, create_all, pod, set_policy
from benchmarks.figure import Figure
from gpuslice.core.request import keys
from gpuslice.kube.api import connect
from gpuslice.lab.api import Json
from gpuslice.lab.cluster import Lab
from gpuslice.lab.waiting import wait_for

_WAITING, _NODES, _GPUS, _SLICES = 2000, 20, 8, 4
_SECONDS = 330  # kube-scheduler retries each pod every five minutes, and that must be in the figure
_MOST_PERCENT = 5


def measure() -> Iterator[Figure]:
    with Lab(controllers=False, watch_cache=True) as lab:
        set_policy(lab)
        asyncio.run(_fill(lab))
        proxy = lab.start_proxy()
        extender = lab.start_extender(kubeconfig=proxy.kubeconfig)
        lab.start_scheduler(extender)

        def told() -> int:
            return sum(path.endswith("/events") for _, path in proxy.requests)

        wait_for(lambda: told() >= _WAITING, "every pod to be told what is free", 900, every=2)
        before, cpu = len(proxy.requests), cpu_seconds(extender.pid)
        time.sleep(_SECONDS)
        percent = 100 * (cpu_seconds(extender.pid) - cpu) / _SECONDS
        calls = [path for _, path in proxy.requests[before:] if "watch=true" not in path]
    yield Figure(
        f"Extender with {_WAITING:,} waiting pods that nothing can help",
        f"{percent:.1f}% of a core, and {len(calls)} API calls beyond its watches",
        f"over {_SECONDS} s" + (f"; the first call was to {calls[0]}" if calls else ""),
        f"< {_MOST_PERCENT}%, and none",
        percent < _MOST_PERCENT and not calls,
    )


async def _fill(lab: Lab) -> None:
    """Each pod outranks the tenants, which will not end and whose budget allows nothing.

    Half are also larger than any GPU.
    """
    budget = {
        "metadata": {"name": "low"},
        "spec": {"maxUnavailable": 0, "selector": {"matchLabels": {"set": "low"}}},
    }
    lab.api.create("/apis/policy/v1/namespaces/default/poddisruptionbudgets", budget)
    for number in range(_WAITING):
        priority = {"metadata": {"name": f"p{number}"}, "value": number + 1}
        lab.api.create("/apis/scheduling.k8s.io/v1/priorityclasses", priority)
    names = [lab.add_node(f"n{number}", [GPU_MIB] * _GPUS).name for number in range(_NODES)]
    lab.add_node("lender", [GPU_MIB // 8] * _GPUS, dedicated=False)
    tenants = (
        pod(f"low-{name}-{at}", assignment(name, at % _GPUS, GPU_MIB // _SLICES), cpu="10m", nodeName=name)
        for name in names
        for at in range(_GPUS * _SLICES)
    )
    waiting = (
        pod(f"waits-{n}", {keys.MIB: str(GPU_MIB + 10 * (n - _WAITING // 2))}, priorityClassName=f"p{n}")
        for n in range(_WAITING)
    )
    async with connect(lab.kubeconfig) as api:
        await create_all(api, map(_as_a_replica, tenants))
        await create_all(api, waiting)


def _as_a_replica(body: Json) -> Json:
    owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "low", "uid": "low", "controller": True}
    return body | {"metadata": body["metadata"] | {"ownerReferences": [owner]}}
