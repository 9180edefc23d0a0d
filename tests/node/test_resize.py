"""Changing running slices, with real kube-scheduler, kubelet and containerd. The driver is a stand-in."""

import contextlib

import pytest

from gpuslice.core.request import keys
from gpuslice.lab.controlplane.credentials import ENFORCER
from gpuslice.lab.waiting import wait_for
from tests.builders import GI, container, sized
from tests.conftest import real_node
from tests.fleet.people import author, run
from tests.node.conftest import QUICK, limits_of
from tests.pods import call, gpus_of, set_policy

# Its first run ends once it can have 5000Mi. Its second run holds that much.
GROWING = """
[ -e /notes/ran ] && exec gpu alloc --hold 5000
touch /notes/ran
until gpu alloc 3000; do sleep 0.2; done
until gpu alloc 5000; do sleep 0.2; done
"""


@pytest.fixture(scope="module", params=["misc", pytest.param("dmem", marks=pytest.mark.long)])
def node(control_plane, request):
    with real_node(control_plane, gpus=[16 * GI], backend=request.param) as real:
        control_plane.install_crd()
        real.way, real.leaders_way = control_plane.start_proxy(ENFORCER), control_plane.start_proxy()
        real.enforcer = real.start_enforcer(QUICK, kubeconfig=real.way.kubeconfig, wait=False)
        real.extender = control_plane.start_extender(kubeconfig=real.leaders_way.kubeconfig)
        control_plane.start_scheduler(real.extender)
        yield real


@pytest.fixture(scope="module")
def user(control_plane):
    return author(control_plane, "default", verbs=("get", "patch"))


def restarts(pods):
    return pods.get("p")["status"]["containerStatuses"][0]["restartCount"]


def annotation(pod, key):
    return pod["metadata"]["annotations"].get(key)


def test_a_running_container_gets_its_new_size_and_keeps_it_through_restarts(lab, node, pods, user):
    app = container("app", GROWING, volumeMounts=[{"name": "notes", "mountPath": "/notes"}])
    [gpu] = gpus_of(pods.place("p", sized(app="2Gi"), [app], volumes=[{"name": "notes", "emptyDir": {}}]))
    pods.output("p", until="3000 MiB refused")
    result = run(user, "resize", "p", "4Gi")
    assert (result.exit_code, result.stdout) == (
        0,
        "Container app of default/p now has 4Gi, with a limit of 4Gi.\n",
    )
    assert limits_of(node, "p") == {gpu: (4096, 4096)}
    pods.output("p", until="allocated 3000 MiB")
    assert restarts(pods) == 0

    # The leader dies after its grant is stored, and before it hears of that.
    with node.leaders_way.hold_reply("PATCH", "/pods/p") as grant:
        assert run(user, "resize", "p", "6Gi", "--timeout=0").exit_code in (0, 3)
        grant.wait()
        node.extender.kill()
    node.extender.start()
    pods.create("large", sized(app="11Gi"))
    pods.waits("large", "not enough free GPU memory")
    wait_for(lambda: restarts(pods) == 1 and node.driver.allocations(), "its second run to hold memory", 60)
    assert limits_of(node, "p") == {gpu: (6144, 6144)}

    # The runtime remembers 6Gi for the container and 2Gi for its pod, so only the driver knows of 7Gi.
    assert run(user, "resize", "p", "7Gi").exit_code == 0
    node.enforcer.kill()
    with node.way.answer("*", "", 503) as outage:
        node.enforcer.start(wait=False)
        outage.wait()
        wait_for(lambda: f"{float(7 * 2**30):.9e}" in metrics(node), "the enforcer to adopt the size")
        assert limits_of(node, "p") == {gpu: (7168, 7168)}

    result = run(user, "resize", "p", "2Gi", "--timeout=0")
    assert (result.exit_code, "gpuslice why" in result.stdout) == (3, True)
    assert "it uses more than 2Gi" in pods.event("p", "GpuResizeWaiting")
    assert (limits_of(node, "p"), restarts(pods)) == ({gpu: (7168, 7168)}, 1)
    assert "nodeName" not in pods.get("large")["spec"]
    assert "to 2Gi is in progress: it uses more" in run(user, "why", "p").stdout
    assert "(resize to 2Gi in progress)" in run(lab.kubeconfig, "status").stdout
    assert run(user, "resize", "p", "5Gi").exit_code == 0
    pods.bound("large")
    assert not pods.events("p", "GpuLimitRepaired")


def metrics(node):
    with contextlib.suppress(OSError):
        return call(f"{node.enforcer.url}/metrics")[1]
    return ""


def test_a_notebooks_request_follows_its_use_and_its_idleness_is_marked_until_it_works(lab, node, pods, user):
    notebook = {
        "name": "notebook",
        "size": "1Gi",
        "limit": "8Gi",
        "maxSize": "9Gi",
        "followUse": True,
        "idleSeconds": 1,
    }
    set_policy(lab, {"classes": [notebook]})
    app = container("app", "exec gpu alloc --hold 3000")
    [gpu] = gpus_of(pods.place("p", {keys.CLASS: "notebook"}, [app]))
    pods.output("p", until="allocated")
    wait_for(lambda: limits_of(node, "p") == {gpu: (3840, 8192)}, "its request to follow its use")
    assert "has done no GPU work" in pods.event("p", "GpuSliceIdle")
    why = " ".join(run(user, "why", "p").stdout.split())
    assert ("has done no GPU work since" in why, "request follows its use" in why) == (True, True)
    assert 'gpuslice_slice_follows_use{container="app"' in metrics(node)
    assert "(notebook, follows use, idle)" in run(lab.kubeconfig, "status").stdout
    node.driver.set_compute(node.driver.allocations()[0].pid, 50)
    pods.until("p", lambda pod: not annotation(pod, keys.IDLE_SINCE), "to lose its mark")

    result = run(user, "resize", "p", "10Gi")
    assert (result.exit_code, "infeasible: its class has a maxSize of 9Gi" in result.stdout) == (1, True)
    assert annotation(pods.get("p"), keys.RESIZE) is None

    node.driver.set_compute(node.driver.allocations()[0].pid, 0)
    pods.until("p", lambda pod: annotation(pod, keys.IDLE_SINCE), "to be marked again")
    pods.place("needy", sized(app="14Gi"))
    assert "no GPU work" in pods.event("p", "IdleEvicted")
