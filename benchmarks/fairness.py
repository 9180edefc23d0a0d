"""Teams' shares of a backlog, and what holds cost and gain. Both run in the simulator's virtual time."""

import itertools
import random
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from msgspec import structs

from benchmarks import mixes
from benchmarks.figure import Figure
from gpuslice.core.policy.spec import Policy
from gpuslice.core.request.types import Ask, Request
from gpuslice.core.state.claim import Resources
from gpuslice.core.state.node import Gpu, Node, Traits
from gpuslice.simulate.queueing import Attempt, replay_with_queue
from gpuslice.simulate.waits import HALF, ONE_GPU, QUARTER, SEVERAL_GPUS, Tally, size_of
from gpuslice.simulate.workload import Job, Workload

SEEDS = range(42, 45)
_LIFE = 1800  # the mean, in seconds
_LIFETIMES, _WARM_UP = 10, 3
_GPU_MIB = 81920

_WEIGHTS = {"a": 1, "b": 1, "c": 2}
_TEAM_LOAD = 0.7  # the same for each, and above the largest due
_TEAM_SIZES_GIB: dict[str, list[tuple[int, ...]]] = {
    "the same sizes": [(10, 20, 40)] * 3,
    "sizes that differ by team": [(5, 10), (20, 40), (10, 20, 40)],
    "the heaviest team's pods large": [(5, 10), (10, 20), (40, 70)],
}
_TOLERANCE = 5  # percent of a team's due

_SWEEP_GIB = (10,) * 10 + (20,) * 8 + (70,) * 2
_LOADS = (0.85, 1.1)
_COHORTS = {"small": (QUARTER, HALF), "large": (ONE_GPU,), "multi-GPU": (SEVERAL_GPUS,)}


def measure_shares() -> Iterator[Figure]:
    with ProcessPoolExecutor() as pool:
        for case in _TEAM_SIZES_GIB:
            runs = [pool.submit(allocations, case, seed, has_teams=True) for seed in SEEDS]
            baseline = pool.submit(allocations, case, SEEDS[0], has_teams=False)
            ours, without = np.array([run.result() for run in runs]), np.array([baseline.result()])
            due = 100 * np.array(list(_WEIGHTS.values())) / sum(_WEIGHTS.values())
            error = 100 * abs(_as_shares(ours) / due - 1).max()
            yield Figure(
                f"Shares of teams of weights 1, 1 and 2, with {case}",
                f"{_percentages(ours)}; at worst {error:.1f}% from a due",
                f"{_percentages(without)} with no teams in the policy",
                f"within {_TOLERANCE}%",
                bool(error <= _TOLERANCE),
            )


def allocations(case: str, seed: int, *, has_teams: bool) -> list[float]:
    """Each team's percentage of the fleet."""
    rng, jobs = random.Random(seed), list[Job]()
    for team, sizes in zip(_WEIGHTS, _TEAM_SIZES_GIB[case], strict=True):
        theirs = _arrivals(_of_sizes(sizes), _TEAM_LOAD, rng).jobs
        jobs += (_in_a_batch(job, team) for job in theirs)
    workload = Workload(_of_sizes(()).nodes, sorted(jobs, key=lambda job: job.arrives))
    teams = [{"name": name, "namespaces": [name], "weight": weight} for name, weight in _WEIGHTS.items()]
    policy = Policy.model_validate({"teams": teams * has_teams})
    attempts = replay_with_queue(workload, policy, until=_LIFETIMES * _LIFE).attempts
    tally, allocated = _tally(workload), []
    for team in _WEIGHTS:
        own = [each for each in attempts if workload.jobs[each.number].namespace == team]
        if has_teams and not _always_waits(own):
            raise RuntimeError(f"the team {team} ran out of waiting pods, so its due is not known")
        allocated.append(tally.allocated_percent(own))
    return allocated


