"""Finds the best node for a pod among many, whose pools may give it different terms."""

import functools
from collections.abc import Collection, Iterable, Iterator

import numpy as np
from cachetools import LRUCache
from msgspec import structs

from gpuslice.core.placement.expected_waste import ExpectedWaste
from gpuslice.core.placement.fit import fit, screen
from gpuslice.core.placement.outcomes import Outcomes, outcomes
from gpuslice.core.placement.packing import Packing, largest_first
from gpuslice.core.placement.scorer import Demand, Scorer
from gpuslice.core.placement.search import TRIES_PER_POD, Search
from gpuslice.core.placement.search import Placement as Placement
from gpuslice.core.placement.table import Mask, Table
from gpuslice.core.policy.resolve import Applicant, Case
from gpuslice.core.policy.spec import Policy
from gpuslice.core.policy.teams import Team
from gpuslice.core.policy.terms import UNBOUNDED, Allowance, Bounds
from gpuslice.core.request.assignment import Slices, charges_of
from gpuslice.core.request.group import Group
from gpuslice.core.request.refusal import Refusal
from gpuslice.core.request.types import Request
from gpuslice.core.state.claim import Claim, Hold, Resources, State
from gpuslice.core.state.ledger import Ledger
from gpuslice.core.state.node import Gpu, Node
from gpuslice.core.state.queue import PendingPod
from gpuslice.core.state.team_use import Counting, Earmark, TeamUse, charges


