"""Places pods on a copy of the fleet: kube-scheduler's checks offer nodes, and the extender decides."""

import copy
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Set

from msgspec import structs

from gpuslice.advice.obstacle import Obstacle
from gpuslice.advice.scheduler_checks import Rules
from gpuslice.advice.volumes import Volume
from gpuslice.cache.warmup import ScorerWarmup
from gpuslice.core.placement.placer import Placement
from gpuslice.core.placement.table import Mask
from gpuslice.core.planning.earmarks import earmarks
from gpuslice.core.planning.free_room import past_holds
from gpuslice.core.planning.holds import recorded_holds
from gpuslice.core.planning.lending_snapshot import LendingSnapshot
from gpuslice.core.planning.outlook import Outlooks
from gpuslice.core.planning.plan import finish
from gpuslice.core.planning.snapshot import Snapshot
from gpuslice.core.policy.resolve import Applicant
from gpuslice.core.policy.spec import Policy
from gpuslice.core.request.refusal import Cause, Refusal
from gpuslice.core.state.claim import Hold, State
from gpuslice.core.state.node import HOLDER_WANTS, Node, opened
from gpuslice.core.state.queue import PendingPod
from gpuslice.fleet.gpu_nodes import shows_gpus
from gpuslice.fleet.groups import group_of
from gpuslice.fleet.load import Fleet
from gpuslice.fleet.queue import in_line, placer_for
from gpuslice.kube.records import Json, Pod
from gpuslice.kube.records.quantities import milli

_BORROWING_LIMIT = Obstacle(
    "borrowing-limit",
    "the node has free GPUs, but no more may be borrowed",
    "Ask an admin about borrowing.maxGpus",
)
_NO_ROOM_FOR_HOLDER = Obstacle(
    "no-room-for-holder",
    "the node has free GPUs, but no room for the pod that borrows one",
    "Wait for a pod to end",
)
_NO_GPUS = Obstacle(Cause.NO_INVENTORY.code, "the node has no GPUs")
_NO_ENFORCER = Obstacle(
    Cause.NO_INVENTORY.code,
    "the node seems to have GPUs, but no enforcer reports them",
    "Ask an admin to run gpuslice doctor",
)


