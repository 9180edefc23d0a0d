"""Shows an autoscaler the demand for slices, as Pending placeholder pods that ask for whole GPUs."""

import math
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping

import msgspec
from cachetools import TTLCache
from msgspec import structs

from gpuslice.core.placement.fit import screen, screen_anywhere
from gpuslice.core.placement.packing import least_charge
from gpuslice.core.placement.placer import Placer
from gpuslice.core.planning.bundles import Item, bundle
from gpuslice.core.planning.groups import hardest_first, missing, nodes_for, waits_for_others
from gpuslice.core.planning.lending_snapshot import LendingSnapshot
from gpuslice.core.planning.placeholders import Wanted, Where, spec_of
from gpuslice.core.planning.plan import Notice, Plan, Steps
from gpuslice.core.policy.spec import Policy
from gpuslice.core.policy.terms import Bounds, Terms
from gpuslice.core.request.gpu_selector import GpuChoice
from gpuslice.core.request.refusal import Cause, Refusal
from gpuslice.core.state.node import Node
from gpuslice.core.state.pause_pods import Placeholder
from gpuslice.core.state.queue import PendingPod, Queue

_SETTLE_SECONDS = 3  # a pod that was only just refused may be about to get a borrowed GPU
_FIRST_BACK_OFF, _LONGEST_BACK_OFF = 30, 3600  # for a pod whose placeholder got a node
_SECONDS_FOR_AN_ENFORCER = 600
_SECONDS_AFTER_A_USELESS_NODE = 6 * 3600
_SMALLEST_GPU_MIB = 14_848  # about what a T4 has; assumed while no GPU has been seen
# The device plugin, which may write the only CDI spec, and MPS can both start after the enforcer.
_NOT_YET = (Cause.NO_INVENTORY, Cause.STALE, Cause.NO_ROUTE, Cause.NOT_OFFERED, Cause.MODE_NOT_OFFERED)


