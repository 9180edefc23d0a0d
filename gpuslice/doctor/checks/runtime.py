"""The checks of a node's container runtime: NRI, and how containers get their GPUs."""

from gpuslice.core.request import keys
from gpuslice.core.state.inventory import Inventory
from gpuslice.doctor.facts import seen
from gpuslice.doctor.platforms import BOTTLEROCKET, GKE
from gpuslice.doctor.subject import RUNTIMES, Subject
from gpuslice.doctor.verdict import Verdict, Verdicts, fail, ok, unknown, warn
from gpuslice.kube.records.cluster import RuntimeClass
from gpuslice_enforcer.host.toolkit import MOUNTS_DIRECTORY, MOUNTS_SETTING

_ROUTES = {
    "cdi": "CDI",
    "variable": f"CDI names in {keys.VISIBLE_DEVICES}",
    "legacy": f"UUIDs in {keys.VISIBLE_DEVICES}",
    "mounts": f"mounts in {MOUNTS_DIRECTORY}",
    "devices": "device files and the driver's directory",
}
_UNCHECKED_ROUTES = (None, "0.1.0")  # the enforcers that do not read the toolkit's settings
_TRY = "With gpuslice installed, a trial shows whether a slice gets its GPU:", "gpuslice doctor --trial NODE"


def nri(subject: Subject) -> Verdicts:
    inventory, runtime = subject.inventory, subject.runtime
    name = subject.node.status.node_info.container_runtime_version.partition(":")[0]
    too_old = runtime and runtime.version < ((1, 26) if runtime.is_crio else (1, 7))
    if inventory and inventory.nri:
        yield ok(f"the enforcer is connected to {inventory.runtime or 'the runtime'}")
    elif too_old or name not in ("", *RUNTIMES):
        yield fail(f"{runtime or name} has no NRI", "Use containerd 1.7 or later, or CRI-O 1.26 or later.")
    elif inventory and inventory.nri is False:
        yield fail(
            "the enforcer cannot connect to the runtime",
            f"{_turn_nri_on(name)} If NRI is on and running, correct the chart's nodes.nriSocket.",
        )
    elif runtime is None:
        yield unknown("not checked: the node does not give its container runtime's version")
    elif runtime.version < ((1, 30) if runtime.is_crio else (2,)):
        yield warn(f"{runtime} has NRI off, unless it was turned on", _turn_nri_on(name))
    else:
        yield unknown(f"{runtime} has NRI on by default, but only an enforcer can tell that it still is")


def _turn_nri_on(runtime_name: str) -> str:
    if runtime_name == "cri-o":
        return "Set enable_nri = true under [crio.nri], and restart CRI-O."
    return 'Set disable = false under [plugins."io.containerd.nri.v1.nri"], and restart containerd.'


def injection(subject: Subject) -> Verdicts:
    """The enforcer picks a route from the node's settings. It cannot see which runtime a slice will get."""
    inventory, class_name = subject.inventory, subject.setup.runtime_class
    found = (seen(subject.facts.runtime_classes) or {}).get(class_name or "")
    route = inventory.injection if inventory else None
    handlers = [handler.name for handler in subject.node.status.runtime_handlers]
    if inventory and inventory.injection_problem:
        fix = inventory.injection_fix or "Correct that"
        cause = inventory.injection_problem.removesuffix(f". {fix}")
        yield fail(f"it cannot give a container its GPU: {cause}", f"{fix}.")
    elif found and handlers and found.handler not in handlers:
        yield fail(
            f"its runtime has no handler {found.handler}, so no pod of the class {class_name} starts",
            subject.platform.no_handler,
        )
    elif subject.platform is GKE and subject.setup.driver_directory == "" and not route:
        yield fail("the enforcer is not told where GKE keeps the driver", GKE.no_handler)
    elif inventory and route:
        yield _judge_route(subject, inventory, found)
    else:
        yield unknown("not checked: only an enforcer can tell how its containers get GPUs", *_TRY)


def _judge_route(subject: Subject, inventory: Inventory, runtime_class: RuntimeClass | None) -> Verdict:
    route, runtime = inventory.injection or "", subject.runtime
    handlers = subject.node.status.runtime_handlers  # if there are any, the class's is among them
    means = _ROUTES.get(route, route)
    how = f"containers get their GPUs through {means}"
    if route == "legacy":
        return warn(
            f"{how}, so a slice is refused if its image sets that variable, as CUDA images do",
            f'In NVIDIA\'s toolkit, set mode = "auto", or turn on {MOUNTS_SETTING}.',
        )
    if route not in _ROUTES or inventory.enforcer in _UNCHECKED_ROUTES:
        doubt = "its enforcer is of another version, and may not have checked that this works"
    elif subject.setup.runtime_class and not runtime_class:
        doubt = f"the RuntimeClass {subject.setup.runtime_class} was not seen"
    elif runtime_class and not (handlers or _enforcer_has_gpus_by(subject, runtime_class.name)):
        doubt = f"its runtime does not say whether it has the handler {runtime_class.handler}"
    elif route == "cdi" and runtime and not runtime.has_cdi_on:
        doubt = f"{runtime} has CDI off unless enable_cdi is set"
    elif route in ("cdi", "devices"):
        return ok(how)
    elif subject.platform is BOTTLEROCKET:  # NVIDIA's runtime is its default
        if route == "mounts":
            return ok(how)
        doubt = "Bottlerocket ignores that variable unless it was told otherwise"
    elif runtime_class and _enforcer_has_gpus_by(subject, runtime_class.name):
        return ok(f"{how}, which the handler {runtime_class.handler} reads")
    else:
        doubt = "nothing shows whether slices run under NVIDIA's runtime"
    return unknown(f"the enforcer asks for GPUs through {means}, but {doubt}", *_TRY)


def _enforcer_has_gpus_by(subject: Subject, class_name: str) -> bool:
    """The chart gives the enforcer its GPUs in the way that the enforcer gives them to slices."""
    inventory = subject.inventory
    classes = (pod.spec.runtime_class_name for pod in subject.own_pods if pod.component == "enforcer")
    return bool(inventory and inventory.gpus) and class_name in classes
