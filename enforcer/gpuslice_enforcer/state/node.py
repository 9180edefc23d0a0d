"""What the enforcer knows about its node. Events are answered from this alone, since they cannot wait."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec import structs

from gpuslice.core.policy.spec import Policy
from gpuslice.core.request import keys
from gpuslice.core.request.assignment import Slices
from gpuslice.core.request.resize import SlicedPod
from gpuslice.core.request.types import ComputeMode
from gpuslice.core.state.claim import PodRef
from gpuslice.core.state.inventory import KubeletState
from gpuslice.kube.policy import PolicyInForce
from gpuslice.kube.records import Condition, Metadata, Node
from gpuslice.kube.records.detailed_pods import DetailedPod
from gpuslice.kube.records.meta import find_condition
from gpuslice.kube.watch import Watch, watch_one
from gpuslice_enforcer.host.driver_directory import HostDriver
from gpuslice_enforcer.host.kubelet import Offers, is_holder
from gpuslice_enforcer.host.mps import MpsState
from gpuslice_enforcer.host.nvml import Device
from gpuslice_enforcer.host.runtime import Runtime
from gpuslice_enforcer.host.toolkit import Toolkit
from gpuslice_enforcer.state.mps_server import ServerMemory
from gpuslice_enforcer.state.pods import (
    Origin,
    failed_container_ids,
    needs_reports,
    origin_of,
    sliced_container_ids,
    wants_devices,
)
from gpuslice_enforcer.state.stopping import drain_times

_SECONDS_FOR_THE_WATCH = 10  # to show a pod that the runtime has shown


@dataclass(frozen=True, kw_only=True)
class Survey:
    """One look at the driver, the kubelet, MPS and the ways to give out a GPU."""

    taken_at: float = 0  # monotonic
    problem: str | None = None  # why the driver gave no answer
    driver: str = ""
    devices: dict[str, Device] = field(default_factory=dict)
    links: dict[str, dict[str, int]] = field(default_factory=dict)  # NVLinks between GPUs, by UUID
    missing: str | None = None  # the prerequisite that enforcement lacks
    backend: str | None = None  # the cgroup controller that the driver keeps limits with
    enables_dmem: bool = False  # the runtime leaves that to the enforcer
    offers: Offers = field(default_factory=Offers)
    mps: MpsState = field(default_factory=MpsState)
    cdi_names: dict[str, str] = field(default_factory=dict)
    has_cdi_specs: bool = False  # for its GPUs, be they of another driver
    toolkit: Toolkit = field(default_factory=Toolkit)
    host_driver: HostDriver | None = None

    @property
    def compute_modes(self) -> tuple[ComputeMode, ...]:
        return (ComputeMode.TIME_SLICING,) if self.mps.problem else tuple(ComputeMode)

    @property
    def givable(self) -> list[str]:
        """The devices that a container can be given. A GPU in MIG mode has no CDI name."""
        return [uuid for uuid, device in self.devices.items() if not (device.partitioned or device.problem)]

    def instances_of(self, uuid: str) -> list[Device]:
        return [each for each in self.devices.values() if each.instance and each.instance.parent == uuid]

    def card_mib(self, uuid: str) -> int | None:
        """What counts as one GPU. For a MIG instance that is the card, since hours and rates are a card's."""
        if (device := self.devices.get(uuid)) and device.instance:
            return self.devices[device.instance.parent].total_mib
        return (device.usable_mib or device.total_mib) if device else None

    def standing(self, uuid: str) -> KubeletState:
        """With no MIG strategy, the device plugin advertises a GPU whole, instances and all."""
        standings, device = self.offers.standings, self.devices.get(uuid)
        if uuid not in standings and device and device.instance:
            uuid = device.instance.parent
        return standings.get(uuid, KubeletState.ABSENT)


class PodFacts(NamedTuple):
    wants_devices: bool  # it asks NVIDIA's device plugin for some
    sliced_container_ids: frozenset[str]
    finished: bool = False
    origin: Origin | None = None  # of a pod with slices or whole GPUs
    holder_name: str | None = None  # of a live holder of ours
    failed_container_ids: frozenset[str] = frozenset()
    sliced: SlicedPod | None = None
    ref: PodRef = PodRef("", "", "")
    version: str = ""
    needs_reports: bool = False


