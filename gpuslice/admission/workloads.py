"""Warns whoever applies a Deployment, Job or the like. What is said of its pods reaches only a controller."""

from gpuslice.admission.decide import Decision, Routing, admit
from gpuslice.admission.remark import Remark
from gpuslice.core.policy.spec import Policy
from gpuslice.core.request import keys
from gpuslice.kube.records import Json


def review(workload: Json, policy: Policy, routing: Routing) -> Decision:
    """It refuses nothing, since the policy may change before a pod is made."""
    kind, outer = workload.get("kind", ""), workload.get("metadata", {})
    steps = ("spec", "jobTemplate", "spec", "template") if kind == "CronJob" else ("spec", "template")
    levels = [workload]
    for step in steps:
        levels.append(levels[-1].get(step) or {})
    template = levels.pop()
    metadata = template.get("metadata") or {}
    on_pods = metadata.get("annotations") or {}
    warnings = [
        Remark(f"{key} has no effect on the {kind} itself. Move it to {'.'.join(steps)}.metadata.annotations")
        for level in levels
        for key in (level.get("metadata") or {}).get("annotations") or {}
        if keys.is_request_key(key) and key not in on_pods
    ]
    controller = {"kind": kind, "uid": "its-controller", "controller": True}  # a new workload has no UID yet
    owner = {"namespace": outer.get("namespace", ""), "ownerReferences": [controller]}
    decision = admit({"metadata": metadata | owner, "spec": template.get("spec") or {}}, policy, routing)
    if decision.refusal:
        warnings.append(Remark(f"its pods will be refused: {decision.refusal.text}"))
    return Decision(warnings=(*warnings, *decision.warnings))
