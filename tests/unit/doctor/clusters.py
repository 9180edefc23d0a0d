"""Clusters as the doctor sees them, and the parts that they are built from."""

import json
from dataclasses import replace

import msgspec
import pynvml

from gpuslice.doctor.facts import Facts, Unseen
from gpuslice.kube.records import Lease, Metadata, Node, SharingPolicy
from gpuslice.kube.records.cluster import RuntimeClass, WebhookConfiguration
from gpuslice.kube.records.detailed_pods import DetailedPod, Workload
from gpuslice_enforcer.host.nvml import DriverError
from gpuslice_extender.controllers.pause_pods import requiring
from tests.builders import assigned

DENIED = Unseen("look")
DEDICATED = {"gpuslice.dev/dedicated": "true"}
CONDITION = "gpu-fractioning.nvidia.com/Ready"
GPU = {"uuid": "GPU-a", "index": 0, "totalMiB": 100, "usableMiB": 90, "healthy": True, "kubelet": "absent"}
INVENTORY = {
    "version": 1,
    "driver": "615.71.09",
    "canEnforce": True,
    "computeModes": ["time-slicing", "sm-sharing"],
    "gpus": [GPU],
    "enforcer": "0.2.0",
    "backend": "misc",
    "nri": True,
    "runtime": "containerd 2.1.4",
    "injection": "cdi",
    "burstReclaim": True,
    "canCapCompute": True,
}
OLD_DRIVER = {
    "driver": "580.1",
    "canEnforce": False,
    "missing": "its NVIDIA driver is older than r615",
    "computeModes": ["time-slicing"],
}
ONLY_MIG = {
    "canEnforce": False,
    "gpus": [GPU | {"usableMiB": 0, "instances": [{"uuid": "MIG-a", "totalMiB": 40, "kubelet": "absent"}]}],
}
NO_MPS = {"computeModes": ["time-slicing"], "mpsProblem": "no MPS daemon listens"}
NO_NRI = {"nri": False, "injection": None, "problem": "there is no NRI connection"}
NO_DRIVER = {"driver": "", "gpus": [], "canEnforce": False, "problem": "the NVIDIA driver does not answer"}
NO_LIBRARY = NO_DRIVER | {"problem": str(DriverError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, "Not Found"))}
LIVE = msgspec.convert({"spec": {"renewTime": "1970-01-01T00:16:30Z", "leaseDurationSeconds": 40}}, Lease)
EXPIRED = msgspec.convert({"spec": {"renewTime": "1970-01-01T00:15:00Z", "leaseDurationSeconds": 40}}, Lease)


def node(name="n", labels=DEDICATED, inventory=None, runtime="containerd://2.1.4", info=(), **status):
    reported = inventory if isinstance(inventory, str | None) else json.dumps(INVENTORY | inventory)
    annotations = {"gpuslice.dev/inventory": reported} if reported else {}
    status["nodeInfo"] = {"containerRuntimeVersion": runtime, "kernelVersion": "6.8.0-1-aws", **dict(info)}
    metadata = {"name": name, "labels": labels, "annotations": annotations}
    return msgspec.convert({"metadata": metadata, "status": status}, Node)


def pod(component, *args, version="0.2.0", image="gpuslice:0.2.0", waiting=None, ready=True, **spec):
    labels = {"app.kubernetes.io/component": component, "app.kubernetes.io/version": version}
    container = {"name": component, "image": image, "args": args}
    status = {"conditions": [{"type": "Ready", "status": str(ready and not waiting)}]}
    if waiting:
        status["containerStatuses"] = [{"name": component, "state": {"waiting": {"reason": waiting}}}]
    spec = {"nodeName": "n", "containers": [container], **spec}
    metadata = {"namespace": "gpuslice", "labels": labels}
    return msgspec.convert({"metadata": metadata, "spec": spec, "status": status}, DetailedPod)


def workload(template, replicas=2, **status):
    spec = {"template": msgspec.to_builtins(template), "replicas": replicas}
    return msgspec.convert({"spec": spec, "status": {"readyReplicas": replicas, **status}}, Workload)


def extender(scheduler="v1.34.3", runtime_class="nvidia", **status):
    name = "gpuslice-scheduler" if scheduler else "default-scheduler"
    template = pod("extender", f"--scheduler-name={name}", f"--runtime-class={runtime_class}")
    if scheduler:
        template.spec.containers += pod("kube-scheduler", image=f"r:5000/k:{scheduler}").spec.containers
    return {"gpuslice-extender": workload(template, **status)}


def daemon_sets(*args, mps=True, **options):
    found = {"gpuslice-enforcer": workload(pod("enforcer", *args, runtimeClassName="nvidia", **options))}
    return found | ({"gpuslice-mps": workload(pod("mps"))} if mps else {})


