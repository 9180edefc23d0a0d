"""What the benchmarks on a real control plane share."""

import asyncio
import contextlib
import os
import random
import sysconfig
import time
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import msgspec

from gpuslice.core.policy.spec import GROUP, KIND, NAME, VERSION
from gpuslice.core.request import keys
from gpuslice.core.request.assignment import Slices, write_assignment
from gpuslice.core.request.types import ComputeMode, Request, SharingMode
from gpuslice.kube.api import Api, Page
from gpuslice.kube.policy import PATH
from gpuslice.kube.records import Node, Pod
from gpuslice.lab.api import Json
from gpuslice.lab.cluster import Lab
from gpuslice.lab.controlplane.handmade_nodes import gpu_uuid
from gpuslice.lab.controlplane.services import Extender

PODS = "/api/v1/namespaces/default/pods"
GPUSLICE = Path(sysconfig.get_path("scripts")) / "gpuslice"
GPU_MIB = 81008
SIZES_MIB = (GPU_MIB, 95_000, 143_000)

# Three pools, and a quarter of the nodes in none. The quota and the maximum are checked, and never reached.
_POOLS: dict[str, Json] = {
    "canary": {"sharingMode": "advisory"},
    "shared": {"clientsPerGpu": 10},
    "firm": {"maxLimitPercent": 100},
}
TEAMS = [
    {"name": "ours", "namespaces": ["default"], "weight": 2, "max": "10Pi"},
    {"name": "theirs", "namespaces": ["other"], "guaranteed": "1Ti"},
]


class _BareExtender(Extender):
    program = "-P", Path(__file__).with_name("bare_extender.py")


def start_bare_extender(lab: Lab) -> Extender:
    return _BareExtender(lab.plane, (), None, webhook=False).start()


def pool_labels(number: int) -> dict[str, str]:
    return {"pool": [*_POOLS, "none"][number % (len(_POOLS) + 1)]}


def set_policy(lab: Lab, **more_fields: object) -> None:
    spec = {
        "pools": [{"name": name, "nodeSelector": {"pool": name}, **more} for name, more in _POOLS.items()],
        "quotas": [{"namespace": "default", "gpuMemory": "10Pi"}],
        "teams": TEAMS,
        **more_fields,
    }
    lab.install_crd()
    identity = {"apiVersion": f"{GROUP}/{VERSION}", "kind": KIND}
    lab.api.create(PATH, {**identity, "metadata": {"name": NAME}, "spec": spec})


def pod(
    name: str,
    annotations: Mapping[str, str],
    *,
    whole_gpus: int = 0,
    cpu: str = "1",
    memory: str = "2Gi",
    **spec: object,
) -> Json:
    limits = {keys.GPU_RESOURCE: whole_gpus} if whole_gpus else {}
    resources = {"requests": {"cpu": cpu, "memory": memory}, "limits": limits}
    return {
        "metadata": {"name": name, "annotations": annotations, "labels": {"set": name.partition("-")[0]}},
        "spec": {"containers": [{"name": "app", "image": "app:1", "resources": resources}], **spec},
    }


def as_stored(body: Json, **metadata: str) -> Pod:
    """For the benchmarks that need no API server. Its name is its UID."""
    body["metadata"] |= {"uid": body["metadata"]["name"], **metadata}
    return msgspec.convert(body, Pod)


def assignment(node: str, index: int, mib: int) -> dict[str, str]:
    slices = Slices("app", (gpu_uuid(node, index),), mib, mib, ComputeMode.TIME_SLICING)
    return write_assignment([slices], Request(()), SharingMode.ENFORCED)


def filter_bodies(names: Sequence[str], gpus: int, count: int) -> Iterator[tuple[bytes, bool]]:
    """Calls for pods that each have a Job of their own, and whether each should be given a node.

    One pod in ten wants all of a node's GPUs, and one in a hundred is of a group that is never complete.
    """
    rng = random.Random(1)
    orders = [msgspec.Raw(msgspec.json.encode(rng.sample(names, len(names)))) for _ in range(50)]
    for number in range(count):
        name, fits = f"new-{number}", number % 10 > 0 and number % 100 != 5
        request = rng.choice(
            ({keys.PORTION: f"0.{rng.randrange(1, 10)}"}, {keys.MIB: str(1024 * rng.randrange(1, 40))})
        )
        if number % 10 == 0:
            request = {keys.WHOLE_GPUS: str(gpus)}
        elif not fits:
            request |= {keys.GROUP: "incomplete", keys.GROUP_SIZE: "64"}
        body = pod(name, request)
        job = {"kind": "Job", "name": name, "uid": f"job-{number}", "controller": True}
        body["metadata"] |= {"namespace": "default", "uid": name, "ownerReferences": [job]}
        yield msgspec.json.encode({"Pod": body, "NodeNames": rng.choice(orders)}), fits


def reported_node(
    name: str, labels: Mapping[str, str], count: int, kubelet: str = "absent", mib: int = GPU_MIB
) -> Node:
    """For the benchmarks that need no API server."""
    usual = {"model": "NVIDIA H100 80GB HBM3", "totalMiB": mib, "usableMiB": mib, "healthy": True}
    gpus = [{"uuid": gpu_uuid(name, n), "index": n, "kubelet": kubelet, **usual} for n in range(count)]
    modes = list(ComputeMode)
    inventory = {"version": 1, "driver": "615", "canEnforce": True, "computeModes": modes, "gpus": gpus}
    annotations = {keys.INVENTORY: msgspec.json.encode(inventory).decode()}
    metadata = {"name": name, "labels": labels, "annotations": annotations}
    return msgspec.convert(
        {"metadata": metadata, "status": {"allocatable": {"cpu": "128", "memory": "1Ti"}}}, Node
    )


async def create_all(api: Api, pods: Iterable[Json]) -> None:
    queue = iter(pods)

    async def work() -> None:
        for each in queue:
            await api.call("POST", PODS, each, timeout=60)

    await asyncio.gather(*(work() for _ in range(8)))


async def delete_all(api: Api, label: str) -> None:
    await api.call(
        "DELETE", PODS, {"gracePeriodSeconds": 0}, params={"labelSelector": f"set={label}"}, timeout=300
    )


@contextlib.asynccontextmanager
async def bindings(api: Api, path: str = PODS) -> AsyncIterator[asyncio.Queue[float]]:
    """The times at which pods are bound from now on. Events are not decoded, to leave the CPU to others."""
    page = msgspec.json.decode(await api.call("GET", path, params={"limit": "1"}), type=Page)
    params = {
        "watch": "true",
        "resourceVersion": page.metadata.resource_version,
        "fieldSelector": "spec.nodeName!=",
    }
    times: asyncio.Queue[float] = asyncio.Queue()

    async def watch() -> None:
        async for lines in api.lines(path, params, timeout=3600):
            for line in lines:
                if line.startswith(b'{"type":"ADDED"'):
                    times.put_nowait(time.perf_counter())

    async with asyncio.timeout(900), asyncio.TaskGroup() as tasks:
        task = tasks.create_task(watch())
        yield times
        task.cancel()


async def cpu_of_each_turn(work: asyncio.Task[object]) -> list[float]:
    """The seconds that each turn of the event loop takes, until the work is done."""
    turns = []
    while not work.done():
        before = time.thread_time()
        await asyncio.sleep(0)
        turns.append(time.thread_time() - before)
    work.result()
    return turns


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def peak_mib(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024
