"""The time from an author's annotation until the driver has the new limit.

It needs the lab's node level. The API server, extender, enforcer, kubelet and containerd are real. The driver
is the stand-in, so the time of a real NVML call is not in the figure. The services have default settings.
"""

import random
import statistics
import time
from collections.abc import Iterator

from benchmarks.cluster import PODS
from benchmarks.figure import Figure
from gpuslice.core.request import keys
from gpuslice.lab.cluster import Lab
from gpuslice.lab.node.images import WORKLOAD_IMAGE
from gpuslice.lab.waiting import wait_for

RESIZES = 40
_POD = {
    "metadata": {"name": "resized", "annotations": {keys.MIB: "2048"}},
    "spec": {
        "containers": [{"name": "app", "image": WORKLOAD_IMAGE, "command": ["gpu", "alloc", "--hold", "512"]}]
    },
}


def measure() -> Iterator[Figure]:
    with Lab(controllers=False, watch_cache=True) as lab:
        node = lab.start_real_node([81920])
        lab.install_crd()
        node.start_enforcer()
        lab.start_scheduler(lab.start_extender())
        lab.api.create(PODS, _POD)
        wait_for(node.driver.allocations, "the pod to hold memory", 60)
        cgroup, rng = node.cgroup_of("resized", "app"), random.Random(0)

        def seconds_to_have(gib: int) -> float:
            time.sleep(rng.uniform(0.2, 0.5))  # so that it is out of step with the services' rounds
            began = time.monotonic()
            lab.api.patch(f"{PODS}/resized", {"metadata": {"annotations": {keys.RESIZE: f"{gib}Gi"}}})
            while not any((where, hard) == (cgroup, gib << 30) for where, _, _, hard in node.driver.limits()):
                if time.monotonic() > began + 60:
                    raise TimeoutError(f"the resize to {gib}Gi did not come into force")
                time.sleep(0.005)
            return time.monotonic() - began

        seconds = [seconds_to_have(2 if number % 2 else 8) for number in range(RESIZES)]
    yield Figure(
        f"A resize, from its annotation until it is in force, slowest of {RESIZES}",
        f"{max(seconds):.2f} s; median {statistics.median(seconds):.2f} s",
        target="≤ 1 s",
        met=max(seconds) <= 1,
    )
