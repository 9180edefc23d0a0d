"""What the doctor saw of a cluster. The checks read this and nothing else."""

import re
from dataclasses import dataclass, field
from typing import TypeVar

from gpuslice.doctor.verdict import Blocked, blocked
from gpuslice.kube.records import Lease, Node, SharingPolicy
from gpuslice.kube.records.cluster import ResourceQuota, RuntimeClass, WebhookConfiguration
from gpuslice.kube.records.detailed_pods import DetailedPod, Workload

T = TypeVar("T")

EXTENDER = "gpuslice-extender"
SCHEDULER = "gpuslice-scheduler"
ENFORCER = "gpuslice-enforcer"
MPS = "gpuslice-mps"
SHARES_GUARD = "gpuslice-shares"
GUARDS = ("gpuslice-pods", "gpuslice-priority", "gpuslice-policy", SHARES_GUARD, ENFORCER, EXTENDER)


@dataclass(frozen=True)
class Unseen:
    """Stands for what the API server would not show, so that it is never taken for an absence."""

    attempt: str  # such as "list nodes"
    error: str | None = None  # None if the caller lacks the right

    def __str__(self) -> str:
        return f"could not {self.attempt} ({self.error})" if self.error else f"you may not {self.attempt}"


def need(fact: T | Unseen) -> T:
    if isinstance(fact, Unseen):
        fix = "Run this again." if fact.error else "Run this as a user who may."
        raise Blocked(blocked(f"not checked: {fact}", fix))
    return fact


def seen(fact: T | Unseen) -> T | None:
    """For a fact that only sharpens a finding, or whose absence another check reports."""
    return None if isinstance(fact, Unseen) else fact


@dataclass(frozen=True)
class Refused:
    """Admission's answer to a dry run."""

    message: str


@dataclass(frozen=True, kw_only=True)
class Facts:
    namespace: str
    now: float  # by the API server's clock
    kubernetes: str
    own_version: str

    nodes: list[Node] | Unseen = field(default_factory=list)
    cgroup_versions: dict[str, int | Unseen] = field(default_factory=dict)  # by node, from its kubelet
    dra_nodes: frozenset[str] | Unseen = frozenset()  # those for which NVIDIA's DRA driver publishes GPUs
    runtime_classes: dict[str, RuntimeClass] | Unseen = field(default_factory=dict)
    policy: SharingPolicy | Unseen | None = None
    webhook: WebhookConfiguration | Unseen | None = None
    resource_quotas: list[ResourceQuota] | Unseen = field(default_factory=list)
    missing_guards: list[str] | Unseen = field(default_factory=list)
    extender_records_holds: bool | Unseen = True  # its service account may patch pods/status

    # In the install namespace.
    namespace_labels: dict[str, str] | Unseen | None = None
    deployments: dict[str, Workload] | Unseen = field(default_factory=dict)
    daemon_sets: dict[str, Workload] | Unseen = field(default_factory=dict)
    pods: list[DetailedPod] | Unseen = field(default_factory=list)
    leases: dict[str, Lease] | Unseen = field(default_factory=dict)

    # Dry runs. None if there was no namespace to try one in.
    privileged_trial: DetailedPod | Refused | Unseen | None = None
    sliced_trial: DetailedPod | Refused | Unseen | None = None

    # Of the scheduler that has the extender.
    sliced_pods: list[DetailedPod] | Unseen = field(default_factory=list)
    control_plane_schedulers: list[DetailedPod] | Unseen = field(default_factory=list)

    @property
    def policy_release(self) -> str | None:
        """The Helm release that owns the SharingPolicy, if one does."""
        policy = seen(self.policy)
        return policy.metadata.annotations.get("meta.helm.sh/release-name") if policy else None

    def lease_is_live(self, name: str) -> bool:
        lease = need(self.leases).get(name)
        return lease is not None and (lease.expiry or 0) > self.now


def minor_version(version: str) -> tuple[int, int] | None:
    found = re.match(r"v?([0-9]{1,9})\.([0-9]{1,9})", version)
    return (int(found[1]), int(found[2])) if found else None
