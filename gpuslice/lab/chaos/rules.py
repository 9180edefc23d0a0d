"""What a pod asks for and where it may go, worked out anew. Like the checker, it uses no product code.

It reads only the kinds of request and of policy that `pods.py` makes.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

from gpuslice.lab import checker
from gpuslice.lab.api import Json
from gpuslice.lab.chaos import groups, holds
from gpuslice.lab.chaos.moves import replica_set_of
from gpuslice.lab.chaos.states import outranks
from gpuslice.lab.chaos.teams import Teams
from gpuslice.lab.checker import Assigned, has_finished, name_of

RESIZE = "gpuslice.dev/resize"


class Ask(NamedTuple):
    size: int | Fraction  # MiB, or a portion
    mode: str
    gpus: int

    def mib(self, usable_mib: int) -> int:
        return self.size if isinstance(self.size, int) else math.floor(self.size * usable_mib)


class Rules:
    def __init__(self, nodes: Sequence[Json], policy: Json) -> None:
        self._nodes: dict[str, Json] = {node["metadata"]["name"]: node for node in nodes}
        self._usable = dict(checker.usable_mib(nodes))
        self._pools = {pool["name"]: pool["nodeSelector"] for pool in policy["pools"]}
        self._classes: dict[str, Json] = {each["name"]: each for each in policy["classes"]}
        self._quotas = {each["namespace"]: checker.mib_of(each["gpuMemory"]) for each in policy["quotas"]}
        self._held_percent = policy.get("queue", {}).get("maxHeldPercent", 25)
        self.teams = Teams(nodes, policy)

    def broken_by(self, pod: Json, pods: Sequence[Json]) -> Iterator[str]:
        """What is wrong with a bound pod's place among `pods`, which may include it."""
        yield from self._misassigned(pod)
        yield from self._takes_too_much(pod, pods)

    def broken_by_resize(self, before: Json, pod: Json, pods: Sequence[Json]) -> Iterator[str]:
        """What is wrong with a change to a bound pod's sizes. Owners resize only the container app."""
        old, mib = assignment_of(before), checker.mib_of(_annotations(before).get(RESIZE, ""))
        app = old["app"]
        limit_mib = mib if app.limit_mib == app.request_mib else max(app.limit_mib, mib)
        granted = replace(app, request_mib=mib, limit_mib=limit_mib, resizing_from_mib=app.charged_mib)
        if assignment_of(pod) not in (
            old | {"app": granted},
            old | {"app": replace(app, resizing_from_mib=0)},
        ):
            yield "its assignment changed after it was bound, and not as its owner had asked"
        if _holds_room(pod):
            yield from self._takes_too_much(pod, pods)

    def place_for(self, pod: Json, pods: Sequence[Json]) -> str | None:
        """A node where a waiting pod would break no rule, once any pods that it may preempt had gone.

        The rest of its group must have places too. A group's members are alike, so first fit finds them.
        """
        unit, node = groups.starting_with(pod, pods), None
        bound = list(filter(_holds_room, pods))
        for other in pods:
            if (hold := holds.hold_of(other)) and other not in unit:  # it counts as if it ran there
                bound.append(self._placed(other, hold.node, dict.fromkeys(self._asks(other), hold.gpus)))
        if unit and self.teams.may_be_saving_up(unit, pods, bound, self._most_mib):
            return None
        for member in unit:
            if (placed := self._first_fit(member, bound)) is None:
                return None
            bound.append(placed)
            node = node or placed["spec"]["nodeName"]
        return node

    def unsettled_queue(self, pods: Sequence[Json]) -> Iterator[str]:
        """What must pass once no pod comes or leaves."""
        pools = {gpu: self._pool_of(gpu[0]) for gpu in self._usable}
        yield from groups.partly_bound(pods)
        yield from holds.outlived(pods, {uuid for pod in filter(_holds_room, pods) for uuid in gpus_of(pod)})
        yield from holds.too_many(pods, pools, self._held_percent)

    def _most_mib(self, pod: Json) -> int:
        return sum(ask.mib(max(self._usable.values())) * ask.gpus for ask in self._asks(pod).values())

    def _pool_of(self, node: str) -> str:
        labels = self._nodes[node]["metadata"]["labels"].items()
        return next((name for name, selector in self._pools.items() if selector.items() <= labels), "")

    def _first_fit(self, pod: Json, bound: Sequence[Json]) -> Json | None:
        asks = self._asks(pod)
        staying = [other for other in bound if not self._must_yield(other, to=pod)]
        for name in (name for name in self._nodes if self._may_use(pod, name)):
            here = [other for other in staying if other["spec"]["nodeName"] == name]
            uuids = [uuid for where, uuid in self._usable if where == name]
            empty = set(uuids).difference(*map(gpus_of, here))
            # Which GPUs the whole-GPU pods have is the kubelet's secret, but a node's GPUs are all alike.
            spare = len(empty) - sum(map(_whole_gpus_of, here)) - _whole_gpus_of(pod)
            for choice in itertools.product(*(itertools.combinations(uuids, a.gpus) for a in asks.values())):
                placed = self._placed(pod, name, dict(zip(asks, choice, strict=True)))
                problems = itertools.chain(self._crowded(placed, here), self._over_bounds(placed, bound))
                if len(empty & gpus_of(placed)) <= spare and not any(problems):
                    return placed
        return None

    def _must_yield(self, pod: Json, *, to: Json) -> bool:
        """Unless a guarantee or a disruption budget may protect it."""
        return outranks(to, pod) and not (self.teams.may_protect(pod, against=to) or replica_set_of(pod))

    def _asks(self, pod: Json) -> dict[str, Ask]:
        annotations, asks = _annotations(pod), {}
        whole = annotations.get("gpuslice.dev/whole-gpus")
        gpus = int(whole or annotations.get("gpu-fraction-num-devices", "1"))
        of_pod = "1" if whole else annotations.get("gpu-fraction") or self._class_of(pod).get("size")
        for container in (*pod["spec"].get("initContainers", ()), *pod["spec"]["containers"]):
            prefix = f"nvidia.com/container.{container['name']}."
            if text := of_pod or annotations.get(prefix + "gpu-memory.request"):
                size = checker.mib_of(text) if text[-1].isalpha() else Fraction(text)
                mode = annotations.get(prefix + "gpu-compute.mode", "time-slicing")
                asks[container["name"]] = Ask(size, mode, gpus)
        return asks

    def _class_of(self, pod: Json) -> Json:
        return self._classes.get(_annotations(pod).get("gpuslice.dev/class", ""), {})

    def _may_use(self, pod: Json, node: str) -> bool:
        wanted = pod["spec"].get("nodeSelector", {}) | self._pools.get(self._class_of(pod).get("pool"), {})
        return bool(wanted.items() <= self._nodes[node]["metadata"]["labels"].items())

    def _misassigned(self, pod: Json) -> Iterator[str]:
        node, assignment = pod["spec"]["nodeName"], assignment_of(pod)
        if not self._may_use(pod, node):
            yield f"{node} is outside its selector or its class's pool"
        for container, ask in self._asks(pod).items():
            given = assignment.get(container)
            sizes = [self._usable.get((node, uuid), 0) for uuid in given.uuids] if given else []
            wanted = [(ask.mib(size), ask.mode) for size in sizes if size]
            if not given or wanted != [(given.request_mib, given.mode)] * ask.gpus:
                yield f"container {container} asked for {ask}, and on {node} was given {given}"

    def _takes_too_much(self, pod: Json, pods: Sequence[Json]) -> Iterator[str]:
        others = [other for other in pods if _holds_room(other) and name_of(other) != name_of(pod)]
        yield from self._crowded(pod, others)
        yield from self._over_bounds(pod, others)

    def _crowded(self, pod: Json, others: Sequence[Json]) -> Iterator[str]:
        node, uuids = pod["spec"]["nodeName"], gpus_of(pod)
        sharing = [
            pod,
            *(each for each in others if each["spec"]["nodeName"] == node and uuids & gpus_of(each)),
        ]
        yield from checker.placement_violations([self._nodes[node]], sharing)
        for uuid in uuids:
            tenants = [each for each in sharing if uuid in gpus_of(each)]
            where = f"{uuid} ({', '.join(map(name_of, tenants))})"
            shares_sms = _taken(pod, uuid, lambda assigned: assigned.mode == "sm-sharing")
            if shares_sms and len({each["metadata"]["namespace"] for each in tenants}) > 1:
                yield f"{where} mixes namespaces in sm-sharing mode"
            for tenant in tenants:
                if (most := self._class_of(tenant).get("maxNeighbours")) is None:
                    continue
                if sum(_taken(each, uuid, lambda _: 1) for each in tenants if each is not tenant) > most:
                    yield f"on {where}, {name_of(tenant)} has more neighbours than its class's {most}"

    def _over_bounds(self, pod: Json, others: Sequence[Json]) -> Iterator[str]:
        yield from self.teams.over_its_maximum(pod, others)
        namespace = pod["metadata"]["namespace"]
        if namespace in self._quotas and gpus_of(pod):
            own = (each for each in (pod, *others) if each["metadata"]["namespace"] == namespace)
            used = sum(_taken(each, uuid, lambda a: a.charged_mib) for each in own for uuid in gpus_of(each))
            if used > self._quotas[namespace]:
                yield f"{namespace} uses {used} MiB, over its quota of {self._quotas[namespace]}"

    def _placed(self, pod: Json, node: str, choice: dict[str, tuple[str, ...]]) -> Json:
        annotations = dict(_annotations(pod))
        for container, ask in self._asks(pod).items():
            size = f"{ask.mib(self._usable[node, choice[container][0]])}Mi"
            values = size, size, ask.mode, ",".join(choice[container])
            for part, value in zip(checker.PARTS, values, strict=True):
                annotations[f"nvidia.com/container.{container}.{part}"] = value
        return {
            "metadata": pod["metadata"] | {"annotations": annotations},
            "spec": pod["spec"] | {"nodeName": node},
        }


