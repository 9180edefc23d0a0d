"""What the chaos run's checker accepts and refuses of moves and disruption budgets."""

from contextlib import nullcontext

import pytest

from gpuslice.lab.chaos.history import PodHistory
from gpuslice.lab.chaos.moves import DO_NOT_DISRUPT, MIN_AVAILABLE
from gpuslice.lab.chaos.rules import Rules
from gpuslice.lab.errors import InvariantError
from tests.builders import sized
from tests.unit.lab.test_chaos_checker import NODE, POLICY, bound, pod

READY = {"type": "Ready", "status": "True"}
EVICTED = {
    "type": "DisruptionTarget",
    "reason": "EvictionByEvictionAPI",
    "lastTransitionTime": "2030-01-01T00:00:30Z",
}


def with_metadata(body, **fields):
    return body | {"metadata": body["metadata"] | fields}


def replica(name, needed=1, also=(), **spec):
    also = {MIN_AVAILABLE: str(needed), **dict(also)}
    body = bound(name, "100Mi", also=also, status={"conditions": [READY]}, **spec)
    return with_metadata(body, ownerReferences=[{"kind": "ReplicaSet", "name": "web"}])


def large(made_at=0, **spec):
    body = pod("large", sized(app="999Mi"), **spec)
    return with_metadata(body, creationTimestamp=f"2030-01-01T00:00:{made_at:02}Z")


def deleted(body):
    return with_metadata(body, deletionTimestamp="now")


def evicted(body):
    return deleted(body) | {"status": body["status"] | {"conditions": [READY, EVICTED]}}


def step(*names, asked_at=0):
    parts = [{"pod": ["default", name, name], "hold": {}} for name in names]
    return {"askedAt": asked_at, "parts": [*parts, {"pod": ["default", "large", "large"], "waits": True}]}


def judged(pods, *changes):
    """Each change is a pod, with the steps that were under way."""
    history = PodHistory(Rules([NODE], POLICY))
    for each in pods:
        history.note("ADDED", each)
    for each, steps in changes:
        history.note("MODIFIED", each, steps)
    return history


A, B, C = map(replica, "abc")
OTHERS = [f"other-{number}" for number in range(16)]
MOVES = {
    "in order": ([A, B, large()], [step("a")], None),
    "with no step": ([A, B, large()], [step("b")], "no pod that may have its room"),
    "past its budget": ([replica("a", needed=2), B, large()], [step("a")], "disruption budget needs 2"),
    "its mate is leaving": ([A, deleted(B), large()], [step("a")], "left 0 ready pods"),
    "as many as may be": ([A, B, large()], [step("a"), step(*OTHERS[1:])], None),
    "too many at once": ([A, B, large()], [step("a"), step(*OTHERS)], "one of 17 pods"),
    "it has no controller": ([bound("a", "100Mi"), large()], [step("a")], "no controller"),
    "it is marked": (
        [replica("a", also={DO_NOT_DISRUPT: "true"}), B, large()],
        [step("a")],
        "do-not-disrupt",
    ),
    "it ranks higher": ([replica("a", priority=1), B, large()], [step("a")], "may not disturb"),
    "for a patient pod": ([A, B, large(preemptionPolicy="Never")], [step("a")], "may not disturb"),
    "for a new pod": ([A, B, large(made_at=25)], [step("a")], "waited only 5 s"),
}


@pytest.mark.parametrize(("pods", "steps", "complaint"), MOVES.values(), ids=MOVES)
def test_every_move_is_judged_and_counted(pods, steps, complaint):
    with pytest.raises(InvariantError, match=complaint) if complaint else nullcontext():
        assert judged(pods, (evicted(pods[0]), steps)).counts["moved"] == 1


@pytest.mark.parametrize(("later", "is_in_order"), [(0, True), (599, False), (600, True)])
def test_a_waiting_pod_gets_one_step_in_ten_minutes(later, is_in_order):
    changes = (evicted(A), [step("a")]), (evicted(B), [step("b", asked_at=later)])
    with nullcontext() if is_in_order else pytest.raises(InvariantError, match="within ten minutes"):
        assert judged([A, B, C, large()], *changes).counts["moved"] == 2


def test_only_its_owner_may_delete_a_replica_past_its_budget():
    with pytest.raises(InvariantError, match="disruption budget needs 1"):
        judged([A], (deleted(A), []))
    (history := judged([A])).moves.retired.add("web")
    history.note("MODIFIED", deleted(A))