def sliced(scheduler="gpuslice-scheduler", why=None, bound=False):
    body = {
        "metadata": {"namespace": "default", "name": "p"},
        "spec": {
            "schedulerName": scheduler,
            "containers": [{"name": "app", "resources": {"limits": {"gpuslice.dev/slices": "1"}}}],
        },
        "status": {"conditions": [{"type": "PodScheduled", "message": why}] if why else []},
    }
    if bound:
        body["metadata"]["annotations"] = assigned("app", "50Mi", "GPU-a")
        body["spec"]["nodeName"] = "n"
    return msgspec.convert(body, DetailedPod)


def webhook(namespace="gpuslice"):
    hook = {"clientConfig": {"service": {"namespace": namespace}}}
    return msgspec.convert({"webhooks": [hook]}, WebhookConfiguration)


def policy(mode, **status):
    return SharingPolicy(spec={"sharingMode": mode}, status=status)


def helms(mode, **status):
    metadata = Metadata(annotations={"meta.helm.sh/release-name": "mine"})
    return msgspec.structs.replace(policy(mode, **status), metadata=metadata)


def pending(component, why=None, created="1970-01-01T00:16:39Z"):
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n"]}]}
    labels = {"app.kubernetes.io/component": component}
    body = {
        "metadata": {"name": f"{component}-x", "labels": labels, "creationTimestamp": created},
        "spec": {"affinity": requiring([term]), "containers": [{"name": component}]},
        "status": {"conditions": [{"type": "PodScheduled", "message": why}] if why else []},
    }
    return msgspec.convert(body, DetailedPod)


BARE = Facts(
    namespace="gpuslice",
    now=1000,
    kubernetes="v1.34.3-eks-56e63d8",
    own_version="0.2.0",
    nodes=[node(labels={"nvidia.com/gpu.present": "true"}, allocatable={"nvidia.com/gpu": "1"})],
    runtime_classes={
        "nvidia": msgspec.convert({"metadata": {"name": "nvidia"}, "handler": "nv"}, RuntimeClass)
    },
)
HEALTHY = replace(
    BARE,
    nodes=[node(inventory={})],
    webhook=webhook(),
    namespace_labels={},
    deployments=extender(),
    daemon_sets=daemon_sets(),
    pods=[pod("extender"), pod("enforcer", runtimeClassName="nvidia"), pod("mps")],
    leases=dict.fromkeys(["n", "gpuslice-extender", "gpuslice-scheduler"], LIVE),
    privileged_trial=DetailedPod(),
    sliced_trial=sliced(),
)
OWN_SCHEDULER = replace(HEALTHY, deployments=extender(None), sliced_trial=sliced("default-scheduler"))
BEHIND_KAI = replace(
    HEALTHY,
    deployments={},
    webhook=None,
    sliced_trial=None,
    daemon_sets=daemon_sets("--ready-condition"),
    nodes=[
        node(
            labels={},
            inventory={"holderNamespace": "kai", "gpus": [GPU | {"kubelet": "free"}]},
            allocatable={"nvidia.com/gpu": "1"},
            conditions=[{"type": CONDITION, "status": "True"}],
        )
    ],
)
ONLY_REPORTS = {"inventoryOnly": True, "backend": None, "nri": None, "injection": None}
BESIDE_OPERATOR = replace(
    HEALTHY,
    daemon_sets=daemon_sets("--inventory-only", mps=False),
    nodes=[node(inventory=ONLY_REPORTS, conditions=[{"type": CONDITION, "status": "True"}])],
)
SILENT = replace(HEALTHY, leases=HEALTHY.leases | {"n": EXPIRED})


def healthy(**changes):
    return replace(HEALTHY, **changes)


def in_pool(mode, elsewhere="enforced"):
    pool = {"name": "p", "nodeSelector": DEDICATED, "sharingMode": mode}
    return healthy(policy=SharingPolicy(spec={"sharingMode": elsewhere, "pools": [pool]}))


def reporting(inventory, base=HEALTHY, **options):
    return replace(base, nodes=[node(inventory=inventory, **options)])


def on_gpus(first):
    """A pod runs on GPU-a, and the node's first GPU now differs from that one in these fields."""
    gpus = [GPU | first, GPU | {"uuid": "GPU-c", "index": 1}]
    return reporting({"gpus": gpus}, healthy(sliced_pods=[sliced(bound=True)]))


def before(cgroup=None, **options):
    """No install, and one node that GPU Operator has labelled."""
    labels = {"nvidia.com/gpu.present": "true", **options.pop("labels", {})}
    return replace(BARE, nodes=[node(labels=labels, **options)], cgroup_versions={"n": cgroup})


def own(**changes):
    return replace(OWN_SCHEDULER, **changes)


NO_ROUTE = {
    "injection": None,
    "injectionProblem": "no CDI spec lists them. Write one",
    "injectionFix": "Write one",
}
