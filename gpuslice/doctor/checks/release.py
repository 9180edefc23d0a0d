"""The checks of what else the chart installs: its versions, its guards and its pods."""

from gpuslice.doctor.checks import pods
from gpuslice.doctor.facts import EXTENDER, SHARES_GUARD, Facts, need, seen
from gpuslice.doctor.setup import Arrangement, Setup
from gpuslice.doctor.verdict import Verdicts, fail, ok, unknown, warn
from gpuslice.kube.records.detailed_pods import DetailedPod

_SERVICES = ("extender", "enforcer", "mps")
_UNNEEDED_GUARDS = {
    Arrangement.FULL: (),
    Arrangement.EXTENDER_ONLY: (SHARES_GUARD,),
    Arrangement.ENFORCER_ONLY: (SHARES_GUARD, EXTENDER),
}


def versions(facts: Facts, setup: Setup) -> Verdicts:
    """Each node's check compares its own pods with these."""
    setup.need_install()
    templates = [each.spec.template for each in (need(facts.deployments) | need(facts.daemon_sets)).values()]
    ours: list[DetailedPod] = [pod for pod in templates if pod.component in _SERVICES]
    ours += [pod for pod in need(facts.pods) if pod.component == "extender"]
    images = {container.image for pod in ours if (container := pod.spec.container(pod.component))}
    releases = {pod.version for pod in ours if pod.version}
    if not releases:
        yield unknown("not checked: no Deployment or DaemonSet of the chart gives a version")
    elif len(releases) > 1 or len(images) > 1:
        yield warn(
            f"gpuslice's components differ: {', '.join(sorted(releases if len(releases) > 1 else images))}",
            "Let the upgrade finish, or run helm upgrade again.",
        )
    elif releases != {facts.own_version}:
        yield warn(
            f"the cluster has gpuslice {min(releases)}, and this command is {facts.own_version}",
            "Use the command of the same version, whose checks are made for it.",
        )
    else:
        yield ok(f"the components and this command are all {facts.own_version}")


def guards(facts: Facts, setup: Setup) -> Verdicts:
    setup.need_install()
    unneeded = _UNNEEDED_GUARDS[setup.arrangement]
    if missing := [name for name in need(facts.missing_guards) if name not in unneeded]:
        yield warn(
            "these admission policies are missing or unbound, so what they refuse is let through: "
            f"{', '.join(missing)}",
            "Install or upgrade the chart, with guards.enabled=true.",
        )
    else:
        yield ok("the admission policies exist, and are bound")


def rights(facts: Facts, setup: Setup) -> Verdicts:
    """A ClusterRole that an admin keeps by hand may lack the right to patch pods/status."""
    setup.need_install()
    if need(facts.extender_records_holds):
        yield ok("the extender may patch pods/status, where it records the room that it holds")
    else:
        yield warn(
            "the extender may not patch pods/status, so status and why show no held GPUs, and a new leader "
            "forgets them",
            f"Upgrade the chart, or add that right to the ClusterRole {EXTENDER}.",
        )


def rollout(facts: Facts, _setup: Setup) -> Verdicts:
    """The old pod serves meanwhile, so during an upgrade no other check would notice."""
    for pod in seen(facts.pods) or ():
        if pod.component in _SERVICES and (why := pods.why_unscheduled(pod, facts.now)):
            yield warn(
                f"{pod.name} is Pending, so an install or upgrade waits for {pod.node or 'a node'}: {why}",
                "By default it evicts nothing. Make room for it, or wait for a pod there to end.",
            )


def holders(facts: Facts, _setup: Setup) -> Verdicts:
    """One finding of each kind, since all holders are alike."""
    found = [pod for pod in seen(facts.pods) or () if pod.component == "holder"]
    if stuck := [pod for pod in found if pods.cannot_pull(pod)]:
        yield fail(
            f"{_some(stuck)} cannot get the image {stuck[0].images[0]}",
            "Set the chart's pauseImage to one that the nodes can pull. If that takes a pull secret, add it "
            "to image.pullSecrets. Then delete those holders.",
        )
    if waiting := [pod for pod in found if pods.why_unscheduled(pod, facts.now)]:
        yield warn(
            f"{_some(waiting)} cannot be scheduled: {pods.why_unscheduled(waiting[0], facts.now)}",
            "To lend a GPU, a node needs a free one, room for one more pod, and the default scheduler.",
        )


def _some(holders: list[DetailedPod]) -> str:
    first, *others = holders
    return f"{first.name} for {first.node}" + f" and {len(others):,} more" * bool(others)
