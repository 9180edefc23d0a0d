"""The longest that a pod which is hard to pack keeps the extender's event loop to itself."""

import asyncio
import contextlib
import gc
import random
from collections.abc import Iterator, Sequence

from benchmarks.cluster import GPU_MIB, as_stored, assignment, cpu_of_each_turn, pod, reported_node
from benchmarks.figure import Figure
from gpuslice.core.planning.aging import AgingPlanner
from gpuslice.core.planning.borrowing import BorrowingPlanner
from gpuslice.core.planning.eviction_rules import EvictionRules
from gpuslice.core.planning.plan import finish
from gpuslice.core.planning.preemption import PreemptionPlanner
from gpuslice.core.planning.scale_up import ScaleUpPlanner
from gpuslice.core.policy.spec import Policy
from gpuslice.core.request import keys
from gpuslice.kube.records import Pod
from gpuslice_extender.state import SchedulerState
from gpuslice_extender.turns import in_turns
from gpuslice_extender.verbs.bind_attempts import Attempts, CannotBind
from gpuslice_extender.verbs.filter import filter_nodes

_NODES, _GPUS, _MOST_MS = 200, 8, 50
# The MiB of each container, and the GPUs for each.
_PODS = [
    ([8000 + 13 * at for at in range(16)], 1),
    ([27_500 + 13 * at for at in range(17)], 1),
    ([13_000 + 97 * at for at in range(16)], 3),
    ([20_000, 19_000, 12_000, 11_000, 10_000, 9000, 8000, 7000], 2),
    ([1000 + at for at in range(48)], 4),
]


def measure() -> Iterator[Figure]:
    turns = sorted(asyncio.run(_turns()))
    yield Figure(
        f"A turn of the extender's loop, with pods of up to 48 containers on {_NODES} full nodes",
        f"longest {turns[-1] * 1000:.0f} ms of CPU",
        f"{sum(turns):.1f} s in {len(turns):,} turns",
        f"≤ {_MOST_MS} ms",
        turns[-1] * 1000 <= _MOST_MS,
    )


async def _turns() -> list[float]:
    turns = []
    for tenants in (2, 10):
        cluster = _fleet(tenants)
        finish(cluster.warmup.observe(cluster.placer))
        gc.freeze()  # as the extender does once it is ready
        for sizes, gpus in _PODS:
            turns += await cpu_of_each_turn(asyncio.create_task(_serve(cluster, _awkward(sizes, gpus))))
    return turns


async def _serve(cluster: SchedulerState, asking: Pod) -> None:
    """Each verb and planner in turn."""
    placer, queue, names = cluster.placer, cluster.queue, cluster.ledger.node_names()
    cluster.put_pod(asking)
    filter_nodes(cluster, asking, names)
    scale_up = ScaleUpPlanner(queue, {}, ())
    borrowing = BorrowingPlanner(queue, {}, ())
    for waiting in queue:
        queue.recheck(waiting)
    for steps in (
        cluster.turns.finish_round(0),
        AgingPlanner().plan(placer, queue, cluster.clock() + 3600),
        borrowing.plan(placer, 0),
        *(scale_up.plan(placer, now, 64, ()) for now in (0, 10)),
        PreemptionPlanner(borrowing).plan(placer, queue, EvictionRules(0)),
    ):
        await asyncio.sleep(0)
        await in_turns(steps, rests=False)
    await asyncio.sleep(0)
    with contextlib.suppress(CannotBind):
        Attempts(cluster).begin(next(iter(queue)), names[0])
    cluster.drop_pod(asking.key)


def _awkward(sizes: Sequence[int], gpus: int) -> Pod:
    asks = {keys.CONTAINER_REQUEST.format(f"c{at}"): f"{mib}Mi" for at, mib in enumerate(sizes)}
    body = pod("awkward", asks | {keys.GPU_COUNT: str(gpus)}, priority=9)
    body["spec"]["containers"] = [{"name": f"c{at}"} for at in range(len(sizes))]
    return as_stored(body | {"status": {"conditions": [{"reason": "Unschedulable"}]}})


def _fleet(tenants: int) -> SchedulerState:
    """No two GPUs have the same free memory, so no choice mirrors another. One node in ten lends its GPUs."""
    cluster, rng = SchedulerState(lambda: 0), random.Random(0)
    pools = [{"name": f"p{n}", "nodeSelector": {"pool": f"p{n}"}, "placement": "spread"} for n in range(2)]
    cluster.policy.current = Policy.model_validate({"scaleUp": {"enabled": True}, "pools": pools})
    for number in range(_NODES):
        name, lends = f"n{number}", number % 10 == 0
        labels = {"pool": f"p{number % 3}", keys.DEDICATED: str(not lends).lower()}
        gpus, kubelet, slices = (_GPUS // 4, "free", 0) if lends else (_GPUS, "absent", _GPUS * tenants)
        cluster.put_node(reported_node(name, labels, gpus, kubelet))
        cluster.ledger.set_lease(name, 100)
        for slot in range(slices):
            mib = int(GPU_MIB * rng.uniform(0.55 + tenants / 25, 1)) // tenants
            body = pod(f"{name}-{slot}", assignment(name, slot % _GPUS, mib), cpu="10m", nodeName=name)
            cluster.put_pod(as_stored(body))
    cluster.catch_up()
    return cluster
