"""What the chaos run's checker accepts and refuses, on histories written by hand."""

from contextlib import nullcontext
from dataclasses import replace

import pytest

from gpuslice.lab.chaos.containers import ContainerHistory
from gpuslice.lab.chaos.history import PodHistory
from gpuslice.lab.chaos.rules import Rules
from gpuslice.lab.errors import InvariantError
from gpuslice.lab.standin.daemon.machine import Container
from gpuslice.lab.standin.driver.model import MIB, Gpu
from tests import builders
from tests.builders import SM_SHARING, assigned, portion, sized

INVENTORY = '{"gpus": [{"uuid": "A", "usableMiB": 1001}, {"uuid": "B", "usableMiB": 1001}]}'
NODE = {
    "metadata": {"name": "n", "labels": {"zone": "a"}, "annotations": {"gpuslice.dev/inventory": INVENTORY}}
}
POLICY = {
    "pools": [{"name": "elsewhere", "nodeSelector": {"zone": "b"}}],
    "classes": [
        {"name": "alone", "size": "0.1", "maxNeighbours": 0},
        {"name": "away", "size": "100Mi", "pool": "elsewhere"},
    ],
    "quotas": [{"namespace": "poor", "gpuMemory": "100Mi"}],
}
ALONE, AWAY = ({"gpuslice.dev/class": name} for name in ("alone", "away"))
EVICTED = {"conditions": [{"reason": "EvictionByEvictionAPI"}]}
WHOLE = [builders.container("app", resources={"limits": {"nvidia.com/gpu": "1"}})]


def pod(name, annotations, namespace="default", status=(), **spec):
    body = builders.pod(name, annotations, **spec)
    body["metadata"] |= {"uid": name, "namespace": namespace, "resourceVersion": "1"}
    return body | {"status": {"phase": "Pending", **dict(status)}}


def bound(name, size, gpus="A", mode="time-slicing", also=(), **options):
    return pod(name, assigned("app", size, gpus, mode) | dict(also), nodeName="n", **options)


def gone(body):
    return body | {"gone": True}


FIRST = bound("first", "600Mi")
URGENT = pod("urgent", portion(0.9), priority=1)
TWO = {"gpu-fraction-num-devices": "2"}
HISTORIES = {
    "room is used again": ([FIRST, gone(FIRST), bound("second", "600Mi")], None),
    "overfilled for a moment": ([FIRST, bound("second", "600Mi"), gone(FIRST)], "overfilled"),
    "a portion rounds down": ([bound("p", "500Mi", also=portion(0.5))], None),
    "more than was asked for": ([bound("p", "501Mi", also=portion(0.5))], "asked for"),
    "too few GPUs": ([bound("p", "1Mi", also=TWO)], "asked for"),
    "another node's GPU": ([bound("p", "1Mi", "C")], "asked for"),
    "no assignment": ([pod("p", portion(0.5), nodeName="n")], "was given None"),
    "up to the quota": ([bound("p", "50Mi", "A,B", also=TWO, namespace="poor")], None),
    "over the quota": ([bound("p", "51Mi", "A,B", also=TWO, namespace="poor")], "over its quota"),
    "too many neighbours": ([bound("p", "100Mi", also=ALONE), FIRST], "more neighbours"),
    "outside the pool": ([bound("p", "100Mi", also=AWAY)], "outside"),
    "strangers share SMs": ([bound(n, "1Mi", mode="sm-sharing", namespace=n) for n in "xy"], "namespaces"),
    "preempted": ([FIRST, URGENT, gone(URGENT), bound("first", "600Mi", status=EVICTED)], None),
    "evicted for nobody": ([URGENT, gone(URGENT), FIRST, bound("first", "600Mi", status=EVICTED)], "evicted"),
    "moved": ([FIRST, bound("first", "600Mi", "B")], "changed after"),
}


def assert_judged(policy, changes, complaint):
    """Playing the changes raises the complaint, or nothing if there is none."""
    history = PodHistory(Rules([NODE], policy))
    with pytest.raises(InvariantError, match=complaint) if complaint else nullcontext():
        for change in changes:
            history.note("DELETED" if "gone" in change else "MODIFIED", change)


