"""Why a group, whose pods start together or not at all, does not start."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from msgspec import structs

from gpuslice.advice import leavers, notes, remedies
from gpuslice.advice.budgets import in_force
from gpuslice.advice.explain import Explanation, Group, explain_nodes
from gpuslice.advice.scheduler_checks import Rules
from gpuslice.advice.surroundings import Surroundings
from gpuslice.advice.trial import Trial
from gpuslice.core.planning.borrowing import BorrowingPlanner
from gpuslice.core.planning.eviction_rules import EvictionRules
from gpuslice.core.planning.groups import hardest_first, missing, waits_for_others
from gpuslice.core.planning.partial_groups import PARTIAL_SECONDS
from gpuslice.core.planning.plan import finish
from gpuslice.core.planning.preemption import PreemptionPlanner
from gpuslice.core.request.refusal import Cause
from gpuslice.core.state.claim import Claim
from gpuslice.core.state.queue import PendingPod, Queue, Wait
from gpuslice.fleet.groups import group_name, group_of
from gpuslice.kube.records import Pod
from gpuslice.terminal.words import counted, some_of

_MOST_SEARCHES = 16  # for pods whose end would let one more member in


class Party(NamedTuple):
    """The waiting members of a group that has none on a node."""

    name: str
    needed: int
    ready: list[PendingPod]  # the oldest first
    unready: list[Pod]  # kube-scheduler does not bring these to the extender

    @property
    def unit(self) -> list[PendingPod]:
        return self.ready[: self.needed]


def party_of(trial: Trial, pod: Pod) -> Party | None:
    """None for a pod that is placed on its own."""
    queue, pods = trial.fleet.cache.queue, trial.fleet.pods
    if not ((own := queue.get(pod.key)) and own.group and waits_for_others(trial.placer, queue, own)):
        return None
    members = queue.members(own.group)
    ready = [each for each in members if each.refused_by_filter or _is_untried(pods[each.uid])]
    if own not in ready:  # its own trouble comes first
        return None
    unready = [pods[each.uid] for each in members if each not in ready]
    return Party(group_name(own.group, pod), missing(trial.placer, queue, own.group), ready, unready)


def _is_untried(pod: Pod) -> bool:
    return not any(each.type == "PodScheduled" for each in pod.status.conditions)


def on_a_begun_group(trial: Trial, pod: Pod) -> Iterator[str]:
    group, placer = group_of(pod), trial.placer
    if group and (placed := placer.placed(group)) and missing(placer, trial.fleet.cache.queue, group) > 0:
        yield (
            f"Of the {group.size} pods of its group {group_name(group, pod)}, {placed} can run. Those are "
            f"evicted if the rest have no room within {PARTIAL_SECONDS} seconds."
        )


def seat(trial: Trial, unit: Sequence[PendingPod]) -> tuple[Trial, list[str], list[PendingPod]]:
    """Place members on a fork until one does not fit. Return it, their nodes, and the members left over."""

    def choices(member: PendingPod) -> int:
        """The extender knows this from the nodes that kube-scheduler offered."""
        return min(len(trial.allowed(Rules(trial.fleet.pods[member.uid]))), len(unit))

    after, nodes = trial.fork(), list[str]()
    members = sorted(hardest_first(trial.placer, list(unit)), key=choices)
    for member in members:
        if not (found := after.fill(trial.fleet.pods[member.uid], member.applicant, 1)):
            break
        nodes += found
    return after, nodes, members[len(nodes) :]


def explain_incomplete(trial: Trial, party: Party) -> Explanation:
    ready, absent = len(party.ready), party.needed - len(party.ready) - len(party.unready)
    fact = f"its group {party.name} needs {party.needed} pods, and has only {ready} ready"
    facts = [f"{counted(absent, 'more pod')} with a slice must be created."] * (absent > 0)
    if party.unready:
        facts.append(
            f"A scheduling gate or kube-scheduler's own checks hold back "
            f"{some_of([pod.name for pod in party.unready])}: gpuslice why -n "
            f"{party.unready[0].metadata.namespace} {party.unready[0].name}"
        )
    whole = [*party.ready, *[party.ready[-1]] * (party.needed - ready)]
    _, nodes, left = seat(trial, whole)
    if left:
        facts.append(f"There is room for {len(nodes)} of {party.needed} such pods now.")
        facts += _on_its_size(trial, whole)
    found = list[str]()
    if absent > 0 and not party.unready:
        create = f"Create {counted(absent, 'more pod')} in the group. {_why_too_few(trial, party)}"
        found += _with_endings(create, trial, whole) if left else [create]
    found += _smaller(trial, party.unit, at_once=bool(found))
    return Explanation([Group(Cause.GROUP_INCOMPLETE.code, fact, trial.names)], None, found, facts)


def _why_too_few(trial: Trial, party: Party) -> str:
    owner = trial.fleet.pods[party.ready[0].uid].metadata.controller
    usual = "its replicas or parallelism are below the group's size, or if a ResourceQuota stops it"
    if owner and owner.kind == "StatefulSet":
        return f"A StatefulSet makes too few if it lacks podManagementPolicy: Parallel, if {usual}."
    return f"A controller makes too few if {usual}."


def explain_no_room(trial: Trial, party: Party, around: Surroundings) -> Explanation:
    after, nodes, left = seat(trial, party.unit)
    pod, applicant = trial.fleet.pods[left[0].uid], left[0].applicant
    explanation = explain_nodes(after, pod, applicant)
    note = (
        f"There is room for {len(nodes)} of the {party.needed} pods of its group {party.name}, which start "
        f"together. What follows is about {'the next' if nodes else 'the first'}, {pod.name}."
    )

    def start(within: Trial) -> Trial | None:
        seated, _, rest = seat(within, party.unit)
        return None if rest else seated

    endings = list(_evictions(trial, party, around)) or list(_endings(trial, party.unit))
    higher = list(remedies.higher_bounds(trial, applicant, start))
    found = [*endings, *_smaller(trial, party.unit, at_once=bool(endings or higher)), *higher]
    facts = [*(() if endings else _on_its_size(trial, party.unit)), note, *explanation.notes]
    return structs.replace(explanation, remedies=found, notes=facts)


def _on_its_size(trial: Trial, unit: Sequence[PendingPod]) -> Iterator[str]:
    """If it is too large ever to start."""
    needed_mib = sum(notes.least_mib(trial, member.applicant) for member in unit)
    if exceeded := list(notes.on_exceeded_limits(trial, "Its group", unit[0].ref.namespace, needed_mib)):
        yield from exceeded
    elif (most := len(seat(trial.emptied(), unit)[1])) < len(unit):
        yield f"Even if every slice ended, there would be room for only {most} of the {len(unit)} pods."


def _smaller(trial: Trial, unit: Sequence[PendingPod], *, at_once: bool) -> Iterator[str]:
    """Unless it must start `at_once`, it may be a size for which other pods must end first."""

    if count := len(seat(trial, unit)[1]):
        yield remedies.smaller_group(count)
    elif not at_once and (count := len(seat(trial.emptied(), unit)[1])):
        yield from _with_endings(remedies.smaller_group(count), trial, unit[:count])


def _with_endings(remedy: str, trial: Trial, unit: Sequence[PendingPod]) -> Iterator[str]:
    return (f"{remedy} That is not enough by itself. {ending}" for ending in _endings(trial, unit))


def _evictions(trial: Trial, party: Party, around: Surroundings) -> Iterator[str]:
    is_sure, seconds = around.budgets is not None, trial.fleet.policy.queue.min_run_seconds
    if victims := _victims(trial, party, around, after=0):
        yield leavers.describe_eviction(trial, victims, sure=is_sure)
    elif (
        trial.fleet.policy.teams
        and (victims := _victims(trial, party, around, seconds))
        and victims.reclaimed
    ):
        yield leavers.describe_later_reclaim(trial, victims, sure=is_sure)


def _victims(trial: Trial, party: Party, around: Surroundings, after: int) -> leavers.Victims | None:
    """The extender's own planner decides, on a queue that has only this group."""
    queue, table, now = Queue(), trial.placer.table, trial.fleet.now() + after
    for member in party.unit:
        names = trial.offered(trial.rules_of(trial.fleet.pods[member.uid]))
        queue.set_wait(
            queue.put(replace(member, wait=None)), Wait(now, table.offer(table.mask(names), names))
        )
    queue.excused = trial.fleet.cache.queue.excused
    index = trial.fleet.cache.holder_index
    planner = PreemptionPlanner(BorrowingPlanner(queue, index.holders, index.relied_on))
    plan = finish(planner.plan(trial.placer, queue, EvictionRules(now, in_force(around.budgets))))
    if not (plan and plan.evictions):
        return None
    going = list(filter(None, (trial.fleet.cache.ledger.claim(each.pod.uid) for each in plan.evictions)))
    return leavers.Victims(going, sum(each.reason == "Reclaimed" for each in plan.evictions))


def _endings(trial: Trial, unit: Sequence[PendingPod]) -> Iterator[str]:
    """If it needs room that is held, the pods that hold it are named among those that go first."""
    for within in (trial, trial.unheld()) if trial.plan.promised else (trial,):
        if going := _fewest_to_end(within, unit):
            yield leavers.describe_ending(within, going)
            return


def _fewest_to_end(trial: Trial, unit: Sequence[PendingPod]) -> list[Claim]:
    going = list[Claim]()
    for _ in range(_MOST_SEARCHES):
        after, _, left = seat(trial.without({claim.uid for claim in going}), unit)
        if not left:
            return going
        pod = trial.fleet.pods[left[0].uid]
        if not (more := leavers.fewest_to_end(after, pod, left[0].applicant, _roomiest(after, pod))):
            break
        going += more
    return []


def _roomiest(trial: Trial, pod: Pod) -> list[str]:
    names = trial.allowed(trial.rules_of(pod))
    return sorted(names, key=lambda name: -max((gpu.free_mib for gpu in trial.node(name).gpus), default=0))
