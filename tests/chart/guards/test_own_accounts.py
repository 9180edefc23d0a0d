"""What the guards let the extender and the enforcers do."""

import pytest

from gpuslice.core.request import keys
from gpuslice.kube.api import JSON_PATCH
from gpuslice.lab.controlplane.handmade_nodes import LEASES
from gpuslice.lab.install.release import CORE
from gpuslice.lab.waiting import wait_for
from gpuslice_extender.controllers.pause_pods import PAUSE_IMAGE
from tests import builders
from tests.chart.conftest import client, refusal
from tests.chart.guards.conftest import ASSIGNMENT, REQUEST, annotated, binding, new_pod, write
from tests.pods import PODS

INVENTORY = "gpuslice.dev/inventory"
CONDITION = "gpu-fractioning.nvidia.com/Ready"
DIGEST = f"sha256:{'a' * 64}"


@pytest.fixture(scope="module")
def enforcer(lab):
    """The token of the DaemonSet's pod on the node `own`. It also gets the right that it has behind KAI."""
    lab.kubectl("create", "clusterrole", "condition", "--verb=patch", "--resource=nodes/status")
    subject = "--serviceaccount=gpuslice:gpuslice-enforcer"
    lab.kubectl("create", "clusterrolebinding", "condition", "--clusterrole=condition", subject)
    query = "fieldSelector=spec.nodeName=own&labelSelector=app.kubernetes.io/component=enforcer"
    [pod] = wait_for(lambda: lab.api.items(f"{CORE}/pods?{query}"), "the enforcer's pod")
    api = client(lab, "gpuslice-enforcer", "gpuslice", pod["metadata"]["name"])
    wait_for(
        lambda: "gpuslice:" in refusal(api.patch, "/api/v1/nodes/other/status", {}), "the guard to apply"
    )
    return api


def test_the_extender_may_change_a_slices_sizes_and_nothing_else_of_it(extender, bound):
    assert write(extender, "pods", bound, builders.sized(app=("8Gi", "8Gi"))) == ""
    for change in ({REQUEST: None}, builders.sized(other="1Gi"), builders.SM_SHARING):
        assert "cannot change once" in write(extender, "pods", bound, change)


def test_an_enforcer_may_only_confirm_and_report_and_only_on_its_own_node(extender, enforcer, user, bound):
    resizing = keys.RESIZING_FROM.format("app")
    reports = {keys.IDLE_SINCE: "now", keys.FOLLOWED_REQUEST.format("app"): "1Gi", resizing: None}
    assert write(extender, "pods", bound, {resizing: "8Gi"}) == ""
    for change in ({resizing: "1Gi"}, {REQUEST: "8Gi"}, {keys.RESIZE: "8Gi"}, {"note": "x"}):
        assert "gpuslice:" in write(enforcer, "pods/status", bound, change)
    for patch in ({"status": {"phase": "Failed"}}, {"metadata": {"labels": {"a": "b"}}}):
        assert "may only confirm" in refusal(enforcer.patch, f"{PODS}/{bound}/status", patch)
    assert write(enforcer, "pods/status", bound, reports) == ""
    elsewhere = user.create(PODS, new_pod({REQUEST: "4Gi"}))["metadata"]["name"]
    target = {"target": {"kind": "Node", "name": "other"}}
    extender.create(f"{PODS}/{elsewhere}/binding", binding(elsewhere, ASSIGNMENT) | target)
    assert "only on the pods of that node" in write(enforcer, "pods/status", elsewhere, reports)


def create_holder(extender, image=PAUSE_IMAGE, **spec):
    container = {"name": "pause", "image": image, "securityContext": {"allowPrivilegeEscalation": False}}
    spec = {"automountServiceAccountToken": False, "containers": [container], **spec}
    return refusal(extender.create, f"{CORE}/pods?dryRun=All", {"metadata": {"name": "holder"}, "spec": spec})


@pytest.mark.parametrize("image", [PAUSE_IMAGE, f"{PAUSE_IMAGE}@{DIGEST}", f"registry.k8s.io/pause@{DIGEST}"])
def test_a_holder_may_have_its_digest_pinned_and_an_empty_directory_added(extender, image):
    assert create_holder(extender, image, volumes=[{"name": "added", "emptyDir": {}}]) == ""


@pytest.mark.parametrize(
    "image",
    [
        "example.test/not-a-pause:3.10",
        "example.test/pause:3.10",
        f"example.test/pause:3.10@{DIGEST}",
        "registry.k8s.io/pause",
    ],
)
def test_a_holder_may_have_no_other_image(extender, image):
    assert f"{image} is not the pauseImage" in create_holder(extender, image)


@pytest.mark.parametrize("source", [{"hostPath": {"path": "/tmp"}}, {"secret": {"secretName": "s"}}], ids=str)
def test_a_holder_may_have_no_other_volume(extender, source):
    volumes = [{"name": "added", "emptyDir": {}}, {"name": "other", **source}]
    assert "volume but an emptyDir" in create_holder(extender, volumes=volumes)


