"""Placing by NVLink."""

import itertools
import random

import pytest
from msgspec import structs

from gpuslice.core.placement.fit import fit
from gpuslice.core.policy.terms import Terms
from gpuslice.core.request import keys
from gpuslice.core.request.assignment import charges_of
from gpuslice.core.request.refusal import Cause, Refusal
from gpuslice.core.request.values import BadAnnotation
from gpuslice.core.state.claim import Claim, Resources, State
from gpuslice.core.state.node import charged
from gpuslice.core.state.wiring import read_wiring
from tests.builders import GI, find, linked, node, portion, request, sized
from tests.unit.core.placement.fleets import placer_of, used

REQUIRED = {keys.NVLINK: "required"}
PAIRS = [(0, 5), (1, 7), (2, 4), (3, 6)]  # no two are neighbours by index
CUBE_MESH = [(0, 1, 2, 3), (4, 5, 6, 7), (0, 4), (1, 5), (2, 6), (3, 7)]


def whole(count):
    return {keys.WHOLE_GPUS: str(count)}


def on_each(share, count):
    return portion(share) | {keys.GPU_COUNT: str(count)}


def wired(sets, count=8, name="n", **fields):
    return node(name, linked(name, count, sets, **fields))


def indices(slices):
    return tuple(sorted(int(uuid.rpartition("-")[2]) for uuid in slices.gpus))


def place(placer, annotations):
    """The node and the GPUs that a pod gets, which it then keeps."""
    found = find(placer, placer.ledger.node_names(), request(annotations)).best(Resources())
    if found is None:
        return None
    uid = f"pod-{len(list(placer.ledger.claims()))}"
    placer.ledger.put(Claim(uid, found.node, State.BOUND, charges_of(found.assignment)))
    return found.node, indices(found.assignment[0])


