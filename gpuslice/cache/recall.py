"""What a running pod's replacement would ask for.

Binding writes the assignment over a pod's own annotations. So whatever the policy in force would have
given the pod anyway is taken to have come from the policy, and to change with it.
"""

from collections.abc import Mapping

from msgspec import structs

from gpuslice.core.policy.classes import OF_THE_NAMESPACE, ServiceClass
from gpuslice.core.policy.resolve import Applicant
from gpuslice.core.policy.spec import Policy
from gpuslice.core.request import keys, values
from gpuslice.core.request.assignment import read_slices
from gpuslice.core.request.parse import read_request
from gpuslice.core.request.target import bound_target
from gpuslice.core.request.types import OF_CLASS, OF_POOL, WHOLE, Ask, Size, resolve
from gpuslice.core.state.node import Node
from gpuslice.kube.records import Pod

# The assignment's sizes stand in for these, and the parser refuses to have both.
_SHORTHANDS = (keys.PORTION, keys.PORTION_LIMIT, keys.MIB, keys.MIB_LIMIT, keys.WHOLE_GPUS, keys.SHARES)
_DROPPED = frozenset([*_SHORTHANDS, *keys.WRITTEN_BY_BIND, keys.SHARING_MODE, keys.GPU_COUNT])
_DROPPED_OF_CONTAINERS = (keys.CONTAINER_DEVICES, keys.CONTAINER_PORTION_LIMIT)


def recall(pod: Pod, node: Node, policy: Policy) -> Applicant | None:
    """None if it has no slices. Raise BadAnnotation if its assignment cannot be read."""
    annotations, containers, namespace = pod.metadata.annotations, pod.containers(), pod.metadata.namespace
    gpus = next((found.gpus for each in containers if (found := read_slices(annotations, each.name))), None)
    if gpus is None:
        return None
    dropped = _DROPPED | {key.format(each.name) for key in _DROPPED_OF_CONTAINERS for each in containers}
    kept = {key: text for key, text in annotations.items() if key not in dropped}
    if (request := read_request(kept | {keys.GPU_COUNT: str(len(gpus))}, containers)) is None:
        return None
    usable_mib = next((gpu.usable_mib for gpu in node.gpus if gpu.uuid in gpus), 0)
    named, settings = request.service_class, policy.for_pool(node.traits.pool)
    chosen = policy.class_of(namespace, named)
    target = bound_target(annotations, containers, [ask.container for ask in request.asks])
    usual_mode = (chosen and chosen.compute_mode) or settings.usual_mode

    def as_asked(ask: Ask) -> Ask:
        size, limit = ask.size, ask.limit
        if keys.SHARES in annotations:
            size = limit = OF_POOL
        elif ask.container == target:
            giver = chosen if named and len(request.asks) == 1 else None
            size, limit = _sizes(annotations, ask, giver, usable_mib)
        ceiling = 0 if chosen and ask.max_compute == chosen.compute_ceiling else ask.max_compute
        any_mode = ask.mode is usual_mode and not ceiling
        return structs.replace(ask, size=size, limit=limit, any_mode=any_mode, max_compute=ceiling)

    asks = tuple(map(as_asked, request.asks))
    if chosen and namespace in chosen.namespaces:
        named = OF_THE_NAMESPACE if asks[0].size is OF_CLASS else None
    return Applicant(structs.replace(request, asks=asks, service_class=named), namespace, pod.controller)


def _sizes(
    annotations: Mapping[str, str], ask: Ask, chosen: ServiceClass | None, usable_mib: int
) -> tuple[Size, Size]:
    """The request and limit of the container that the pod's shorthand describes."""
    if keys.WHOLE_GPUS in annotations:
        return WHOLE, WHOLE
    if keys.PORTION in annotations:
        portion = values.read_portion(keys.PORTION, annotations[keys.PORTION])
        limit = annotations.get(key := keys.CONTAINER_PORTION_LIMIT.format(ask.container))
        return portion, values.read_portion_limit(key, limit) if limit else portion
    offered = chosen.sizes if chosen and keys.MIB not in annotations else None
    if offered and [resolve(size, usable_mib) for size in offered] == [ask.size, ask.limit]:
        return OF_CLASS, OF_CLASS
    return ask.size, ask.limit
