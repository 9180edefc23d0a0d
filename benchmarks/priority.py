"""How soon a pod gets its victims' room, by priority or for its team, while small pods want it too."""

import asyncio
import time
from collections.abc import Iterator
from statistics import median

from benchmarks.cluster import GPU_MIB, PODS, assignment, bindings, create_all, pod, set_policy
from benchmarks.figure import Figure
from gpuslice.core.request import keys
from gpuslice.kube.api import Api, connect
from gpuslice.lab.api import Json
from gpuslice.lab.cluster import Lab
from gpuslice.lab.waiting import wait_for

_QUEUED, _VICTIMS = 300, 4
# How long the victims take to end. Meanwhile kube-scheduler's back-off for the urgent pod grows.
_SECONDS_TO_END = (0, 0, 1, 2, 4, 8, 20)


def measure() -> Iterator[Figure]:
    for who, namespace, spec in (
        ("Urgent pod", "default", {"priorityClassName": "urgent"}),
        ("Pod within its team's guarantee", "owner", {}),
    ):
        with Lab(controllers=False, watch_cache=True) as lab:
            chosen, bound = zip(*asyncio.run(_measure(lab, namespace, spec)), strict=True)
        yield Figure(
            f"{who} bound after its victims end, with {_QUEUED} small pods queued",
            f"median {median(bound):.2f} s, longest {max(bound):.2f} s",
            f"from creation to their eviction: median {median(chosen):.2f} s, longest {max(chosen):.2f} s",
            "≤ 5 s",
            max(bound) <= 5,
        )


async def _measure(lab: Lab, namespace: str, spec: Json) -> list[tuple[float, float]]:
    owner = {"name": "owner", "namespaces": ["owner"], "guaranteed": "1Ti"}
    set_policy(lab, teams=[owner], queue={"minRunSeconds": 0})
    lab.api.create("/api/v1/namespaces", {"metadata": {"name": "owner"}})
    lab.api.create(
        "/apis/scheduling.k8s.io/v1/priorityclasses", {"metadata": {"name": "urgent"}, "value": 1000}
    )
    gpus = range(len(_SECONDS_TO_END))
    lab.add_node("n", [GPU_MIB for _ in gpus])
    async with connect(lab.kubeconfig) as api:
        quarters = (
            (f"low-{at}-{n}", assignment("n", at, GPU_MIB // _VICTIMS))
            for at in gpus
            for n in range(_VICTIMS)
        )
        await create_all(api, (pod(name, slices, nodeName="n") for name, slices in quarters))
        lab.start_scheduler(lab.start_extender())
        await create_all(api, (pod(f"small-{n}", {keys.MIB: "1024"}, cpu="10m") for n in range(_QUEUED)))
        path = f"/api/v1/namespaces/{namespace}/pods"
        return [await _one_urgent_pod(lab, api, number, path, spec) for number in gpus]


async def _one_urgent_pod(lab: Lab, api: Api, number: int, path: str, spec: Json) -> tuple[float, float]:
    def evicted() -> list[str]:
        low = (each["metadata"] for each in lab.api.items(f"{PODS}?labelSelector=set=low"))
        names = [each["name"] for each in low if "deletionTimestamp" in each]
        return names if len(names) == _VICTIMS else []

    name, created = f"urgent-{number}", time.perf_counter()
    await api.call("POST", path, pod(name, {keys.WHOLE_GPUS: "1"}, **spec))
    victims = await asyncio.to_thread(wait_for, evicted, "the victims to be evicted")
    chosen = time.perf_counter() - created
    async with bindings(api, path) as bound:
        for victim in victims:
            await asyncio.sleep(_SECONDS_TO_END[number] / _VICTIMS)
            await api.call("DELETE", f"{PODS}/{victim}", {"gracePeriodSeconds": 0})
        ended = time.perf_counter()
        seconds = await bound.get() - ended
    if not lab.api.get(f"{path}/{name}")["spec"].get("nodeName"):
        raise RuntimeError(f"a small pod took the room of {name}")
    return chosen, max(seconds, 0)