class ScaleUpPlanner:
    def __init__(
        self, queue: Queue, placeholders: Mapping[str, Placeholder], other_schedulers: Container[str]
    ) -> None:
        """The caller keeps `queue` and `placeholders` up to date."""
        self._queue = queue
        self._placeholders = placeholders
        self._other_schedulers = other_schedulers
        self._policy = Policy()
        self._now = 0.0
        self._inherited = bool(placeholders)
        self._not_before: dict[str, float] = {}  # by waiting pod
        self._back_offs: dict[str, float] = {}
        self._landed: dict[str, Wanted] = {}  # by bound placeholder. Its pods are not bundled again
        # Why a new node was no use, and the names of old nodes that are none.
        self._useless: TTLCache[Where, str] = TTLCache(1000, _SECONDS_AFTER_A_USELESS_NODE, lambda: self._now)
        self._avoid: TTLCache[Where, set[str]] = TTLCache(
            1000, _SECONDS_AFTER_A_USELESS_NODE, lambda: self._now
        )
        # A full node fails a signpost at once, so none is made again straight away.
        self._posted: TTLCache[tuple[str, str], None] = TTLCache(10_000, _FIRST_BACK_OFF, lambda: self._now)
        self._told: set[str] = set()
        self._inputs: object = None
        self._wanted: list[Wanted] = []

    def plan(self, placer: Placer, now: float, allowance: int, provided_for: Container[str]) -> Steps[Plan]:
        """`allowance` is how many more GPUs may be borrowed, and borrowing will serve `provided_for`."""
        self._now, plan = now, Plan()
        if self._policy is not placer.policy:
            self._policy = placer.policy
            self._useless.clear()
        demand = yield from self._by_whole_groups(placer, self._demand(placer, provided_for), allowance)
        self._landed = {uid: wanted for uid, wanted in self._landed.items() if uid in self._placeholders}
        self._match()  # before pods that have arrived since change the shapes
        covered = {item.uid for wanted in self._landed.values() for item in wanted.bundle.items}
        yield from self._bundle(
            placer, [pod for uid, pod in demand.items() if uid not in covered], allowance, plan
        )
        surplus, plan.placeholders = self._match()
        for uid, wanted in self._landed.items():
            is_needed = any(item.uid in demand for item in wanted.bundle.items)
            each = self._placeholders.get(uid)
            if each and (not is_needed or self._makes_way(placer.table.node(each.node), wanted)):
                surplus.append(each)
        plan.deletions = [each.pod for each in surplus]
        self._post_signs(placer, plan)
        return plan

    def refused(self, wanted: Wanted, why: str) -> list[Notice]:
        """For a placeholder that could not be made. One pod's odd constraints must not hold up the others."""
        self._back_off(wanted)
        return self._tell(wanted.bundle.items, f"No node could be requested for this pod, because {why}.")

    def _demand(self, placer: Placer, provided_for: Container[str]) -> dict[str, PendingPod]:
        """The pods that no node has room for, even by borrowing."""
        if not self._policy.scale_up.enabled or not self._policy.shares_anywhere:
            return {}
        waiting = {pod.uid: pod for pod in self._queue if pod.unschedulable}
        settled_at = self._now + _SETTLE_SECONDS
        first_look, self._inherited = self._now if self._inherited else settled_at, False
        self._not_before = {uid: self._not_before.get(uid, first_look) for uid in waiting}
        self._back_offs = {uid: seconds for uid, seconds in self._back_offs.items() if uid in waiting}
        self._told &= waiting.keys()
        for uid in waiting:
            if uid in provided_for or placer.is_served(uid):
                self._not_before[uid] = max(self._not_before[uid], settled_at)
        return {
            uid: pod
            for uid, pod in waiting.items()
            if self._not_before[uid] <= self._now and pod.scheduler not in self._other_schedulers
        }

    def _by_whole_groups(
        self, placer: Placer, demand: dict[str, PendingPod], allowance: int
    ) -> Steps[dict[str, PendingPod]]:
        """A group asks for nodes once it is complete, for the members that free room would not take."""
        for group, first in {pod.group: pod for pod in demand.values() if pod.group}.items():
            if not waits_for_others(placer, self._queue, first):
                continue
            members, fleet = self._queue.members(group), LendingSnapshot(placer, {}, (), allowance)
            is_complete, nodes = len(members) >= missing(placer, self._queue, group), list[str]()
            for pod in hardest_first(placer, members):
                found = is_complete and pod.wait and fleet.place(pod, nodes_for(fleet, pod, nodes))
                nodes += [found.node] if found else []
                if found or not is_complete:
                    demand.pop(pod.uid, None)
                yield
        return demand

    def _match(self) -> tuple[list[Placeholder], list[Wanted]]:
        """Pair placeholders with what is wanted, and return what is left of each."""
        unmet, surplus = defaultdict(list), []
        for wanted in self._wanted:
            unmet[wanted.shape].append(wanted)
        others = (e for uid, e in self._placeholders.items() if not (e.avoided_by or uid in self._landed))
        for each in sorted(others, key=lambda each: not each.node):
            if not (alike := unmet[each.shape]):
                surplus.append(each)
            elif (found := alike.pop()) and each.node:
                self._landed[each.pod.uid] = found
        return surplus, [each for alike in unmet.values() for each in alike]

    def _bundle(self, placer: Placer, pods: list[PendingPod], allowance: int, plan: Plan) -> Steps[None]:
        policy = self._policy
        most_gpus = min(policy.scale_up.max_gpus, allowance)
        most_gpus -= sum(len(wanted.bundle.gpus) for wanted in self._landed.values())
        bounds = {pod.uid: placer.bounds(pod.applicant, placer.own(pod.uid)) for pod in pods}
        demand = [(pod.ref, pod.applicant, pod.resources, pod.node_rules) for pod in pods]
        inputs = policy, most_gpus, demand, dict(self._useless), dict(self._avoid), bounds
        if inputs == self._inputs:
            return
        while True:
            wanted = yield from self._wanted_for(placer, pods, bounds, most_gpus, plan)
            served = {item.uid for each in wanted for item in each.bundle.items}
            left_out = {
                pod.group
                for pod in pods
                if pod.uid not in served and waits_for_others(placer, self._queue, pod)
            }
            if not any(pod.group in left_out for pod in pods if pod.uid in served):
                break
            pods = [pod for pod in pods if pod.group not in left_out]  # nodes for part of a group are no use
        self._inputs, self._wanted = inputs, wanted

    def _wanted_for(
        self, placer: Placer, pods: list[PendingPod], bounds: Mapping[str, Bounds], most_gpus: int, plan: Plan
    ) -> Steps[list[Wanted]]:
        policy, spent = self._policy, Counter[tuple[str, str]]()
        groups: dict[Where, list[Item]] = defaultdict(list)
        sizes: dict[Where, int] = {}
        for pod in sorted(pods, key=lambda pod: -pod.priority):
            if found := self._on_a_new_node(pod, bounds[pod.uid]):
                where, item, terms = found
                sizes[where] = sizes.get(where) or self._gpu_mib(placer, where)
                mib = least_charge(item.request, sizes[where])
                left = {("quota", pod.ref.namespace): terms.quota.left_mib} if terms.quota else {}
                left |= {("team", terms.team_max.team): terms.team_max.left_mib} if terms.team_max else {}
                if all(spent[bound] + mib <= left_mib for bound, left_mib in left.items()):
                    spent.update(dict.fromkeys(left, mib))
                    groups[where].append(item)
            yield
        wanted = []
        for where, items in groups.items():
            if message := self._useless.get(where):
                plan.notices += self._tell(items, message)
                continue
            bundles = yield from bundle(items, sizes[where], policy.scale_up, most_gpus)
            most_gpus -= sum(len(each.gpus) for each in bundles)
            avoids = where in self._avoid
            wanted += [Wanted(where, each, spec_of(where, each, policy, avoids=avoids)) for each in bundles]
        return wanted

    def _on_a_new_node(self, pod: PendingPod, bounds: Bounds) -> tuple[Where, Item, Terms] | None:
        """None if the policy would keep it off a new node too."""
        policy, chosen = self._policy, pod.applicant.service_class(self._policy)
        pool = policy.pool(chosen.pool if chosen else None) or policy.pool_of(pod.node_rules.selector)
        request, terms = pod.applicant.case(policy, pool.name if pool else "", "", bounds)
        unlinked = structs.replace(request, needs_nvlink=False)  # only a new node's enforcer can tell
        if screen_anywhere(request, terms) or _names_only_old_gpus(request.choice):
            return None
        # An imagined GPU has no model to choose by, and the caller keeps count of the bounds.
        imagined = structs.replace(terms, choice=GpuChoice(), quota=None, team_max=None)
        item = Item(pod.uid, unlinked, pod.resources, pod.priority, imagined)
        return (Where.of(pod.node_rules, request, pool), item, terms)

    def _gpu_mib(self, placer: Placer, where: Where) -> int:
        """The size of a new node's GPUs: as the policy says, or else the largest that such pods have now."""
        selector = msgspec.json.decode(where.selector).items()
        selected = (node for node in placer.table.nodes if selector <= node.labels.items())
        sizes = (gpu.usable_mib for node in selected for gpu in node.gpus)
        return self._policy.scale_up.gpu_memory_mib or max(sizes, default=0) or _SMALLEST_GPU_MIB

    def _makes_way(self, node: Node, wanted: Wanted) -> bool:
        """On a new node it stays until the enforcer reports, or the autoscaler would find that node idle."""
        if not node.name:
            return False
        where, request = wanted.where, wanted.bundle.items[0].request
        refusal = screen(node.traits, request, self._policy.for_pool(node.traits.pool).terms(request))
        if not (refusal or any(where.choice.admits(gpu.uuid, gpu.model, gpu.parent) for gpu in node.gpus)):
            refusal = Refusal(Cause.NOT_CHOSEN)
        if not refusal and node.traits.most_linked < where.linked_gpus:
            refusal = Refusal(Cause.NO_NVLINK)
        reserve = self._policy.borrowing.reserved_gpus_per_node
        if not refusal and reserve and len(node.gpus) - reserve < request.gpu_count:
            refusal = Refusal(Cause.RESERVED)
        age = math.inf if node.created_at is None else self._now - node.created_at
        avoided = self._avoid.get(where, set())
        if refusal is None or node.name in avoided:
            self._back_off(wanted)
        elif age > 2 * _SECONDS_FOR_AN_ENFORCER:  # it says nothing about the nodes that would be added
            self._avoid[where] = {*avoided, node.name}
        elif refusal.cause in _NOT_YET and age < _SECONDS_FOR_AN_ENFORCER:
            return False
        else:
            self._useless[where] = (
                f"No node is requested for this pod, because the new node {node.name} was no use to one like "
                f"it: {refusal.sentence(request)}. "
                "Requests resume within six hours, or when the SharingPolicy changes."
            )
        return True

    def _post_signs(self, placer: Placer, plan: Plan) -> None:
        """Keep a signpost on each node that some placeholder must avoid, for as long as it must."""
        needed = {
            (node, where.group)
            for where in {each.where for each in (*self._wanted, *self._landed.values())}
            for node in self._avoid.get(where, ())
            if placer.table.node(node).name
        }
        for each in self._placeholders.values():
            if (sign := (each.node, each.avoided_by)) in needed:
                needed.remove(sign)
            elif each.avoided_by:
                plan.deletions.append(each.pod)
        plan.signposts = sorted(needed - self._posted.keys())
        self._posted.update(dict.fromkeys(plan.signposts))

    def _back_off(self, wanted: Wanted) -> None:
        """Ever longer, since a pod may be unschedulable for a reason that no new node cures."""
        for item in wanted.bundle.items:
            seconds = self._back_offs.get(item.uid, _FIRST_BACK_OFF)
            self._not_before[item.uid] = self._now + seconds
            self._back_offs[item.uid] = min(seconds * 2, _LONGEST_BACK_OFF)

    def _tell(self, items: Iterable[Item], message: str) -> list[Notice]:
        untold = [pod for item in items if item.uid not in self._told and (pod := self._queue.get(item.uid))]
        self._told.update(pod.uid for pod in untold)
        return [Notice(pod.ref, "NoScaleUp", message) for pod in untold]


def _names_only_old_gpus(choice: GpuChoice) -> bool:
    return bool(choice.allow) and all(name.upper().startswith(("GPU-", "MIG-")) for name in choice.allow)