def assignment_of(pod: Json) -> dict[str, Assigned]:
    return checker.read_assignment(name_of(pod), _annotations(pod))[0]


def awaits_an_answer(pod: Json) -> bool:
    """Whether its owner wants a size that it neither has nor has been told that it cannot have."""
    annotations = _annotations(pod)
    if RESIZE not in annotations or "gpuslice.dev/resize-pending" in annotations:
        return False
    return assignment_of(pod)["app"].request_mib != checker.mib_of(annotations[RESIZE])


def gpus_of(pod: Json) -> set[str]:
    lists = (value for key, value in _annotations(pod).items() if key.endswith(".gpus.devices"))
    return {uuid for text in lists for uuid in text.split(",")}


def is_holder(pod: Json) -> bool:
    return bool(pod["metadata"].get("labels", {}).get("app.kubernetes.io/component") == "holder")


def _annotations(pod: Json) -> dict[str, str]:
    annotations: dict[str, str] = pod["metadata"].get("annotations", {})
    return annotations


def _holds_room(pod: Json) -> bool:
    return bool(pod["spec"].get("nodeName")) and not has_finished(pod)


def _taken(pod: Json, uuid: str, cost: Callable[[Assigned], int]) -> int:
    return checker.peak(pod, {name: a for name, a in assignment_of(pod).items() if uuid in a.uuids}, cost)


def _whole_gpus_of(pod: Json) -> int:
    """A holder's does not count: it has slices on it, or must be given back."""
    limits = (each.get("resources", {}).get("limits", {}) for each in pod["spec"]["containers"])
    return 0 if is_holder(pod) else sum(int(each.get("nvidia.com/gpu", 0)) for each in limits)
