"""Each route to the GPU, and what happens where none is left.

tests/install/test_platforms.py has slices, borrowing and trials on every platform that the chart suits.
"""

import json

import pytest
from typer.testing import CliRunner

from gpuslice.cli.main import app
from gpuslice.lab.controlplane.services import RUNTIME_CLASSES
from gpuslice.lab.node.images import PLAIN_IMAGE, WORKLOAD_IMAGE
from gpuslice.lab.waiting import wait_for
from gpuslice_enforcer.host.toolkit import VARIABLE_SETTING
from tests.builders import container, portion
from tests.conftest import real_node
from tests.doctor import chart_objects, examine
from tests.node.conftest import QUICK, Mentions, inventory_of, wait_for_inventory
from tests.pods import PODS, Pods, gpus_of, set_policy, whole

pytestmark = pytest.mark.long

SCRIPT = "gpu list; gpu alloc 4097; echo done; exec sleep 9999"
THRESHOLDS = "classes: {all: {exhaustion: {paths: [plain], maxOverhead: 400Mi, maxPauseSeconds: 90}}}"
BRIEF = ["--experiment=exhaustion", "--mode=time-slicing", "--limit=2Gi", "--repeats=1", "--seconds=0.1"]


@pytest.fixture
def qualify(lab, tmp_path):
    (thresholds := tmp_path / "thresholds.yaml").write_text(THRESHOLDS)
    options = [f"--kubeconfig={lab.kubeconfig}", f"--thresholds={thresholds}", "-ojson", *BRIEF]
    return lambda node: CliRunner().invoke(app, ["qualify", node.name, *options], catch_exceptions=False)


def class_of(node):
    return node.platform.values.get("runtimeClassName", "nvidia")


def serve(lab, node, *flags, runtime_class=None):
    routing = f"--runtime-class={class_of(node) if runtime_class is None else runtime_class}"
    lab.install_crd()
    node.start_enforcer([*QUICK, routing, *flags])
    lab.start_scheduler(lab.start_extender(webhook=True, args=[routing]))
    return Pods(lab)


def run_slices(pods, prefix=""):
    images = {f"{prefix}cuda": WORKLOAD_IMAGE, f"{prefix}plain": PLAIN_IMAGE}
    for name, image in images.items():
        pods.create(name, portion(0.25), [container("app", SCRIPT) | {"image": image}])
    for name in images:
        [gpu] = gpus_of(pods.bound(name))
        assert pods.output(name) == [f"{gpu} 4096", "out of memory: 4097 MiB refused", "done"]
    pods.lab.check()
    return gpu


# The other files' nodes take the variable. tests/install has neither `cdi`, nor GKE with containerd 2.
@pytest.mark.parametrize(
    ("platform", "containerd", "route"),
    [("cdi", "2", "cdi"), ("gke", "2", "devices"), ("legacy", "1.7", "mounts")],
)
def test_a_route_serves_slices_a_whole_gpu_a_trial_and_a_qualification(
    lab, qualify, platform, containerd, route
):
    with real_node(lab, platform=platform, containerd=containerd, dedicated=False) as node:
        if not class_of(node):
            lab.api.discard(f"{RUNTIME_CLASSES}/nvidia")
        node.start_device_plugin()
        pods = serve(lab, node)
        wait_for_inventory(node, injection=route, injectionProblem=None, unmatchedId=None)
        [other] = set(node.driver.uuids) - {run_slices(pods)}
        needs_a_class = node.platform.device_list == "envvar"
        pods.create("whole", None, whole(1), **{"runtimeClassName": "nvidia"} if needs_a_class else {})
        assert pods.output("whole") == [f"{other} 16384", "done"]
        lab.check()

        lab.api.delete(PODS, grace=1)
        wait_for(lambda: not lab.api.items(PODS), "the pods to end", 60)
        with chart_objects(lab, class_of(node)):
            report, result = examine(lab.kubeconfig, "--trial"), qualify(node)
        assert "its limit of 512Mi" in report.one("trial", "ok")["message"]
        assert report.having("fail", "blocked") == {"extender"}  # the lab's is no Deployment
        assert result.exit_code == 0, result.output
        assert json.loads(result.stdout)["verdict"] == "pass"


