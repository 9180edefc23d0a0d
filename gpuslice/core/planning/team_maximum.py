"""At a team's maximum, priority decides: a pod may have others of its team evicted, on any node."""

from collections.abc import Sequence
from functools import cached_property

from gpuslice.core.placement.packing import Packing
from gpuslice.core.placement.placer import Placer
from gpuslice.core.planning.entitlement import Bundle, Entitlement
from gpuslice.core.planning.eviction_rules import EvictionRules
from gpuslice.core.planning.plan import Steps
from gpuslice.core.state.claim import Claim
from gpuslice.core.state.node import Node, opened
from gpuslice.core.state.queue import PendingPod


class TeamMaximum:
    def __init__(
        self, placer: Placer, pod: PendingPod, rules: EvictionRules, entitlement: Entitlement
    ) -> None:
        self._placer = placer
        self._pod = pod
        self._rules = rules
        self._entitlement = entitlement
        self._outranked: dict[str, list[tuple[int, Claim]]] = {}  # by team

    def is_near(self, node: Node) -> bool:
        """Whether the maximum could keep the pod off the node."""
        return bool(self._near) and self._entitlement.team(node).name in self._near

    def floor(self, node: Node, if_free: int) -> int | None:
        """The lowest price among the team's pods. It is `if_free` when some are leaving anyway."""
        if self._leaving:
            return if_free
        return cheapest[0][0] if (cheapest := self._candidates(node)) else None

    def victims(
        self, hold: Claim, node: Node, below: int, chosen: Sequence[Claim], gone: Sequence[Claim]
    ) -> Steps[list[Claim] | None]:
        """Who must go beside those `chosen`, for the hold to be within the maximum. None if none would do."""
        going, more = [*self._leaving, *self._rules.leaving(node), *chosen, *gone], list[Bundle]()

        def is_within(bundles: Sequence[Bundle]) -> bool:
            return self._is_within(hold, node, [*going, *(claim for each in bundles for claim in each)])

        if is_within(more):
            return []
        candidates = [claim for price, claim in self._candidates(node) if price < below]
        if not is_within([tuple(candidates)]):
            return None
        for claim in candidates:
            victims = [*chosen, *(each for bundle in more for each in bundle)]
            bundle = claim not in victims and self._entitlement.bundle(claim, node, below)
            if bundle and not self._entitlement.overdrawn_by([*victims, *bundle], node):
                more.append(bundle)
                if is_within(more):
                    break
            yield
        else:
            return None
        for bundle in more[::-1]:  # a large victim may have made the smaller ones before it needless
            if is_within(fewer := [each for each in more if each is not bundle]):
                more = fewer
        return [claim for bundle in more for claim in bundle]

    def _is_within(self, hold: Claim, node: Node, going: list[Claim]) -> bool:
        placer, going = self._placer, [*going, *self._placer.own(hold.uid)]
        gpus = opened(
            gpu for gpu in node.without({claim.uid for claim in going}).gpus if gpu.uuid in hold.gpus
        )
        return Packing(gpus, *placer.case(node, self._pod.applicant, going)).run() is not None

    @cached_property
    def _near(self) -> set[str]:
        bounds = self._placer.near_bounds(self._pod.applicant, self._placer.own(self._pod.uid))
        return {each.team for each in bounds.teams}

    @cached_property
    def _leaving(self) -> list[Claim]:
        leaving = self._rules.leaving_anywhere(self._placer.ledger)
        return [claim for claim in leaving if self._placer.team_of(claim).name in self._near]

    def _candidates(self, node: Node) -> list[tuple[int, Claim]]:
        """With their prices. The cheapest first, and among equals the largest and then the youngest."""
        placer, team = self._placer, self._entitlement.team(node)
        if team.name not in self._outranked:
            nodes = (
                each for each in placer.table.nodes if placer.policy.for_pool(each.traits.pool).preemption
            )
            lower = (c for each in nodes for c in each.claims if c.idle or c.priority < self._pod.priority)
            ours = (c for c in lower if placer.team_of(c) is team and self._rules.may_evict(c))
            priced = ((price, c) for c in ours if (price := self._entitlement.price(c, node)) is not None)
            self._outranked[team.name] = sorted(priced, key=lambda e: (e[0], -e[1].mib, -e[1].started_at))
        return self._outranked[team.name]
