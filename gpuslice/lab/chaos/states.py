"""Where a pod is in its life, and which pod ranks above which."""

from gpuslice.lab.api import Json
from gpuslice.lab.checker import has_finished


def is_leaving(pod: Json) -> bool:
    return "deletionTimestamp" in pod["metadata"]


def is_waiting(pod: Json) -> bool:
    return "nodeName" not in pod["spec"] and not is_leaving(pod)


def is_running(pod: Json) -> bool:
    return "nodeName" in pod["spec"] and not (is_leaving(pod) or has_finished(pod))


def outranks(pod: Json, other: Json) -> bool:
    """Whether the pod may have the other evicted."""
    may_preempt = pod["spec"].get("preemptionPolicy") != "Never"
    return bool(may_preempt and pod["spec"].get("priority", 0) > other["spec"].get("priority", 0))


def is_ready(pod: Json) -> bool:
    """Whether a disruption budget counts it."""
    conditions = pod["status"].get("conditions", ())
    return is_running(pod) and any((c.get("type"), c.get("status")) == ("Ready", "True") for c in conditions)