class Placer:
    def __init__(self, ledger: Ledger, scorer: Scorer | None = None) -> None:
        self.ledger = ledger
        self.scorer = scorer or ExpectedWaste()
        self.table = Table()
        self.policy = Policy()
        self.used, self.promised, self.priorities = ledger.used, ledger.promised, ledger.priorities
        self.earmarks: dict[str, Earmark] = {}  # by the team's name
        self._teams = TeamUse(self.policy)
        self._terms: LRUCache[object, tuple[Policy, Outcomes]] = LRUCache(1024)

    def catch_up(self, now: float) -> None:
        """Bring the table in line with the ledger."""
        self.ledger.expire(now)
        for name, gained in self.ledger.take_changed().items():
            self._set(name, self.ledger.node(name), gained=gained)
        self.table.tidy()

    def _set(self, name: str, node: Node | None, *, gained: bool = False) -> None:
        self.table.set(name, node, gained=gained)
        self.teams.set(name, node)

    @property
    def teams(self) -> TeamUse:
        if self._teams.policy is not self.policy:
            self._teams = TeamUse(self.policy, self.table.nodes)
        return self._teams

    @teams.setter
    def teams(self, use: TeamUse) -> None:
        self._teams = use

    def team_of(self, claim: Claim) -> Team:
        return self.policy.team_of(claim.namespace, self.table.node(claim.node).traits.pool)

    def hold_of(self, uid: str) -> Claim | None:
        claim = self.promised.get(uid)
        return claim if claim and claim.state is State.NOMINATED else None

    def is_owed(self, hold: Claim, *, by: str) -> bool:
        """Whether a hold is within the guarantee of a team that the namespace `by` is not in."""
        theirs, pool = self.team_of(hold), self.table.node(hold.node).traits.pool
        if not theirs.guaranteed_mib or theirs is self.policy.team_of(by, pool):
            return False
        return self.teams.mib(theirs, Counting.FIRM, [hold]) + hold.mib <= theirs.guaranteed_mib

    def placed(self, group: Group) -> int:
        """How many of its members have a node, or are about to."""
        return sum(c.state > State.NOMINATED and c.ends_by is None for c in self.ledger.members(group))

    def is_served(self, uid: str) -> bool:
        """Whether a waiting pod has room, or soon will. One with an aged hold may yet find some sooner."""
        return uid in self.promised and self.promised[uid].hold is not Hold.AGED

    def own(self, uid: str) -> list[Claim]:
        """What a pod has been promised, which must not count against it."""
        return [claim] if (claim := self.promised.get(uid)) else []

    def used_mib(self, namespace: str) -> int:
        return self.used.get(namespace, 0)

    def most_mib(self, applicant: Applicant) -> int:
        """The pod is charged no more than this on any node."""
        return max(self.table.sizes.values) * applicant.request.gpu_count * len(applicant.request.asks)

    def bounds(self, applicant: Applicant, going: Collection[Claim] = ()) -> Bounds:
        """What is left of the pod's quota and of its team's maximum, once the claims in `going` have gone."""
        namespace, quota = applicant.namespace, None
        if not self.policy.is_bounded(namespace):
            return UNBOUNDED
        if (quota_mib := self.policy.quota_mib(namespace)) is not None:
            freed = sum({claim.uid: claim.mib for claim in going if claim.namespace == namespace}.values())
            quota = Allowance(quota_mib, quota_mib - self.used_mib(namespace) + freed)
        teams = []
        for team in self.policy.teams_of(namespace).values():
            if team.max_mib is not None:
                used = self.teams.mib(team, Counting.ALL, going) - self._surge_mib(applicant, team, going)
                if (earmark := self.earmarks.get(team.name)) and applicant not in earmark.spent_by:
                    used += earmark.mib
                teams.append(Allowance(team.max_mib, team.max_mib - used, team.name))
        return Bounds(quota, tuple(teams))

    def near_bounds(self, applicant: Applicant, going: Collection[Claim] = (), pods: int = 1) -> Bounds:
        """Only those that so many such pods could reach. Most are far from full, and checks take time."""
        if not self.policy.is_bounded(applicant.namespace):
            return UNBOUNDED
        most_mib = pods * self.most_mib(applicant)
        near = self.bounds(applicant).without_idle(most_mib)
        return self.bounds(applicant, going).without_idle(most_mib) if near and going else near

    def bounds_on(self, pod: PendingPod) -> Bounds:
        """Those that a waiting pod, or its whole group, could reach."""
        return self.near_bounds(pod.applicant, self.own(pod.uid), pod.group.size if pod.group else 1)

    def _surge_mib(self, applicant: Applicant, team: Team, going: Collection[Claim]) -> int:
        """A rolling update's new pod may count on the room of an old one, or neither would move.

        So may those of the team's other updates, or one that is stuck would stop the rest.
        """
        if not applicant.deployment:
            return 0
        uids = {claim.uid for claim in going}

        def staying(replicas: Iterable[Claim]) -> list[Claim]:
            return [c for c in replicas if c.is_running and c.uid not in uids and self.team_of(c) is team]

        own = staying(self.ledger.replicas(applicant.namespace, applicant.deployment))
        if not (old := [claim for claim in own if claim.workload.controller != applicant.controller][:1]):
            return 0
        for replicas in map(staying, self.ledger.deployments(team.namespaces)):
            if replicas != own and len({claim.workload.controller for claim in replicas}) > 1:
                old.append(min(replicas, key=lambda claim: claim.mib))
        return sum(charges(self.policy, self.table.node(claim.node), [claim])[team.name] for claim in old)

    def observe(self, request: Request, resources: Resources, models: frozenset[str] | None) -> None:
        """Show the scorer a pod, which may use only `models` if they are given."""
        for ask in largest_first(request):
            # A request that no GPU could hold says nothing about what will fill a gap.
            if not isinstance(ask.size, int) or ask.size <= max(self.table.sizes.values):
                self.scorer.learn(Demand.of(ask, request.gpu_count, resources, models))
                resources = Resources()  # the pod's CPU and memory count once

    def find(self, applicant: Applicant, offered: Mask, going: Collection[Claim] = ()) -> "FilterResult":
        """The claims in `going` do not count against the pod's bounds. They still take their room."""
        return FilterResult(self, self.terms_by_kind(applicant, going), offered, applicant.controller)

    def terms_by_kind(self, applicant: Applicant, going: Collection[Claim] = ()) -> Outcomes:
        """What the policy makes of a pod on the table's kinds of node: a refusal, or a case to search.

        Remembered without the pod's owner, since many workloads ask for the same.
        """
        kinds, bounds = self.table.kinds, self.near_bounds(applicant, going)
        key = applicant.request, applicant.namespace, kinds, len(kinds.values), bounds
        if not (known := self._terms.get(key)) or known[0] is not self.policy:
            anyone = Applicant(applicant.request, applicant.namespace)
            known = self._terms[key] = self.policy, outcomes(self.policy, self.table, anyone, bounds)
        return known[1]

    def case(self, node: Node, applicant: Applicant, going: Collection[Claim] = ()) -> Case:
        """What the policy gives a pod on a node, once the claims in `going` have gone."""
        return applicant.case(self.policy, node.traits.pool, node.model, self.bounds(applicant, going))

    def fit(self, node: Node, applicant: Applicant) -> tuple[Slices, ...] | Refusal:
        return fit(node, *self.case(node, applicant))

    def refit(self, claim: Claim, applicant: Applicant, gone: Iterable[Claim] = ()) -> Placement | None:
        """Whether the room that is kept for a pod is really there, as the node and the policy are now.

        Holds behind it are left out: each is booked on top of the pods that it waits for.
        """
        node, held = self.table.node(claim.node), claim.gpus
        near = self.near_bounds(applicant)
        others = self.promised.values() if near else node.claims
        going = [*self.own(claim.uid), *gone, *(other for other in others if _is_behind(other, claim))]
        node = node.without({other.uid for other in going})
        bounds = self.near_bounds(applicant, going) if near else UNBOUNDED
        request, terms = applicant.case(self.policy, node.traits.pool, node.model, bounds)
        assignment = Packing([gpu for gpu in node.gpus if gpu.uuid in held], request, terms).run()
        if assignment and not screen(node.traits, request, terms):
            return Placement(node.name, assignment)
        return None

    def claim_for(self, pod: PendingPod, where: Placement, state: State, until: float | None = None) -> Claim:
        node = self.table.node(where.node)
        _, terms = pod.applicant.case(self.policy, node.traits.pool, node.model)
        return Claim(
            pod.uid,
            where.node,
            state,
            charges_of(where.assignment, terms.tenancy),
            pod.resources,
            until,
            namespace=pod.ref.namespace,
            name=pod.ref.name,
            priority=pod.priority,
            workload=pod.workload,
        )

    def hold_for(self, pod: PendingPod, where: Placement, kind: Hold, until: float | None = None) -> Claim:
        return structs.replace(self.claim_for(pod, where, State.NOMINATED, until), hold=kind)

    def joins_a_replica(self, placement: Placement, pod: PendingPod) -> bool:
        """Whether a pod that should be spread would share a GPU with one of its kind."""
        node, applicant = self.table.node(placement.node), pod.applicant
        if pod.uid in self.promised:
            node = node.without({pod.uid})
        uuids = {uuid for slices in placement.assignment for uuid in slices.gpus}
        if not any(applicant.controller in gpu.replicas for gpu in node.gpus if gpu.uuid in uuids):
            return False
        return self.case(node, applicant)[1].spread


