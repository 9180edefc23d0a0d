"""What the chaos run's checker accepts and refuses of teams, groups and holds."""

from collections import Counter

import pytest

from gpuslice.lab.chaos.__main__ import report
from gpuslice.lab.chaos.history import PodHistory
from gpuslice.lab.chaos.rules import Rules
from gpuslice.lab.chaos.run import Figures, Settings
from tests.builders import sized
from tests.unit.lab.test_chaos_checker import ALONE, EVICTED, NODE, POLICY, assert_judged, bound, gone, pod

TEAMS = [
    {"name": "safe", "namespaces": ["safe"], "guaranteed": "500Mi"},
    {"name": "capped", "namespaces": ["capped", "capped-ci"], "max": "600Mi"},
]
FAIR = POLICY | {"teams": TEAMS, "queue": {"maxHeldPercent": 50}}
PAIR = {"gpuslice.dev/group": "job", "gpuslice.dev/group-size": "2"}


def evicted(body):
    return body | {
        "metadata": body["metadata"] | {"deletionTimestamp": "now"},
        "status": body["status"] | EVICTED,
    }


def waiting(name, size="400Mi", also=(), held=None, reason="Aged", **options):
    conditions = [{"type": "gpuslice.dev/Held", "reason": reason, "message": f"n: {held}"}] if held else []
    return pod(name, sized(app=size) | dict(also), status={"conditions": conditions}, **options)


SAFE = [bound(f"safe-{n}", "250Mi", namespace="safe") for n in range(3)]
CAPPED = bound("capped", "400Mi", namespace="capped")
STRANGER = bound("stranger", "900Mi", "B")
URGENT = waiting("urgent", priority=1)
MEMBER = bound("one", "400Mi", also=PAIR)
HISTORIES = {
    "up to the maximum": ([CAPPED, bound("p", "200Mi", "B", namespace="capped-ci")], None),
    "over the maximum": ([CAPPED, bound("p", "201Mi", "B", namespace="capped-ci")], "over its maximum"),
    "it closes a GPU": ([bound("p", "100Mi", also=ALONE, namespace="capped")], "over its maximum"),
    "it shares SMs": ([bound("p", "1Mi", mode="sm-sharing", namespace="capped")], "over its maximum"),
    "surplus is preempted": ([*SAFE, URGENT, evicted(SAFE[0])], None),
    "a guarantee is preempted": ([*SAFE[:2], URGENT, evicted(SAFE[0])], "below its guarantee"),
    "only one could be spared": ([*SAFE, URGENT, *map(evicted, SAFE[:2])], "below its guarantee"),
    "another ended meanwhile": ([*SAFE, URGENT, gone(SAFE[1]), evicted(SAFE[0])], None),
    "the surplus was before its time": (
        [big := bound("big", "600Mi", namespace="safe"), gone(big), SAFE[0], URGENT, evicted(SAFE[0])],
        "below its guarantee",
    ),
    "preempted by its own team": (
        [SAFE[0], waiting("p", namespace="safe", priority=1), evicted(SAFE[0])],
        None,
    ),
    "reclaimed": ([SAFE[0], STRANGER, waiting("p", namespace="safe"), evicted(STRANGER)], None),
    "reclaimed for a team that has its guarantee": (
        [*SAFE[:2], STRANGER, waiting("p", namespace="safe"), evicted(STRANGER)],
        "it was evicted",
    ),
    "a whole group starts": ([waiting("two", also=PAIR), MEMBER], None),
    "a member starts alone": ([MEMBER], "only 1 of the 2 pods of its group had come"),
    "a partly bound group is evicted": ([waiting("two", also=PAIR), MEMBER, evicted(MEMBER)], None),
}


@pytest.mark.parametrize(("changes", "complaint"), HISTORIES.values(), ids=HISTORIES)
def test_every_moment_of_the_history_is_judged(changes, complaint):
    assert_judged(FAIR, changes, complaint)


