"""What the watches show of whether a running pod may be moved. `reach` works out to which nodes."""

from collections.abc import Callable, Iterable
from typing import NamedTuple
from urllib.parse import quote

import msgspec
from cachetools import TTLCache
from msgspec import structs

from gpuslice.core.planning.moving.pins import Pin
from gpuslice.core.request.label_selector import Labels, NodeSelector
from gpuslice.core.state.claim import SYSTEM_PRIORITY
from gpuslice.kube.api import Api, ignoring
from gpuslice.kube.records import Node, Pod
from gpuslice.kube.records.nodes import Taint
from gpuslice.kube.records.pods import PodStatus
from gpuslice.kube.records.quantities import milli
from gpuslice.kube.records.storage import PersistentVolume, VolumeClaim

# A Job is not among them. It counts an eviction as a failure, and may give up.
_REPLACE_THEIR_PODS = {("apps/v1", "ReplicaSet"), ("apps/v1", "StatefulSet"), ("v1", "ReplicationController")}
_MARKS = {  # each with the value that protects a pod, or None for any but "false"
    "karpenter.sh/do-not-disrupt": None,
    "karpenter.sh/do-not-evict": None,
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
    "descheduler.alpha.kubernetes.io/prefer-no-eviction": None,
}
_SECONDS_TO_REMEMBER_A_VOLUME = 600


class Place(NamedTuple):
    labels: Labels
    taints: list[Taint]
    most_pods: int


class Volume(NamedTuple):
    nodes: tuple[NodeSelector, ...] | None  # None if it could not be read
    is_for_one_node: bool = False


class MobilityIndex:
    """It keeps pods packed, since there are many and few are ever looked at."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.pods: dict[str, bytes | Pin] = {}  # those with slices that a controller would replace
        self.repelling: dict[str, bytes] = {}  # any with required anti-affinity
        self.volume_claims: dict[str, list[tuple[str, str]]] = {}
        self.places: dict[str, Place] = {}
        self.volumes: TTLCache[tuple[str, str], Volume] = TTLCache(
            100_000, _SECONDS_TO_REMEMBER_A_VOLUME, clock
        )

    def put_node(self, node: Node) -> None:
        most_pods = milli(node.status.allocatable.get("pods")) // 1000
        self.places[node.key] = Place(node.metadata.labels, node.all_taints, most_pods)

    def drop_node(self, name: str) -> None:
        self.places.pop(name, None)

    def put(self, pod: Pod, *, is_sliced: bool) -> None:
        """For a pod that is on a node."""
        meta, owner = pod.metadata, pod.metadata.controller if is_sliced else None
        if (apart := pod.spec.affinity.get("podAntiAffinity")) and apart.required:
            self.repelling[pod.key] = _packed(pod)
        if pod.spec.volumes and (names := pod.volume_claims()):
            self.volume_claims[pod.key] = [(meta.namespace, name) for name in names]
        if owner and (owner.api_version, owner.kind) in _REPLACE_THEIR_PODS:
            self.pods[pod.key] = Pin.MARKED if _is_marked(pod) else _packed(pod)
        elif is_sliced:
            self.pods.pop(pod.key, None)

    def drop(self, uid: str) -> None:
        for known in (self.pods, self.repelling, self.volume_claims):
            known.pop(uid, None)

    def pin(self, uid: str) -> Pin | None:
        known = self.pods.get(uid, Pin.NO_CONTROLLER)
        return known if isinstance(known, Pin) else None

    async def read_volumes(self, api: Api, uids: Iterable[str]) -> bool:
        """Of these pods. Return whether any was news."""
        unread = {key for uid in uids for key in self.volume_claims.get(uid, ())} - self.volumes.keys()
        for namespace, name in unread:
            self.volumes[namespace, name] = await _read_volume(api, namespace, name)
        return bool(unread)


async def _read_volume(api: Api, namespace: str, name: str) -> Volume:
    with ignoring(403):
        path = f"/api/v1/namespaces/{quote(namespace, safe='')}/persistentvolumeclaims/{quote(name, safe='')}"
        if (claim := await api.get(path, VolumeClaim)) and claim.spec.volume_name:
            path = f"/api/v1/persistentvolumes/{quote(claim.spec.volume_name, safe='')}"
            if volume := await api.get(path, PersistentVolume):
                is_for_one = all(mode.startswith("ReadWriteOnce") for mode in claim.spec.access_modes)
                return Volume(volume.node_selectors(), is_for_one)
    return Volume(None)


def _is_marked(pod: Pod) -> bool:
    given = pod.metadata.annotations
    return pod.spec.priority >= SYSTEM_PRIORITY or any(
        given[key].lower() == value if value else given[key].lower() != "false"
        for key, value in _MARKS.items()
        if key in given
    )


def _packed(pod: Pod) -> bytes:
    return msgspec.msgpack.encode(structs.replace(pod, status=PodStatus()))
