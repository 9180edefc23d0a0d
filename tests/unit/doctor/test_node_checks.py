"""The doctor's judgement of nodes. Each case changes one thing in a healthy or a bare cluster."""

from dataclasses import replace

import pytest

from gpuslice.core.state.inventory import MPS_HANGS
from gpuslice.doctor.checks import nodes, runtime
from gpuslice.doctor.facts import Unseen
from gpuslice.doctor.judge import judge
from gpuslice.doctor.setup import Values
from gpuslice_enforcer.nri.routes import Injection
from tests.builders import inventory, linked
from tests.unit.doctor.clusters import (
    BARE,
    BEHIND_KAI,
    BESIDE_OPERATOR,
    CONDITION,
    DEDICATED,
    DENIED,
    GPU,
    NO_DRIVER,
    NO_LIBRARY,
    NO_MPS,
    NO_NRI,
    NO_ROUTE,
    OLD_DRIVER,
    ONLY_MIG,
    ONLY_REPORTS,
    SILENT,
    before,
    daemon_sets,
    extender,
    healthy,
    helms,
    in_pool,
    node,
    pending,
    pod,
    policy,
    reporting,
)
from tests.unit.doctor.findings import assert_found, covered, statuses


def lending(**gpu):
    return reporting({"gpus": [GPU | gpu]}, labels={}, allocatable={"nvidia.com/gpu": "1"})


def kai(**options):
    return reporting({"holderNamespace": "kai"}, BEHIND_KAI, **{"labels": {}, **options})


