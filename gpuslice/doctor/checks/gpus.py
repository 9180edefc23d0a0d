"""The checks of a node's GPUs: their health, and whether the device plugin lets them be shared."""

import re

from gpuslice.core.request import keys
from gpuslice.core.request.types import SharingMode
from gpuslice.core.state.inventory import KubeletState
from gpuslice.doctor.facts import Unseen
from gpuslice.doctor.setup import Arrangement
from gpuslice.doctor.subject import Subject
from gpuslice.doctor.verdict import Verdict, Verdicts, fail, ok, unknown, warn
from gpuslice.fleet.gpu_nodes import shows_gpus

_GKE_SHARING = "cloud.google.com/gke-gpu-sharing-strategy"
_NO_SIZE = "it reports no memory size"


def gpus(subject: Subject) -> Verdicts:
    inventory = subject.inventory
    if inventory is None or not inventory.driver:
        mig = any(name.startswith("nvidia.com/mig-") for name in subject.node.offers)
        if mig or "-MIG-" in subject.labels.get("nvidia.com/gpu.product", ""):
            yield _mig(subject)
        elif not (shows_gpus(subject.node) or subject.has_dra):
            yield fail("it shows no NVIDIA GPU", "Install a driver and device plugin, or name another node.")
        else:
            yield unknown("not checked: only an enforcer can see their health")
        return
    faults = {
        gpu.uuid: gpu.problem or ("it is unhealthy" if not gpu.healthy else _NO_SIZE)
        for gpu in inventory.gpus
        if not (gpu.healthy and (gpu.instances is not None or (gpu.total_mib and gpu.usable_mib)))
    }
    if not inventory.gpus:
        yield fail("the driver lists no GPU", "Check nvidia-smi, and that the enforcer's pod gets all GPUs.")
    elif not faults:
        yield ok("every GPU is healthy")
    for fault in sorted(set(faults.values())):
        fix, command = "Reset or replace it. The inventory says which it is:", "kubectl describe node NODE"
        if fault == _NO_SIZE:
            fix = "Say how much of the machine's memory its advisory slices may share, such as 96Gi:"
            command = f"kubectl label node NODE --overwrite {keys.GPU_MEMORY}=SIZE"
        elif any(gpu.fault and gpu.problem == fault for gpu in inventory.gpus):
            fix = "Unless it needs a reset, it reopens by itself. If this recurs, cordon it. To find it:"
            command = "gpuslice status NODE"
        verdict = fail if len(faults) == len(inventory.gpus) else warn
        yield verdict(f"a GPU takes no slices: {fault}", fix, command)
    if any(gpu.sends_xids is False for gpu in inventory.gpus):
        yield warn(
            "a GPU sends no Xid events, so only the faults that the driver keeps showing close it",
            "A vGPU may send none. Otherwise see that the enforcer is privileged.",
        )
    if any(gpu.instances for gpu in inventory.gpus):
        yield _mig(subject)
    if any(gpu.instances == () for gpu in inventory.gpus):
        yield warn(
            "a GPU is in MIG mode, and its enforcer sees no instance",
            "Create instances, or turn MIG off. If it has some, see that the enforcer is privileged.",
        )
    instances = [each for gpu in inventory.gpus for each in gpu.instances or ()]
    if any(gpu.unmanaged_mib for gpu in inventory.gpus) or any(each.unmanaged_mib for each in instances):
        yield warn(
            "processes outside any slice use GPU memory, which is not offered",
            "Find them with nvidia-smi. The policy's hideGpus keeps GPUs from pods that ask for none.",
        )


def _mig(subject: Subject) -> Verdict:
    if not subject.dedicated:
        return ok("its MIG instances are left to the device plugin")
    if subject.sharing is SharingMode.ADVISORY:
        return ok("its MIG instances take advisory, time-slicing slices")
    return (fail if subject.only_mig and subject.sharing is SharingMode.ENFORCED else warn)(
        "its MIG instances go unused: the node is dedicated, and the driver cannot limit memory inside them",
        "Put the node in a pool whose sharingMode is advisory, or turn MIG off.",
    )


