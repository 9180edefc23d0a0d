"""Asks the kubelet which GPUs it could hand to whole-GPU pods, and which it has."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import grpc

from gpuslice.core.request import keys
from gpuslice.core.state.inventory import KubeletState
from gpuslice_enforcer.host.nvml import Device
from gpuslice_enforcer.proto.podresources_pb2 import AllocatableResponse, Devices, ListResponse

_SERVICE = "/v1.PodResourcesLister"
_TIMEOUT_SECONDS = 2
_GPU_RESOURCES = (keys.GPU_RESOURCE, "nvidia.com/mig-")  # NVIDIA's network cards have the same prefix
_PAUSE_PODS = (keys.HOLDER_PREFIX, keys.PLACEHOLDER_PREFIX)
_PROPER_NAME = re.compile(r"(GPU|MIG)-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|nvidia[0-9]+")


class KubeletError(Exception):
    """The kubelet gave no answer."""


class Grant(NamedTuple):
    """A GPU that the kubelet has given to a container."""

    namespace: str
    pod: str
    container: str
    uuid: str
    share: float = 1  # less, where the container has some of the GPU's replicas


@dataclass(frozen=True)
class Offers:
    """What the kubelet says of the advertised GPUs, by UUID. HELD is for another scheduler's holders."""

    standings: dict[str, KubeletState] = field(default_factory=dict)
    holder_names: dict[str, str] = field(default_factory=dict)  # of our own
    replicated: frozenset[str] = frozenset()
    unmatched_id: str | None = None  # one that may stand for any of the GPUs
    grants: tuple[Grant, ...] = ()  # but for those to pause pods, whose GPUs are paid for by slices


class _Offer(NamedTuple):
    id: str
    uuid: str | None
    whole: bool  # to hold one of a GPU's replicas keeps nobody off the GPU


def read_offers(
    socket: Path, namespace: str, holder_namespace: str | None, last: Offers, gpus: Sequence[Device]
) -> Offers:
    """This blocks, and may raise KubeletError."""
    options = [("grpc.default_authority", "localhost"), ("grpc.enable_http_proxy", 0)]
    with grpc.insecure_channel(f"unix:{socket}", options) as channel:

        def call(method: str) -> bytes:
            rpc: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(f"{_SERVICE}/{method}")
            return rpc(b"", timeout=_TIMEOUT_SECONDS)

        try:
            advertised = AllocatableResponse.FromString(call("GetAllocatableResources"))
            listing = ListResponse.FromString(call("List"))
        except grpc.RpcError as error:
            raise KubeletError(error.details()) from error
    return interpret(advertised, listing, namespace, holder_namespace, last, gpus)


def interpret(
    advertised: AllocatableResponse,
    listing: ListResponse,
    namespace: str,
    holder_namespace: str | None,
    last: Offers,
    gpus: Sequence[Device],
) -> Offers:
    # NVIDIA's plugin names a GPU by its UUID, and GKE's by its device file.
    uuids = {name: gpu.uuid for gpu in gpus for name in (gpu.uuid, gpu.file) if name}
    offers = list(_offers(advertised.devices, uuids))
    standings = {offer.uuid: KubeletState.FREE for offer in offers if offer.uuid}
    replicated = frozenset(offer.uuid for offer in offers if offer.uuid and not offer.whole)
    unmatched, holder_names = {offer.id for offer in offers if not offer.uuid}, {}
    for pod in listing.pods:
        for name, uuid, whole in _offers((each for c in pod.containers for each in c.devices), uuids):
            if uuid is None:
                unmatched.add(name)
            elif whole and is_holder(pod.namespace, pod.name, namespace):
                standings[uuid], holder_names[uuid] = KubeletState.FREE, pod.name  # once that pod is not live
            else:
                holds = whole and pod.namespace == holder_namespace
                standings[uuid] = KubeletState.HELD if holds else KubeletState.TAKEN
    # Until the device plugin has registered again, a restarted kubelet may not mention the GPU at all.
    holder_names |= {uuid: name for uuid, name in last.holder_names.items() if uuid not in standings}
    replicas = Counter(offer.uuid for offer in offers)
    grants = tuple(
        Grant(pod.namespace, pod.name, container.name, uuid, count / max(replicas[uuid], count))
        for pod in listing.pods
        if pod.namespace != holder_namespace
        and not (pod.namespace == namespace and pod.name.startswith(_PAUSE_PODS))
        for container in pod.containers
        if container.devices
        for uuid, count in Counter(offer.uuid for offer in _offers(container.devices, uuids)).items()
        if uuid
    )
    return Offers(standings, holder_names, replicated, min(unmatched, default=None), grants)


def is_holder(pod_namespace: str, pod_name: str, namespace: str) -> bool:
    return pod_namespace == namespace and pod_name.startswith(keys.HOLDER_PREFIX)


def _offers(lists: Iterable[Devices], uuids: dict[str, str]) -> Iterator[_Offer]:
    for devices in lists:
        for name in devices.ids:
            # A replica is UUID::3 to NVIDIA's plugin, and nvidia0/vgpu3 to GKE's.
            stem = re.split("::|/", name)[0]
            # A proper name that the driver does not list is that of a GPU that has gone, and of no other.
            uuid = uuids.get(stem) or (stem if _PROPER_NAME.fullmatch(stem) else None)
            if uuid or devices.resource_name.startswith(_GPU_RESOURCES) or name.startswith(("GPU-", "MIG-")):
                yield _Offer(name, uuid, whole=name == stem)
