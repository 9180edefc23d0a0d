import random

import pytest
from msgspec import structs

from gpuslice.core.placement.expected_waste import WINDOW, expected_waste
from gpuslice.core.placement.scorer import Demand
from gpuslice.core.placement.table import LEVELS
from gpuslice.core.state.claim import Resources
from gpuslice_extender.state import SchedulerState
from gpuslice_extender.verbs.filter import filter_nodes
from tests.builders import GI, assigned, find, node, pod, portion, record, request, sized
from tests.unit.core.placement.fleets import placer_of, used

SOME_CPU = Resources(4000, 4 * GI)


def place(placer, annotations, resources=SOME_CPU):
    best = find(placer, placer.ledger.node_names(), request(annotations)).best(resources)
    return best.assignment[0].gpus[0]


def taught(placer, annotations, models=None):
    placer.catch_up(0)
    for _ in range(64):
        placer.observe(request(annotations), SOME_CPU, models)
    return placer


def test_a_gap_that_the_usual_size_fills_is_worth_more_than_a_smaller_one():
    waste = expected_waste([400] * 10)
    assert waste[[0, 390, 400, 450, 800, 1000]] == pytest.approx([0, 0.39, 0, 0.05, 0, 0], abs=1e-6)


@pytest.mark.parametrize(("usual", "gpu"), [("0.5", "GPU-n-1"), ("0.35", "GPU-n-0")])
def test_a_pod_goes_where_it_leaves_a_gap_that_the_mix_will_fill(usual, gpu):
    placer = placer_of([node(gpus=[10_000] * 40)], [used(0, 4000), used(1, 3000)])
    assert place(taught(placer, portion(usual)), portion(0.2)) == gpu


def test_a_pod_that_can_run_anywhere_leaves_the_scarce_model_alone():
    nodes = [node(name, [{"model": name}] * 4) for name in ("scarce", "common")]
    assert place(placer_of(nodes), portion(0.5)).startswith("GPU-scarce")  # a tie
    placer = taught(placer_of(nodes), portion(0.5), frozenset(["scarce"]))
    assert place(placer, portion(0.5)).startswith("GPU-common")


def test_a_portion_leaves_the_large_gpu_to_sizes_that_need_it():
    placer = placer_of([node("large", [80 * GI] * 2), node("small", [16 * GI] * 2)])
    assert place(taught(placer, sized(app="40Gi")), portion(0.5)).startswith("GPU-small")


def test_a_gap_on_a_scarce_gpu_that_no_large_pod_could_use_is_not_spared():
    nodes = [
        node("large", [{"model": "L", "totalMiB": 80 * GI, "usableMiB": 80 * GI}] * 2),
        node("small", [24 * GI] * 8),
    ]
    placer = taught(
        taught(placer_of(nodes, [used(0, 70 * GI, name="large")]), sized(app="70Gi")), sized(app="8Gi")
    )
    assert place(placer, sized(app="8Gi")) == "GPU-large-0"


def test_a_pod_hungry_for_cpu_does_not_strand_a_nodes_gpus():
    placer = taught(placer_of([node("many", [16 * GI] * 8), node("few", [16 * GI])]), portion(0.5))
    assert place(placer, portion(0.5), Resources(60_000, GI)) == "GPU-few-0"


def test_the_last_node_with_the_cpu_for_a_large_pod_is_kept_for_one():
    rich = structs.replace(node("rich", [16 * GI] * 8), free=Resources(128_000, 256 * GI))
    placer = taught(placer_of([rich, node("usual", [16 * GI] * 8)]), portion(0.5))
    hungry = Resources(30_000, GI)
    assert place(placer, portion(0.5), hungry).startswith("GPU-rich")
    for _ in range(64):
        placer.observe(request({"gpuslice.dev/whole-gpus": "8"}), Resources(100_000, GI), None)
    assert place(placer, portion(0.5), hungry).startswith("GPU-usual")


