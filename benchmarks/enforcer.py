"""The enforcer's cost to a node: the delay of container events, its memory and its idle CPU.

`python -m benchmarks.enforcer` needs the lab's node level, and takes about three minutes. The kubelet,
containerd and the containers are real. The driver is the stand-in, so the time of a real NVML call is not in
these figures, and the time of the stand-in's is.

The enforcer runs with its default settings. Its node has 8 GPUs and is filled with 200 slices that hold
memory. Then the enforcer is left alone, for its CPU. Then short-lived containers, with and without slices,
come and go beside the 200, and a relay on the NRI socket times each of their events. The events
of the 200 are printed too, as `resident`, but not judged: eight pods start them at once, which mostly times
the queue at the stand-in driver.
"""

import contextlib
import math
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks import nri_relay
from benchmarks.cluster import PODS, peak_mib
from benchmarks.figure import Figure
from gpuslice.lab.api import Json
from gpuslice.lab.cluster import Lab
from gpuslice.lab.node import configuration
from gpuslice.lab.node.images import WORKLOAD_IMAGE
from gpuslice.lab.node.real import RealNode
from gpuslice.lab.waiting import wait_for

GPUS, SLICES, CONTAINERS_PER_POD = 8, 200, 25
PASSING_CONTAINERS = 150  # of each kind; each is created, started, stopped and removed
IDLE_SECONDS = 30
RELAY_SOCKET = "/run/timed-nri.sock"


class Event(NamedTuple):
    kind: str  # of pod
    method: str
    ms: float
    queued_ms: float  # the part of that in which the enforcer's main thread waited for a core


class Run(NamedTuple):
    events: list[Event]
    peak_mib: float
    idle_percent: float


def measure() -> list[Figure]:
    return _judge(_run())


def main() -> None:
    run = _run()
    print("pods      event            count  median ms  p99 ms  p99 ms less the wait for a core")
    for kind, method in dict.fromkeys((event.kind, event.method) for event in run.events):
        events = [event for event in run.events if (event.kind, event.method) == (kind, method)]
        median, p99 = (_percentile([event.ms for event in events], percent) for percent in (50, 99))
        own = _percentile([event.ms - event.queued_ms for event in events], 99)
        print(f"{kind:10}{method:16}{len(events):6}{median:11.2f}{p99:8.2f}{own:8.2f}")
    print(*_judge(run), sep="\n")


def _judge(run: Run) -> list[Figure]:
    rows = []
    for kind, name, target_ms in (("sliced", "sliced container", 10), ("plain", "container not ours", 2)):
        events = [event for event in run.events if event.kind == kind]
        p99 = _percentile([event.ms for event in events], 99)
        own = _percentile([event.ms - event.queued_ms for event in events], 99)
        result = f"{p99:.1f} ms over {len(events)} events; {own:.1f} ms less the wait for a core"
        rows.append(
            Figure(
                f"Enforcer's delay to an event, p99, {name}",
                result,
                "",
                f"≤ {target_ms} ms",
                p99 <= target_ms,
            )
        )
    load, peak, idle = f"{GPUS} GPUs and {SLICES} slices", run.peak_mib, run.idle_percent
    return [
        *rows,
        Figure(f"Enforcer's peak memory, {load}", f"{peak:.0f} MiB", "", "≤ 130 MiB", peak <= 130),
        Figure(f"Enforcer's idle CPU, {load}", f"{idle:.1f}% of a core", "", "≤ 2%", idle <= 2),
    ]


def _run() -> Run:
    with Lab(controllers=False) as lab:
        node = lab.start_real_node([81920] * GPUS)
        lab.install_crd()
        _never_queue(node.driver_daemon.pid)  # a real driver runs in its caller's thread
        timings = _start_relay(node)
        pid = node.start_enforcer(["--nri-socket", RELAY_SOCKET]).pid

        for number in range(SLICES // CONTAINERS_PER_POD):
            lab.api.create(PODS, _pod(node, f"resident-{number}", ["gpu", "alloc", "--hold", "512"]))
        for number in range(SLICES // CONTAINERS_PER_POD):
            _wait_for_phase(lab, f"resident-{number}", "Running")
        wait_for(lambda: len(node.driver.allocations()) == SLICES, "the slices to hold memory")

        before = _cpu_seconds(pid)
        time.sleep(IDLE_SECONDS)
        idle_percent = 100 * (_cpu_seconds(pid) - before) / IDLE_SECONDS

        for number in range(PASSING_CONTAINERS // CONTAINERS_PER_POD):
            for name in (f"sliced-{number}", f"plain-{number}"):
                lab.api.create(PODS, _pod(node, name, ["true"], sliced=name.startswith("sliced")))
                _wait_for_phase(lab, name, "Succeeded")
                lab.api.delete(f"{PODS}/{name}")
        lab.check()
        return Run(_read_events(timings), peak_mib(pid), idle_percent)


def _start_relay(node: RealNode) -> Path:
    timings = node.dir / "timings"
    command = [sys.executable, nri_relay.__file__, RELAY_SOCKET, configuration.NRI_SOCKET]
    ready = node.namespaces.path(RELAY_SOCKET).exists
    _never_queue(node.namespaces.process("nri-relay", [*command, timings], ready=ready).start().pid)
    return timings


def _never_queue(pid: int) -> None:
    """For the instruments, whose waits for a core are not the enforcer's."""
    with contextlib.suppress(PermissionError):
        os.sched_setscheduler(pid, os.SCHED_FIFO, os.sched_param(1))


def _pod(node: RealNode, name: str, command: Sequence[str], *, sliced: bool = True) -> Json:
    """Bound already, with its containers spread over the GPUs."""
    uuids, containers = node.driver.uuids, [f"c{number}" for number in range(CONTAINERS_PER_POD)]
    annotations = {
        f"nvidia.com/container.{container}.{key}": value
        for number, container in enumerate(containers if sliced else ())
        for key, value in {
            "gpu-memory.request": "1Gi",
            "gpu-memory.limit": "1Gi",
            "gpu-compute.mode": "time-slicing",
            "gpus.devices": uuids[number % GPUS],
        }.items()
    }
    return {
        "metadata": {"name": name, "annotations": annotations},
        "spec": {
            "nodeName": node.name,
            "restartPolicy": "Never",
            "containers": [
                {"name": each, "image": WORKLOAD_IMAGE, "command": command} for each in containers
            ],
        },
    }


def _wait_for_phase(lab: Lab, name: str, phase: str) -> None:
    """By a watch, because polling would take CPU from what is being measured."""
    lab.kubectl("wait", f"pod/{name}", f"--for=jsonpath={{.status.phase}}={phase}", "--timeout=180s")


def _read_events(timings: Path) -> list[Event]:
    return [
        Event(pod.partition("-")[0], method, 1000 * float(seconds), 1000 * float(queued))
        for pod, method, seconds, queued in map(str.split, timings.read_text().splitlines())
    ]


def _percentile(values: Sequence[float], percent: int) -> float:
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1]


def _cpu_seconds(pid: int) -> float:
    """User and system time, with that of the commands that it ran."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")


if __name__ == "__main__":
    main()