def test_an_eviction_is_near_a_guarantee_only_if_one_more_would_break_it():
    history = PodHistory(Rules([NODE], FAIR))
    counted = []
    for change in (*SAFE, bound("fourth", "250Mi", namespace="safe"), URGENT, *map(evicted, SAFE[:2])):
        history.note("MODIFIED", change)
        counted.append((history.counts["above a guarantee"], history.counts["near a guarantee"]))
    assert counted[-3:] == [(0, 0), (1, 0), (2, 1)]


@pytest.mark.parametrize("reclaims", [0, 1])
def test_the_report_ends_with_a_warning_if_a_promise_was_never_judged(reclaims):
    counts = Counter(["resized", "groups", "held", "moved", "under a budget", "near a guarantee"])
    counts["above a guarantee"] = reclaims
    verdict = report(Settings(1, 1, 0, None, 0), Figures(counts=counts)).rpartition("\n\n")[2]
    if reclaims:
        assert verdict == "No promise was broken."
    else:
        assert "NEVER JUDGED" in verdict
        assert verdict.splitlines()[1:-1] == ["  Evictions for another team, judged against a guarantee"]


ENDINGS = {
    "a group waits whole": ([waiting(name, also=PAIR) for name in "xy"], None),
    "a group is partly bound": ([MEMBER, waiting("two", also=PAIR)], "only 1 of the 2 pods"),
    "a spare member waits": ([MEMBER, bound("two", "1Mi", also=PAIR), waiting("three", also=PAIR)], None),
    "a hold waits for a pod": ([STRANGER, waiting("p", held="B")], None),
    "a hold waits for nothing": ([STRANGER, waiting("p", held="A")], "its GPUs are empty"),
    "a hold waits for victims that stay": (
        [STRANGER, waiting("p", held="B", reason="Clearing")],
        "none is leaving",
    ),
    "too many are held": ([CAPPED, STRANGER, waiting("p", held="A"), waiting("q", held="B")], "over 50%"),
}


@pytest.mark.parametrize(("pods", "complaint"), ENDINGS.values(), ids=ENDINGS)
def test_a_quiet_cluster_has_whole_groups_and_only_holds_that_wait_for_something(pods, complaint):
    found = list(Rules([NODE], FAIR).unsettled_queue(pods))
    assert [complaint in each for each in found] == [True] * bool(complaint)


WAITS = {
    "within its maximum": (waiting("p", "200Mi", namespace="capped"), [CAPPED], "n"),
    "its team saves up for a pod that is ahead": (
        waiting("p", "200Mi", namespace="capped"),
        [CAPPED, waiting("q", "300Mi", namespace="capped", priority=1)],
        None,
    ),
    "a larger pod is behind it": (
        waiting("p", "200Mi", namespace="capped", priority=1),
        [CAPPED, waiting("q", "300Mi", namespace="capped")],
        "n",
    ),
    "at its maximum": (waiting("p", "201Mi", namespace="capped"), [CAPPED], None),
    "a guarantee stands in its way": (
        waiting("p", "999Mi", priority=1),
        [SAFE[0], bound("q", "9Mi", "B", priority=1)],
        None,
    ),
    "its room is held for another": (waiting("p"), [CAPPED, STRANGER, waiting("q", "900Mi", held="A")], None),
    "its room is held for itself": (waiting("p", held="A"), [CAPPED, STRANGER], "n"),
    "its group is short": (waiting("p", also=PAIR), [], None),
    "its group fits": (waiting("p", also=PAIR), [STRANGER, waiting("q", also=PAIR)], "n"),
    "half of its group fits": (waiting("p", also=PAIR), [CAPPED, STRANGER, waiting("q", also=PAIR)], None),
    "its group has begun": (waiting("p", also=PAIR), [MEMBER, STRANGER], "n"),
}


@pytest.mark.parametrize(("waits", "others", "node"), WAITS.values(), ids=WAITS)
def test_a_pod_has_a_place_only_within_its_team_beside_holds_and_with_its_group(waits, others, node):
    assert Rules([NODE], FAIR).place_for(waits, [waits, *others]) == node
