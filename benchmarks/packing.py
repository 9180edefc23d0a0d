"""Packing on the Alibaba trace, by the protocol of Weng et al. (USENIX ATC 2023)."""

import functools
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean

import numpy as np

from benchmarks.figure import Figure
from gpuslice.simulate.lists import read_workload
from gpuslice.simulate.replay import CHOOSERS, DEFAULT, replay
from gpuslice.simulate.workload import Workload

NODE_LIST = "openb_node_list_gpu_node.csv"
SEEDS = range(42, 52)  # the chooser's constants were tuned on seeds 0 to 19
COMPARED = (DEFAULT, "fgd", "best-fit")
_TARGETS = {"default": 96.0, "gpushare100": 87.9, "gpuspec33": 95.0}
_ROUNDING = 1e-9  # choosers that refuse no pod differ by no more than this


@functools.cache
def read_trace(folder: Path, name: str) -> Workload:
    return read_workload(folder / NODE_LIST, folder / f"openb_pod_list_{name}.csv")


def beside_baselines(measure: str, by_seed: np.ndarray) -> Figure:
    """`by_seed` has a column for each of `COMPARED`."""
    ours, fgd, best_fit = by_seed.mean(axis=0)
    return Figure(measure, f"{ours:.2f}%", f"FGD {fgd:.2f}, best-fit {best_fit:.2f}")


def not_behind(measure: str, by_seed: np.ndarray) -> Figure:
    """The target is to trail neither baseline by more than noise. The lead shown is over the better one."""
    leads = by_seed[:, :1] - by_seed[:, 1:]
    means, errors = leads.mean(axis=0), leads.std(axis=0, ddof=1) / len(leads) ** 0.5
    figure, closest = beside_baselines(measure, by_seed), means.argmin()
    return figure._replace(
        result=f"{figure.result} ({means[closest]:+.2f} ± {errors[closest]:.2f})",
        target="behind neither by over 2 standard errors",
        met=bool((means + 2 * errors >= -_ROUNDING).all()),
    )


def measure(traces: Path) -> Iterator[Figure]:
    with ProcessPoolExecutor() as pool:

        def results(trace: str, *, places_all: bool) -> np.ndarray:
            """Indexed [figure, seed, chooser]."""
            runs = [
                [pool.submit(_run, traces, trace, c, seed, places_all) for seed in SEEDS] for c in COMPARED
            ]
            return np.array([[run.result() for run in row] for row in runs]).T

        for trace, target in _TARGETS.items():
            full, nearly_full, several = results(trace, places_all=True)
            figure = beside_baselines(f"`{trace}`: allocated at 100% load", full)
            yield figure._replace(target=f"≥ {target}%", met=bool(full[:, 0].mean() >= target))
            yield not_behind(f"`{trace}`: allocated at 90% load", nearly_full)
            if not np.isnan(several).any():
                yield not_behind(f"`{trace}`: pods with several GPUs placed", several)
            as_deployed = results(trace, places_all=False)[0]
            yield beside_baselines(f"`{trace}`: at 100%, GPU-less pods placed by kube-scheduler", as_deployed)


def _run(traces: Path, trace: str, chooser: str, seed: int, places_all: bool) -> tuple[float, ...]:
    workload = read_trace(traces, trace)
    percent = 100 / workload.gpu_count
    # No later arrival has a load that rounds to 100%.
    steps = replay(workload.at_load(1.005, seed), CHOOSERS[chooser](workload), chooser_places_all=places_all)
    at_loads = (
        fmean(step.allocated * percent for step in steps if round(step.offered * percent) == load)
        for load in (100, 90)
    )
    several = [100 * step.placed for step in steps if step.job.whole_gpus > 1]
    return *at_loads, fmean(several) if several else np.nan
