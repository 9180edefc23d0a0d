"""How long the first slice on a newly borrowed GPU takes to run, on the lab's real node."""

import time
from collections.abc import Iterator
from statistics import median

from benchmarks.cluster import PODS, pod
from benchmarks.figure import Figure
from gpuslice.core.request import keys
from gpuslice.lab.cluster import Lab
from gpuslice.lab.node.images import WORKLOAD_IMAGE
from gpuslice.lab.waiting import wait_for

_GPUS = 6


def measure() -> Iterator[Figure]:
    with Lab(controllers=False, watch_cache=True) as lab:
        node = lab.start_real_node([16384] * _GPUS, dedicated=False)
        node.start_device_plugin()
        node.start_enforcer()
        lab.start_scheduler(lab.start_extender(webhook=True))
        # The first of each pair needs a new GPU, and the second fits beside it.
        pairs = [[_time_to_run(lab, f"{kind}-{gpu}") for kind in ("first", "second")] for gpu in range(_GPUS)]
    first, second = zip(*pairs, strict=True)
    yield Figure(
        "First slice on a newly borrowed GPU runs after",
        f"median {median(first):.1f} s, longest {max(first):.1f} s",
        f"on a GPU already borrowed {median(second):.1f} s",
        "≤ 10 s",
        max(first) <= 10,
    )


def _time_to_run(lab: Lab, name: str) -> float:
    body = pod(name, {keys.PORTION: "0.5"}, cpu="1m", memory="16Mi")
    body["spec"]["containers"][0]["image"] = WORKLOAD_IMAGE
    started = time.perf_counter()
    lab.api.create(PODS, body)
    wait_for(lambda: lab.api.get(f"{PODS}/{name}")["status"]["phase"] == "Running", f"{name} to run", 60)
    return time.perf_counter() - started
