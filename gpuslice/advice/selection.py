"""Finds the pods of a workload, or of a selector."""

from collections import defaultdict
from collections.abc import Sequence

import msgspec

from gpuslice.advice.pod_status import Subject
from gpuslice.advice.targets import BUILT_IN, POD, Kind, kinds_in
from gpuslice.fleet.load import explaining_denial, explaining_selector, pods_path
from gpuslice.kube.api import Api, ignoring
from gpuslice.kube.records import Json, Object
from gpuslice.kube.records.detailed_pods import DetailedPod

_Key = tuple[str, str]  # kind and name


async def pods_matching(api: Api, namespace: str | None, selector: str = "") -> list[Subject]:
    with explaining_denial(namespace):
        bodies = await items_matching(api, pods_path(namespace), selector)
    return [Subject(msgspec.convert(body, DetailedPod), body["spec"]) for body in bodies]


async def items_matching(api: Api, path: str, selector: str) -> list[Json]:
    with explaining_selector(selector, "app=web"):
        return await api.items(path, Json, labelSelector=selector)


async def pods_of(api: Api, namespace: str, kind: Kind, name: str, pods: Sequence[Subject]) -> list[Subject]:
    """Those among a namespace's pods. For Kubernetes' own workloads, this takes no right but to list pods."""
    if kind.name == "Service" and kind in BUILT_IN:
        service = await api.get(kind.path(namespace, name), Json)
        labels = service["spec"].get("selector") if service else None
        return [each for each in pods if labels and labels.items() <= each.pod.metadata.labels.items()]
    owned: dict[_Key, set[_Key]] = defaultdict(set)
    for each in pods:
        owned[each.pod.metadata.workload].add((POD.name, each.pod.name))
    objects: list[tuple[str, Object]] = [(POD.name, each.pod) for each in pods]
    if kind.name == "CronJob" or kind not in BUILT_IN:
        objects += await _owners(api, namespace, [each.pod for each in pods], kind)
    for own_kind, one in objects:
        for owner in one.metadata.owner_references:
            owned[owner.kind, owner.name].add((own_kind, one.name))
    found, fresh = set[_Key](), {(kind.name, name)}
    while fresh:
        found |= fresh
        fresh = {child for key in fresh for child in owned[key]} - found
    return [each for each in pods if (POD.name, each.pod.name) in found]


async def _owners(api: Api, namespace: str, objects: Sequence[Object], top: Kind) -> list[tuple[str, Object]]:
    """All objects of the kinds that lie between these and the top, as far as the caller may list them."""
    found, seen = list[tuple[str, Object]](), {POD.name, top.name}
    while fresh := {
        owner.kind: owner.api_version
        for each in objects
        for owner in each.metadata.owner_references
        if owner.kind not in seen
    }:
        seen |= fresh.keys()
        for name, api_version in fresh.items():
            for kind in (each for each in await kinds_in(api, api_version) if each.name == name):
                with ignoring(403):
                    found += ((name, each) for each in await api.items(kind.path(namespace), Object))
        objects = [each for _, each in found]
    return found