def measure_holds(traces: Path) -> Iterator[Figure]:
    with ProcessPoolExecutor() as pool:
        for mix, load in itertools.product(("sweep", "trace"), _LOADS):
            runs = [
                [pool.submit(holds, traces, mix, load, seed, on) for seed in SEEDS] for on in (True, False)
            ]
            results = [[run.result() for run in row] for row in runs]
            name = f"Holds, {mix} at {load:.0%} load"
            on, off = (np.mean([allocated for allocated, _ in row]) for row in results)
            yield Figure(f"{name}: allocated", f"{on:.1f}%", f"{off:.1f}% with holds off")
            for cohort in _COHORTS:
                held, unheld = ([s for _, waits in row for s in waits[cohort]] for row in results)
                if held:
                    measure = f"{name}: waits of {len(held):,} {cohort} pods"
                    yield Figure(measure, _minutes(held), f"{_minutes(unheld)} with holds off")


def holds(traces: Path, mix: str, load: float, seed: int, on: bool) -> tuple[float, dict[str, list[float]]]:
    """The percentage allocated, and each cohort's waits."""
    rng = random.Random(seed)
    pods = _of_sizes(_SWEEP_GIB) if mix == "sweep" else mixes.sample(traces, "original", 12, rng)
    workload = _arrivals(pods, load, rng)
    policy = Policy.model_validate({} if on else {"queue": {"maxHeldPercent": 0}})
    attempts, gpu_mib = replay_with_queue(workload, policy).attempts, workload.mean_gpu_mib
    # A pod that never starts fits no node of this sample.
    counted = [each for each in attempts if each.created >= _WARM_UP * _LIFE and not each.obstacle]
    waits = {
        cohort: [a.started - a.created for a in counted if size_of(workload.jobs[a.number], gpu_mib) in sizes]
        for cohort, sizes in _COHORTS.items()
    }
    return _tally(workload).allocated_percent(attempts), waits


def _of_sizes(sizes_gib: Sequence[int]) -> Workload:
    """Eight nodes of four GPUs, with CPU to spare."""
    nodes = [
        Node(
            f"n{n}",
            Traits(),
            tuple(Gpu(f"n{n}/{at}", _GPU_MIB, _GPU_MIB) for at in range(4)),
            Resources(1, 1),
        )
        for n in range(8)
    ]
    return Workload(nodes, [Job(Request((Ask("main", gib * 1024, gib * 1024),))) for gib in sizes_gib])


def _arrivals(workload: Workload, load: float, rng: random.Random) -> Workload:
    """Poisson arrivals and exponential lives, in whole seconds."""
    rate, jobs, now = load * len(workload.jobs) / workload.load / _LIFE, [], 0.0
    while (now := now + rng.expovariate(rate)) < _LIFETIMES * _LIFE:
        leaves = now + 1 + rng.expovariate(1 / _LIFE)
        jobs.append(structs.replace(rng.choice(workload.jobs), arrives=int(now), leaves=int(leaves)))
    return Workload(workload.nodes, jobs)


def _in_a_batch(job: Job, team: str) -> Job:
    """Behind a backlog the second of a pod's arrival decides nothing, and fewer moments replay sooner."""
    early = job.arrives % 300
    return structs.replace(job, namespace=team, arrives=job.arrives - early, leaves=job.leaves - early)


def _tally(workload: Workload) -> Tally:
    return Tally(workload, _WARM_UP * _LIFE, _LIFETIMES * _LIFE)


def _always_waits(attempts: Sequence[Attempt]) -> bool:
    minutes = range(_WARM_UP * _LIFE, _LIFETIMES * _LIFE, 60)
    return all(any(each.created <= now < each.started for each in attempts) for now in minutes)


def _as_shares(allocated: np.ndarray) -> np.ndarray:
    return np.asarray(100 * allocated / allocated.sum(axis=-1, keepdims=True))


def _percentages(by_seed: np.ndarray) -> str:
    parts = ", ".join(f"{share:.1f}%" for share in _as_shares(by_seed).mean(axis=0))
    return f"{parts} of the {by_seed.sum(axis=1).mean():.1f}% allocated"


def _minutes(waits: Sequence[float]) -> str:
    minutes = np.array(waits) / 60
    return f"mean {minutes.mean():.1f} min, p95 {np.percentile(minutes, 95):.0f}, longest {minutes.max():.0f}"
