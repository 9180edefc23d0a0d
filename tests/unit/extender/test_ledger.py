"""Drives the extender's state with random histories, against a model of the API server."""

import copy
import itertools
from collections import Counter, deque
from dataclasses import replace
from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from gpuslice.cache.pending import read_pending
from gpuslice.core.planning.holds import useless_holds
from gpuslice.core.planning.plan import Plan
from gpuslice.core.request import keys
from gpuslice.core.request.assignment import read_charges, read_tenancy
from gpuslice.core.request.values import BadAnnotation
from gpuslice.core.state.claim import State
from gpuslice.lab.checker import placement_violations
from gpuslice_extender.state import SchedulerState
from gpuslice_extender.verbs.bind_attempts import SETTLE_SECONDS, WRITE_SECONDS, Attempts, CannotBind, Outcome
from gpuslice_extender.verbs.filter import RESERVE_SECONDS, filter_nodes
from tests.builders import GI, SM_SHARING, container, inventory, node, pod, portion, record, sidecar, sized

NODES = {"a": [16 * GI], "b": [16 * GI, 8 * GI]}
NODE_BODIES = [
    {
        "metadata": {
            "name": name,
            "annotations": {keys.INVENTORY: msgspec.json.encode(inventory(name, gpus)).decode()},
        }
    }
    for name, gpus in NODES.items()
]
SHAPES = [
    {"annotations": portion(0.6)},
    {"annotations": portion(0.3) | SM_SHARING},
    {"annotations": sized(app="9Gi")},
    {"annotations": sized(app="5Gi") | {keys.GPU_COUNT: "2"}},
    {"annotations": {keys.WHOLE_GPUS: "1"}},
    {"annotations": sized(side="2Gi", setup="7Gi", app="4Gi"), "init": [sidecar("side"), "setup"]},
    {"annotations": sized(**{f"c{n}": "1Mi" for n in range(25)}), "containers": [f"c{n}" for n in range(25)]},
    {"containers": [container("app", resources={"requests": {"cpu": "500m", "memory": "1Gi"}})]},
]
EDITS = [
    sized(app="15Gi"),
    sized(side="1Gi"),
    portion(0.9),
    {keys.MAX_NEIGHBOURS: "0"},
    {keys.GPU_COUNT: "2"},
]
UNSAFE, UNCOUNTED = "the checker objects", "the ledger differs from a running slice"
INDEX = st.integers(0, 1000)


def pick(items, index):
    items = list(items)
    return items[index % len(items)]


def fresh_cluster(clock):
    cluster = SchedulerState(clock)
    for name, gpus in NODES.items():
        cluster.ledger.set_node(name, node(name, gpus))
        cluster.ledger.set_lease(name, float("inf"))
    return cluster


