"""What the webhook decides about a new pod: refuse it, leave it, or prepare it for the extender."""

import copy
import re
from collections.abc import Set
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from gpuslice.admission import (
    caveats,
    copies,
    draining,
    hami,
    hiding,
    leftovers,
    memory_resource,
    shares,
    target,
)
from gpuslice.admission.containers import containers_of, take_out
from gpuslice.admission.remark import Remark, Translation
from gpuslice.core.placement.fit import screen_anywhere
from gpuslice.core.policy.resolve import Applicant
from gpuslice.core.policy.spec import Policy
from gpuslice.core.request import keys
from gpuslice.core.request.assignment import has_slices
from gpuslice.core.request.keys import DEFAULT_SCHEDULER
from gpuslice.core.request.refusal import ABOUT_THE_CLASS, Cause
from gpuslice.core.request.types import Request
from gpuslice.core.request.typos import check_keys
from gpuslice.core.request.values import BadAnnotation
from gpuslice.kube.records import Json, Pod

REQUIRED_PLUGINS = "required-plugins.noderesource.dev"
_PLUGIN_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.+-]*")


@dataclass(frozen=True, kw_only=True)
class Routing:
    scheduler: str = DEFAULT_SCHEDULER  # the one that has the extender
    taken_over: frozenset[str] = frozenset()
    allowed: frozenset[str] = frozenset()
    runtime_class: str = "nvidia"
    translates_hami: bool = False


class Decision(NamedTuple):
    refusal: Remark | None = None
    patch: tuple[Json, ...] = ()
    warnings: tuple[Remark, ...] = ()

    def apply(self, pod: Json) -> None:
        """As the API server does with the patch."""
        for change in self.patch:
            section, field = change["path"].split("/")[1:]
            if change["op"] == "remove":
                del pod[section][field]
            else:
                pod[section][field] = change["value"]


def admit(
    body: Json, policy: Policy, routing: Routing, needs_the_plugin: shares.NeedsThePlugin | None = None
) -> Decision:
    """Safe to repeat: the API server calls again if another webhook adds a container."""
    asked, pod, warnings = body, msgspec.convert(body, Pod), list[Remark]()
    if _scheduler(body) in routing.allowed:
        return Decision()

    def take(translation: Translation) -> None:
        nonlocal asked, pod
        translated, remarks = translation
        warnings.extend(remarks)
        if translated is not asked:
            asked, pod = translated, msgspec.convert(translated, Pod)

    try:
        take(copies.shed(asked, pod))
        if routing.translates_hami:
            take(hami.translate(asked, policy))
        take(memory_resource.translate(asked))
        take(shares.translate(asked, pod, policy, needs_the_plugin))
        take(target.pin(asked, pod))
        if has_slices(pod.metadata.annotations):
            pod.group()  # for what it raises
            take(leftovers.translate_choices(asked))
        applicant = pod.applicant()
    except BadAnnotation as error:
        return Decision(Remark(str(error), error.key))
    if applicant is None:
        patch = () if asked is body else _changes(body, asked)
        return Decision(None, patch, (*warnings, *leftovers.without_slices(asked)))
    if refusal := (
        forbidden(applicant, pod, policy)
        or _objection(pod, _scheduler(asked), routing)
        or hiding.other_route(pod.metadata.annotations, containers_of(asked))
        or leftovers.beside_slices(asked)
    ):
        return Decision(refusal)
    warnings += (*caveats.of_sizes(applicant, policy), *caveats.of_pod(asked, pod, applicant.request))
    prepared = _prepared(asked, applicant.request, routing)
    warnings += draining.add_hooks(prepared, applicant, policy)
    return Decision(None, _changes(body, prepared), tuple(warnings))


def admit_ephemeral(body: Json, before: Json, routing: Routing) -> Decision:
    """Containers that are added to a sliced pod get no GPU. Those that it had cannot be changed."""
    if _scheduler(body) in routing.allowed or not has_slices(msgspec.convert(body, Pod).metadata.annotations):
        return Decision()
    had = {each.get("name") for each in before.get("spec", {}).get("ephemeralContainers", ())}
    containers = enumerate(body.get("spec", {}).get("ephemeralContainers", ()))
    added = {index: each for index, each in containers if each.get("name") not in had}
    if refusal := hiding.other_route({}, added.values()):
        return Decision(refusal)
    return Decision(
        patch=tuple(
            {"op": "add", "path": f"/spec/ephemeralContainers/{index}/env", "value": hiding.hidden(each)}
            for index, each in added.items()
        )
    )


def check_spelling(body: Json, routing: Routing) -> Decision:
    """For a pod with something that looks like a request, or is one for another system."""
    pod = msgspec.convert(body, Pod)
    if _scheduler(body) in routing.allowed or not pod.containers():
        return Decision()
    try:
        check_keys(pod.metadata.annotations, [container.name for container in pod.containers()])
    except BadAnnotation as error:
        return Decision(Remark(str(error), error.key))
    return Decision(
        warnings=() if has_slices(pod.metadata.annotations) else (*leftovers.without_slices(body),)
    )


def _scheduler(body: Json) -> str:
    return str(body.get("spec", {}).get("schedulerName") or DEFAULT_SCHEDULER)