def device_plugin(subject: Subject) -> Verdicts:
    inventory, offers = subject.inventory, subject.node.offers
    gpus = inventory.gpus if inventory else ()
    standings = {gpu.kubelet for gpu in gpus} | {each.kubelet for gpu in gpus for each in gpu.instances or ()}
    in_use = bool(standings - {KubeletState.ABSENT})
    platform, strategy = subject.platform, subject.labels.get("nvidia.com/gpu.sharing-strategy", "none")
    if isinstance(subject.facts.dra_nodes, Unseen) and not (offers or subject.has_dra):
        yield unknown(f"not checked whether DRA hands out its GPUs: {subject.facts.dra_nodes}")
    if subject.has_dra:
        yield _dra(subject)
    elif not shows_gpus(subject.node):
        yield unknown("not checked: it shows no NVIDIA GPU")
    elif inventory and inventory.unmatched_id:
        yield fail(
            f"it takes no slices, because a device plugin advertises {_alike(inventory.unmatched_id)}, "
            "which matches no GPU",
            "Remove any other sharing system, such as HAMi, from the node, and end its pods there.",
        )
    elif subject.dedicated and (offers or in_use):
        yield fail(
            "the node is dedicated, but the kubelet still has GPUs to hand out whole, which are not shared",
            f"End its whole-GPU pods, and {platform.stop_plugin}.",
            platform.dedicate,
        )
    elif subject.dedicated:
        yield ok("the node is dedicated, and its device plugin is off")
    elif any(gpu.lacks_mig_strategy for gpu in gpus):
        yield fail(
            "its device plugin offers a GPU in MIG mode as a whole one, so no GPU there is borrowed",
            "Set the device plugin's MIG strategy to mixed.",
        )
    elif subject.only_mig and offers:
        yield ok("it advertises MIG instances, which are never borrowed")
    elif subject.arrangement is Arrangement.EXTENDER_ONLY:
        yield (fail if subject.setup.installed is True else warn)(
            "the node is not dedicated, and an enforcer that only reports GPUs cannot borrow them",
            f"To share them, drain it, then dedicate it and {platform.stop_plugin}.",
            platform.dedicate,
        )
    elif _GKE_SHARING in subject.labels:
        yield fail(
            "GKE's own GPU sharing hands each GPU out several times, so holding one keeps nobody off it",
            "Use a node pool that has no GPU sharing strategy.",
        )
    elif strategy != "none" or any(gpu.replicated for gpu in gpus):
        yield fail(
            "its device plugin hands each GPU out several times, so holding one keeps nobody off it",
            "Remove the sharing section from the device plugin's configuration.",
        )
    elif keys.GPU_RESOURCE not in offers:
        yield fail(
            f"it advertises no {keys.GPU_RESOURCE} and is not dedicated, so no GPU can be held for slices",
            f"{platform.start_plugin}, or label the node {keys.DEDICATED}=true.",
        )
    elif gpus and not in_use:
        yield fail(
            "the kubelet names none of its GPUs to the enforcer, so nothing shows which one a holder gets",
            "If the kubelet has just restarted, look again. Otherwise check the chart's "
            "nodes.kubeletDirectory, and that the device plugin is NVIDIA's or GKE's.",
        )
    else:
        yield ok("it advertises GPUs, which can be held for slices")


def _dra(subject: Subject) -> Verdict:
    effect = "a claim can get a GPU that has slices" if subject.dedicated else "none can be held for slices"
    return fail(
        f"NVIDIA's DRA driver hands out its GPUs, which gpuslice does not see, so {effect}",
        "Keep the DRA driver off the nodes that are to have slices, and run a device plugin there. GPU "
        "Operator does that with clusterPolicy.deployCR=true and gpuCluster.deployCR=false.",
    )


def _alike(device_id: str) -> str:
    """Without its UUID, so that nodes with the same plugin stay one group."""
    return re.sub(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", "...", device_id)
