"""Rewrites a pod that was written for HAMi, which asks for GPU memory with resources, as a request."""

import copy

import msgspec

from gpuslice.admission import foreign
from gpuslice.admission.containers import containers_of, limits_of, take_out
from gpuslice.admission.remark import Remark, Translation
from gpuslice.core.policy.spec import Policy
from gpuslice.core.request import keys
from gpuslice.core.request.ceiling import LONGEST_CAPPED_NAME, PER_PERCENT, format_ceiling
from gpuslice.core.request.types import ComputeMode
from gpuslice.core.request.values import BadAnnotation
from gpuslice.kube.records import Json, Pod

MEMORY, PERCENTAGE, CORES = foreign.HAMI_MEMORY, foreign.HAMI_PERCENTAGE, foreign.HAMI_CORES
_SCHEDULER = "hami-scheduler"


def translate(body: Json, policy: Policy | None = None) -> Translation:
    """Raise BadAnnotation if no request says the same. `nvidia.com/gpu` stays, as the number of GPUs."""
    if not any(map(_uses_hami, containers_of(body))):
        return body, ()
    pod = copy.deepcopy(body)
    annotations = pod.setdefault("metadata", {}).setdefault("annotations", {})
    warnings, percents = list[Remark](), dict[str, int]()
    for container in filter(_uses_hami, containers_of(pod)):
        name, limits = container.get("name", ""), container["resources"]["limits"]
        _add(annotations, foreign.request_for(name, limits), name)
        if str(limits.get(CORES, 0)) != "0":
            percents[name] = foreign.whole_number(name, limits, CORES, "percent", 100)
        if str(limits.get(foreign.HAMI_PRIORITY, 0)) != "0":
            about = f"{foreign.HAMI_PRIORITY} of container {name}"
            warnings.append(Remark(f"{about} is ignored: the pods on a GPU take equal turns", about))
        for resource in (MEMORY, PERCENTAGE, CORES, foreign.HAMI_PRIORITY):
            take_out(container, resource)
        if str(limits.get(keys.GPU_RESOURCE)) == "0":
            take_out(container, keys.GPU_RESOURCE)
    if pod["spec"].get("schedulerName") == _SCHEDULER:
        pod["spec"]["schedulerName"] = keys.DEFAULT_SCHEDULER
    if percents:
        warnings += _set_ceilings(pod, percents, policy or Policy())
    return pod, tuple(warnings)


def _set_ceilings(pod: Json, percents: dict[str, int], policy: Policy) -> list[Remark]:
    """Only sm-sharing has ceilings, so a container that some pool would time-slice gets a warning instead."""
    record, warnings = msgspec.convert(pod, Pod), []
    applicant, pools = record.applicant(), policy.pools_within(record.spec.node_selector)
    asks = [ask for pool in pools for ask in applicant.case(policy, pool)[0].asks] if applicant else []
    for name, percent in percents.items():
        key, about = keys.CONTAINER_CEILING.format(name), f"{CORES} of container {name}"
        if percent == 100:
            reason = "a container with no compute ceiling may use all of the GPU"
        elif {ask.mode for ask in asks if ask.container == name} != {ComputeMode.SM_SHARING}:
            reason = f'compute is limited only with {keys.CONTAINER_MODE.format(name)}: "sm-sharing"'
        elif len(name) > LONGEST_CAPPED_NAME:
            rule = f"needs a container name of at most {LONGEST_CAPPED_NAME} characters"
            raise BadAnnotation(about, str(percent), rule, "Shorten the name")
        elif key in pod["metadata"]["annotations"]:
            reason = f"the pod also has {key}"
        else:
            pod["metadata"]["annotations"][key] = format_ceiling(percent * PER_PERCENT)
            continue
        warnings.append(Remark(f"{about} is ignored: {reason}", about))
    return warnings


def _uses_hami(container: Json) -> bool:
    return not {MEMORY, PERCENTAGE, CORES}.isdisjoint(limits_of(container))


def _add(annotations: dict[str, str], request: dict[str, str], container: str) -> None:
    for key, value in request.items():
        if annotations.setdefault(key, value) == value:
            continue
        if key == keys.TARGET:
            raise BadAnnotation(
                f"the share of a GPU for container {container}",
                request.get(keys.PORTION, "1"),
                f"cannot be given, because only one container can have a portion and {annotations[key]} does",
                f"Give {container} a size in MiB with {MEMORY}",
            )
        rule = f'must agree with the HAMi resources of container {container}, which mean "{value}"'
        raise BadAnnotation(key, annotations[key], rule, "Remove one of them")