GKE = {"cloud.google.com/gke-accelerator": "nvidia-l4"}
OPERATOR = {"nvidia.com/gpu.deploy.container-toolkit": "true"}
OFFERS = {"allocatable": {"nvidia.com/gpu": "2"}}
NO_SIZE = {"canEnforce": False, "missing": "its GPUs report no memory size"}
UNSIZED = NO_SIZE | {"gpus": [GPU | {"totalMiB": None, "usableMiB": None}]}
HAMI = {"unmatchedId": "GPU-00000000-0000-0000-0000-000000000000-3"}
ON_GKE = daemon_sets("--driver-directory=/home/kubernetes/bin/nvidia")
ON_CLIENTS = daemon_sets(nodeSelector={"nvidia.com/gpu.deploy.client": "true"})
VARIABLE = {"injection": "variable"}
BOTTLEROCKET = {"osImage": "Bottlerocket OS 1.40"}
NO_CLASS = healthy(deployments=extender(runtime_class=""))
FAULTY = {"healthy": False, "problem": "Xid 48 (an error)", "fault": {"xid": 48, "at": 1}}
PAIRS = linked("n", 4, [(0, 1), (2, 3)])
UNEVEN = [*PAIRS[:3], {"nvlinks": {"GPU-n-2": 11}}]
NODE_CASES = [
    ("gpus", reporting({"gpus": [GPU | FAULTY]}), "fail", "reopens by itself"),
    ("gpus", reporting({"gpus": [GPU | {"sendsXids": False}]}), "warn", "no Xid events"),
    ("nvlink", reporting(inventory("n", PAIRS)), "ok", "up to 2 GPUs"),
    ("nvlink", reporting(inventory("n", UNEVEN)), "warn", "nvidia-smi nvlink --status"),
    ("enforcer", BARE, "unknown", "not installed"),
    ("enforcer", before(inventory={}), "warn", "pass -n"),
    ("enforcer", reporting({}, conditions=[{"type": "Ready", "status": "Unknown"}]), "fail", "not Ready"),
    ("enforcer", reporting("{"), "fail", "cannot be read"),
    ("enforcer", reporting(NO_NRI, SILENT), "fail", "no NRI connection"),
    ("enforcer", SILENT, "fail", "clock"),
    ("enforcer", replace(SILENT, pods=[pod("enforcer", waiting="CrashLoopBackOff")]), "fail", "kubectl logs"),
    ("enforcer", replace(SILENT, pods=[pod("enforcer", waiting="ContainerCreating")]), "fail", "Creating"),
    ("enforcer", replace(SILENT, pods=[pod("enforcer", ready=False)]), "fail", "which probe"),
    ("enforcer", replace(SILENT, pods=[pending("enforcer")]), "fail", "not been scheduled"),
    ("enforcer", replace(SILENT, pods=[]), "fail", "nodes.tolerations"),
    ("enforcer", replace(SILENT, pods=[], daemon_sets={}), "fail", "no DaemonSet"),
    ("enforcer", replace(SILENT, pods=[], nodes=[node(labels={})]), "fail", "no label"),
    (
        "enforcer",
        replace(SILENT, pods=[], nodes=[node(labels=DEDICATED | {"nvidia.com/gpu.deploy.client": "paused"})]),
        "fail",
        "driver's upgrade",
    ),
    ("enforcer", replace(SILENT, pods=[], nodes=[node(labels=GKE)]), "fail", "nodes.driverDirectory"),
    (
        "enforcer",
        replace(SILENT, pods=[], nodes=[node(labels=GKE)], daemon_sets=ON_GKE),
        "fail",
        "tolerations",
    ),
    ("enforcer", replace(SILENT, pods=[], daemon_sets=ON_CLIENTS), "fail", "nodes.operatorClient"),
    ("driver", reporting(NO_LIBRARY, SILENT, labels=GKE), "fail", "nodes.driverDirectory"),
    ("driver", reporting(NO_LIBRARY, SILENT, labels=OPERATOR), "fail", "CDI_DEVICE_NAMESPACES"),
    ("driver", reporting(NO_SIZE | {"driver": "580.1"}), "fail", "no memory of their own"),
    ("driver", reporting(NO_SIZE, in_pool("advisory")), "warn", "no memory of their own"),
    ("gpus", reporting(UNSIZED), "fail", "gpuslice.dev/gpu-memory=SIZE"),
    ("gpus", reporting(NO_SIZE), "ok", "healthy"),
    ("driver", BARE, "unknown", "nvidia-smi"),
    ("driver", before(labels={"nvidia.com/cuda.driver-version.major": "615"}), "ok", "r615"),
    ("driver", before(labels={"nvidia.com/cuda.driver.major": "580"}), "fail", "advisory"),
    ("driver", reporting(OLD_DRIVER), "fail", "r615 or later"),
    ("driver", reporting(OLD_DRIVER, healthy(policy=policy("advisory"))), "warn", "works without"),
    ("driver", reporting(OLD_DRIVER, healthy(policy=policy("enforced"))), "fail", "the SharingPolicy's"),
    ("driver", reporting(OLD_DRIVER, healthy(policy=helms("enforced"))), "fail", "the chart's policy"),
    ("driver", reporting(NO_DRIVER, SILENT), "fail", "nvidia-smi"),
    ("driver", reporting(NO_LIBRARY, SILENT), "fail", "container toolkit"),
    (
        "driver",
        reporting({"canEnforce": False, "missing": "it is not privileged"}),
        "fail",
        "Run the enforcer",
    ),
    (
        "driver",
        reporting({}, labels=DEDICATED | {"nvidia.com/cuda.driver.major": "580"}),
        "ok",
        "trial limit",
    ),
    ("driver", reporting({"driver": "610.1"}), "ok", "trial limit"),
    ("driver", reporting(ONLY_REPORTS | OLD_DRIVER, healthy(policy=policy("advisory"))), "fail", "r580"),
    ("gpus", reporting({"gpus": [GPU | {"healthy": False, "problem": "it is lost"}]}), "fail", "it is lost"),
    ("gpus", reporting(ONLY_MIG), "fail", "go unused"),
    ("gpus", reporting(ONLY_MIG, in_pool("advisory")), "ok", "healthy"),
    ("gpus", reporting({"gpus": [GPU | {"usableMiB": 0, "instances": []}]}), "warn", "sees no instance"),
    ("driver", reporting(ONLY_MIG), "ok", "every GPU is in MIG mode"),
    ("driver", reporting(OLD_DRIVER, in_pool("advisory")), "warn", "Advisory mode works"),
    ("driver", reporting(OLD_DRIVER, in_pool("enforced", "advisory")), "fail", "make the pool p advisory"),
    (
        "gpus",
        reporting({"gpus": [GPU, GPU | {"uuid": "GPU-b", "usableMiB": None}]}),
        "warn",
        "gpuslice.dev/gpu-memory=SIZE",
    ),
    ("gpus", reporting({"gpus": [GPU | {"strangerMiB": 256}]}), "warn", "outside any slice"),
    ("gpus", reporting({"gpus": []}), "fail", "lists no GPU"),
    ("gpus", before(allocatable={"nvidia.com/mig-1g.5gb": "7"}), "ok", "left to the device plugin"),
    ("gpus", replace(BARE, nodes=[node(labels={})]), "fail", "no NVIDIA GPU"),
    ("cgroup", before(cgroup=2), "ok", "cgroup v2"),
    ("cgroup", before(cgroup=1), "fail", "cgroup v1"),
    ("cgroup", before(cgroup=2, info={"kernelVersion": "5.10.2-amzn2"}), "fail", "kernel 5.10"),
    ("cgroup", before(cgroup=Unseen("get nodes/proxy")), "unknown", "you may not get nodes/proxy"),
    ("cgroup", reporting({"canEnforce": False, "missing": "no writable cgroup v2"}), "fail", "misc"),
    ("nri", before(runtime="containerd://1.6.33"), "fail", "has no NRI"),
    ("nri", before(runtime="docker://27.0.1"), "fail", "docker"),
    ("nri", before(runtime="containerd://1.7.24-k3s1"), "warn", "disable = false"),
    ("nri", before(runtime="cri-o://1.29.1"), "warn", "enable_nri"),
    ("nri", before(runtime="containerd://2.1.4"), "unknown", "only an enforcer"),
    ("nri", before(runtime="containerd://Unknown"), "unknown", "version"),
    ("nri", reporting(NO_NRI, SILENT), "fail", "nodes.nriSocket"),
    ("injection", BARE, "unknown", "--trial"),
    ("injection", before(runtimeHandlers=[{"name": "runc"}, {"name": "nv"}]), "unknown", "only an enforcer"),
    ("injection", before(runtimeHandlers=[{"name": "runc"}]), "fail", "CDI only"),
    ("injection", before(labels=GKE), "fail", "nodes.driverDirectory to /home/kubernetes/bin/nvidia"),
    ("injection", reporting(VARIABLE), "ok", "NVIDIA_VISIBLE_DEVICES"),
    ("injection", reporting(VARIABLE | {"enforcer": "0.1.0"}), "unknown", "another version"),
    ("injection", reporting({"injection": "telepathy"}), "unknown", "telepathy"),
    ("injection", reporting({"injection": "legacy"}), "warn", "as CUDA images do"),
    ("injection", reporting({"injection": "mounts"}), "ok", "handler nv"),
    ("injection", reporting({"injection": "mounts"}, NO_CLASS, info=BOTTLEROCKET), "ok", "mounts"),
    ("injection", reporting(VARIABLE, NO_CLASS, info=BOTTLEROCKET), "unknown", "Bottlerocket ignores"),
    ("injection", reporting({"injection": "devices"}, NO_CLASS, labels=GKE), "ok", "device files"),
    ("injection", reporting({}, runtime="containerd://1.7.30"), "unknown", "enable_cdi"),
    ("injection", healthy(pods=[]), "unknown", "whether it has the handler nv"),
    ("injection", reporting({}, healthy(pods=[]), runtimeHandlers=[{"name": "nv"}]), "ok", "CDI"),
    ("injection", healthy(runtime_classes={}), "unknown", "RuntimeClass nvidia"),
    ("injection", reporting(VARIABLE, healthy(pods=[])), "unknown", "--trial"),
    ("injection", reporting(VARIABLE, NO_CLASS), "unknown", "--trial"),
    ("injection", reporting(NO_ROUTE), "fail", "its GPU: no CDI spec lists them Write one."),
    ("mps", BARE, "unknown", "not checked"),
    ("mps", reporting(OLD_DRIVER), "warn", "r615"),
    ("mps", reporting(OLD_DRIVER), "warn", "mps.legacy"),
    ("mps", reporting({"legacyMps": True}), "warn", "a hostile pod can escape it"),
    ("mps", reporting({"canCapCompute": False}), "warn", "no compute ceilings"),
    ("mps", reporting(NO_MPS | {"mpsProblem": MPS_HANGS}), "fail", "Delete those pods"),
    ("mps", reporting({"burstReclaim": False}), "warn", "memacct"),
    ("mps", reporting(NO_MPS), "fail", "no MPS daemon listens"),
    ("mps", reporting(NO_MPS, healthy(pods=[pod("mps", waiting="ErrImagePull")])), "fail", "image"),
    ("mps", reporting(NO_MPS, healthy(daemon_sets=daemon_sets(mps=False))), "warn", "mps.enabled"),
    ("mps", reporting(NO_MPS, healthy(pods=[]), labels={}), "warn", "mps.onAllGpuNodes"),
    ("mps", reporting(NO_MPS | ONLY_REPORTS, BESIDE_OPERATOR), "warn", "NVIDIA's operator"),
    ("device-plugin", BARE, "ok", "can be held"),
    ("device-plugin", lending(kubelet="free"), "ok", "can be held"),
    ("device-plugin", lending(kubelet="free", replicated=True), "fail", "several times"),
    ("device-plugin", lending(kubelet="free", instances=[]), "fail", "strategy to mixed"),
    ("device-plugin", lending(), "fail", "nodes.kubeletDirectory"),
    ("device-plugin", reporting(HAMI), "fail", "advertises GPU-...-3, which matches no GPU"),
    ("device-plugin", healthy(dra_nodes={"n"}), "fail", "a claim can get a GPU that has slices"),
    ("device-plugin", healthy(dra_nodes={"other"}), "ok", "is off"),
    ("device-plugin", healthy(dra_nodes=DENIED), "unknown", "whether DRA"),
    ("device-plugin", before(labels={"nvidia.com/gpu.deploy.dra-driver": "true"}), "fail", "DRA driver"),
    ("device-plugin", reporting({}, labels=DEDICATED | GKE, **OFFERS), "fail", "gke-no-default"),
    ("device-plugin", reporting({}, info=BOTTLEROCKET, **OFFERS), "fail", "kubelet-device-plugins"),
    ("device-plugin", reporting({}, labels=DEDICATED | OPERATOR, **OFFERS), "fail", "device-plugin=false"),
    ("device-plugin", reporting({}, labels=GKE), "fail", "GKE's device plugin"),
    (
        "device-plugin",
        before(labels=GKE | {"cloud.google.com/gke-gpu-sharing-strategy": "mps"}, **OFFERS),
        "fail",
        "GKE's own GPU sharing",
    ),
    ("device-plugin", reporting(ONLY_REPORTS, BESIDE_OPERATOR, labels={}), "fail", "cannot borrow"),
    ("device-plugin", reporting({}, labels={}), "fail", "not dedicated"),
    ("device-plugin", reporting({}, **OFFERS), "fail", "DaemonSet off the node"),
    ("device-plugin", reporting({}, allocatable={"nvidia.com/gpu": "0"}), "ok", "is off"),
    ("device-plugin", reporting({"gpus": [GPU | {"kubelet": "taken"}]}), "fail", "whole-GPU pods"),
    ("device-plugin", kai(), "fail", "Run NVIDIA's device plugin"),
    (
        "device-plugin",
        kai(labels={"nvidia.com/gpu.sharing-strategy": "time-slicing"}),
        "fail",
        "several times",
    ),
    ("operator", reporting(ONLY_REPORTS, BESIDE_OPERATOR), "fail", CONDITION),
    ("condition", kai(), "warn", "--ready-condition"),
    ("condition", kai(conditions=[{"type": CONDITION, "status": "False", "message": "why"}]), "fail", "why"),
    ("versions", reporting({"enforcer": "0.0.9"}), "warn", "0.0.9, and the chart is 0.2.0"),
    ("versions", healthy(pods=[pod("mps", image="gpuslice:old")]), "warn", "kubectl delete pods"),
]


