"""How long the `gpuslice` command takes, from the start of its process to the end."""

import asyncio
import json
import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.cluster import GPU_MIB, GPUSLICE
from benchmarks.figure import Figure
from benchmarks.residents import add_residents
from gpuslice.kube.api import connect, leases_path
from gpuslice.kube.records import UNFINISHED
from gpuslice.lab.cluster import Lab
from gpuslice.lab.controlplane.plane import NAMESPACE

_NODES, _GPUS, _SLICED = 1000, 8, 10  # every pod has a slice, which is the most work for `status`
_RUNS = 7


def measure() -> Iterator[Figure]:
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed command does not compile itself each time
    (seconds, _), (bare, _) = _time(GPUSLICE, "--help"), _time(sys.executable, "-c", "pass")
    yield Figure(
        "`gpuslice --help`", f"{seconds:.2f} s", f"Python alone: {bare:.2f} s", "< 0.3 s", seconds < 0.3
    )

    with Lab(controllers=False, watch_cache=True) as lab:
        names = [f"node-{number:04}" for number in range(_NODES)]
        for name in names:
            lab.add_node(name, [GPU_MIB] * _GPUS)
        add_residents(lab, names, _GPUS, 0, _SLICED)
        command = (GPUSLICE, "status", f"--kubeconfig={lab.kubeconfig}")
        report = json.loads(subprocess.check_output([*command, "--output=json"]))
        shown = report["summary"]["gpus"], report["namespaces"][0]["pods"]
        if shown != (_NODES * _GPUS, _NODES * _SLICED):
            raise RuntimeError(f"status shows {shown[0]} GPUs and {shown[1]} pods")
        seconds, busy = _time(*command)
        listing = statistics.median(asyncio.run(_only_fetch(lab.kubeconfig)) for _ in range(_RUNS))
    yield Figure(
        f"`gpuslice status` at {_NODES:,} nodes and {_NODES * _SLICED:,} sliced pods",
        f"{seconds:.1f} s, using {busy:.1f} s of CPU",
        f"only fetching the objects: {listing:.1f} s",
        "< 3 s",
        seconds < 3,
    )


def _time(*command: str | Path) -> tuple[float, float]:
    """Medians of the time that passes and of the CPU time."""

    def cpu_seconds() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    passed, busy = [], []
    for _ in range(_RUNS):
        started, before = time.perf_counter(), cpu_seconds()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        passed.append(time.perf_counter() - started)
        busy.append(cpu_seconds() - before)
    return statistics.median(passed), statistics.median(busy)


async def _only_fetch(kubeconfig: Path) -> float:
    async with connect(kubeconfig) as api:

        async def fetch(path: str, **params: str) -> None:
            async for _ in api.pages(path, params):
                pass

        started = time.perf_counter()
        await asyncio.gather(
            fetch("/api/v1/pods", fieldSelector=UNFINISHED),
            fetch("/api/v1/nodes"),
            fetch(leases_path(NAMESPACE)),
        )
        return time.perf_counter() - started
