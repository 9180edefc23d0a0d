"""How long placement stops when the leader's pod goes, on a real control plane with two kube-schedulers."""

import itertools
import random
import signal
import time
from collections.abc import Iterator
from statistics import median

from benchmarks.cluster import GPU_MIB, PODS, pod
from benchmarks.figure import Figure
from gpuslice.core.request import keys
from gpuslice.lab.cluster import Lab
from gpuslice.lab.install import replicas
from gpuslice.lab.install.replicas import SCHEDULER_LEASE, SELF_MANAGED, Deployment, Replica
from gpuslice.lab.waiting import wait_for

_RUNS = 4
_ENDINGS = {"killed": (signal.SIGKILL, 20), "stopped": (signal.SIGTERM, 5)}  # with the target, in seconds


def measure() -> Iterator[Figure]:
    with Lab(controllers=False, watch_cache=True) as lab, replicas.deployment(lab) as deployment:
        lab.add_node("n", [GPU_MIB] * 8, cpu="1000", memory="2Ti")
        leader = _start_pod(deployment)
        _place(lab)
        for (ending, (number, target)), together in itertools.product(_ENDINGS.items(), (True, False)):
            seconds = []
            for _ in range(_RUNS):
                standby = _start_pod(deployment)
                if not together:
                    _pass_on_the_schedulers_lease(lab, leader)
                seconds.append(_time_takeover(lab, deployment, leader, number))
                leader = standby
            holder = "its own" if together else "the standby's"
            yield Figure(
                f"Placement resumes after the leader is {ending}, with {holder} kube-scheduler active",
                f"median {median(seconds):.1f} s ({min(seconds):.1f} to {max(seconds):.1f}, {_RUNS} runs)",
                target=f"≤ {target} s",
                met=max(seconds) <= target,
            )


def _start_pod(deployment: Deployment) -> Replica:
    (replica,) = deployment.start(None, args=[*SELF_MANAGED, "--drain-seconds=10"])
    replica.start_scheduler()
    return replica


def _pass_on_the_schedulers_lease(lab: Lab, leader: Replica) -> None:
    def holder() -> str:
        return str(lab.api.get(SCHEDULER_LEASE)["spec"]["holderIdentity"])

    assert leader.scheduler
    former = holder()
    leader.scheduler.stop()
    wait_for(lambda: holder() not in ("", former), "the standby's kube-scheduler to take its lease")
    leader.scheduler.start()


def _time_takeover(lab: Lab, deployment: Deployment, leader: Replica, number: signal.Signals) -> float:
    """From the signal until a pod is bound that neither of the old leader's containers can have placed."""
    _place(lab)
    assert leader.leads()
    time.sleep(random.random())  # anywhere between two renewals
    deployment.service.endpoints.remove(leader)
    deployment.service.hang_up()
    started = time.perf_counter()
    leader.signal_pod(number)
    wait_for(lambda: not (leader.is_ready() or (leader.scheduler and leader.scheduler.running)), "the signal")
    _place(lab)
    seconds = time.perf_counter() - started
    leader.kill()
    return seconds


def _place(lab: Lab) -> None:
    name = lab.workspace.unique("probe")
    lab.api.create(PODS, pod(name, {keys.MIB: "1024"}))
    wait_for(lambda: lab.api.get(f"{PODS}/{name}")["spec"].get("nodeName"), f"{name} to be bound", 60)
