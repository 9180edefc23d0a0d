"""Packing on small fleets and other mixes, filling up once or with pods that leave."""

import itertools
import random
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks import mixes
from benchmarks.figure import Figure
from benchmarks.packing import COMPARED, SEEDS, not_behind
from gpuslice.simulate.compare import over_time
from gpuslice.simulate.replay import CHOOSERS, replay
from gpuslice.simulate.workload import Workload

# One pod is several points of a small fleet, so each seed averages several fleets of that size.
_FLEETS_PER_SEED = {4: 8, 20: 2, 100: 1}
_LIFETIMES, _WARM_UP = 5, 2


def measure(traces: Path) -> Iterator[Figure]:
    with ProcessPoolExecutor() as pool:
        cases = {
            case: [pool.submit(run, traces, *case, seed) for seed in SEEDS]
            for case in itertools.product(mixes.MIXES, _FLEETS_PER_SEED)
        }
        for (mix, nodes), runs in cases.items():
            results = np.array([each.result() for each in runs])  # [seed, filling or leaving, chooser]
            for how, by_seed in zip(("filling", "leaving"), results.swapaxes(0, 1), strict=True):
                yield not_behind(f"{mix}, {nodes} nodes, {how}", by_seed)


def run(traces: Path, mix: str, nodes: int, seed: int) -> np.ndarray:
    rng, results = random.Random(seed), []
    for _ in range(_FLEETS_PER_SEED[nodes]):
        workload = mixes.sample(traces, mix, nodes, rng)
        filling = workload.at_load(1, rng.getrandbits(32))
        leaving = mixes.coming_and_going(workload, _LIFETIMES, rng)
        results.append(
            [[_allocated(workload, each, name) for name in COMPARED] for each in (filling, leaving)]
        )
    return np.asarray(np.mean(results, axis=0))


def _allocated(workload: Workload, arrivals: Workload, scorer: str) -> float:
    steps = replay(arrivals, CHOOSERS[scorer](workload))
    steps = [step for step in steps if _WARM_UP <= step.time <= _LIFETIMES] or steps[-1:]
    return 100 * over_time(steps, [step.allocated for step in steps]) / workload.gpu_count
