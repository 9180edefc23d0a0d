"""Takes what gpuslice wrote off a copy of a bound pod, as backups, `kubectl debug` and `replace` make."""

import copy

from gpuslice.admission.containers import containers_of, limits_of
from gpuslice.admission.remark import Remark, Translation
from gpuslice.core.request import keys
from gpuslice.core.request.target import candidates
from gpuslice.core.request.types import SharingMode
from gpuslice.kube.records import Json, Pod

_ALWAYS_WRITTEN = (keys.CONTAINER_REQUEST, keys.CONTAINER_LIMIT, keys.CONTAINER_MODE)
_SHORTHANDS = (keys.PORTION, keys.MIB, keys.WHOLE_GPUS)
_OF_A_RUNNING_POD = (keys.RESIZE, *keys.WRITTEN_WHILE_RUNNING)  # as prefixes
_BOUND_BY_KAI = "received-resource-type"
_WARNING = "this is a copy of a pod that had a GPU. Its node and its GPUs are chosen afresh"


def shed(body: Json, pod: Pod) -> Translation:
    """What the author may have written stays, so the copy gets no less than the pod had."""
    if not (assigned := _assigned(body, pod)):
        return body, ()
    fresh = copy.deepcopy(body)
    spec, annotations = fresh["spec"], fresh["metadata"]["annotations"]
    spec.pop("nodeName", None)
    if str(spec.get("activeDeadlineSeconds")) == annotations.get(keys.MAX_RUN_SECONDS):
        del spec["activeDeadlineSeconds"]
    stale = [keys.WOKEN_AT, *keys.WRITTEN_BY_BIND]
    stale += (key for key in annotations if key.startswith(_OF_A_RUNNING_POD))
    stale += (keys.CONTAINER_DEVICES.format(name) for name in assigned)
    if annotations.get(keys.SHARING_MODE) != SharingMode.ENFORCED:
        stale.append(keys.SHARING_MODE)

    # A size in MiB is the scheduler's if the container has its request in another form too.
    derived = annotations.get(keys.SHARES, "").split(",")
    if any(key in annotations for key in _SHORTHANDS):
        derived.append(annotations.setdefault(keys.TARGET, candidates(annotations, pod.containers())[0]))
    for container in containers_of(fresh):
        name = container.get("name")
        request, limit = keys.CONTAINER_REQUEST.format(name), keys.CONTAINER_LIMIT.format(name)
        if name in derived:
            stale += request, limit
        elif keys.MEMORY_RESOURCE in limits_of(container):
            stale += [request, limit] if annotations.get(request) == annotations.get(limit) else [request]
    for key in stale:
        annotations.pop(key, None)
    return (body, ()) if fresh == body else (fresh, (Remark(_WARNING),))


def _assigned(body: Json, pod: Pod) -> list[str]:
    """The containers that a scheduler gave slices. GPUs that someone names by hand are still refused."""
    annotations = pod.metadata.annotations
    if _BOUND_BY_KAI in annotations:
        written: tuple[str, ...] = (keys.CONTAINER_DEVICES,)
    elif keys.SHARING_MODE not in annotations:
        return []
    elif any(keys.MARKER_RESOURCE in limits_of(container) for container in containers_of(body)):
        written = _ALWAYS_WRITTEN  # some tools are told to leave the GPUs out
    else:
        written = (*_ALWAYS_WRITTEN, keys.CONTAINER_DEVICES)
    return [c.name for c in pod.containers() if all(key.format(c.name) in annotations for key in written)]