class History(RuleBasedStateMachine):
    """Requests, their effects, their replies and watch events all happen as separate steps, in any order."""

    def __init__(self):
        super().__init__()
        self.now = 0.0
        self.stored = {}  # the API server's pods
        self.created = []  # each version that kube-scheduler may have
        self.versions = itertools.count(1)
        self.events = deque()  # not yet delivered
        self.listing = None  # a snapshot that has not yet arrived
        self.writes = []  # [attempt, deadline, outcome]; the outcome is None while it may still land
        self.unanswered = []
        self.grants = []  # (uid, version, changes, deadline), on their way to the API server
        self.restart()

    def changed(self, uid):
        if uid in self.stored:
            self.stored[uid]["metadata"]["resourceVersion"] = str(next(self.versions))
        self.events.append((uid, copy.deepcopy(self.stored.get(uid))))

    def list_into(self, cluster, snapshot):
        live = {uid: body for uid, body in snapshot.items() if not record(body).finished}
        for body in live.values():
            cluster.put_pod(record(body))
        cluster.keep_pods(live.keys())

    @rule(
        shape=st.sampled_from(SHAPES),
        node=st.sampled_from([None, *NODES]),
        filtered=st.booleans(),
        lost=st.booleans(),
    )
    def create(self, shape, node, filtered, lost):
        uid = f"p{len(self.created)}"
        self.stored[uid] = {**pod(uid, **shape), "status": {"phase": "Pending"}}
        self.changed(uid)
        self.created.append(record(self.stored[uid]))
        if filtered:
            self.filter(-1, [node] if node else list(NODES))
        if node:
            self.bind(-1, node)
        if lost and self.unanswered:
            self.reply(-1, lost)

    @precondition(lambda self: self.created)
    @rule(index=INDEX, names=st.lists(st.sampled_from(list(NODES)), min_size=1, unique=True))
    def filter(self, index, names):
        # kube-scheduler's own copy of the pod can be stale: it may be bound or gone by now.
        verdict = filter_nodes(self.cluster, pick(self.created, index), names)
        assert set(verdict.passed) <= set(names)
        assert verdict.passed or set(verdict.refused) == set(names)

    @precondition(lambda self: self.created)
    @rule(index=INDEX, node=st.sampled_from(list(NODES)))
    def bind(self, index, node):
        judged = pick(self.created, index)
        try:
            pending = self.cluster.queue.get(judged.key) or read_pending(judged)
            attempt = pending and self.attempts.begin(pending, node)
        except (CannotBind, BadAnnotation):
            return
        if attempt:
            self.writes.append(write := [attempt, self.now + WRITE_SECONDS, None])
            self.unanswered.append(write)

    @precondition(lambda self: self.stored)
    @rule(index=INDEX, edit=st.sampled_from(EDITS))
    def the_author_edits_the_pod(self, index, edit):
        body = self.stored[uid := pick(self.stored, index)]
        if "nodeName" not in body["spec"]:  # after that, a guard refuses it
            body["metadata"]["annotations"] |= edit
            self.changed(uid)
            self.created.append(record(body))

    @initialize(runs=st.booleans())
    def begin(self, runs):
        """Few histories would get as far as a resize if all began with no pod."""
        if runs:
            self.create({"annotations": sized(app="4Gi")}, "a", filtered=True, lost=False)
            self.land(0, fails=False)

    def running(self):
        return [uid for uid, body in self.stored.items() if record(body).sliced()]

    def annotate(self, uid, changes):
        meta = self.stored[uid]["metadata"]
        meta["annotations"] = {k: text for k, text in (meta["annotations"] | changes).items() if text}
        self.changed(uid)

    @precondition(running)
    @rule(index=INDEX, size=st.sampled_from(["1Gi", "6Gi", "12Gi", "16Gi"]), seen=st.booleans())
    def the_author_resizes(self, index, size, seen):
        self.annotate(pick(self.running(), index), {keys.RESIZE: size})
        if seen and self.listing is None:
            self.deliver(len(self.events), times=1)
            self.send_answers()

    @precondition(lambda self: self.cluster.resizes)
    @rule()
    def send_answers(self):
        self.cluster.catch_up()
        self.cluster.turns.hurry(self.now)
        for resize in self.cluster.resizes.unsent():
            resize.sent_at = self.now
            self.grants.append(
                (resize.claim.uid, resize.version, resize.answer.changes, self.now + WRITE_SECONDS)
            )

    @precondition(lambda self: self.grants)
    @rule(index=INDEX)
    def an_answer_lands(self, index):
        uid, version, changes, deadline = self.grants.pop(index % len(self.grants))
        if self.now <= deadline and self.version_of(uid) == version:
            self.annotate(uid, changes)

    def version_of(self, uid):
        return self.stored[uid]["metadata"]["resourceVersion"] if uid in self.stored else None

    @precondition(running)
    @rule(index=INDEX)
    def the_node_confirms(self, index):
        pod = record(self.stored[uid := pick(self.running(), index)]).sliced()
        self.annotate(uid, {keys.RESIZING_FROM.format(each.container): None for each in pod.assignment})

    @precondition(lambda self: self.writes)
    @rule(index=INDEX, fails=st.sampled_from([False, False, False, True]))
    def land(self, index, fails):
        write = self.writes.pop(index % len(self.writes))
        attempt, deadline, _ = write
        body = self.stored.get(attempt.pod.uid)
        is_as_judged = body and attempt.version in ("", body["metadata"]["resourceVersion"])
        if is_as_judged and not fails and self.now <= deadline and "nodeName" not in body["spec"]:
            body["spec"]["nodeName"] = attempt.node
            body["metadata"]["annotations"] |= attempt.annotations
            self.changed(attempt.pod.uid)
        there = body and not fails and body["spec"].get("nodeName") == attempt.node
        write[2] = Outcome.WRITTEN if there else Outcome.REJECTED

    @precondition(lambda self: self.unanswered)
    @rule(index=INDEX, lost=st.booleans())
    def reply(self, index, lost):
        attempt, _, outcome = self.unanswered.pop(index % len(self.unanswered))
        self.attempts.end(attempt, Outcome.UNKNOWN if lost or outcome is None else outcome)

    @precondition(lambda self: self.stored)
    @rule(index=INDEX, phase=st.sampled_from([None, "Succeeded", "Failed"]))
    def end(self, index, phase):
        uid = pick(self.stored, index)
        if phase is None:
            del self.stored[uid]
        elif "nodeName" in self.stored[uid]["spec"]:
            self.stored[uid]["status"]["phase"] = phase
        self.changed(uid)

    @precondition(lambda self: self.events and self.listing is None)
    @rule(count=st.integers(1, 4), times=st.integers(1, 2))
    def deliver(self, count, times):
        for _ in range(min(count, len(self.events))):
            uid, body = self.events.popleft()
            for _ in range(times):
                self.cluster.put_pod(record(body)) if body else self.cluster.drop_pod(uid)

    @rule()
    def relist(self):
        """The first step loses the undelivered events and takes a snapshot; the second receives it."""
        if self.listing is None:
            self.events.clear()
            self.listing = copy.deepcopy(self.stored)
        else:
            self.list_into(self.cluster, self.listing)
            self.listing = None

    @rule(seconds=st.sampled_from([1, SETTLE_SECONDS, RESERVE_SECONDS]))
    def wait(self, seconds):
        self.now += seconds
        self.cluster.catch_up()
        for attempt in self.attempts.unsettled():
            body = self.stored.get(attempt.pod.uid)
            self.attempts.settle(attempt, attempt.started, body and record(body))
        for resize in self.cluster.resizes.sent_before(self.now - SETTLE_SECONDS):
            if self.version_of(resize.claim.uid) == resize.version:
                self.cluster.resizes.withdraw(resize)

    @rule()
    def restart(self):
        """The writes of the last run have landed or died with its connections."""
        self.now += SETTLE_SECONDS
        self.events.clear()
        self.listing, self.unanswered = None, []
        self.cluster = fresh_cluster(lambda: self.now)
        self.attempts = Attempts(self.cluster)
        self.list_into(self.cluster, self.stored)

    @invariant()
    def the_cluster_is_safe(self):
        assert placement_violations(NODE_BODIES, list(self.stored.values())) == [], UNSAFE

    @invariant()
    def every_running_slice_is_on_the_books(self):
        for uid, body in self.stored.items():
            devices = [
                value
                for key, value in body["metadata"]["annotations"].items()
                if key.endswith("devices") and "/" in key
            ]
            if devices and body["status"]["phase"] == "Pending":
                claim, meta = self.cluster.ledger.claim(uid), body["metadata"]
                tenancy = read_tenancy(meta["annotations"], "default", None)
                charges = read_charges(meta["annotations"], record(body).containers(), tenancy)
                booked = {charge.gpu: charge for charge in claim.charges} if claim else {}
                if keys.RESIZE in meta["annotations"]:  # its room is taken early, and freed late
                    assert all(c.gpu in booked and booked[c.gpu].mib >= c.mib for c in charges), UNCOUNTED
                else:
                    assert set(booked.values()) == set(charges), UNCOUNTED

    @invariant()
    def the_totals_are_those_of_the_claims(self):
        charged = Counter()
        for claim in self.cluster.ledger.claims():
            charged.update({charge.gpu: charge.mib for charge in claim.charges})
        for name in NODES:
            for gpu in self.cluster.ledger.node(name).gpus:
                assert gpu.usable_mib - gpu.free_mib == charged[gpu.uuid]

    def teardown(self):
        """Once things are quiet, the live ledger is the one that a restart would build."""
        while self.unanswered:
            self.reply(0, lost=False)
        if self.listing is not None:
            self.relist()
        self.deliver(len(self.events), times=1)
        self.wait(RESERVE_SECONDS)
        for waiting in self.cluster.queue:  # no pod comes for its turn
            self.cluster.queue.set_wait(waiting, None)
        ended = list(useless_holds(self.cluster.placer, self.cluster.queue, -1))
        self.cluster.change_holds(Plan(ended_holds=ended))
        self.cluster.resizes.new_term()  # filter may have booked an answer that was never sent
        rebuilt = fresh_cluster(lambda: self.now)
        self.list_into(rebuilt, self.stored)

        def bound(cluster):
            return {claim for claim in cluster.ledger.claims() if claim.state is State.BOUND}

        assert bound(self.cluster) == bound(rebuilt)
        for name in NODES:  # a resize changes the order of a node's claims, which means nothing
            live, fresh = (cluster.ledger.node(name) for cluster in (self.cluster, rebuilt))
            assert set(live.claims) == set(fresh.claims)
            assert msgspec.structs.replace(live, claims=fresh.claims) == fresh