def forbidden(applicant: Applicant, pod: Pod, policy: Policy) -> Remark | None:
    """What the policy refuses on every node that the pod might get would only leave it Pending."""
    chosen, pools = applicant.service_class(policy), list(policy.pools_within(pod.spec.node_selector))
    if chosen and chosen.pool in pools:
        pools = [chosen.pool]
    refusals = [screen_anywhere(*applicant.case(policy, name)) for name in pools]
    if not (all(refusals) and (refusal := refusals[-1])):
        return None
    text = refusal.sentence(applicant.asked(policy))
    if refusal.cause is Cause.UNKNOWN_CLASS and policy.classes:
        text += f". It has {', '.join(each.name for each in policy.classes)}"
    if refusal.cause is Cause.OTHER_POOL:
        text = (
            f"the pod's class runs only in the pool {refusal.detail}, "
            "which its node selector rules out. Change one of them"
        )
    return Remark(text, keys.CLASS if refusal.cause in ABOUT_THE_CLASS else "")


def _objection(pod: Pod, scheduler: str, routing: Routing) -> Remark | None:
    if pod.spec.node_name:
        return Remark(
            "spec.nodeName skips the scheduler, so the pod would get no GPU. "
            f"Use a node selector instead: kubernetes.io/hostname: {pod.spec.node_name}",
            "spec.nodeName",
        )
    containers = (*pod.spec.init_containers, *(pod.spec.containers or ()))
    limits = (limit for container in containers for limit in container.resources.limits.items())
    if mig := next(
        (name for name, n in limits if name.startswith("nvidia.com/mig-") and str(n) != "0"), None
    ):
        return Remark(
            f"a pod with slices gets no other GPU, so it cannot also ask for {mig}. "
            "Remove one of the requests, or split the pod"
        )
    if any(owner.kind == "DaemonSet" for owner in pod.metadata.owner_references):
        return Remark(
            "a DaemonSet cannot have slices, because autoscalers would count them against "
            "every new node. Use a Deployment",
            "kind",
        )
    if scheduler not in {DEFAULT_SCHEDULER, routing.scheduler, *routing.taken_over}:
        return Remark(
            f"spec.schedulerName is {scheduler}, which cannot assign GPU slices. Remove it, or ask "
            "an admin to list that scheduler in the extender's --take-over-scheduler or --allow-scheduler"
        )
    return None


def _prepared(body: Json, request: Request, routing: Routing) -> Json:
    pod = copy.deepcopy(body)
    spec, annotations = pod["spec"], pod["metadata"]["annotations"]
    spec["schedulerName"] = routing.scheduler
    if routing.runtime_class:
        spec.setdefault("runtimeClassName", routing.runtime_class)
    if keys.GPU_TOLERATION not in spec.setdefault("tolerations", []):
        spec["tolerations"].append(keys.GPU_TOLERATION)

    sliced = {ask.container for ask in request.asks}
    for container in containers_of(pod):
        container["env"] = hiding.hidden(container)
        if container.get("name") in sliced and take_out(container, keys.GPU_RESOURCE):
            annotations.setdefault(keys.GPU_COUNT, str(request.gpu_count))
    _mark(pod, sliced)
    _require_enforcer(annotations)
    return pod


def _mark(pod: Json, sliced: Set[str]) -> None:
    """Count the sliced containers that run at once in the marker, which a ResourceQuota can bound.

    A 1.30 kubelet overlooks a resource that its node lacks only in regular containers, so one of those
    carries the count of the others.
    """
    for container in containers_of(pod):
        take_out(container, keys.MARKER_RESOURCE)
    regular, early = pod["spec"].get("containers") or [], pod["spec"].get("initContainers", ())
    own = [container for container in regular if container.get("name") in sliced]
    sidecars = sum(each.get("name") in sliced and each.get("restartPolicy") == "Always" for each in early)
    for index, container in enumerate(own or regular[:1]):
        others = sidecars if index == 0 else 0
        count = 1 + others if own else max(others, 1)  # never 0, which any scheduler could satisfy
        for section in ("requests", "limits"):
            container.setdefault("resources", {}).setdefault(section, {})[keys.MARKER_RESOURCE] = str(count)


def _require_enforcer(annotations: dict[str, str]) -> None:
    """The runtime reads only the most specific of these keys, so each must name the enforcer."""
    annotations.setdefault(REQUIRED_PLUGINS, "")
    for key, text in annotations.items():
        if key.partition("/")[0] == REQUIRED_PLUGINS:
            names = dict.fromkeys([*_PLUGIN_NAME.findall(text), keys.NRI_PLUGIN])
            annotations[key] = msgspec.json.encode(list(names)).decode()


def _changes(before: Json, after: Json) -> tuple[Json, ...]:
    changes: list[Json] = []
    for section in ("metadata", "spec"):
        old, new = before.get(section, {}), after[section]
        changes += ({"op": "remove", "path": f"/{section}/{field}"} for field in old if field not in new)
        changes += (
            {"op": "add", "path": f"/{section}/{field}", "value": value}
            for field, value in new.items()
            if old.get(field) != value
        )
    return tuple(changes)