def test_the_roomiest_node_is_kept_for_a_larger_pod_than_any_so_far():
    rich = structs.replace(node("rich", [16 * GI] * 8), free=Resources(128_000, 256 * GI))
    placer = taught(placer_of([rich, *(node(f"usual{n}", [16 * GI] * 8) for n in range(100))]), portion(0.5))
    hungry = Resources(30_000, GI)
    assert place(placer, portion(0.5), hungry).startswith("GPU-rich")
    for _ in range(64):
        placer.observe(request({"gpuslice.dev/whole-gpus": "2"}), Resources(16_000, GI), None)
    assert place(placer, portion(0.5), hungry).startswith("GPU-usual")


def test_the_first_pods_do_not_use_up_a_model_that_nobody_has_asked_for_yet():
    placer = placer_of(
        [node("a", [{"model": "A"}] * 2), node("b", [{"model": "B"}] * 4)], [used(0, 16 * GI, name="a")]
    )
    placer.catch_up(0)
    placer.observe(request(portion(0.9)), SOME_CPU, None)
    assert place(placer, portion(0.9)).startswith("GPU-b")


def test_a_small_size_goes_where_it_keeps_no_larger_pod_out():
    nodes = [
        node(f"g{gib}", [{"model": str(gib), "totalMiB": gib * GI, "usableMiB": gib * GI}] * 4)
        for gib in (22, 45, 80)
    ]
    placer = placer_of(nodes)
    placer.catch_up(0)
    for gib in [4, 8, 16, 20, 40, 70] * 8:
        placer.observe(request(sized(app=f"{gib}Gi")), SOME_CPU, None)
    # 70Gi still fits beside it. On the smallest GPU it would take the place of 16Gi or 20Gi.
    assert place(placer, sized(app="8Gi")).startswith("GPU-g80")
    assert place(placer, sized(app="20Gi")).startswith("GPU-g22")


def test_small_sizes_share_a_gpu_while_every_gpu_is_large_enough_for_every_pod():
    placer = placer_of([node(gpus=[16 * GI] * 2)], [used(0, 10 * GI)])
    placer.catch_up(0)
    for gib in (4, 6):
        placer.observe(request(sized(app=f"{gib}Gi")), SOME_CPU, None)
    assert place(placer, sized(app="4Gi")) == "GPU-n-0"


def test_a_small_size_in_mib_fills_a_gap_only_in_part():
    waste = expected_waste([100] * 10 + [800] * 10 + [LEVELS + 1] * 20, large_first=1)
    assert waste[[50, 100, 800, 1000]] == pytest.approx([0.05, 0.075, 0.4, 0.55], abs=0.01)


@pytest.fixture
def cluster():
    cluster = SchedulerState(clock=lambda: 0)
    cluster.ledger.set_node("n", node())
    cluster.ledger.set_lease("n", 100)
    cluster.learnt = []
    cluster.placer.scorer.learn = cluster.learnt.append
    return cluster


def test_a_pod_is_learnt_once_however_often_it_is_tried(cluster):
    body = pod("p", portion(0.25), nodeSelector={"model": "T"})
    for _ in range(3):
        filter_nodes(cluster, record(body), ["n"])
    body["metadata"]["annotations"] |= assigned("app", "4Gi", "GPU-n-0")
    body["spec"]["nodeName"] = "n"
    cluster.put_pod(record(body))
    filter_nodes(cluster, record(pod("never-fits", sized(app="1Pi"))), ["n"])
    assert cluster.learnt == [Demand(Resources(), 1, 0.25, 0, "time-slicing", frozenset("T"))]


def test_after_a_restart_the_newest_running_pods_are_learnt(cluster):
    for number in random.Random(0).sample(range(1, WINDOW + 101), WINDOW + 100):
        body = pod(f"p{number}", assigned("app", f"{number}Mi", "GPU-n-0"), nodeName="n")
        body["metadata"]["creationTimestamp"] = f"{number:04}-01-01T00:00:00Z"
        cluster.put_pod(record(body))
    filter_nodes(cluster, record(pod("new", portion(0.5))), ["n"])
    assert [demand.mib for demand in cluster.learnt] == [*range(101, WINDOW + 101), 0]