@pytest.mark.parametrize("option", [{}, REQUIRED], ids=["preferred", "required"])
@pytest.mark.parametrize(
    ("count", "large", "small"),
    [
        (8, whole(2), []),
        (8, on_each(0.75, 2), [0.1, 0.1, 0.05]),  # they share GPUs with the pairs
        (10, whole(2), [0.6, 0.6, 0.3]),  # they need two GPUs, and only one pair is spare
    ],
)
def test_four_pods_get_four_linked_pairs_in_any_order_of_arrival(count, large, small, option):
    pairs = [*PAIRS, (8, 9)][: count // 2]
    for order in set(itertools.permutations([None] * 4 + small)):
        placer = placer_of([wired(pairs, count)])
        got = [place(placer, portion(share) if share else large | option) for share in order]
        assert None not in got, order
        taken = {gpus for _, gpus in got if len(gpus) == 2}
        assert len(taken) == 4, order
        assert taken <= set(pairs), order


def test_a_slice_takes_a_lone_idle_gpu_on_another_node_before_it_breaks_a_pair():
    nodes = [wired([(0, 1), (2, 3)], 4, name) for name in "ab"]
    busy = [used(index, 16 * GI, name=name) for name, index in (("a", 0), ("a", 1), ("b", 0), ("b", 2))]
    assert place(placer_of(nodes, busy), portion(0.5))[0] == "b"


def test_links_do_not_change_how_tightly_single_slices_are_packed():
    rng = random.Random(1)
    plain, joined = (placer_of([wired(sets)]) for sets in ([], PAIRS))
    for share in (rng.choice([0.1, 0.25, 0.4, 0.7]) for _ in range(30)):
        for placer in (plain, joined):
            place(placer, portion(share))
        levels = [sorted(gpu.free_mib for gpu in each.ledger.node("n").gpus) for each in (plain, joined)]
        assert levels[0] == levels[1]


def test_linked_gpus_on_another_node_beat_a_tighter_fit_that_has_no_link():
    nodes = [wired([(0, 1), (2, 3)], 4, name) for name in "ab"]
    halves = [used(index, 8 * GI * (1 + index % 2), name="a") for index in range(4)]
    placer = placer_of(nodes, halves)
    assert place(placer, on_each(0.5, 2)) == ("b", (0, 1))
    place(placer, on_each(0.5, 2))
    place(placer, whole(2))
    assert place(placer, on_each(0.5, 2) | REQUIRED) is None
    assert place(placer, on_each(0.5, 2)) == ("a", (0, 2))


def test_linked_gpus_beat_a_tighter_fit_for_a_size_in_mib_too():
    nodes = [wired([(0, 1), (2, 3)], 4, name) for name in "ab"]
    charges = [used(index, GI * (9, 16)[index % 2], name="a") for index in range(4)]
    placer = placer_of([*nodes, node("small", [8 * GI])], charges)
    placer.catch_up(0)
    for _ in range(64):
        placer.observe(request(sized(app="15Gi")), Resources(), None)
    assert place(placer, sized(app="7Gi") | {keys.GPU_COUNT: "2"}) == ("b", (0, 1))


def test_more_links_win_among_sets_that_are_all_linked():
    gpus = linked("n", 4, [(0, 1, 2, 3)], links=1)
    gpus[1]["nvlinks"]["GPU-n-3"] = gpus[3]["nvlinks"]["GPU-n-1"] = 2
    assert place(placer_of([node("n", gpus)]), whole(2)) == ("n", (1, 3))


def test_three_gpus_among_pairs_are_a_pair_and_one_that_has_lost_its_peer():
    placer = placer_of([wired(PAIRS)], [used(3, 16 * GI)])
    assert place(placer, whole(3)) == ("n", (0, 5, 6))


@pytest.mark.parametrize("option", [{}, REQUIRED], ids=["preferred", "required"])
def test_a_linked_set_is_found_among_too_many_sets_to_try(option):
    islands = [tuple(range(first, 64, 4)) for first in range(4)]
    placer = placer_of([wired(islands, 64)], [used(index, 16 * GI) for index in (0, 1, 2)])
    assert place(placer, whole(16) | option) == ("n", islands[3])


def test_each_container_needs_links_only_among_its_own_gpus():
    asked = request(sized(a="16Gi", b="16Gi") | {keys.GPU_COUNT: "2"} | REQUIRED, ("a", "b"))
    # The first container's best pair, 1 and 2, would leave the second none.
    gpus = linked("n", 4, [(0, 1), (1, 2), (2, 3)], links=1)
    gpus[1]["nvlinks"]["GPU-n-2"] = gpus[2]["nvlinks"]["GPU-n-1"] = 2
    assert sorted(map(indices, fit(node("n", gpus), asked, Terms()))) == [(0, 1), (2, 3)]


@pytest.mark.parametrize("seed", range(40))
def test_the_table_and_packing_agree_with_brute_force_on_who_has_a_linked_set(seed):
    rng, count = random.Random(seed), 2 + seed % 3
    random_pairs = [pair for pair in itertools.combinations(range(8), 2) if rng.random() < 0.5]
    designs = {"a": PAIRS, "b": CUBE_MESH, "c": random_pairs, "d": [range(8)], "e": []}
    busy = {name: rng.sample(range(8), rng.randrange(6)) for name in designs}
    charges = [used(index, GI, name=name) for name in designs for index in busy[name]]
    placer = placer_of([wired(sets, name=name) for name, sets in designs.items()], charges)
    asked = request(whole(count) | REQUIRED)

    def is_linked(name, gpus):
        pairs = itertools.combinations(gpus, 2)
        return all(any(set(pair) <= set(each) for each in designs[name]) for pair in pairs)

    idle = {name: set(range(8)) - set(busy[name]) for name in designs}
    able = [n for n in designs if any(is_linked(n, g) for g in itertools.combinations(idle[n], count))]
    fitting = find(placer, list(designs), asked).fitting()
    assert sorted(placer.table.names(fitting)) == able
    for name in designs:
        outcome = fit(placer.table.node(name), asked, Terms())
        assert isinstance(outcome, Refusal) == (name not in able)
        assert isinstance(outcome, Refusal) or is_linked(name, indices(outcome[0]))


def with_busy(subject, *busy):
    return structs.replace(subject, gpus=charged(subject.gpus, [used(index, GI) for index in busy]))


@pytest.mark.parametrize(
    ("subject", "count", "cause"),
    [
        (wired([]), 2, Cause.NO_NVLINK),
        (wired(PAIRS), 3, Cause.NO_NVLINK),
        (with_busy(wired(PAIRS), 0, 1, 2, 3), 2, Cause.NOT_LINKED),
        (with_busy(wired(PAIRS), *range(7)), 2, Cause.NO_ROOM),
        (node("n", linked("n", 8, PAIRS, kubelet="free"), dedicated=False), 2, Cause.NOT_BORROWED),
    ],
)
def test_a_refusal_names_what_is_lacking(subject, count, cause):
    assert fit(subject, request(whole(count) | REQUIRED), Terms()).cause is cause


def test_one_gpu_needs_no_link():
    assert place(placer_of([node()]), portion(0.5) | REQUIRED) == ("n", (0,))


@pytest.mark.parametrize(
    ("annotations", "words"),
    [
        (whole(2) | {keys.NVLINK: "true"}, 'can only be "required"'),
        (REQUIRED, "needs a request"),
        (whole(2) | {"gpuslice.dev/nvlinks": "required"}, f"Did you mean {keys.NVLINK}"),
    ],
)
def test_a_wrong_annotation_is_refused(annotations, words):
    with pytest.raises(BadAnnotation, match=words):
        request(annotations)


def test_a_link_counts_only_between_two_known_gpus_that_both_report_it():
    assert read_wiring("abc", {"a": {"a": 9, "b": 4, "gone": 4}, "c": {"b": 4}}) is None
    assert read_wiring("ab", {"a": {"b": 4}, "b": {"a": 3}}).counts == ((0, 3), (3, 0))


def test_an_inventory_with_billions_of_linked_sets_is_read_in_part():
    uuids = [str(slot) for slot in range(64)]
    nvlinks = {one: {other: 1 for other in uuids if int(other) // 2 != int(one) // 2} for one in uuids}
    wiring = read_wiring(uuids, nvlinks)
    assert (wiring.largest, len(wiring.sets)) == (32, 64)
