"""Which pods must be placed together. Such a set is a *unit*, and a pod that goes alone is a unit of one."""

from collections.abc import Collection, Iterable, Iterator

from gpuslice.core.placement.packing import least_charge
from gpuslice.core.placement.placer import Placer
from gpuslice.core.placement.table import Mask
from gpuslice.core.request.group import Group
from gpuslice.core.state.claim import Hold
from gpuslice.core.state.queue import PendingPod, Queue

Unit = list[PendingPod]


def missing(placer: Placer, queue: Queue, group: Group) -> int:
    """How many more members it needs on nodes. Those that exist count, however many have succeeded."""
    needed = group.size
    if excused := queue.excused.get(group):
        needed = max(needed - excused, min(needed, _existing(placer, queue, group)))
    return needed - placer.placed(group)


def has_begun(placer: Placer, queue: Queue, group: Group | None) -> bool:
    """Whether some members run for nothing until the rest do. One with pods to spare is a sweep."""
    if group is None or not 0 < placer.placed(group) < group.size:
        return False
    return _existing(placer, queue, group) <= group.size


def _existing(placer: Placer, queue: Queue, group: Group) -> int:
    return queue.count(group) + sum(claim.is_running for claim in placer.ledger.members(group))


def waits_for_others(placer: Placer, queue: Queue, pod: PendingPod) -> bool:
    """Once one member has a node, the rest and any replacements go as they can."""
    return bool(pod.group and not placer.placed(pod.group) and missing(placer, queue, pod.group) > 1)


def lacks_members(placer: Placer, queue: Queue, group: Group) -> bool:
    """Whether none of its members may start, whatever room there is."""
    return not placer.placed(group) and queue.count(group) < missing(placer, queue, group)


def unit_of(placer: Placer, queue: Queue, pod: PendingPod) -> Unit:
    """Empty while too few of its group have been through filter. Members beyond the size follow singly."""
    if not (pod.group and waits_for_others(placer, queue, pod)):
        return [pod]
    needed, members = missing(placer, queue, pod.group), [m for m in queue.members(pod.group) if m.wait]
    members.sort(key=lambda member: member.uid not in placer.promised)
    return members[:needed] if len(members) >= needed else []


def units(placer: Placer, queue: Queue, pods: Iterable[PendingPod]) -> Iterator[Unit]:
    """A group has the place of its first member."""
    together: dict[Group, bool] = {}
    for pod in pods:
        if pod.group and pod.group not in together:
            together[pod.group] = waits_for_others(placer, queue, pod)
            if unit := unit_of(placer, queue, pod):
                yield unit
        elif not (pod.group and together[pod.group]):
            yield [pod]


def has_its_turn(placer: Placer, unit: Unit) -> bool:
    holds = (placer.hold_of(pod.uid) for pod in unit)
    return bool(unit) and all(hold and hold.hold is Hold.TURN for hold in holds)


def hardest_first(placer: Placer, unit: Unit) -> Unit:
    """Members with few nodes to choose from, or a mate might take them. Then the largest."""
    if len(unit) == 1:
        return unit
    usable_mib = max(placer.table.sizes.values)

    def ease(pod: PendingPod) -> tuple[int, int]:
        choices = min(int(nodes_for(placer, pod).sum()), len(unit))
        return choices, -least_charge(pod.applicant.asked(placer.policy), usable_mib)

    return sorted(unit, key=ease)


def nodes_for(placer: Placer, pod: PendingPod, of_its_mates: Collection[str] = ()) -> Mask:
    """Those that kube-scheduler offered. It cannot see where the rest of the group is about to go."""
    offered = placer.table.offered(pod.wait.offer if pod.wait else None)
    if pod.one_per_node:
        offered[placer.table.columns(list(of_its_mates))] = False
    return offered