class Trial:
    def __init__(self, fleet: Fleet, *, with_holds: bool = True) -> None:
        # The placer keeps the fleet as it is. Only the plan changes, as pods are placed.
        self.placer = placer = _placer_for(fleet, with_holds)
        self.fleet = fleet
        self.names = sorted(fleet.nodes)
        self.line = list(in_line(fleet, placer))
        self.own: Set[str] = set()  # the waiting pod that it is for, with its group
        self._outlooks = Outlooks() if with_holds else None
        self.volumes: dict[tuple[str, str], Volume] = {}  # those that have been read
        self._replica_numbers = itertools.count()  # its forks share it
        self._residents = [
            (pod, pod.spec.node_name) for pod in fleet.pods.values() if pod.spec.node_name in fleet.nodes
        ]
        most_pods = {name: node.status.allocatable.get("pods") for name, node in fleet.nodes.items()}
        self.places = Counter({name: milli(most) // 1000 for name, most in most_pods.items()})
        self.places.subtract(name for _, name in self._residents)

        holders = fleet.cache.holder_index.holders
        holding = {gpu.holder for node in placer.table.nodes for gpu in node.gpus}
        coming = Counter(holder.node for uid, holder in holders.items() if uid not in holding)
        self._start(
            LendingSnapshot(placer, coming, set(), max(fleet.policy.borrowing.max_gpus - len(holders), 0))
        )
        self._earmark()

    def _earmark(self) -> None:
        """The extender records these nowhere, and works them out again whenever the fleet changes."""
        settings, now = self.plan.policy.queue, self.fleet.now()
        old = [pod for pod, _ in self.fleet.cache.queue.waiting() if pod.uid not in self.own]
        old = [pod for pod in old if pod.created_at + settings.hold_after_seconds <= now]
        self.plan.earmarks = {}
        if (
            self._outlooks
            and old
            and settings.max_held_percent
            and any(t.max for t in self.plan.policy.teams)
        ):
            outlook = finish(self._outlooks.of(self.plan))
            self.plan.earmarks = finish(earmarks(outlook, self.fleet.cache.queue, old))

    def earmarked_mib(self, team: str, applicant: Applicant) -> int:
        """The part of the team's maximum that is kept from this pod."""
        earmark = self.plan.earmarks.get(team)
        return earmark.mib if earmark and applicant not in earmark.spent_by else 0

    def fork(self) -> "Trial":
        other = copy.copy(self)
        other._residents, other.places = self._residents.copy(), self.places.copy()
        other._start(self.plan)
        return other

    def for_pod(self, pod: Pod) -> "Trial":
        """A fork with only the holds that a waiting pod must respect."""
        other, group = self.fork(), group_of(pod)
        other.own = {
            pod.key,
            *(each.uid for each in (self.fleet.cache.queue.members(group) if group else ())),
        }
        for hold in self.placer.promised.values():
            if hold.uid in other.own or (hold.hold is Hold.AGED and hold.priority < pod.spec.priority):
                other.plan.remove(hold)
        other._earmark()
        return other

    def rivals(self) -> list[PendingPod]:
        """The pods ahead that could take some of the free room. Their rules about other pods are left out."""
        fits, rivals = dict[object, bool](), []
        line = in_line(self.fleet, self.plan) if self.own else ()  # a team moves up as its pods end
        for each in itertools.takewhile(lambda each: each.uid not in self.own, line):
            if (likeness := (each.applicant, each.resources, repr(each.node_rules))) not in fits:
                allowed = self.allowed(Rules(self.fleet.pods[each.uid]))
                fits[likeness] = self.fits(each, self.plan.table.mask(allowed))
            rivals += [each] * fits[likeness]
        return rivals

    def without(self, uids: Set[str]) -> "Trial":
        """A fork in which these bound pods have ended."""
        other = self.fork()
        other._residents = [entry for entry in self._residents if entry[0].key not in uids]
        for claim in filter(None, map(self.fleet.cache.ledger.claim, uids)):
            other.plan.remove(claim)
            other.places[claim.node] += 1
        other._start(other.plan)
        other._earmark()
        return other

    def unheld(self) -> "Trial":
        """A fork in which no room is held."""
        other = self.fork()
        for hold in [claim for node in self.plan.table.nodes for claim in node.claims if claim.hold]:
            other.plan.remove(hold)
        return other

    def emptied(self) -> "Trial":
        """A fork with no slices, and no room held."""
        claims = (claim for node in self.plan.table.nodes for claim in node.claims)
        return self.unheld().without({claim.uid for claim in claims if claim.charges and not claim.hold})

    def with_quota(self, namespace: str, mib: int | None) -> "Trial":
        """A fork in which the namespace has this quota, or none."""
        own = [] if mib is None else [{"namespace": namespace, "gpuMemory": f"{mib}Mi"}]
        return self._with(
            "quotas", lambda old: [each for each in old if each["namespace"] != namespace] + own
        )

    def with_max(self, team: str, mib: int | None) -> "Trial":
        """A fork in which the team has this maximum, or none."""
        most = {"max": None if mib is None else f"{mib}Mi"}
        return self._with(
            "teams", lambda old: [each | most if each["name"] == team else each for each in old]
        )

    def unbounded(self, namespace: str) -> "Trial":
        """A fork in which the namespace has no quota, and its teams have no maximum."""
        other = self.with_quota(namespace, None)
        for team in self.plan.policy.teams_of(namespace).values():
            other = other.with_max(team.name, None)
        return other

    def _with(self, field: str, change: Callable[[list[Json]], list[Json]]) -> "Trial":
        other, spec = self.fork(), self.plan.policy.model_dump(mode="json", by_alias=True, exclude_unset=True)
        other.plan.policy = Policy.model_validate(spec | {field: change(spec.get(field, []))})
        other._earmark()
        return other

    def with_a_place(self, name: str) -> "Trial":
        """A fork in which the node allows one more pod."""
        other = self.fork()
        other.places[name] += 1
        other._start(other.plan)
        return other

    def residents(self, namespace: str) -> list[Pod]:
        """The namespace's pods that really have a node."""
        pods = (pod for pod, _ in self._residents if pod.metadata.namespace == namespace)
        return [pod for pod in pods if pod.spec.node_name]

    def can_run(self, pod: Pod, applicant: Applicant, rules: Rules | None = None) -> bool:
        rules = rules or self.rules_of(pod)
        return self.fits(as_pending(pod, applicant, rules), self.plan.table.mask(self.offered(rules)))

    def fits(self, pod: PendingPod, offered: Mask) -> bool:
        return self.plan.could_place(pod, offered) or self._past_holds(pod, offered) is not None

    def _past_holds(self, pod: PendingPod, offered: Mask) -> Placement | None:
        room = past_holds(self.plan, pod, offered, self.fleet.now()) if self.placer.promised else None
        return room.placement if room else None

    def _place(self, pod: PendingPod, offered: Mask) -> Placement | None:
        if not (found := self.plan.place(pod, offered)) and (found := self._past_holds(pod, offered)):
            self.plan.add(self.plan.claim_for(pod, found, State.RESERVED))
        return found

    def node(self, name: str) -> Node:
        return self.plan.table.node(name)

    def is_untouched(self, name: str) -> bool:
        """Whether the trial has put no pod of its own there."""
        return all(claim.state is not State.RESERVED for claim in self.node(name).claims)

    def rules_of(self, pod: Pod) -> Rules:
        rules = Rules(pod, self.fleet.nodes.values(), self.volumes)
        all_matter = rules.concern_other_pods
        for other, name in self._residents:
            if all_matter or other.spec.affinity:
                rules.note(other, self.fleet.nodes[name])
        return rules

    def offered(self, rules: Rules) -> list[str]:
        return [name for name in self.allowed(rules) if not any(self.passing_obstacles(rules, name))]

    def fill(self, pod: Pod, applicant: Applicant, most: int) -> Counter[str]:
        """Add up to `most` replicas, and return how many each node got."""
        rules, placed = self.rules_of(pod), Counter[str]()
        allowed = self.allowed(rules) if rules.concern_other_pods else []
        offered = self.plan.table.mask(self.offered(rules))
        for _ in range(most):
            replica = as_pending(pod, applicant, rules)
            replica.ref = pod.ref._replace(uid=f"replica {next(self._replica_numbers)}")
            allowance = self.plan.allowance
            if (found := self._place(replica, offered)) is None:
                break
            name = found.node
            placed[name] += 1
            self.places[name] -= 1 + allowance - self.plan.allowance  # each borrowed GPU has a holder
            self._residents.append((pod, name))
            rules.note(pod, self.fleet.nodes[name])
            if self.places[name] == 1:
                self.plan.bar(name)
            if rules.concern_other_pods:  # a replica can also open nodes, as when it evens out a spread
                offered = self.plan.table.mask(
                    [n for n in allowed if not any(self.passing_obstacles(rules, n))]
                )
            elif any(self.passing_obstacles(rules, name)):
                offered = offered & ~self.plan.table.mask([name])
        return placed

    def passing_obstacles(self, rules: Rules, name: str) -> Iterator[Obstacle]:
        labels = self.fleet.nodes[name].metadata.labels
        return rules.passing_obstacles(labels, self.node(name).free, self.places[name])

    def gpu_obstacle(self, applicant: Applicant, rules: Rules, name: str) -> Obstacle | None:
        """The extender's refusal, once it has borrowed what it can."""
        node, placer = self.node(name), self.plan
        outcome = placer.fit(node, applicant)
        if isinstance(outcome, Refusal) and (lendable := {gpu.uuid for gpu in node.gpus if gpu.lendable}):
            gpus = opened(sorted(node.gpus, key=lambda gpu: gpu.lendable))
            outcome = placer.fit(structs.replace(node, gpus=gpus), applicant)
            if not isinstance(outcome, Refusal):
                if len(lendable & {uuid for each in outcome for uuid in each.gpus}) > self.plan.allowance:
                    return _BORROWING_LIMIT
                spare_mib = node.free.memory_mib - rules.wants.memory_mib
                if self.places[name] == 1 or 0 <= spare_mib < HOLDER_WANTS.memory_mib:
                    return _NO_ROOM_FOR_HOLDER
        if not isinstance(outcome, Refusal):
            return None
        if holds := {claim.uid for claim in node.claims if claim.hold}:
            unheld = placer.fit(node.without(holds), applicant)
            outcome = outcome if isinstance(unheld, Refusal) else Refusal(Cause.HELD)
        if outcome.cause is Cause.NO_INVENTORY:
            return _NO_ENFORCER if shows_gpus(self.fleet.nodes[name]) else _NO_GPUS
        return Obstacle(outcome.cause.code, outcome.fact, outcome.cause.advice)

    def allowed(self, rules: Rules) -> list[str]:
        return [name for name in self.names if not any(rules.lasting_obstacles(self.fleet.nodes[name]))]

    def _start(self, plan: LendingSnapshot) -> None:
        """Carry on from a plan. A node with one place left has none for a holder beside the pod."""
        crowded = {name for name, places in self.places.items() if places < 2}
        self.plan = LendingSnapshot(plan, {}, crowded, plan.allowance)


def as_pending(pod: Pod, applicant: Applicant, rules: Rules) -> PendingPod:
    workload = pod.workload(group_of(pod))
    return PendingPod(pod.ref, applicant, rules.wants, pod.spec.priority, workload=workload)


def _placer_for(fleet: Fleet, with_holds: bool) -> Snapshot:
    """As an extender that had just started would have it."""
    cache, warmup = fleet.cache, ScorerWarmup()
    placer = placer_for(fleet)
    for claim in cache.ledger.claims():
        if claim.charges:
            warmup.note(fleet.pods[claim.uid])
    finish(warmup.observe(placer))
    snapshot = Snapshot(placer)
    for hold in recorded_holds(placer, cache.queue, fleet.now()) if with_holds else ():
        snapshot.add(hold)
    return snapshot
