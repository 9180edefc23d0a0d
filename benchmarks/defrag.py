"""How long `gpuslice defrag` takes to plan, on a large fleet whose free memory is scattered."""

import itertools
import random
import time
from collections.abc import Iterator

from benchmarks.cluster import GPU_MIB, as_stored, assignment, pod, reported_node
from benchmarks.figure import Figure
from gpuslice.advice.defrag import Goal, Planner
from gpuslice.advice.trial import Trial
from gpuslice.core.request import keys
from gpuslice.fleet.load import Fleet
from gpuslice.kube.records import Json

_NODES, _GPUS, _WAITING = 1000, 8, 100
_MOST_SECONDS = 5
_NOW = 2_000_000_000
_CASES = (  # how full each GPU is, at the least and at the most
    (Goal.PODS, 0.3, 0.6),
    (Goal.PODS, 0.85, 0.95),
    (Goal.GPUS, 0.3, 0.6),
    (Goal.GPUS, 0.7, 0.9),
    (Goal.NODES, 0.3, 0.6),
)


def measure() -> Iterator[Figure]:
    for goal, least, most in _CASES:
        fleet = _fleet(random.Random(1), least, most)
        began = time.perf_counter()
        report = Planner(Trial(fleet), []).defrag(goal).report
        seconds, moves = time.perf_counter() - began, sum(len(step.moves) for step in report.steps)
        gain = {
            Goal.PODS: f"let {sum(len(step.lets_run) for step in report.steps)} of {_WAITING} pods run",
            Goal.GPUS: f"empty {sum(len(step.empties) for step in report.steps)} GPUs",
            Goal.NODES: f"empty {len(report.emptied_nodes)} nodes",
        }[goal]
        yield Figure(
            f"`defrag --for {goal}` plans for {_NODES:,} nodes, with GPUs {least:.0%} to {most:.0%} full",
            f"{seconds:.1f} s, for {moves} moves that {gain}",
            f"{len(fleet.pods) - _WAITING:,} slices",
            f"< {_MOST_SECONDS} s",
            seconds < _MOST_SECONDS and moves > 0,
        )


def _fleet(draw: random.Random, least: float, most: float) -> Fleet:
    """A fifth of the slices may not move. No two waiting pods are alike, and a tenth want two GPUs."""
    fleet = Fleet("gpuslice", lambda: _NOW)

    def put(body: Json) -> None:
        record = fleet.pods[body["metadata"]["name"]] = as_stored(body, namespace="default")
        fleet.cache.put_pod(record)

    for name in (f"n{number}" for number in range(_NODES)):
        fleet.nodes[name] = reported_node(name, {keys.DEDICATED: "true"}, _GPUS)
        fleet.nodes[name].status.allocatable["pods"] = "110"
        fleet.cache.put_node(fleet.nodes[name])
        fleet.cache.ledger.set_lease(name, float("inf"))
        for index in range(_GPUS):
            used = int(GPU_MIB * draw.uniform(least, most))
            cuts = [0, *sorted(draw.sample(range(1024, used - 1024, 1024), draw.randint(0, 3))), used]
            for start, end in itertools.pairwise(cuts):
                body = pod(f"{name}-{index}-{start}", assignment(name, index, end - start), nodeName=name)
                owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "uid": f"set-{end - start}"}
                body["metadata"]["ownerReferences"] = [owner | {"controller": draw.random() < 0.8}]
                put(body)
    for number in range(_WAITING):
        mib = int(GPU_MIB * draw.uniform(1.02 - least, min(1.5 - least, 1)))
        body = pod(f"waits-{number}", {keys.MIB: str(mib), keys.GPU_COUNT: "1" if number % 10 else "2"})
        refusal = {"type": "PodScheduled", "reason": "Unschedulable", "message": keys.FILTER_REFUSAL}
        body["metadata"]["labels"] = {"app": str(number)}
        put(body | {"status": {"conditions": [refusal]}})
    return fleet