def _is_behind(other: Claim, claim: Claim) -> bool:
    if other.state is not State.NOMINATED or claim.state is not State.NOMINATED:
        return other.state is State.NOMINATED
    if claim.workload.group and other.workload.group == claim.workload.group:
        return False  # they start together
    return (other.hold is not Hold.AGED, other.priority) <= (claim.hold is not Hold.AGED, claim.priority)


class FilterResult:
    """One pod against some nodes: a `Search` for each of its cases. Valid until the ledger next changes."""

    def __init__(self, placer: Placer, outcomes: Outcomes, offered: Mask, controller: str | None) -> None:
        self._placer = placer
        self._screened_out: list[tuple[Refusal, Mask]] = []
        cases, table = [], placer.table
        for outcome, is_member in outcomes.items():
            if not (members := offered & is_member.take(table.kind)).any():
                continue
            if isinstance(outcome, Refusal):
                self._screened_out.append((outcome, members))
            else:
                cases.append((members, *outcome))
        self._searches = [
            Search(table, placer.scorer, *case, TRIES_PER_POD // len(cases), controller) for case in cases
        ]

    def observe(self, resources: Resources, *, selective: bool) -> None:
        """Show the scorer a new pod, as most nodes see it. One is `selective` if it picks its nodes."""
        if search := max(self._searches, key=lambda search: np.count_nonzero(search.offered), default=None):
            self._placer.observe(search.request, resources, search.models() if selective else None)

    def best(self, resources: Resources) -> Placement | None:
        found = filter(None, (search.cheapest(resources) for search in self._searches))
        return min(found, key=lambda entry: entry[0], default=(0, None))[1]

    def fitting(self) -> Mask:
        nowhere = np.zeros(len(self._placer.table.nodes), np.bool_)
        return functools.reduce(np.logical_or, (search.fitting for search in self._searches), nowhere)

    def any_discouraged(self) -> bool:
        return any(search.any_discouraged() for search in self._searches)

    def refusals(self) -> Iterator[tuple[Refusal, Mask]]:
        yield from self._screened_out
        for search in self._searches:
            yield from search.refusals()

    def most_free(self) -> tuple[str, Gpu] | None:
        """The open GPU with the most free memory, among those that the pod may use."""
        found = filter(None, (search.most_free() for search in self._searches))
        return max(found, key=lambda entry: entry[1].free_mib, default=None)