def test_the_extender_changes_a_pods_metadata_and_status_but_not_its_spec(lab, extender):
    [pod, *_] = wait_for(lambda: lab.api.items(f"{CORE}/pods"), "the chart's pods")
    path = f"{CORE}/pods/{pod['metadata']['name']}"
    change = [{"op": "replace", "path": "/spec/containers/0/image", "value": PAUSE_IMAGE}]
    assert "only a pod's metadata" in refusal(extender.request, "PATCH", path, change, JSON_PATCH)
    assert refusal(extender.patch, path, {"metadata": {"labels": {"a": "b"}}}) == ""
    assert refusal(extender.patch, f"{path}/status", {"status": {"message": "seen"}}) == ""


def test_an_enforcer_writes_its_own_inventory_condition_and_lease(lab, enforcer):
    enforcer.patch("/api/v1/nodes/own", annotated({INVENTORY: "{}"}))
    patch = {"status": {"conditions": [{"type": CONDITION, "status": "True"}]}}
    node = enforcer.request(
        "PATCH", "/api/v1/nodes/own/status", patch, "application/strategic-merge-patch+json"
    )
    assert node["metadata"]["annotations"][INVENTORY] == "{}"
    assert {each["type"] for each in node["status"]["conditions"]} == {"Ready", CONDITION}
    lab.api.delete(f"{LEASES}/own")
    enforcer.create(LEASES, {"metadata": {"name": "own"}})
    assert enforcer.patch(f"{LEASES}/own", {"spec": {"holderIdentity": "me"}})["spec"] == {
        "holderIdentity": "me"
    }


def test_an_enforcer_cannot_write_for_another_node_or_take_the_leaders_lease(enforcer):
    conditions = [{"type": "Ready", "status": "True"}, {"type": CONDITION, "status": "True"}]
    for attempt in [
        (enforcer.patch, "/api/v1/nodes/other", annotated({INVENTORY: "{}"})),
        (enforcer.patch, "/api/v1/nodes/other/status", {"status": {"conditions": conditions}}),
        (enforcer.patch, f"{LEASES}/other", {"spec": {"holderIdentity": "me"}}),
        (enforcer.create, LEASES, {"metadata": {"name": "gpuslice-extender"}}),
    ]:
        assert "the enforcer of own may write only its own Node and Lease" in refusal(*attempt)


@pytest.mark.parametrize(
    ("route", "patch"),
    [
        ("", {"metadata": {"labels": {"gpuslice.dev/dedicated": None}}}),
        ("", {"metadata": {"finalizers": ["example.test/keep"]}}),
        ("", annotated({"other": "x"})),
        ("", {"spec": {"unschedulable": True}}),
        ("/status", {"metadata": {"labels": {"other": "x"}}}),
        ("/status", {"status": {"capacity": {"nvidia.com/gpu": "8"}}}),
        ("/status", {"status": {"conditions": [{"type": "Ready", "status": "False"}]}}),
        ("/status", {"status": {"conditions": None}}),
    ],
    ids=str,
)
def test_an_enforcer_can_change_nothing_else_of_its_own_node(enforcer, route, patch):
    assert "may change only its node's inventory" in refusal(
        enforcer.patch, f"/api/v1/nodes/own{route}", patch
    )


def test_an_enforcer_evicts_no_pod(enforcer, bound):
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": bound}}
    assert 'cannot create resource "pods/eviction"' in refusal(
        enforcer.create, f"{PODS}/{bound}/eviction", eviction
    )


def test_an_enforcer_writes_events_only_about_pods_and_in_its_own_name(enforcer):
    def create(kind, **source):
        about = {"kind": kind, "namespace": "default", "name": "p"}
        event = {"metadata": {"generateName": "p-"}, "involvedObject": about, "source": source}
        return refusal(enforcer.create, "/api/v1/namespaces/default/events", event)

    assert create("Pod", component="gpuslice-enforcer") == ""
    for message in (
        create("Pod", component="kubelet"),
        create("Pod"),
        create("Job", component="gpuslice-enforcer"),
    ):
        assert "only about pods, and in its own name" in message


def test_an_enforcers_token_that_names_no_node_writes_nothing(lab, enforcer):
    unbound = client(lab, "gpuslice-enforcer", "gpuslice")
    assert "this token names no node" in refusal(
        unbound.patch, "/api/v1/nodes/own", annotated({INVENTORY: "1"})
    )


def test_the_extender_may_set_the_deadline_of_a_pods_class_and_nothing_beside_it(lab, extender, pending):
    extender.create(f"{PODS}/{pending}/binding", binding(pending, ASSIGNMENT | {keys.MAX_RUN_SECONDS: "60"}))

    tolerations = lab.api.get(f"{PODS}/{pending}")["spec"].get("tolerations", [])

    def change(**spec):
        return refusal(extender.patch, f"{PODS}/{pending}", {"spec": spec})

    assert "only a pod's metadata" in change(activeDeadlineSeconds=1)
    assert "only a pod's metadata" in change(
        activeDeadlineSeconds=60, tolerations=[*tolerations, {"operator": "Exists"}]
    )
    assert change(activeDeadlineSeconds=60) == ""