@pytest.mark.parametrize(
    ("platform", "flags", "runtime_class", "cause", "fix"),
    [
        ("operator", ["--inject=legacy"], "nvidia", "unresolvable CDI devices management", "--inject"),
        ("toolkit", [], "", "gpuslice refused this container", "enforcer"),
        ("gke", [], "nvidia", "no runtime for", "runtimeClassName"),
    ],
    ids=["bare UUIDs under GPU Operator", "the default runtime gives no GPUs", "no such handler"],
)
def test_a_trial_fails_where_a_route_only_looks_right(lab, platform, flags, runtime_class, cause, fix):
    with real_node(lab, platform=platform) as node, chart_objects(lab, runtime_class):
        serve(lab, node, *flags, runtime_class=runtime_class)
        wait_for_inventory(node, nri=True, canEnforce=True)
        report = examine(lab.kubeconfig, "--trial")
        found = report.one("trial", "fail")
        assert cause in found["message"]
        assert fix in found["fix"]
        assert found["nodes"] == [node.name]
        assert "injection" not in report.having("ok")
        assert lab.api.items("/api/v1/namespaces/gpuslice/pods") == []


def test_a_lost_gpu_that_is_advertised_by_its_file_is_still_known_by_it(lab):
    with real_node(lab, platform="gke", dedicated=False) as node:
        node.start_device_plugin()
        pods = serve(lab, node)
        pods.create("whole", None, whole(1))
        node.driver.set_health(pods.output("whole")[0].split()[0], "lost")
        wait_for(lambda: not all(gpu["healthy"] for gpu in inventory_of(node)["gpus"]), "the loss")
        assert inventory_of(node).get("unmatchedId") is None


def test_a_dedicated_node_outlives_the_spec_that_the_device_plugin_left(lab):
    with real_node(lab, platform="operator", containerd="2") as node:
        node.start_device_plugin()
        node.stop_device_plugin()
        pods = serve(lab, node)
        wait_for_inventory(node, injection="cdi")
        node.driver.upgrade("615.80.01")
        wait_for_inventory(node, driver="615.80.01", injection="variable")
        run_slices(pods)


def test_with_the_operators_nri_plugin_a_dedicated_node_has_no_route_after_a_reboot(lab, qualify):
    with real_node(lab, platform="operator-nri") as node:
        node.start_device_plugin()
        node.reboot()
        pods = serve(lab, node)
        pods.create("p", portion(0.25))
        assert "nvidia-ctk cdi generate" in pods.waits("p", "cannot give a container its GPU")

        with chart_objects(lab, runtime_class=""):
            report, result = examine(lab.kubeconfig, "--trial"), qualify(node)
        assert "nvidia-ctk cdi generate" in report.one("injection", "fail")["fix"]
        assert "no node can take a slice" in report.one("trial", "blocked")["message"]
        assert result.exit_code == 1
        assert "cannot give a container its GPU" in result.stderr


def test_a_toolkit_that_ignores_the_variable_closes_the_node_until_that_changes(lab):
    with real_node(lab, platform="toolkit") as node:
        node.driver.configure_toolkit(f"{VARIABLE_SETTING} = false")
        pods = serve(lab, node)
        pods.create("p", portion(0.25), [container("app", SCRIPT)])
        pods.waits("p", f"{VARIABLE_SETTING} is off")
        status = CliRunner().invoke(app, ["status", "--kubeconfig", str(lab.kubeconfig)]).output
        assert VARIABLE_SETTING in status.partition("pod waiting")[0]
        node.driver.configure_toolkit('[nvidia-container-runtime]\nmode = "legacy"')
        pods.refused("p", "legacy mode")
        pods.create("plain", portion(0.25), [container("app", SCRIPT) | {"image": PLAIN_IMAGE}])
        assert pods.output("plain")[0].endswith(" 4096")


def test_dmem_is_enabled_where_the_runtime_leaves_it_off_as_crun_does(lab):
    with real_node(lab, platform="operator", backend="dmem", controllers="crun") as node:
        pods = serve(lab, node)
        wait_for_inventory(node, canEnforce=True)
        run_slices(pods)


def test_gpus_with_no_size_take_advisory_slices_at_the_size_of_a_label(lab):
    with real_node(lab, platform="toolkit", gpus=[16384]) as node:
        node.driver.hide_size(node.driver.uuids[0])
        pods = serve(lab, node)
        set_policy(lab, {"sharingMode": "advisory"})
        pods.create(
            "p", portion(0.25), [container("app", "echo $GPUSLICE_MEMORY_LIMIT_MIB done; sleep 9999")]
        )
        pods.waits("p", "in the node label gpuslice.dev/gpu-memory")
        lab.kubectl("label", "node", node.name, "gpuslice.dev/gpu-memory=96")
        wait_for_inventory(node, missing=Mentions("'96' is not one"))
        lab.kubectl("label", "node", node.name, "gpuslice.dev/gpu-memory=8Gi", "--overwrite")
        assert pods.output("p") == ["2048 done"]


def test_an_error_in_an_optional_call_leaves_the_gpu_open(lab):
    with real_node(lab, platform="toolkit") as node:
        node.driver.fail("processes", 999)
        node.driver.fail("needs-reset", 999)
        run_slices(serve(lab, node))