@pytest.mark.parametrize(("changes", "complaint"), HISTORIES.values(), ids=HISTORIES)
def test_every_moment_of_the_history_is_judged(changes, complaint):
    assert_judged(POLICY, changes, complaint)


BUSY = [FIRST, bound("second", "600Mi", "B")]
PAIR = {"containers": ["app", "helper"]}
WAITS = {
    "to the last MiB": (pod("p", sized(app="401Mi")), BUSY, "n"),
    "one MiB more": (pod("p", sized(app="402Mi")), BUSY, None),
    "the other mode": (pod("p", sized(app="1Mi") | SM_SHARING), BUSY, None),
    "containers on two GPUs": (pod("p", sized(app="400Mi", helper="400Mi"), **PAIR), BUSY, "n"),
    "by preempting": (URGENT, BUSY, "n"),
    "it never preempts": (pod("p", portion(0.9), priority=1, preemptionPolicy="Never"), BUSY, None),
    "its quota is too small": (pod("p", portion(0.5), "poor"), [], None),
    "another zone": (pod("p", portion(0.1), nodeSelector={"zone": "b"}), [], None),
    "a whole GPU is free": (pod("p", {}, containers=WHOLE), [FIRST], "n"),
    "every GPU has slices": (pod("p", {}, containers=WHOLE), BUSY, None),
    "the empty GPU is taken": (
        pod("p", portion(0.5)),
        [FIRST, pod("w", {}, containers=WHOLE, nodeName="n")],
        None,
    ),
}


@pytest.mark.parametrize(("waiting", "others", "node"), WAITS.values(), ids=WAITS)
def test_the_checker_finds_a_place_only_where_there_is_one(waiting, others, node):
    assert Rules([NODE], POLICY).place_for(waiting, others) == node


class Node:
    """A driver and a clock for a ContainerHistory."""

    def __init__(self):
        self.now, self.runs = 0, {}
        self.history = ContainerHistory(self, slack_seconds=1, clock=lambda: self.now)

    def gpus(self):
        return [Gpu("A", 0, 1, 1000 * MIB)]

    def containers(self):
        return list(self.runs.values())

    def run(self, name, mib=100, mode="time-slicing", **changes):
        annotations, limits = assigned("app", f"{mib}Mi", "A", mode), {"A": [mib * MIB] * 2}
        usual = Container(name, "default", name, "app", annotations, True, ["A"], limits, 0, named=["A"])
        self.runs[name] = replace(usual, **changes)

    def look_at(self, now):
        self.now = now
        self.history.look()


@pytest.mark.parametrize(
    ("late", "complaint"),
    [
        ({"mib": 901}, "overfilled"),
        ({"mode": "sm-sharing"}, "mixed"),
        ({"annotations": {}}, "has it whole"),
        ({"unlimited_bytes": MIB}, "no limit in force"),
    ],
)
def test_what_a_container_did_is_found_after_it_has_ended(late, complaint):
    node = Node()
    node.run("early")
    node.run("harmless", 900, joined=["early"], running=False)
    node.look_at(0)
    node.run("late", joined=["early"], running=False, reaches=[], **late)
    with pytest.raises(InvariantError, match=complaint):
        node.look_at(1)


def test_a_lost_limit_may_last_only_as_long_as_the_docs_say_once_the_enforcer_is_back():
    node = Node()
    with node.history.excusing(), node.history.unrepairable():
        node.run("p", limits={})
        node.look_at(0)
        node.look_at(100)
    node.look_at(106)
    assert (node.history.exposed, node.history.longest_seconds) == ({"p"}, 6)
    with pytest.raises(InvariantError, match="for 7 s"):
        node.look_at(107)


def test_a_fault_does_not_excuse_a_later_container():
    node = Node()
    with node.history.excusing():
        node.run("early", limits={})
    node.run("late", limits={})
    with pytest.raises(InvariantError, match="default/late"):
        node.look_at(0)