@pytest.mark.parametrize(("check", "facts", "status", "words"), NODE_CASES)
def test_a_check_of_a_node(check, facts, status, words):
    assert_found(facts, check, status, words, of_node=True)


@pytest.mark.parametrize(
    ("options", "values"),
    [
        ({"labels": GKE}, {"nodes": {"driverDirectory": "/home/kubernetes/bin/nvidia"}}),
        ({"info": BOTTLEROCKET}, {}),
        ({"labels": OPERATOR}, {}),
    ],
    ids=["GKE", "Bottlerocket", "GPU Operator's NRI plugin"],
)
def test_a_platform_with_no_runtime_class_is_told_its_values_and_then_passes(options, values):
    facts = replace(before(**options, **OFFERS), runtime_classes={})
    fixes = [each.fix for each in judge(facts, Values()).findings if each.status == "fail"]
    assert fixes
    assert all('runtimeClassName to ""' in fix and "Install" not in fix for fix in fixes)
    assert "fail" not in statuses(facts, runtimeClassName="", **values).values()


def test_every_route_of_the_enforcer_is_known():
    assert set(runtime._ROUTES) == set(Injection) - {Injection.AUTO}


def test_every_check_of_a_node_has_a_case_that_does_not_pass():
    assert covered(NODE_CASES) == set(nodes.CHECKS)
