"""Decides which borrowed GPUs go back to the device plugin for whole-GPU pods of higher priority.

kube-scheduler cannot do it: it sees only holders, which outrank every pod. Each round plans all waiting pods
afresh, because kube-scheduler may give a GPU that went back for one pod to another.

A GPU is first closed to new slices. In a later round its slices are evicted, and when they have ended it goes
back. So nothing that arrives while a plan is made is overlooked.
"""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field

from cachetools import TTLCache

from gpuslice.core.placement.placer import Placer
from gpuslice.core.planning.eviction_rules import EvictionRules
from gpuslice.core.planning.plan import Notice, Steps
from gpuslice.core.planning.recall_search import Recall, RecallSearch
from gpuslice.core.state.pause_pods import Holder
from gpuslice.core.state.whole_gpus import WaitingPod, WholeGpus

SECONDS_TO_COME = 60  # once a node has the GPUs; kube-scheduler backs off for 10 at most
MOST_TRIES = 3  # of evicting for one pod, which may be kept off nodes by a rule that is not modelled
_SECONDS_REMEMBERED = 3600
_SECONDS_BETWEEN_PLANS = 5  # while nothing changes but the time
_PODS_PLANNED_PER_ROUND = 200


@dataclass
class RecallPlan:
    recalls: list[Recall] = field(default_factory=list)  # all whose GPUs are to be closed to new slices
    evictions: list[Recall] = field(default_factory=list)  # those whose victims are to go now
    give_back: list[Holder] = field(default_factory=list)
    barred: set[str] = field(default_factory=set)  # nodes where a new holder would take a pod's GPU
    notices: list[Notice] = field(default_factory=list)


@dataclass
class _History:
    tries: int = 0
    is_owed: bool = False  # a GPU was recalled for it
    shunned: frozenset[str] = frozenset()
    has_room_since: float | None = None


class RecallPlanner:
    def __init__(self, whole: WholeGpus, holders: Mapping[str, Holder], relied_on: Container[str]) -> None:
        """The caller keeps all three up to date. `relied_on` has the holders with slices."""
        self._whole = whole
        self._holders = holders
        self._relied_on = relied_on
        self._now = 0.0
        self._histories: TTLCache[str, _History] = TTLCache(100_000, _SECONDS_REMEMBERED, lambda: self._now)
        self._settled: object = None

    def plan(
        self, placer: Placer, rules: EvictionRules, awaited: Mapping[str, int]
    ) -> Steps[RecallPlan | None]:
        """None if the last plan stands."""
        self._now, plan = rules.now, RecallPlan()
        if not self._whole.waiting or not (self._holders or self._histories):
            self._settled = None
            return plan
        versions = placer.table.generation, self._whole.revision, rules.revision
        inputs = placer.policy, versions, awaited, rules.now // _SECONDS_BETWEEN_PLANS
        if inputs == self._settled:
            return None
        search = RecallSearch(placer, self._whole, self._holders.values(), self._relied_on, awaited, rules)
        for pod in in_turn(self._whole):
            history = self._histories.setdefault(pod.ref.uid, _History())
            recall = yield from search.cheapest(pod, history.shunned)
            if recall is None or (recall.victims and history.tries >= MOST_TRIES):
                history.has_room_since = None
            elif self._is_in_vain(recall, history):
                history.shunned, history.has_room_since = history.shunned | {recall.node}, None
                plan.notices += [_did_not_come(recall)] * history.is_owed
            else:
                search.take(recall)
                self._add(plan, recall, history)
        self._settled = None if plan.evictions or plan.give_back else inputs
        return plan

    def evicted_for(self, pod: WaitingPod) -> None:
        self._histories.setdefault(pod.ref.uid, _History()).tries += 1

    def _is_in_vain(self, recall: Recall, history: _History) -> bool:
        """Whether the pod has long had its GPUs, so that something else must keep it off the node."""
        is_clearing = any(each.ends_by for each in self._whole.on(recall.node).values())
        if recall.holders or is_clearing:
            history.has_room_since = None
            return False
        history.has_room_since = history.has_room_since or self._now
        return self._now >= history.has_room_since + SECONDS_TO_COME

    def _add(self, plan: RecallPlan, recall: Recall, history: _History) -> None:
        history.is_owed |= bool(recall.holders)
        if history.is_owed:
            plan.recalls.append(recall)
            plan.barred.add(recall.node)
        if not all(holder.recalled for holder in recall.holders):
            return
        if recall.victims:
            plan.evictions.append(recall)
        elif not recall.tenants:  # all at once, or a pod that wants fewer would take them one by one
            plan.give_back += recall.holders


def in_turn(whole: WholeGpus) -> list[WaitingPod]:
    pods = (pod for pod in whole.waiting.values() if pod.may_preempt)
    return sorted(pods, key=lambda pod: (-pod.priority, pod.created_at, pod.ref))[:_PODS_PLANNED_PER_ROUND]


def farewells(recall: Recall) -> list[Notice]:
    message = (
        f"Evicted to give a GPU of {recall.node} back to a whole-GPU pod of priority {recall.pod.priority}."
    )
    return [Notice(victim.ref, "Preempted", message) for victim in recall.victims]


def news(recall: Recall) -> Notice:
    message = (
        f"Borrowed GPUs of {recall.node} are going back for this pod. "
        f"Pods of lower priority evicted: {len(recall.victims)}."
    )
    return Notice(recall.pod.ref, "Preempting", message)


def _did_not_come(recall: Recall) -> Notice:
    message = (
        f"{recall.node} has had enough free GPUs for this pod for {SECONDS_TO_COME} s, and the pod was not "
        "scheduled there. Check its volumes, pod affinity, topology spread and other resources."
    )
    return Notice(recall.pod.ref, "GpuNotTaken", message)
