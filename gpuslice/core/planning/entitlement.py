"""Which running pods one waiting pod may have evicted, and at what price.

A victim's price is its priority. Surplus that a pod reclaims for its team's guarantee is cheaper than any of
that, whatever its priority, and that of the team which is furthest above its share is cheapest. Idle
slices are cheaper still.
"""

from collections.abc import Sequence
from functools import cached_property

from gpuslice.core.placement.packing import least_charge
from gpuslice.core.placement.placer import Placer
from gpuslice.core.placement.rules import team_charge
from gpuslice.core.planning import idle
from gpuslice.core.planning.eviction_rules import EvictionRules
from gpuslice.core.policy.teams import NO_TEAM, Team
from gpuslice.core.request.group import Group
from gpuslice.core.state.claim import SYSTEM_PRIORITY, Claim, Hold
from gpuslice.core.state.node import Gpu, Node
from gpuslice.core.state.queue import PendingPod
from gpuslice.core.state.team_use import Counting

_TIER = 2**33  # wider than the range of priorities
_IDLE = -(2**60)  # below every team's tier

Bundle = tuple[Claim, ...]  # pods that are evicted together


def is_idle(price: int) -> bool:
    return price < _IDLE + _TIER // 2


def is_reclaim(price: int) -> bool:
    return price < -_TIER // 2 and not is_idle(price)


class Entitlement:
    def __init__(
        self, placer: Placer, pod: PendingPod, rules: EvictionRules, taken: Sequence[Claim] = ()
    ) -> None:
        """`taken` are victims that were chosen for other members of its group."""
        self._placer = placer
        self._pod = pod
        self._rules = rules
        self._taken = taken
        self._reclaims: dict[object, bool] = {}
        self._groups: dict[object, Bundle | None] = {}
        self._members: dict[Group, Bundle] = {}

    def team(self, node: Node) -> Team:
        return self._placer.policy.team_of(self._pod.ref.namespace, node.traits.pool)

    def reclaims(self, node: Node) -> bool:
        """Whether the pod would be within its team's guarantee there."""
        if not (team := self.team(node)).guaranteed_mib:
            return False
        size = max((gpu.usable_mib for gpu in node.gpus), default=0)
        if (key := (node.traits.pool, node.model, size)) not in self._reclaims:
            request, terms = self._pod.applicant.case(self._placer.policy, node.traits.pool, node.model)
            each_mib = least_charge(request, size) // request.gpu_count
            mib = max(team_charge(Gpu("", size, size), each_mib, ask.mode, terms) for ask in request.asks)
            used = self._placer.teams.mib(team, Counting.FIRM, self._placer.own(self._pod.uid))
            self._reclaims[key] = used + mib * request.gpu_count <= team.guaranteed_mib
        return self._reclaims[key]

    def price(self, claim: Claim, node: Node) -> int | None:
        """To make room on the node, which a member of a group need not be on. None if it must stay."""
        if self._pod.group and claim.workload.group == self._pod.group:
            return None
        if claim.idle and self._may_evict_idle(claim, node):
            return _IDLE + claim.priority
        if self._placer.policy.teams and (theirs := self._placer.team_of(claim)) is not self.team(node):
            if theirs.name not in self._tiers:
                return None
            is_ripe = claim.started_at + self._placer.policy.queue.min_run_seconds <= self._rules.now
            if is_ripe and claim.priority < SYSTEM_PRIORITY and self.reclaims(node):
                return self._tiers[theirs.name] * _TIER + claim.priority
        return claim.priority if claim.priority < self._pod.priority else None

    def _may_evict_idle(self, claim: Claim, node: Node) -> bool:
        gives_way = idle.gives_way(self._placer, claim, self._pod, self.team(node))
        return gives_way and not idle.replaces_an_idle_pod(self._placer, self._pod)

    def bundle(self, claim: Claim, node: Node, below: int) -> Bundle | None:
        """An evictable pod with the rest of its group, if each of them has a price `below`."""
        if (group := claim.workload.group) is None or claim not in (mates := self._needed(group)):
            price = self.price(claim, node)
            return (claim,) if price is not None and price < below else None
        if (key := (group, node.traits.pool, self.reclaims(node), below)) not in self._groups:
            self._groups[key] = mates if all(self._may_go(mate, node, below) for mate in mates) else None
        return self._groups[key]

    def _needed(self, group: Group) -> Bundle:
        """Its oldest members. Those beyond its size can go singly."""
        if group not in self._members:
            members = self._placer.ledger.members(group)
            staying = (
                m for m in members if m.ends_by is None and m.uid not in self._rules.evicted and not m.hold
            )
            self._members[group] = tuple(sorted(staying, key=lambda m: (m.started_at, m.uid))[: group.size])
        return self._members[group]

    def _may_go(self, mate: Claim, node: Node, below: int) -> bool:
        price, pool = self.price(mate, node), self._placer.table.node(mate.node).traits.pool
        is_allowed = self._placer.policy.for_pool(pool).preemption and self._rules.may_evict(mate)
        return is_allowed and price is not None and price < below

    def may_displace(self, hold: Claim, node: Node) -> bool:
        placer, group = self._placer, hold.workload.group
        if group and (group == self._pod.group or placer.placed(group)):
            return False
        if (theirs := placer.team_of(hold)) is self.team(node):
            return hold.priority < self._pod.priority
        # Or a reclaimed pod's successor, if it had the higher priority, would take the room back.
        if (
            hold.hold is not Hold.AGED
            and placer.teams.mib(theirs, Counting.FIRM, [hold]) < theirs.guaranteed_mib
        ):
            return False
        outranks = hold.priority < self._pod.priority and not placer.is_owed(hold, by=self._pod.ref.namespace)
        return outranks or self.reclaims(node)

    def overdrawn_by(self, victims: Sequence[Claim], node: Node) -> list[Claim]:
        """The victims that a disruption budget, or another team's guarantee, cannot lose all of."""
        budgets = self._rules.budgets
        overdrawn = budgets.overdrawn_by([*self._taken, *victims]) if budgets else []
        uids = {claim.uid for claim in (*overdrawn, *self.below_guarantees(victims, node))}
        return [claim for claim in victims if claim.uid in uids]

    def below_guarantees(self, victims: Sequence[Claim], node: Node) -> list[Claim]:
        """The victims of other teams that would be left with less than their guarantee."""
        by_team: dict[str, tuple[Team, list[Claim]]] = {}
        for claim in victims:
            if (
                claim.charges
                and (team := self._placer.team_of(claim)).guaranteed_mib
                and team is not self.team(node)
            ):
                by_team.setdefault(team.name, (team, []))[1].append(claim)
        return [
            claim
            for team, theirs in by_team.values()
            if self._placer.teams.mib(team, Counting.RUNNING, [*self._evicted, *theirs]) < team.guaranteed_mib
            for claim in theirs
            if claim.workload.controller
            or not self._may_evict_idle(claim, node)  # nothing waits for that room
        ]

    @cached_property
    def _evicted(self) -> list[Claim]:
        return list(filter(None, map(self._placer.ledger.claim, self._rules.evicted)))

    @cached_property
    def _tiers(self) -> dict[str, int]:
        """Negative, for each team that has more than its guarantee."""
        standings = {
            team.name: team.standing(self._placer.teams.mib(team, Counting.RUNNING, self._evicted))
            for team in (*self._placer.policy.teams, NO_TEAM)
        }
        above = sorted((name for name in standings if standings[name] > 0), key=standings.__getitem__)
        return {name: -rank for rank, name in enumerate(above, 1)}
