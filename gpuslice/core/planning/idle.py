"""Which idle slices may be evicted, for a waiting pod or for a running one that wants to grow."""

from collections.abc import Mapping, Sequence

from gpuslice.core.placement.placer import Placer
from gpuslice.core.planning.eviction_rules import EvictionRules
from gpuslice.core.planning.plan import Notice
from gpuslice.core.policy.teams import Team
from gpuslice.core.request.assignment import Charge, Tenancy
from gpuslice.core.state.claim import SYSTEM_PRIORITY, Claim, Hold, State
from gpuslice.core.state.queue import PendingPod
from gpuslice.core.state.team_use import Counting

EVICTED = "IdleEvicted"  # the reason of a victim's Event
_SECONDS_TO_REPLACE = 60  # that a controller may take, once its pod has ended


def gives_way(placer: Placer, claim: Claim, to: PendingPod | Claim, team: Team) -> bool:
    """Whether a running pod may be evicted, as idle, for a pod of that team."""
    # A closed node may have no enforcer to take the mark off.
    if not claim.idle or claim.priority >= SYSTEM_PRIORITY or placer.table.node(claim.node).traits.closed:
        return False
    if (controller := claim.workload.controller) is None:
        return True
    # Nothing is gained if its replacement would take the room back.
    if controller == to.workload.controller or claim.priority > to.priority:
        return False
    theirs = placer.team_of(claim)
    return theirs is team or placer.teams.mib(theirs, Counting.RUNNING, [claim]) >= theirs.guaranteed_mib


def replaces_an_idle_pod(placer: Placer, pod: PendingPod) -> bool:
    """Such a pod evicts no idle one, or one eviction would go round all the notebooks of StatefulSets."""
    ended_at = placer.ledger.ended_idle.get(pod.workload.controller or "")
    return ended_at is not None and pod.created_at <= ended_at + _SECONDS_TO_REPLACE


def room_to_grow(placer: Placer, claim: Claim, needs: Mapping[str, int], rules: EvictionRules) -> list[Claim]:
    """The pods whose eviction would free `needs`, in MiB by GPU. There are none if that is not enough."""
    if claim.uid in rules.evicted:  # for its neighbour's growth, which the watch has yet to show
        return []
    node, team = placer.table.node(claim.node), placer.team_of(claim)
    others = (each for each in rules.evictable(node) if each.uid != claim.uid and not each.workload.group)
    victims = [each for each in others if gives_way(placer, each, claim, team)]

    def is_enough(going: Sequence[Claim]) -> bool:
        gpus = node.without({growth_of(claim.uid), *(c.uid for c in (*going, *rules.leaving(node)))}).gpus
        return all(gpu.free_mib >= needs[gpu.uuid] for gpu in gpus if gpu.uuid in needs)

    if not (victims and placer.policy.for_pool(node.traits.pool).preemption and is_enough(victims)):
        return []
    for victim in sorted(victims, key=lambda each: (-each.priority, each.mib, each.uid)):
        if is_enough(fewer := [each for each in victims if each is not victim]):
            victims = fewer
    return [] if rules.budgets and rules.budgets.overdrawn_by(victims) else victims


def growth_of(uid: str) -> str:
    """The UID of the hold for a running pod's growth."""
    return f"growth of {uid}"


def hold_for_growth(claim: Claim, needs: Mapping[str, int], until: float) -> Claim:
    """Without it a waiting pod could take the victims' room, and more would be evicted for nothing."""
    charges = tuple(
        Charge(each.gpu, needs[each.gpu], mode=each.mode, tenancy=Tenancy(claim.namespace))
        for each in claim.charges
        if each.gpu and each.gpu in needs
    )
    return Claim(
        growth_of(claim.uid),
        claim.node,
        State.NOMINATED,
        charges,
        until=until,
        namespace=claim.namespace,
        name=claim.name,
        priority=claim.priority,
        hold=Hold.GROWTH,
    )


def farewell(victim: Claim, node: str) -> Notice:
    why = "This pod had done no GPU work for the idleSeconds of its class"
    return Notice(victim.ref, EVICTED, f"Evicted to make room on {node} for another pod. {why}.")
