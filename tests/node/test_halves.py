"""Each half of gpuslice with the other half of NVIDIA's pair: a stand-in agent, or tests that play KAI."""

import json

import pytest

from gpuslice.lab.waiting import wait_for
from tests import builders
from tests.builders import GI, container, sized
from tests.conftest import real_node
from tests.node.conftest import CONDITION, QUICK, inventory_of, limits_of, wait_for_inventory
from tests.pods import PODS, Pods, gpus_of, log_of

HOLDERS = "kai-resource-reservation"
BEHIND_KAI = [*QUICK, "--ready-condition", f"--holder-namespace={HOLDERS}"]
WORK = [container("app", "gpu list; exec gpu alloc --hold 512 16384")]


@pytest.fixture(scope="module")
def node(control_plane):
    with real_node(
        control_plane, gpus=[16 * GI] * 2, reserved_mib=512, backend="dmem", containerd="2"
    ) as real:
        control_plane.api.create("/api/v1/namespaces", {"metadata": {"name": HOLDERS}})
        yield real


@pytest.fixture
def pods(node, lab):
    return Pods(lab)


def dedicate(node, value):
    node.plane.api.patch(node.path, {"metadata": {"labels": {"gpuslice.dev/dedicated": value}}})


def conditions(node):
    return {each["type"]: each for each in node.plane.api.get(node.path)["status"]["conditions"]}


def wait_for_condition(node, status, because=""):
    def found():
        condition = conditions(node).get(CONDITION, {})
        return condition.get("status") == status and because in condition["message"] and condition

    return wait_for(found, f"the condition to be {status}")


def start_holder(lab, node):
    """As KAI does: a pod takes a whole GPU from the device plugin, and says which it got."""
    whole = container("app", "gpu list; exec sleep 9999", resources={"limits": {"nvidia.com/gpu": "1"}})
    body = builders.pod("holder", {}, [whole], nodeName=node.name)
    body["metadata"]["namespace"] = HOLDERS
    lab.api.create(f"/api/v1/namespaces/{HOLDERS}/pods", body)
    return wait_for(lambda: log_of(lab, "holder", namespace=HOLDERS), "a GPU").split()[0]


def bind_as_kai(pods, node, name, size, gpu):
    """KAI patches in only a request and a CDI name, and then binds."""
    pods.create(name, {"gpu-fraction": "0.5"}, WORK, schedulerName="kai-scheduler", runtimeClassName="nvidia")
    devices = {"nvidia.com/container.app.gpus.devices": f"k8s.device-plugin.nvidia.com/gpu={gpu}"}
    pods.api.patch(f"{PODS}/{name}", {"metadata": {"annotations": sized(app=size) | devices}})
    pods.api.create(f"{PODS}/{name}/binding", {"metadata": {"name": name}, "target": {"name": node.name}})


@pytest.mark.unchecked  # the checker wants the four keys and the usable memory that the extender keeps to
def test_kais_slices_run_on_the_gpus_that_it_holds_and_on_no_other(lab, node, pods):
    dedicate(node, None)
    node.start_device_plugin()
    node.start_enforcer([*BEHIND_KAI, "--interval=20"])  # so only the holder's arrival can prompt a look
    wait_for_condition(node, "True")
    held = start_holder(lab, node)
    [free] = set(node.driver.uuids) - {held}

    for name in ("first", "second"):
        bind_as_kai(pods, node, name, "8Gi", held)
        outcome = [f"{held} 8192", "allocated 512 MiB", "out of memory: 16384 MiB refused"]
        assert pods.output(name, until="refused") == outcome
        assert limits_of(node, name) == {held: (8192, 8192)}
        assert pods.events(name, "Failed") == []
    bind_as_kai(pods, node, "third", "1Gi", held)
    bind_as_kai(pods, node, "astray", "1Gi", free)
    pods.refused("third", "has 0")
    pods.refused("astray", f"no pod of {HOLDERS} holds it")

    def standings():
        return {gpu["uuid"]: gpu["kubelet"] for gpu in inventory_of(node)["gpus"]}

    wait_for(lambda: standings() == {held: "taken", free: "free"}, "the held GPU to be reported as taken")

    lab.kubectl("delete", "pods", "third", "astray", "--force")
    node.driver.call("kill_containers")  # the holder too, which must not then wait for its own slices

    def restarted():
        holder = lab.api.get(f"/api/v1/namespaces/{HOLDERS}/pods/holder")["status"]["containerStatuses"][0]
        return holder["restartCount"] and holder["ready"]

    wait_for(restarted, "the holder to restart", 60)


def test_the_condition_is_true_only_while_the_node_takes_slices(lab, node):
    dedicate(node, None)
    proxy = lab.start_proxy("gpuslice-enforcer")
    old = node.start_enforcer([*QUICK, "--ready-condition"], kubeconfig=proxy.kubeconfig)
    wait_for_condition(node, "False", "no --holder-namespace")
    dedicate(node, "true")
    first = wait_for_condition(node, "True")
    assert conditions(node)["Ready"]["status"] == "True"
    wait_for_inventory(node, backend="dmem")

    lab.plane.forget_writes()
    proxy.pause_watches("/leases")  # Kubernetes may stop the old one before it has seen the Lease move
    new = node.start_enforcer(BEHIND_KAI)
    old.stop()
    assert conditions(node)[CONDITION] == first
    assert not [write for write in lab.writes("gpuslice-enforcer") if write[1:3] == ("nodes", "status")]

    node.containerd.stop()
    wait_for_condition(node, "False", "no NRI connection")
    node.containerd.start()
    wait_for_condition(node, "True")
    new.stop()
    assert conditions(node)[CONDITION]["status"] == "False"


def set_operators_condition(lab, node, status, reason):
    patch = {"status": {"conditions": [{"type": CONDITION, "status": status, "reason": reason}]}}
    lab.kubectl("patch", "node", node.name, "--subresource=status", "--patch", json.dumps(patch))


def test_the_extender_places_slices_for_nvidias_agent(lab, node, pods):
    dedicate(node, "true")
    set_operators_condition(lab, node, "False", "DaemonsNotReady")
    node.start_fractiond()
    enforcer = node.start_enforcer([*QUICK, "--inventory-only"])
    lab.start_scheduler(lab.start_extender())
    wait_for_inventory(node, inventoryOnly=True, canEnforce=False, nri=None, backend=None, burstReclaim=False)
    pods.create("p", {"gpu-fraction": "0.5"}, WORK)
    pods.waits("p", "operator is not ready there (DaemonsNotReady)")

    set_operators_condition(lab, node, "True", "AllDaemonsReady")
    [gpu] = gpus_of(pods.bound("p"))
    assert pods.output("p", until="refused")[0] == f"{gpu} 7936"
    wait_for_inventory(node, computeModes=["time-slicing", "sm-sharing"], burstReclaim=True)

    node.driver.hold_as_stranger(gpu, 1024)  # and the slice's own 512 MiB must not be counted with it
    wait_for(
        lambda: (
            [each.get("strangerMiB") for each in inventory_of(node)["gpus"] if each["uuid"] == gpu] == [1024]
        ),
        "the stranger to show",
    )
    assert [limit.cgroup for limit in node.driver.limits()] == [node.cgroup_of("p", "app")]
    assert "connected to" not in enforcer.log.read_text()
