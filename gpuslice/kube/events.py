"""How the services get people's attention: Events, and eviction."""

import logging
from urllib.parse import quote

from gpuslice.core.state.claim import PodRef
from gpuslice.kube import clock
from gpuslice.kube.api import Api, ApiError

log = logging.getLogger(__name__)


async def warn(api: Api, pod: PodRef, reason: str, message: str, *, source: str) -> bool:
    """Write a Warning Event. Return False if it is worth trying again."""
    return await _write(api, {"kind": "Pod", **pod._asdict()}, "Warning", reason, message, source)


async def inform(api: Api, pod: PodRef, reason: str, message: str, *, source: str) -> bool:
    return await _write(api, {"kind": "Pod", **pod._asdict()}, "Normal", reason, message, source)


async def tell_node(api: Api, name: str, reason: str, message: str, *, warning: bool, source: str) -> bool:
    """As in the kubelet's Events, the name stands for the UID. `kubectl describe node` looks for that."""
    node = {"kind": "Node", "name": name, "uid": name}
    return await _write(api, node, "Warning" if warning else "Normal", reason, message, source)


async def _write(api: Api, about: dict[str, str], kind: str, reason: str, message: str, source: str) -> bool:
    now, namespace = clock.stamp(), about.get("namespace", "default")
    event = {
        "metadata": {"generateName": f"{about['name'][:200].rstrip('.-')}-"},
        "involvedObject": {"apiVersion": "v1", **about},
        "type": kind,
        "reason": reason,
        "message": message,
        "source": {"component": source},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
    try:
        await api.call("POST", f"/api/v1/namespaces/{quote(namespace, safe='')}/events", event)
    except ApiError as error:
        log.warning("no %s Event for %s/%s: %s", reason, namespace, about["name"], error)
        return not error.is_outage
    return True


async def evict(api: Api, pod: PodRef, *, dry_run: bool = False) -> bool:
    """Evict this very pod, never a successor of the same name. Return False if it is worth trying again."""
    eviction = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": pod.name, "namespace": pod.namespace},
        "deleteOptions": {"preconditions": {"uid": pod.uid}},
    }
    try:
        await api.call(
            "POST", f"{pod.path}/eviction", eviction, params={"dryRun": "All"} if dry_run else None
        )
    except ApiError as error:
        if error.status not in (404, 409):
            log.warning("could not evict %s: %s", pod, error)  # 429 is a disruption budget
            return False
    return True
