"""What is promised of moves and of disruption budgets, worked out anew from the manual.

The extender stores a step before it evicts for it. So the steps that were stored at the version of an
eviction show whether that was a move.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime

from gpuslice.lab.api import Api, Json
from gpuslice.lab.chaos.clocks import CLOCK_SECONDS
from gpuslice.lab.chaos.states import is_ready
from gpuslice.lab.controlplane.plane import NAMESPACE

# The run's own copy, on each replica, of what its disruption budget says.
MIN_AVAILABLE = "gpuslice.test/min-available"
DO_NOT_DISRUPT = "karpenter.sh/do-not-disrupt"

_MOST_AT_ONCE = 16
_WAIT_SECONDS, _SECONDS_BETWEEN_TRIES = 10, 600


def open_steps(api: Api, version: str = "") -> list[Json]:
    """As they are now, or as they were at a version."""
    query = "fieldSelector=metadata.name%3Dgpuslice-moves"
    query += f"&resourceVersion={version}&resourceVersionMatch=Exact" if version else ""
    stored = api.items(f"/api/v1/namespaces/{NAMESPACE}/configmaps?{query}")
    steps = (json.loads(text) for each in stored for text in each.get("data", {}).values())
    return [step for step in steps if step.get("stage") not in ("done", "failed")]


def step_of(pod: Json, steps: Sequence[Json]) -> Json | None:
    return next((step for step in steps if pod["metadata"]["uid"] in _uids(step, waits=False)), None)


def replica_set_of(pod: Json) -> str | None:
    owners = pod["metadata"].get("ownerReferences", ())
    return next((owner["name"] for owner in owners if owner["kind"] == "ReplicaSet"), None)


class MoveHistory:
    def __init__(self) -> None:
        self.retired: set[str] = set()  # the ReplicaSets that their owners have deleted
        # These are by UID.
        self._first_seen: dict[str, tuple[str, int, bool]] = {}  # when made, its priority, and if it preempts
        self._helped_at = defaultdict[str, set[float]](set)

    def note(self, pod: Json) -> None:
        meta, spec = pod["metadata"], pod["spec"]
        may_preempt = spec.get("preemptionPolicy") != "Never"
        self._first_seen[meta["uid"]] = meta.get("creationTimestamp"), spec.get("priority", 0), may_preempt

    def broken_by_move(self, pod: Json, step: Json, steps: Sequence[Json]) -> Iterator[str]:
        if not replica_set_of(pod):
            yield "it was moved, though no controller would replace it"
        if DO_NOT_DISRUPT in pod["metadata"]["annotations"]:
            yield f"it was moved, though it has {DO_NOT_DISRUPT}"
        if (count := sum(len(_uids(each, waits=False)) for each in steps)) > _MOST_AT_ONCE:
            yield f"it is one of {count} pods that are being moved at once, which is over {_MOST_AT_ONCE}"
        for uid in _uids(step, waits=True):
            made_at, priority, may_preempt = self._first_seen[uid]
            if not may_preempt or priority < pod["spec"].get("priority", 0):
                yield "it was moved for a pod that may not disturb it"
            waited = _seconds(_evicted_at(pod)) - _seconds(made_at)
            if waited < _WAIT_SECONDS - CLOCK_SECONDS:
                yield f"it was moved for a pod that had waited only {waited:.0f} s"
            self._helped_at[uid].add(asked_at := step["askedAt"])
            if any(0 < asked_at - earlier < _SECONDS_BETWEEN_TRIES for earlier in self._helped_at[uid]):
                yield "it was moved for a pod that had had moves within ten minutes"

    def overdrawn_by(self, pod: Json, pods: Sequence[Json]) -> Iterator[str]:
        """For a ready pod that has begun to leave. No owner ends a replica, so the extender did."""
        if (owner := replica_set_of(pod)) and owner not in self.retired:
            least = int(pod["metadata"]["annotations"][MIN_AVAILABLE])
            if (left := sum(is_ready(each) and replica_set_of(each) == owner for each in pods)) < least:
                yield f"its going left {left} ready pods of {owner}, whose disruption budget needs {least}"


def _uids(step: Json, *, waits: bool) -> list[str]:
    """A part that has arrived, or has been called off, has no hold."""
    parts = (part for part in step["parts"] if part.get("waits", False) == waits)
    return [part["pod"][2] for part in parts if waits or "hold" in part]


def _evicted_at(pod: Json) -> str:
    conditions = pod["status"]["conditions"]
    return str(next(each["lastTransitionTime"] for each in conditions if each["type"] == "DisruptionTarget"))


def _seconds(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp).timestamp()
