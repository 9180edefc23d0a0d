"""What teams are charged, and what they are promised, worked out anew from the manual."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from gpuslice.lab import checker
from gpuslice.lab.api import Json
from gpuslice.lab.chaos import groups
from gpuslice.lab.chaos.states import is_running, is_waiting, outranks
from gpuslice.lab.checker import name_of

_MOMENTS_KEPT = 2000  # of each team: minutes of a run, and no watch falls that far behind

Footprint = dict[tuple[str, str], int]  # MiB, by node and GPU


class Team(NamedTuple):
    name: str
    guaranteed_mib: int = 0
    max_mib: int | None = None


class Teams:
    def __init__(self, nodes: Sequence[Json], policy: Json) -> None:
        self._usable = dict(checker.usable_mib(nodes))
        self._neighbours = {each["name"]: each.get("maxNeighbours") for each in policy["classes"]}
        self._footprints: dict[object, Footprint] = {}
        self._teams = {
            namespace: Team(
                each["name"],
                checker.mib_of(each.get("guaranteed", "0")),
                checker.mib_of(each["max"]) if "max" in each else None,
            )
            for each in policy.get("teams", ())
            for namespace in each["namespaces"]
        }

    def of(self, pod: Json) -> Team:
        return self._teams.get(pod["metadata"]["namespace"], Team(""))

    def over_its_maximum(self, pod: Json, others: Sequence[Json]) -> Iterator[str]:
        if (team := self.of(pod)).max_mib is not None and self.footprint(pod):
            used = self.charge(self.footprint(each) for each in (pod, *others) if self.of(each) == team)
            if used > team.max_mib:
                yield f"the team {team.name} is charged {used} MiB, over its maximum of {team.max_mib}"

    def may_be_saving_up(
        self,
        unit: Sequence[Json],
        pods: Sequence[Json],
        bound: Sequence[Json],
        most_mib: Callable[[Json], int],
    ) -> bool:
        """Whether the rest of the team's maximum may be kept for a pod that is ahead and needs more."""
        if (team := self.of(unit[0])).max_mib is None:
            return False
        left = team.max_mib - self.charge(self.footprint(each) for each in bound if self.of(each) == team)
        rivals = (each for each in pods if is_waiting(each) and self.of(each) == team and each not in unit)
        ahead = (each for each in rivals if _rank(each) <= max(map(_rank, unit)))
        return any(sum(map(most_mib, groups.starting_with(each, pods))) > left for each in ahead)

    def may_protect(self, pod: Json, *, against: Json) -> bool:
        return self.of(pod).guaranteed_mib > 0 and self.of(pod) != self.of(against)

    def charge(self, footprints: Iterable[Footprint]) -> int:
        """A team pays for no GPU more than once."""
        totals = Counter[tuple[str, str]]()
        for each in footprints:
            totals.update(each)
        return sum(min(mib, self._usable.get(gpu, 0)) for gpu, mib in totals.items())

    def footprint(self, pod: Json) -> Footprint:
        """A bound pod's requests, or the memory that it closes to other teams if that is more."""
        annotations = pod["metadata"].get("annotations", {})
        key = name_of(pod), pod["spec"]["nodeName"], tuple(annotations.items())
        if key not in self._footprints:
            self._footprints[key] = dict(self._charges(pod, annotations))
        return self._footprints[key]

    def _charges(self, pod: Json, annotations: dict[str, str]) -> Iterator[tuple[tuple[str, str], int]]:
        assignment = checker.read_assignment(name_of(pod), annotations)[0]
        for uuid in {uuid for each in assignment.values() for uuid in each.uuids}:
            here = {name: each for name, each in assignment.items() if uuid in each.uuids}
            gpu, mib = (pod["spec"]["nodeName"], uuid), checker.peak(pod, here, lambda a: a.charged_mib)
            neighbours = self._neighbours.get(annotations.get("gpuslice.dev/class"))
            if any(each.mode == "sm-sharing" for each in here.values()):
                neighbours = 0
            yield gpu, mib if neighbours is None else max(mib, self._usable.get(gpu, 0) // (neighbours + 1))


class Guarantees:
    """Follows the pods' history, to judge evictions.

    The extender decides on a view that may be seconds old, while pods end all the time. So an eviction for
    another team is in order if there was any moment in the victim's life at which its team could spare it,
    together with the others that were evicted for other teams since.
    """

    def __init__(self, teams: Teams) -> None:
        self._teams = teams
        self._moments = defaultdict[Team, deque[dict[str, Footprint]]](lambda: deque(maxlen=_MOMENTS_KEPT))
        # These are by UID.
        self._outranked_at_home: set[str] = set()
        self._reclaimable: set[str] = set()
        self.taken_for_others: set[str] = set()
        self.last_to_spare: set[str] = set()  # of those: one more of that size would have been too many

    def note(self, pod: Json, pods: Sequence[Json]) -> None:
        """`pods` are all that there are, just after a change to `pod`."""
        teams, running = self._teams, defaultdict[Team, dict[str, Footprint]](dict)
        for each in filter(is_running, pods):
            running[teams.of(each)][_uid(each)] = teams.footprint(each)
        team, waiting = teams.of(pod), list(filter(is_waiting, pods))
        if team.guaranteed_mib and not (self._moments[team] and self._moments[team][-1] == running[team]):
            self._moments[team].append(running[team])

        if is_running(pod):
            if any(teams.of(each) == team and outranks(each, pod) for each in waiting):
                self._outranked_at_home.add(_uid(pod))
        elif is_waiting(pod):
            mates = (each for each in pods if _uid(each) in running[team])
            self._outranked_at_home.update(_uid(each) for each in mates if outranks(pod, each))

        for wanting in {
            teams.of(each) for each in waiting if each["spec"].get("preemptionPolicy") != "Never"
        }:
            if teams.charge(running[wanting].values()) < wanting.guaranteed_mib:
                self._reclaimable.update(
                    uid for other in running if other != wanting for uid in running[other]
                )

    def may_be_reclaimed(self, pod: Json) -> bool:
        """Whether, in its life, a pod of another team has waited while that had less than its guarantee."""
        return _uid(pod) in self._reclaimable

    def broken_by_eviction(self, pod: Json, pods: Sequence[Json]) -> Iterator[str]:
        team, uid = self._teams.of(pod), _uid(pod)
        if not team.guaranteed_mib or uid in self._outranked_at_home or groups.has_a_waiting_mate(pod, pods):
            return
        if "gpuslice.dev/holders" in pod["metadata"]["annotations"]:
            return  # it may have lost its holder, or a whole-GPU pod may outrank it
        self.taken_for_others.add(uid)
        left = (
            self._teams.charge(each for other, each in moment.items() if other not in self.taken_for_others)
            for moment in self._moments[team]
            if uid in moment
        )
        surplus = max(left, default=0) - team.guaranteed_mib
        if surplus < 0:
            yield f"its eviction left the team {team.name} below its guarantee of {team.guaranteed_mib} MiB"
        elif surplus < self._teams.charge([self._teams.footprint(pod)]):
            self.last_to_spare.add(uid)


def _rank(pod: Json) -> tuple[int, str]:
    return -pod["spec"].get("priority", 0), pod["metadata"].get("creationTimestamp", "")


def _uid(pod: Json) -> str:
    return str(pod["metadata"]["uid"])
