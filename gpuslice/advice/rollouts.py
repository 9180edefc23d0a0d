"""A rolling update keeps old replicas until new ones are ready. If the new need their room, it never ends."""

from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import quote

import msgspec
from msgspec import Struct

from gpuslice.advice.trial import Trial
from gpuslice.core.policy.resolve import Applicant
from gpuslice.core.request.quantity import parse_count
from gpuslice.kube.api import Api, ignoring
from gpuslice.kube.records import Json, Object, Pod
from gpuslice.terminal.words import some_of

_REVISION = "deployment.kubernetes.io/revision"
_REPLICAS_TRIED = 20  # each by itself, for the one that its controller would end first


class _Rolling(Struct, rename="camel"):
    max_surge: int | str = "25%"
    max_unavailable: int | str = "25%"


class _Strategy(Struct, rename="camel"):
    type: str = "RollingUpdate"
    rolling_update: _Rolling | None = None


class Rollout(Struct, frozen=True):
    """What a pod's Deployment says."""

    replaces: bool  # the pod is of its newest revision, which it rolls out beside the old
    max_unavailable: int = 0
    available: int = 0
    paused: bool = False


class Deadlock(NamedTuple):
    note: str
    remedies: list[str]


async def read_rollout(api: Api, pod: Pod) -> Rollout | None:
    """None for a pod of no Deployment, or if the caller may not read that."""
    (kind, name), owner = pod.metadata.workload, pod.metadata.controller
    if kind != "Deployment" or owner is None:
        return None
    apps = f"/apis/apps/v1/namespaces/{quote(pod.metadata.namespace, safe='')}"
    with ignoring(403):
        deployment = await api.get(f"{apps}/deployments/{quote(name, safe='')}", Json)
        own = await api.get(f"{apps}/replicasets/{quote(owner.name, safe='')}", Object)
        return _rollout_of(deployment, own) if deployment and own else Rollout(replaces=False)
    return None


def _rollout_of(deployment: Json, replica_set: Object) -> Rollout:
    spec, revision = deployment["spec"], deployment["metadata"].get("annotations", {}).get(_REVISION)
    most = max_unavailable(spec["strategy"], spec["replicas"])
    if most is None or replica_set.metadata.annotations.get(_REVISION) != revision:
        return Rollout(replaces=False)
    available = deployment.get("status", {}).get("availableReplicas", 0)
    return Rollout(True, most, available, spec.get("paused", False))


def max_unavailable(strategy: object, replicas: int) -> int | None:
    """How many old replicas a Deployment ends before a new one is ready. None unless it rolls them."""
    try:
        given = msgspec.convert(strategy or {}, _Strategy)
    except msgspec.ValidationError:
        return None
    if given.type != "RollingUpdate":
        return None
    rolling = given.rolling_update or _Rolling()
    most = rolling.max_unavailable
    if isinstance(most, str):
        most = replicas * (parse_count(most.removesuffix("%")) or 0) // 100
    return most or int(rolling.max_surge in (0, "0%"))  # with neither, the controller could do nothing


def workload_of(pod: Pod) -> tuple[str, ...]:
    """What all its revisions have in common. Other kinds than Deployment name ReplicaSets in the same way."""
    meta, owner = pod.metadata, pod.metadata.controller
    if owner is None:
        return (meta.uid,)
    stem, _, suffix = owner.name.rpartition("-")
    is_revision = any(key.endswith("pod-template-hash") and v == suffix for key, v in meta.labels.items())
    return meta.namespace, owner.kind, stem if is_revision else owner.name


def find_deadlock(trial: Trial, pod: Pod, applicant: Applicant, rollout: Rollout | None) -> Deadlock | None:
    if not pod.metadata.controller or (rollout and not rollout.replaces):
        return None
    own, (kind, name) = workload_of(pod), pod.metadata.workload
    replicas = [each for each in trial.residents(pod.metadata.namespace) if workload_of(each) == own]
    old = [each for each in replicas if _is_replaced_by(pod, each, is_newest=rollout is not None)]
    if not old or not _frees_room(trial, pod, applicant, old):
        return None
    if any(each.metadata.deletion_timestamp for each in old):
        return None  # the rollout is moving
    needs = f"needs the room of the old replicas ({some_of(sorted(each.name for each in old))})"
    if kind == "DaemonSet":
        note = f"The rollout of the DaemonSet {name} is deadlocked: this pod {needs}, which wait for it."
        return Deadlock(note, [f"Set maxSurge: 0 and maxUnavailable: 1 in the updateStrategy of {name}."])
    if rollout is None:
        note = (
            f"It {needs}, and their rollout's strategy could not be read. If that keeps them until this pod "
            "is ready, as is the default, it is deadlocked, and needs maxSurge: 0 and maxUnavailable: 1."
        )
        return Deadlock(note, [])
    may_move_on = len(replicas) > rollout.available
    state = "may be deadlocked" if may_move_on else "is deadlocked"
    note = f"The rollout of the Deployment {name} {state}: this pod {needs}, which stay until it is ready."
    if may_move_on:
        note += " A replica is not available yet, and the rollout may move on once it is."
    resume, remedies = ", and resume its rollout" * rollout.paused, []
    if all(_frees_room(trial, pod, applicant, [each]) for each in old[:_REPLICAS_TRIED]):
        most = rollout.max_unavailable + 1
        remedies.append(f"Set maxSurge: 0 and maxUnavailable: {most} in the strategy of {name}{resume}.")
    remedies.append(f"Set the strategy of {name} to Recreate{resume}. All old replicas then end first.")
    return Deadlock(note, remedies)


def _is_replaced_by(pod: Pod, other: Pod, *, is_newest: bool) -> bool:
    if pod.metadata.workload[0] == "DaemonSet":
        return other.node == pod.node
    is_older = is_newest or (other.metadata.created_at or 0) <= (pod.metadata.created_at or 0)
    return is_older and other.controller != pod.controller


def _frees_room(trial: Trial, pod: Pod, applicant: Applicant, going: Sequence[Pod]) -> bool:
    return trial.without({each.key for each in going}).can_run(pod, applicant)
