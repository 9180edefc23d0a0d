"""The CPU time of a filter call at 5,000 nodes, from body to reply, in one process and virtual time."""

import gc
import itertools
import random
import time
from collections.abc import Callable, Iterator, Sequence
from statistics import median

from benchmarks.cluster import (
    GPU_MIB,
    SIZES_MIB,
    TEAMS,
    as_stored,
    assignment,
    filter_bodies,
    pod,
    reported_node,
)
from benchmarks.figure import Figure
from gpuslice.core.planning.aging import AgingPlanner
from gpuslice.core.planning.plan import finish
from gpuslice.core.policy.spec import Policy
from gpuslice.core.request import keys
from gpuslice.core.state.claim import Hold
from gpuslice.kube.records import Pod
from gpuslice.lab.api import Json
from gpuslice_extender.http import protocol
from gpuslice_extender.state import SchedulerState
from gpuslice_extender.verbs.filter import filter_nodes

_NODES, _GPUS, _SLICED = 5000, 8, 13
_CALLS, _CALLS_PER_SECOND = 2000, 80
_FEW_POOLS, _MANY_POOLS = 6, 64
_MOST_MS, _MOST_TIMES = 1.5, 2
_SETTINGS: Sequence[Json] = (
    {"sharingMode": "advisory"},
    {"placement": "spread"},
    {"smSharingAcrossNamespaces": True},
    {"defaultComputeMode": "sm-sharing"},
    {"denyGpus": ["T4"]},
    {},
)


def measure() -> Iterator[Figure]:
    (few, floor), (many, _) = (_medians(pools) for pools in (_FEW_POOLS, _MANY_POOLS))
    yield Figure(
        f"filter's CPU time at {_NODES:,} nodes",
        f"median {few:.2f} ms",
        f"only to read the call and answer: {floor:.2f} ms",
        f"≤ {_MOST_MS} ms",
        few <= _MOST_MS,
    )
    yield Figure(
        f"The same with {_MANY_POOLS} pools",
        f"median {many:.2f} ms: {many / few:.1f} times",
        f"{_FEW_POOLS} pools",
        f"≤ {_MOST_TIMES} times",
        many <= _MOST_TIMES * few,
    )


def _medians(pools: int) -> tuple[float, float]:
    """In milliseconds: ours, and that of an answer with no thought behind it."""
    names, rng, now = [f"node-{number:04}" for number in range(_NODES)], random.Random(0), 0.0
    cluster, aging = _fleet(names, pools, lambda: now), AgingPlanner()
    ours, floor = [], []
    for number, (body, _) in enumerate(filter_bodies(names, _GPUS, _CALLS)):
        now += 1 / _CALLS_PER_SECOND
        cluster.drop_pod(f"churn-{number - 1}")
        cluster.put_pod(_running(f"churn-{number}", rng.choice(names), _GPUS - 1, 4096))
        cluster.catch_up()
        if number % _CALLS_PER_SECOND == 0:
            cluster.change_holds(finish(aging.plan(cluster.placer, cluster.queue, now + 3600)))
        floor.append(_cpu_ms(body, lambda _pod, offered: (offered[:1], {})))
        ours.append(_cpu_ms(body, lambda asking, offered: filter_nodes(cluster, asking, offered)))
    if not any(claim.hold is Hold.AGED for claim in cluster.ledger.promised.values()):
        raise RuntimeError("no GPU was held, so the holds were not measured")
    return median(ours), median(floor)


def _cpu_ms(body: bytes, verb: Callable[[Pod, Sequence[str]], tuple[Sequence[str], dict[str, str]]]) -> float:
    started = time.thread_time()
    call = protocol.decode(body, protocol.FilterCall)
    protocol.respond(call.reply(call.names(), *verb(call.pod, call.names())))
    del call
    return (time.thread_time() - started) * 1000


def _fleet(names: Sequence[str], pools: int, clock: Callable[[], float]) -> SchedulerState:
    """No two pools have the same settings."""
    cluster, rng = SchedulerState(clock), random.Random(0)
    specs = [
        {"name": f"p{n}", "nodeSelector": {"pool": f"p{n}"}, "maxLimitPercent": 200 + n, **settings}
        for n, settings in zip(range(pools), itertools.cycle(_SETTINGS))
    ]
    cluster.policy.current = Policy.model_validate({"pools": specs, "teams": TEAMS})
    for number, name in enumerate(names):
        labels = {"pool": f"p{number % pools}", keys.DEDICATED: "true"}
        cluster.put_node(reported_node(name, labels, _GPUS, mib=rng.choice(SIZES_MIB)))
        cluster.ledger.set_lease(name, 3600)
        for slot in range(_SLICED):
            mib = rng.randrange(10_000, GPU_MIB // 2, 1000)
            cluster.put_pod(_running(f"{name}-{slot}", name, slot // 2, mib))
    cluster.catch_up()
    finish(cluster.warmup.observe(cluster.placer))
    gc.freeze()  # as the extender does once it is ready
    return cluster


def _running(name: str, node: str, index: int, mib: int) -> Pod:
    return as_stored(pod(name, assignment(node, index, mib), nodeName=node), namespace="default")
