"""The planner against a search of every arrangement, which shares no code with it."""

import itertools
import random
from collections import Counter
from typing import NamedTuple

import pytest

from gpuslice.advice.defrag import Goal
from gpuslice.core.request import keys
from tests.builders import GI
from tests.unit.advice.moving import Replicas, destinations
from tests.unit.extender.rig import gi

pytestmark = pytest.mark.long

FLEETS = 160


class Tenant(NamedTuple):
    name: str
    gib: int
    gpu: str
    is_movable: bool
    only_on: str | None  # a node


def node_of(gpu):
    return gpu[0]


def random_fleet(draw, fill):
    nodes = {name: [draw.choice((16, 16, 24))] * draw.randint(1, 2) for name in "abc"[: draw.randint(2, 3)]}
    sizes = {f"{name}-{at}": gib for name, gpus in nodes.items() for at, gib in enumerate(gpus)}
    free, tenants = dict(sizes), []
    for gpu in draw.sample(list(sizes) * 3, k=len(sizes) * 3):
        if len(tenants) < 9 and (gib := draw.randint(2, 10)) <= free[gpu] - sizes[gpu] * (1 - fill):
            only_on = node_of(gpu) if draw.random() < 0.1 else None
            tenants.append(Tenant(f"p{len(tenants)}", gib, gpu, draw.random() < 0.9, only_on))
            free[gpu] -= gib
    scene = Replicas()
    for name, gpus in nodes.items():
        scene.add_node(name, [gib * GI for gib in gpus], labels={"name": name})
    for each in tenants:
        selector = {"name": each.only_on} if each.only_on else {}
        start = scene.serve if each.is_movable else scene.run
        start(each.name, each.gib, each.gpu, nodeSelector=selector)
    return scene, sizes, tenants


def free_after(sizes, tenants, moves):
    """None if the moves break a rule."""
    free = dict(sizes)
    for each in tenants:
        gpu = moves.get(each.name, each.gpu)
        if gpu != each.gpu and not (each.is_movable and each.only_on in (None, node_of(gpu))):
            return None
        free[gpu] -= each.gib
    return free if min(free.values()) >= 0 else None


def fewest(sizes, tenants, is_solved, most=4):
    """None if it takes more than `most`."""
    for count in range(most + 1):
        for some in itertools.combinations([each for each in tenants if each.is_movable], count):
            for gpus in itertools.product(*([gpu for gpu in sizes if gpu != each.gpu] for each in some)):
                moves = {each.name: gpu for each, gpu in zip(some, gpus, strict=True)}
                if (free := free_after(sizes, tenants, moves)) and is_solved(free, moves):
                    return count
    return None


@pytest.mark.parametrize("gpu_count", [1, 2])
async def test_a_waiting_pod_gets_as_few_moves_as_brute_force_finds(gpu_count):
    seen = Counter()
    for seed in range(FLEETS // gpu_count):
        scene, sizes, tenants = random_fleet(draw := random.Random(seed), fill=0.9)
        gib = max(free_after(sizes, tenants, {}).values()) + draw.randint(1, 7) - 6 * (gpu_count - 1)
        if await scene.submit("big", gi(gib := max(gib, 1)) | {keys.GPU_COUNT: str(gpu_count)}):
            continue

        def fits(free, _, gib=gib):
            return gpu_count in Counter(node_of(gpu) for gpu in free if free[gpu] >= gib).values() or (
                gpu_count == 1 and max(free.values()) >= gib
            )

        moves, least = scene.moves(Goal.PODS), fewest(sizes, tenants, fits)
        assert len(moves) == least if least else len(moves) not in range(1, 5), seed
        assert not moves or fits(free_after(sizes, tenants, moves), moves), seed
        seen[least] += 1
    assert all(seen[count] >= 3 for count in (None, 1, 2, 3)), seen


@pytest.mark.parametrize("goal", [Goal.GPUS, Goal.NODES])
def test_the_first_gpu_or_node_is_emptied_with_as_few_moves_as_brute_force_finds(goal):
    seen, part = Counter(), node_of if goal is Goal.NODES else str
    for seed in range(FLEETS // 2):
        scene, sizes, tenants = random_fleet(random.Random(seed), fill=0.75)
        before = {part(each.gpu) for each in tenants}

        def empties(_, moves, tenants=tenants, before=before):
            """Only the pods of the one that is emptied move, and only to where there are slices."""
            sources = {part(each.gpu) for each in tenants if each.name in moves}
            after = {part(moves.get(each.name, each.gpu)) for each in tenants}
            return len(sources) == 1 and after == before - sources

        plan, least = scene.planner().defrag(goal), fewest(sizes, tenants, empties, most=3)
        first = len(plan.steps[0].moves) if plan.steps else 0
        assert first == least if least else first not in range(1, 4), seed
        assert (free := free_after(sizes, tenants, destinations(plan))), seed
        emptied = [uuid[4:] for step in plan.steps for _, uuid in step.emptied]
        assert all(free[gpu] == sizes[gpu] for gpu in emptied), seed
        seen[least] += 1
    assert all(seen[count] >= 3 for count in (None, 1, 2)), seen


async def test_the_extender_carries_out_any_plan_and_every_pod_ends_up_where_it_said():
    longest = 0
    for seed in range(FLEETS // 2):
        scene, _, _ = random_fleet(draw := random.Random(seed), fill=0.8)
        for name in ("big", "bigger"):
            await scene.submit(name, gi(draw.randint(8, 16)))
        plan = scene.planner().defrag()
        waiting = {each.pod: each.to.uuids[0][4:] for step in plan.report.steps for each in step.lets_run}
        wanted = {f"{name}-again": gpu for name, gpu in destinations(plan).items()} | waiting
        await scene.order(plan)
        await scene.round()
        assert sorted(scene.evicted) == sorted(destinations(plan)), seed
        for name in scene.evicted:
            scene.replace(name)
        scene.end(*scene.evicted)
        assert await scene.play_out(*draw.sample(list(wanted), len(wanted))), seed
        assert {name: scene.gpu_of(name) for name in wanted} == wanted, seed
        longest = max(longest, len(plan.steps))
    assert longest > 1
