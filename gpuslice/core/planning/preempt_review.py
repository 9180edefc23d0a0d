"""Reviews the victims that kube-scheduler proposes when a sliced pod lacks CPU or memory."""

from collections.abc import Mapping, Sequence

from gpuslice.core.planning.eviction_rules import EvictionRules
from gpuslice.core.planning.plan import Steps
from gpuslice.core.planning.snapshot import Snapshot
from gpuslice.core.planning.victims import VictimSearch, cheapest_room, cost_of
from gpuslice.core.state.claim import Claim
from gpuslice.core.state.queue import PendingPod


def review_victims(
    fleet: Snapshot,
    pod: PendingPod,
    proposed: Mapping[str, Sequence[Claim]],
    rules: EvictionRules,
    may_borrow: bool,
) -> Steps[dict[str, list[Claim]]]:
    """Of the nodes where kube-scheduler would evict for CPU or memory, keep those where the slice fits.

    Victims are added where the slice needs more. Nothing is kept if victims of our own would be as cheap.
    """
    # If room is being made already, that node may now lack CPU.
    held = fleet.promised[pod.uid] if fleet.is_served(pod.uid) else None
    if held:
        proposed = {name: theirs for name, theirs in proposed.items() if name == held.node}
    kept: dict[str, list[Claim]] = {}
    for tier in (rules.quick, rules):
        if kept:
            break
        for name, theirs in proposed.items():
            search, node = VictimSearch(fleet, pod, tier), fleet.table.node(name)
            if room := (yield from search.on(node, below=pod.priority, gone=theirs, may_borrow=may_borrow)):
                victims = sorted([*theirs, *room.victims], key=lambda claim: -claim.priority)
                is_here = all(claim.node == name for claim in room.victims)  # it evicts on one node only
                ours_overdraw = set(room.victims).intersection(search.entitlement.overdrawn_by(victims, node))
                if is_here and not ours_overdraw and not search.entitlement.below_guarantees(victims, node):
                    kept[name] = victims
    if kept and pod.wait and not held:
        ours = yield from cheapest_room(
            fleet, pod, rules, fleet.table.names(fleet.table.offered(pod.wait.offer))
        )
        if ours and ours.cost <= min(map(cost_of, kept.values())):
            return {}
    return kept
