"""The running pods whose end would let a pod run: those that gpuslice would evict, or else the fewest."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from msgspec import structs

from gpuslice.advice.budgets import MAY_CHOOSE_OTHERS
from gpuslice.advice.rollouts import workload_of
from gpuslice.advice.trial import Trial, as_pending
from gpuslice.core.planning.entitlement import is_reclaim
from gpuslice.core.planning.eviction_rules import EvictionRules
from gpuslice.core.planning.pdb import Budget, Budgets
from gpuslice.core.planning.plan import finish
from gpuslice.core.planning.victims import cheapest_room
from gpuslice.core.policy.resolve import Applicant
from gpuslice.core.request.quantity import format_mib
from gpuslice.core.request.refusal import Refusal
from gpuslice.core.state.claim import Claim, State
from gpuslice.core.state.node import opened
from gpuslice.kube.records import Pod
from gpuslice.kube.records.cluster import DisruptionBudget
from gpuslice.terminal.words import counted, some_of

_SERVERS = ("ReplicaSet", "StatefulSet", "DaemonSet", "ReplicationController")
_MOST_NAMED = 8
_OPTIONS_TRIED = 5
_NODES_SEARCHED = 20


class Victims(NamedTuple):
    claims: Sequence[Claim]
    reclaimed: int  # how many of them

    def __str__(self) -> str:
        idle = sum(claim.idle for claim in self.claims)
        grounds = {
            "idle": idle,
            "above their team's guarantee": self.reclaimed,
            "of lower priority": len(self.claims) - self.reclaimed - idle,
        }
        why = " or ".join(text for text, count in grounds.items() if count > 0)
        return f"{named(self.claims)}, {why}, on {some_of(sorted({claim.node for claim in self.claims}))}"


def evictions(
    trial: Trial, pod: Pod, applicant: Applicant, budgets: Sequence[DisruptionBudget] | None
) -> tuple[str, bool] | None:
    """What the extender's own search would evict, and whether that needs nobody's help."""
    if pod.spec.preemption_policy == "Never":
        return None
    rules, policy = trial.rules_of(pod), trial.fleet.policy
    names = list(filter(trial.is_untouched, trial.offered(rules)))

    def search(within: Sequence[Budget], after: int = 0) -> Victims | None:
        allowed = EvictionRules(trial.fleet.now() + after, Budgets(within))
        room = finish(cheapest_room(trial.placer, as_pending(pod, applicant, rules), allowed, names))
        return Victims(room.victims, sum(map(is_reclaim, room.prices))) if room else None

    in_force = {each.key: budget for each in budgets or () if (budget := each.budget())}
    if victims := search(list(in_force.values())):
        # With none, the pods that have its room are ending already.
        return (describe_eviction(trial, victims, sure=budgets is not None), True) if victims.claims else None
    seconds = policy.queue.min_run_seconds
    if policy.teams and (victims := search(list(in_force.values()), seconds)) and victims.reclaimed:
        return describe_later_reclaim(trial, victims, sure=budgets is not None), True
    if not (in_force and (victims := search([])) and victims.claims):
        return None
    going, then = victims.claims, f"gpuslice would then evict {victims}."
    drawn = {key: sum(_covers(budget, claim) for claim in going) for key, budget in in_force.items()}
    for claim in going:
        if len(several := [key for key, budget in in_force.items() if _covers(budget, claim)]) > 1:
            keys = ", ".join(key for key, count in drawn.items() if count)
            return (
                f"Remove the disruption budgets {keys}: a pod under {len(several)} is never evicted. {then}",
                False,
            )
    short = [
        f"{key} allow {counted(count, 'disruption')}, not {in_force[key].allowed}"
        for key, count in drawn.items()
        if count > in_force[key].allowed
    ]
    return f"Have the disruption budget {', and '.join(short)}. {then}", False


def describe_eviction(trial: Trial, victims: Victims, *, sure: bool) -> str:
    doubt = "" if sure else MAY_CHOOSE_OTHERS
    return f"Wait for gpuslice to evict {victims}.{doubt}{_after_rivals_for(trial, victims.claims)}"


def describe_later_reclaim(trial: Trial, victims: Victims, *, sure: bool) -> str:
    seconds = counted(trial.fleet.policy.queue.min_run_seconds, "second")
    return (
        f"{describe_eviction(trial, victims, sure=sure)} No pod is reclaimed before it has run for {seconds}."
    )


def after_rivals(trial: Trial) -> str:
    """To follow a remedy, given the trial in which that has made room."""
    rivals = some_of([str(each.ref) for each in trial.rivals()], _MOST_NAMED)
    return f" Pods that are ahead in the queue may take that room first: {rivals}." * bool(rivals)


def _after_rivals_for(trial: Trial, going: Sequence[Claim]) -> str:
    return after_rivals(trial.without({claim.uid for claim in going})) if trial.own and trial.line else ""


def _covers(budget: Budget, claim: Claim) -> bool:
    return budget.namespace == claim.namespace and budget.selector.matches(dict(claim.labels))


def fewest_to_end(trial: Trial, pod: Pod, applicant: Applicant, names: Sequence[str]) -> list[Claim]:
    """The fewest pods with slices that a greedy search finds. Those that end by themselves come first."""
    search = _Search(trial, pod, applicant)
    on_nodes = (going for name in names[:_NODES_SEARCHED] for going in search.on(name))
    options = filter(None, map(search.within_bounds, on_nodes))
    for going in sorted(options, key=search.cost)[:_OPTIONS_TRIED]:
        if trial.without({claim.uid for claim in going}).can_run(pod, applicant):
            return going
    return []


def describe_ending(trial: Trial, going: Sequence[Claim]) -> str:
    where, rivals = some_of(sorted({claim.node for claim in going})), _after_rivals_for(trial, going)
    if any(is_server(trial, claim) for claim in going):
        return f"Have {named(going)} stopped, on {where}. A server's replica does not end by itself.{rivals}"
    under_way = " Deletion is under way." * all(claim.ends_by for claim in going)
    return f"Wait for {named(going)} to end, on {where}.{under_way}{rivals}"


def is_server(trial: Trial, claim: Claim) -> bool:
    owner = trial.fleet.pods[claim.uid].metadata.controller
    return claim.ends_by is None and owner is not None and owner.kind in _SERVERS


def named(claims: Sequence[Claim]) -> str:
    return some_of([f"{claim.ref} ({format_mib(claim.mib)})" for claim in claims], _MOST_NAMED)


class _Search:
    """Room on a node and room within the quota and the team's maximum are found one after the other."""

    def __init__(self, trial: Trial, pod: Pod, applicant: Applicant) -> None:
        self._trial, self._pod, self._applicant = trial, pod, applicant
        self._unbounded = trial.unbounded(applicant.namespace)
        self._rules = trial.rules_of(pod)

    def cost(self, going: Sequence[Claim]) -> tuple[int, ...]:
        servers = sum(is_server(self._trial, claim) for claim in going)
        return servers, sum(claim.ends_by is None for claim in going), sum(claim.mib for claim in going)

    def on(self, name: str) -> Iterator[list[Claim]]:
        """The search starts from each GPU's tenants, or it would scatter its choice over several GPUs."""
        node = self._trial.node(name)
        claims = sorted(filter(self._may_end, node.claims), key=self._keenness)
        if not self._is_enough(name, claims):
            return
        by_gpu = ([claim for claim in claims if gpu.uuid in claim.gpus] for gpu in node.gpus)
        for going in [each for each in by_gpu if each and self._is_enough(name, each)] or [claims]:
            for claim in going:
                if self._is_enough(name, rest := [other for other in going if other is not claim]):
                    going = rest
            yield going

    def within_bounds(self, going: list[Claim]) -> list[Claim]:
        """With as many more pods of its namespace and team as their bounds call for."""
        policy, namespace = self._trial.fleet.policy, self._applicant.namespace
        if not policy.is_bounded(namespace):
            return going
        after = self._unbounded.without({claim.uid for claim in going})
        if not (nodes := after.fill(self._pod, self._applicant, 1)):
            return []
        if (quota_mib := policy.quota_mib(namespace)) is not None:
            excess_mib = after.plan.used_mib(namespace) - quota_mib
            going = self._shed(going, excess_mib, lambda claim: claim.namespace == namespace)
        team = policy.team_of(namespace, after.node(min(nodes)).traits.pool)
        if team.max_mib is not None:
            excess_mib = after.plan.teams.mib(team, without=going) - team.max_mib
            kept_mib = self._trial.earmarked_mib(team.name, self._applicant)

            def is_ours(claim: Claim) -> bool:
                return after.plan.team_of(claim).name == team.name

            # Nothing is kept for a pod once it is within the maximum itself. It is then only a rival.
            going = self._shed(going, excess_mib + kept_mib, is_ours) or self._shed(
                going, excess_mib, is_ours
            )
        return going

    def _shed(self, going: list[Claim], excess_mib: int, counts: Callable[[Claim], bool]) -> list[Claim]:
        claims = (claim for node in self._trial.plan.table.nodes for claim in node.claims)
        others = [claim for claim in claims if counts(claim) and self._may_end(claim) and claim not in going]
        while excess_mib > 0 and others:
            best = min(
                others, key=lambda c: (self.cost([c])[:2], c.mib < excess_mib, abs(c.mib - excess_mib))
            )
            others.remove(best)
            going, excess_mib = [*going, best], excess_mib - best.mib
        return going if excess_mib <= 0 else []

    def _may_end(self, claim: Claim) -> bool:
        """To stop one replica of a server for the sake of another gains nothing."""
        if claim.state is not State.BOUND or not claim.charges:
            return False
        is_own = workload_of(self._trial.fleet.pods[claim.uid]) == workload_of(self._pod)
        return not (is_own and is_server(self._trial, claim))

    def _keenness(self, claim: Claim) -> tuple[object, ...]:
        """In this order they get to stay."""
        return not is_server(self._trial, claim), claim.ends_by is not None, claim.mib, claim.ref

    def _is_enough(self, name: str, going: Sequence[Claim]) -> bool:
        trial = self._unbounded
        node = trial.node(name).without({claim.uid for claim in going})
        if any(self._rules.shortages(node.free, trial.places[name] + len(going))):
            return False
        node = structs.replace(node, gpus=opened(node.gpus)) if trial.plan.allowance else node
        return not isinstance(trial.plan.fit(node, self._applicant), Refusal)
