"""What `why` says of a pod's place in the queue, of held room, and of its team."""

import math
from collections.abc import Iterator, Sequence

from gpuslice.advice.pod_status import Event
from gpuslice.advice.trial import Trial
from gpuslice.core.planning import order
from gpuslice.core.planning.order import teams_of
from gpuslice.core.request.quantity import format_mib, in_one_unit
from gpuslice.core.state.claim import Hold
from gpuslice.core.state.queue import PendingPod
from gpuslice.core.state.team_use import Counting
from gpuslice.fleet.gpu_names import GpuNames
from gpuslice.fleet.view import HoldView
from gpuslice.kube.records import Pod
from gpuslice.terminal.words import some_of

_FAREWELLS = {
    "Reclaimed": "It was evicted because its team had more than its guarantee, and another team wanted its "
    "own back. No team loses pods within its guarantee: `gpuslice status` shows what each has borrowed.",
    "GroupIncomplete": "It was evicted because the rest of its group could not be placed. The group starts "
    "again when all of it can.",
}


def farewell(events: Sequence[Event] | None) -> list[str]:
    return [_FAREWELLS[event.reason] for event in events or () if event.reason in _FAREWELLS]


def place_of(trial: Trial, pod: Pod) -> int | None:
    return next((place for place, each in enumerate(trial.line, 1) if each.uid == pod.key), None)


def on_its_place(trial: Trial, pod: Pod) -> Iterator[str]:
    if place := place_of(trial, pod):
        ahead = [str(each.ref) for each in trial.line[: place - 1]]
        behind = f", behind {some_of(ahead)}" * bool(ahead)
        yield f"It is number {place:,} of {len(trial.line):,} in the queue{behind}."


def on_its_hold(hold: HoldView, names: GpuNames) -> str:
    until = "its victims have ended" if hold.kind == Hold.CLEARING else "enough of the pods there have ended"
    return f"Room on {_where(hold.node, hold.gpus, names)} is held for it, until {until}."


def on_others_holds(trial: Trial, nodes: Sequence[str]) -> Iterator[str]:
    """For the nodes where that is what stops the pod."""
    held = [hold for hold in trial.plan.promised.values() if hold.hold and hold.node in nodes]
    for hold in held[:3]:
        where = _where(hold.node, sorted(map(str, hold.gpus)), GpuNames(trial.fleet.nodes[hold.node]))
        why = "has waited long" if hold.hold is Hold.AGED else "has had pods evicted"
        yield f"Room on {where} is held for {hold.ref}, which {why}."


def on_its_team(trial: Trial, pod: Pod) -> Iterator[str]:
    pending = trial.fleet.cache.queue.get(pod.key)
    for team in teams_of(trial.fleet.policy, pending) if pending else ():
        used_mib = trial.placer.teams.mib(team, Counting.RUNNING)
        used, guaranteed, most = in_one_unit(used_mib, team.guaranteed_mib, team.max_mib or 0)
        if team.name:
            guarantee = f"a guarantee of {guaranteed}" if team.guaranteed_mib else "no guarantee"
            maximum = "no max" if team.max_mib is None else f"a max of {most}"
            yield f"Its team {team.name} uses {used}, with {guarantee} and {maximum}."
        if pending and (kept_mib := trial.earmarked_mib(team.name, pending.applicant)):
            yield f"Of that max, {format_mib(kept_mib)} is kept for a pod of the team that has waited longer."
    if pending and (names := _teams_ahead(trial, pending)):
        yield f"Teams that are further below their share get room and holds first: {some_of(names)}."


def _teams_ahead(trial: Trial, pod: PendingPod) -> list[str]:
    """Those with waiting pods of the same priority. A begun group goes first for another reason."""
    placer, queue = trial.placer, trial.fleet.cache.queue
    peers = {each.ref.namespace: each for each in trial.line if each.priority == pod.priority}
    _, standing, _ = order.place_of(placer, queue, pod)
    ahead = (each for each in peers.values() if -math.inf < order.place_of(placer, queue, each)[1] < standing)
    teams = (team for each in ahead for team in teams_of(placer.policy, each))
    return sorted({team.name or "the namespaces in no team" for team in teams})


def _where(node: str, gpus: Sequence[str], names: GpuNames) -> str:
    return f"{some_of([names[uuid] for uuid in gpus], 8)} of {node}"
