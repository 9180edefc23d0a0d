"""Whether the simulator tells the truth: the same pods, through a real kube-scheduler and the extender."""

import random
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from benchmarks import mixes
from benchmarks.cluster import PODS, pod
from benchmarks.figure import Figure
from benchmarks.packing import SEEDS
from gpuslice.core.request import keys
from gpuslice.core.request.types import WHOLE, Portion
from gpuslice.lab.api import Json
from gpuslice.lab.cluster import Lab
from gpuslice.lab.waiting import wait_for
from gpuslice.simulate.replay import CHOOSERS, DEFAULT, replay
from gpuslice.simulate.workload import Job, Workload

_NODES, _RUNS, _TOLERANCE = 100, 3, 0.5


def measure(traces: Path) -> Iterator[Figure]:
    for mix in ("original", "models"):
        runs = [mixes.sample(traces, mix, _NODES, random.Random(s)).at_load(1, s) for s in SEEDS[:_RUNS]]
        real = [100 * _through_the_scheduler(run) / run.gpu_count for run in runs]
        simulated = [100 * replay(run, CHOOSERS[DEFAULT](run))[-1].allocated / run.gpu_count for run in runs]
        widest = max(abs(one - other) for one, other in zip(real, simulated, strict=True))
        yield Figure(
            f"{mix}, {_NODES} nodes, through kube-scheduler",
            f"{fmean(real):.2f}% (widest gap {widest:.2f})",
            f"`simulate` {fmean(simulated):.2f}",
            f"within {_TOLERANCE}",
            widest <= _TOLERANCE,
        )


def _through_the_scheduler(run: Workload) -> float:
    """Return the GPUs allocated once every pod has been tried."""
    with Lab(controllers=False, watch_cache=True) as lab:
        extender = lab.start_extender()
        for node in run.nodes:
            lab.add_node(
                node.name,
                [gpu.usable_mib for gpu in node.gpus],
                model=node.model,
                labels={"model": node.model},
                cpu=f"{node.free.cpu_milli}m",
                memory=f"{node.free.memory_mib}Mi",
            )
        lab.start_scheduler(extender)
        jobs = {f"pod-{number}": job for number, job in enumerate(run.jobs)}
        for name, job in jobs.items():
            lab.api.create(PODS, _pod(name, job))

        def all_tried() -> list[Json] | None:
            pods = lab.api.items(PODS)
            return pods if all(each["status"].get("conditions") for each in pods) else None

        bound = [each for each in wait_for(all_tried, "every pod", 300) if each["spec"].get("nodeName")]
        lab.check()
        return sum(jobs[each["metadata"]["name"]].gpus(run.mean_gpu_mib) for each in bound)


def _pod(name: str, job: Job) -> Json:
    assert job.request
    size = job.request.asks[0].size
    assert isinstance(size, Portion)
    request = {keys.WHOLE_GPUS: str(job.request.gpu_count)} if size == WHOLE else {keys.PORTION: size.text}
    affinity = {}
    if job.models:
        term = {"matchExpressions": [{"key": "model", "operator": "In", "values": sorted(job.models)}]}
        affinity["nodeAffinity"] = {
            "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}
        }
    wants = job.resources
    return pod(name, request, cpu=f"{wants.cpu_milli}m", memory=f"{wants.memory_mib}Mi", affinity=affinity)
