"""What is promised of groups: they start whole, and none stays partly bound."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpuslice.lab.api import Json
from gpuslice.lab.chaos.states import is_running, is_waiting
from gpuslice.lab.checker import name_of

NAME, SIZE = "gpuslice.dev/group", "gpuslice.dev/group-size"


class Group(NamedTuple):
    namespace: str
    name: str
    size: int


class GroupHistory:
    def __init__(self) -> None:
        self.started: set[Group] = set()
        self._seen = defaultdict[Group, set[str]](set)

    def broken_by(self, pod: Json) -> Iterator[str]:
        """Members that have gone count, since one can be deleted while the others' Bindings are in flight."""
        if group := group_of(pod):
            self._seen[group].add(name_of(pod))
            if "nodeName" in pod["spec"]:
                self.started.add(group)
                if (count := len(self._seen[group])) < group.size:
                    yield f"it was bound when only {count} of the {group.size} pods of its group had come"


def group_of(pod: Json) -> Group | None:
    annotations = pod["metadata"].get("annotations", {})
    if NAME not in annotations:
        return None
    return Group(pod["metadata"]["namespace"], annotations[NAME], int(annotations[SIZE]))


def members(pod: Json, pods: Sequence[Json]) -> list[Json]:
    """Those of its group, if it has one."""
    group = group_of(pod)
    return [each for each in pods if group and group_of(each) == group]


def has_a_waiting_mate(pod: Json, pods: Sequence[Json]) -> bool:
    return any(map(is_waiting, members(pod, pods)))


def starting_with(pod: Json, pods: Sequence[Json]) -> list[Json]:
    """The waiting pods that need a place before this one may have its own. Empty if too few have come."""
    group, mates = group_of(pod), members(pod, pods)
    if group is None or any(map(is_running, mates)):
        return [pod]
    waiting = list(filter(is_waiting, mates))
    return waiting[: group.size] if len(waiting) >= group.size else []


def partly_bound(pods: Sequence[Json]) -> Iterator[str]:
    """The extender ends this within a minute, by binding the rest or by evicting."""
    for group, pod in {group_of(pod): pod for pod in pods if is_waiting(pod)}.items():
        mates = members(pod, pods)
        running = sum(map(is_running, mates))
        succeeded = sum(each["status"]["phase"] == "Succeeded" for each in mates)
        if group and running and running + succeeded < group.size:
            yield f"only {running} of the {group.size} pods of its group run, and {name_of(pod)} waits"