SEEDED = settings(
    derandomize=True,
    max_examples=150,
    stateful_step_count=50,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


def test_no_history_overfills_a_gpu_or_loses_room():
    run_state_machine_as_test(History, settings=SEEDED)


def frees_room_while_a_write_may_land(monkeypatch):
    end = Attempts.end
    monkeypatch.setattr(Attempts, "end", lambda self, attempt, _outcome: end(self, attempt, Outcome.REJECTED))


def binds_any_version(monkeypatch):
    begin = Attempts.begin
    monkeypatch.setattr(
        Attempts, "begin", lambda self, pod, node: begin(self, replace(pod, version=""), node)
    )


def books_growth_only_once_it_is_seen(monkeypatch):
    monkeypatch.setattr(
        "gpuslice_extender.resizes.structs", SimpleNamespace(replace=lambda claim, **_: claim)
    )


@pytest.mark.parametrize(
    "plant", [frees_room_while_a_write_may_land, binds_any_version, books_growth_only_once_it_is_seen]
)
@pytest.mark.long
def test_the_histories_catch_a_planted_bug(monkeypatch, plant):
    plant(monkeypatch)
    # It stops at the first failure. Hypothesis also draws on constants in the source, so when that is varies.
    with pytest.raises(AssertionError, match=f"{UNSAFE}|{UNCOUNTED}"):
        run_state_machine_as_test(
            History,
            settings=settings(SEEDED, max_examples=3000, phases=["generate"], report_multiple_bugs=False),
        )