@dataclass
class NodeState:
    name: str
    namespace: str
    holder_namespace: str | None = None  # of the pods that hold GPUs for another scheduler's slices
    inventory_only: bool = False
    clock: Callable[[], float] = time.time  # the cluster's, for times that other programs write or read
    policy: PolicyInForce = field(default_factory=PolicyInForce)
    metadata: Metadata | None = None
    condition: Condition | None = None
    survey: Survey = field(default_factory=lambda: Survey(problem="its first answer has not come"))
    runtime: Runtime = field(default_factory=Runtime)
    connected: bool = False  # to the runtime, and synchronized
    pods: dict[str, PodFacts] = field(default_factory=dict)  # by UID
    pods_listed: bool = False
    drain_times: dict[str, Mapping[str, float]] = field(default_factory=dict)  # of pods being deleted, by UID
    deleted: deque[str] = field(default_factory=lambda: deque(maxlen=512))  # the latest UIDs to have gone
    stopping: asyncio.Event = field(default_factory=asyncio.Event)  # a pod's deletion has begun
    mps_server: ServerMemory = field(default_factory=ServerMemory)
    over_limit: set[str] = field(default_factory=set)  # the UIDs of the pods to evict
    changed: asyncio.Event = field(default_factory=asyncio.Event)  # something calls for a fresh look
    sizes_changed: asyncio.Event = field(default_factory=asyncio.Event)  # or may have
    uncapped_started: asyncio.Event = field(default_factory=asyncio.Event)  # a container that is due no limit

    @property
    def dedicated(self) -> bool:
        return self.metadata is not None and self.metadata.labels.get(keys.DEDICATED) == "true"

    @property
    def own_policy(self) -> Policy:
        """The policy with the settings of this node's pool."""
        return self.policy.current.for_node(self.metadata.labels if self.metadata else {})

    @property
    def shares(self) -> bool:
        """Whether the node's slices are gpuslice's. Elsewhere they may belong to another sharing system."""
        return self.dedicated or self.holder_namespace is not None

    def holder_of(self, uuid: str) -> str | None:
        """The kubelet's answer may be seconds old, so the holder itself is checked too."""
        name = self.survey.offers.holder_names.get(uuid)
        return name and next((uid for uid, pod in self.pods.items() if pod.holder_name == name), None)

    def not_shared(self, uuid: str) -> str | None:
        """Why the kubelet could hand the GPU to another pod, if it could."""
        standing = self.survey.standing(uuid)
        if unmatched := self.survey.offers.unmatched_id:
            return f"a device plugin advertises {unmatched}, which could be any GPU"
        if self.holder_of(uuid) or standing is KubeletState.HELD:
            return None
        if self.dedicated:
            return None if standing is KubeletState.ABSENT else "the device plugin advertises it"
        return f"no pod of {self.holder_namespace or self.namespace} holds it"

    def has_finished(self, uid: str, seen_at: float) -> bool:
        """For a pod that the runtime showed at that time. If the watch lacks it, it is gone or very new."""
        if facts := self.pods.get(uid):
            return facts.finished
        return time.monotonic() > seen_at + _SECONDS_FOR_THE_WATCH

    def sliced_pod(self, uid: str) -> SlicedPod | None:
        return facts.sliced if (facts := self.pods.get(uid)) else None

    def origin(self, uid: str) -> Origin | None:
        return facts.origin if (facts := self.pods.get(uid)) else None

    def granted(self, uid: str, slices: Slices) -> Slices | None:
        """The slices with the sizes that the watch shows, if it shows the pod. Nothing else can change."""
        pod = self.sliced_pod(uid)
        if (now := pod.slices(slices.container) if pod else None) is None:
            return None
        if now.sizes == slices.sizes:
            return slices
        return structs.replace(slices, request_mib=now.request_mib, limit_mib=now.limit_mib)

    def is_settled_at(self, uid: str, slices: Slices) -> bool:
        pod = self.sliced_pod(uid)
        return bool(pod and pod.is_applied(slices.container)) and self.granted(uid, slices) == slices

    def is_due_to_drain(self, uid: str, container: str) -> bool:
        """A pod that is deleted by force may go without any warning, while its containers still run."""
        return uid in self.deleted or self.drain_times.get(uid, {}).get(container, math.inf) <= self.clock()

    def not_ready(self) -> str | None:
        if self.metadata is None:
            return f"the API server has not shown a node named {self.name}"
        if not self.policy.watch.listed.is_set():
            return "the SharingPolicy has not been read"
        if not self.pods_listed:
            return "the node's pods have not been listed"
        if self.survey.problem:
            return f"the NVIDIA driver does not answer: {self.survey.problem}"
        if not (self.connected or self.inventory_only):
            return "there is no NRI connection to the container runtime"
        return None

    def watches(self) -> list[Watch[Any]]:
        return [
            self.policy.watch,
            watch_one("/api/v1/nodes", self.name, Node, self._put_node),
            Watch(
                path="/api/v1/pods",
                kind=DetailedPod,
                selector=f"spec.nodeName={self.name}",
                put=self._put_pod,
                drop=self._drop_pod,
                keep_only=self._keep_pods,
            ),
        ]

    def _put_node(self, node: Node | None) -> None:
        self.metadata = node.metadata if node else None
        self.condition = find_condition(node.status.conditions, keys.READY_CONDITION) if node else None

    def _put_pod(self, pod: DetailedPod) -> None:
        meta, finished = pod.metadata, pod.finished
        holds = is_holder(meta.namespace, meta.name, self.namespace) and not (
            finished or meta.deletion_timestamp
        )
        # Most news is of a pod's status, and every container on the node waits while slices are read.
        known = self.sliced_pod(pod.key)
        is_known = known is not None and known.annotations == meta.annotations
        sliced = None if finished else known if is_known else pod.sliced()
        self.pods[pod.key] = facts = PodFacts(
            wants_devices(pod),
            sliced_container_ids(pod),
            finished,
            origin_of(pod),
            meta.name if holds else None,
            failed_container_ids(pod),
            sliced,
            pod.ref,
            meta.resource_version,
            sliced is not None and needs_reports(sliced),
        )
        if facts.needs_reports or (sliced and not is_known):
            self.sizes_changed.set()
        if meta.deletion_timestamp:
            self.drain_times[pod.key] = drain_times(pod)
            self.stopping.set()
        if facts.wants_devices:  # it may be a holder, whose slice is right behind it
            self.changed.set()

    def _keep_pods(self, uids: Set[str]) -> None:
        for uid in self.pods.keys() - uids:
            self._drop_pod(uid)
        self.pods_listed = True

    def _drop_pod(self, uid: str) -> None:
        self.drain_times.pop(uid, None)
        self.deleted.append(uid)
        self.stopping.set()
        if (facts := self.pods.pop(uid, None)) and facts.wants_devices:
            self.changed.set()
