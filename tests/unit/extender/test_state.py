"""Single cases of the extender's state: lost bindings, reservations, refusals and leases."""

from collections import Counter

import pytest

from gpuslice.cache.pending import read_pending
from gpuslice_extender.state import SchedulerState
from gpuslice_extender.verbs.bind_attempts import Attempts, CannotBind, Outcome
from gpuslice_extender.verbs.filter import filter_nodes
from tests.builders import pod, portion, record
from tests.unit.extender.test_ledger import fresh_cluster


def test_a_binding_that_was_lost_in_an_earlier_term_is_not_sent_again():
    cluster = fresh_cluster(lambda: 0)
    attempts, pending = Attempts(cluster), read_pending(record(pod("lost", portion(0.6))))
    attempt = attempts.begin(pending, "a")
    attempts.end(attempt, Outcome.UNKNOWN)
    cluster.put_pod(record(pod("by-another-leader", attempt.annotations, nodeName="a")))
    attempts.new_term()
    with pytest.raises(CannotBind, match="not settled"):
        attempts.begin(pending, "a")
    attempts.settle(attempt, attempt.started, None)
    assert attempts.begin(pending, "b")


def test_a_pod_with_a_volume_claim_keeps_its_reservation_for_longer():
    now = [0.0]
    cluster = fresh_cluster(lambda: now[0])
    volume = {"name": "data", "persistentVolumeClaim": {"claimName": "data"}}
    filter_nodes(cluster, record(pod("slow", portion(0.5), volumes=[volume])), ["a"])
    filter_nodes(cluster, record(pod("quick", portion(0.5))), ["a"])
    now[0] = 60
    cluster.catch_up()
    assert [claim.uid for claim in cluster.ledger.claims()] == ["slow"]


def test_every_node_of_a_large_fleet_is_refused_but_only_some_at_length():
    verdict = filter_nodes(SchedulerState(), record(pod("p", portion(0.5))), [f"n{n}" for n in range(300)])
    (text, told), rest = Counter(verdict.refused.values()).items()
    assert (told, rest) == (100, ("more [no-inventory]", 200))
    assert "the node reports no GPUs" in text


def test_a_lease_that_is_not_renewed_lapses_with_no_event():
    now = [0.0]
    cluster = fresh_cluster(lambda: now[0])
    cluster.ledger.set_lease("a", 40)
    cluster.ledger.set_lease("a", 50)
    now[0] = 45
    assert filter_nodes(cluster, record(pod("one", portion(0.1))), ["a"]).passed == ["a"]
    now[0] = 50
    assert "stale" in filter_nodes(cluster, record(pod("two", portion(0.1))), ["a"]).refused["a"]
