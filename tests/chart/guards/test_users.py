"""What the guards let users and other schedulers do."""

import itertools
import json

import pytest

from gpuslice.core.request import keys
from gpuslice.doctor.trial.manifest import PRIORITY_CLASS, RUN_LABEL
from gpuslice.lab.waiting import wait_for
from tests import builders
from tests.chart.conftest import KAI, namespace_user, refusal
from tests.chart.guards.conftest import (
    ASSIGNMENT,
    DEVICES,
    REQUEST,
    annotations_of,
    binding,
    new_pod,
    write,
)
from tests.pods import PODS, POLICIES, apply_policy, policy_body, whole


@pytest.fixture(scope="module")
def unguarded(lab):
    lab.kubectl("create", "namespace", "unguarded")
    return namespace_user(lab, "user", "unguarded")


@pytest.mark.parametrize("route", ["pods", "pods/status", "pods/binding", "bindings"])
def test_a_user_cannot_choose_a_gpu_by_a_route_that_is_otherwise_open(user, pending, route):
    assert f"only the scheduler may set, change or remove {DEVICES}" in write(
        user, route, pending, ASSIGNMENT
    )
    assert write(user, route, pending, {"note": "x"}) == ""
    assert annotations_of(user, pending) == {REQUEST: "4Gi", "note": "x"}


@pytest.mark.parametrize("route", ["pods", "pods/status"])
@pytest.mark.parametrize("value", ["GPU-b", None])
def test_a_user_cannot_change_or_remove_a_pods_gpu(user, bound, route, value):
    assert "only the scheduler may set, change or remove" in write(user, route, bound, {DEVICES: value})
    assert annotations_of(user, bound) == ASSIGNMENT


def test_a_user_cannot_remove_all_annotations_at_once(user, bound):
    assert "only the scheduler" in write(user, "pods", bound, None)


def test_a_copy_of_a_bound_pod_is_refused(user, bound):
    assert "leave that annotation out" in refusal(user.create, PODS, new_pod(annotations_of(user, bound)))


@pytest.mark.parametrize("route", ["pods", "pods/status"])
@pytest.mark.parametrize(
    "change",
    [
        {REQUEST: "1Gi"},
        {REQUEST: None},
        {"nvidia.com/container.app.gpu-memory.limit": "16Gi"},
        builders.SM_SHARING,
        {"gpu-fraction": "0.5"},
        {"gpuslice.dev/sharing-mode": "advisory"},
    ],
    ids=str,
)
def test_a_bound_pods_request_cannot_be_edited(user, bound, route, change):
    assert f"{next(iter(change))} cannot change once the pod is on a node" in write(
        user, route, bound, change
    )


def test_not_even_the_extender_can_move_a_bound_pod_to_another_gpu(extender, bound):
    assert "cannot change once" in write(extender, "pods", bound, {DEVICES: "GPU-b"})
    assert write(extender, "pods", bound, {"gpuslice.dev/woken-at": "now"}) == ""


def test_a_user_may_want_a_size_only_for_a_bound_pod(user, extender, pending):
    wishes = {keys.RESIZE: "8Gi", keys.CONTAINER_RESIZE.format("app"): "8Gi", keys.FOLLOW_USE: "true"}
    assert "only on a pod that is already on a node" in write(user, "pods", pending, wishes)
    extender.create(f"{PODS}/{pending}/binding", binding(pending, ASSIGNMENT))
    assert write(user, "pods", pending, wishes) == write(user, "pods", pending, dict.fromkeys(wishes)) == ""
    assert f"{REQUEST} cannot change" in write(user, "pods", pending, wishes | {REQUEST: "8Gi"})


@pytest.mark.parametrize(
    "key", [f"{key}app" if key.endswith(".") else key for key in keys.WRITTEN_WHILE_RUNNING]
)
def test_a_user_can_neither_forge_nor_remove_what_gpuslice_says_of_a_running_pod(user, extender, bound, key):
    message = f"only gpuslice may set, change or remove {key}"
    assert message in refusal(user.create, PODS, new_pod({REQUEST: "4Gi", key: "1Gi"}))
    assert message in write(user, "pods", bound, {key: "1Gi"})
    assert write(extender, "pods", bound, {key: "8Gi"}) == ""
    for route, value in itertools.product(["pods", "pods/status"], ["1Gi", None]):
        assert message in write(user, route, bound, {key: value})


@pytest.mark.parametrize("route", ["pods/binding", "bindings"])
def test_a_request_cannot_be_changed_by_binding(user, pending, route):
    assert "only the scheduler may choose the node" in write(user, route, pending, {REQUEST: "1Gi"})


def test_a_request_cannot_be_put_straight_on_a_node(user):
    assert "Use a node selector" in refusal(user.create, PODS, new_pod({REQUEST: "4Gi"}, nodeName="own"))


@pytest.mark.parametrize("route", ["pods", "pods/status"])
@pytest.mark.parametrize("scheduler", ["default-scheduler", "gpuslice-scheduler", KAI["name"]])
@pytest.mark.parametrize("marker", [None, "0", "1"])
def test_a_request_cannot_be_added_behind_the_webhooks_back(user, route, scheduler, marker):
    pod = new_pod({}, schedulerName=scheduler, schedulingGates=[{"name": "example.test/wait"}])
    pod["spec"]["containers"][0]["resources"] = {"limits": {keys.MARKER_RESOURCE: marker} if marker else {}}
    name = user.create(PODS, pod)["metadata"]["name"]
    assert "was created with no request" in write(user, route, name, {REQUEST: "4Gi"})


def test_a_waiting_request_can_be_changed_or_removed_but_not_put_back(user, pending):
    assert write(user, "pods", pending, {REQUEST: None, keys.PORTION: "0.5"}) == ""
    assert write(user, "pods", pending, {keys.PORTION: None, keys.PLACEMENT: "spread"}) == ""
    assert "was created with no request" in write(user, "pods", pending, {REQUEST: "4Gi"})


@pytest.mark.parametrize("key", keys.WRITTEN_BY_BIND)
def test_a_user_cannot_write_what_only_bind_does(user, pending, key):
    message = f"only the scheduler may set, change or remove {key}"
    assert message in refusal(user.create, PODS, new_pod({key: "0"}))
    assert message in write(user, "pods", pending, {key: "0"})


@pytest.mark.parametrize("key", [keys.WHOLE_GPUS, keys.CLASS, keys.SHARES])
def test_another_scheduler_gets_no_request_that_it_would_overlook(user, pending, key):
    message = f"kai-scheduler cannot assign a GPU for {key}"
    assert message in refusal(user.create, PODS, new_pod({key: "1"}))
    assert message in write(user, "pods", pending, {REQUEST: None, key: "1"})


@pytest.mark.parametrize("name", ["gpuslice", "gpuslice-holder", "gpuslice-placeholder"])
def test_our_priority_classes_are_for_our_namespace_and_the_lowest_for_trials_too(lab, unguarded, name):
    def create(namespace, labels):
        pod = new_pod({}, priorityClassName=name)
        pod["metadata"] |= {"namespace": namespace, "labels": labels}
        return refusal(lab.api.create, f"/api/v1/namespaces/{namespace}/pods?dryRun=All", pod)

    assert create("gpuslice", {}) == ""
    for namespace in ("default", "unguarded"):
        assert f"the PriorityClass {name} is only for" in create(namespace, {})
        assert (create(namespace, {RUN_LABEL: "1"}) == "") == (name == PRIORITY_CLASS)


@pytest.mark.parametrize("route", ["pods", "pods/status", "pods/binding", "bindings"])
@pytest.mark.parametrize("key", ["cdi.k8s.io/a", "nvidia.cdi.k8s.io/pod", "devices.gke.io/container.app"])
def test_a_sliced_pod_cannot_be_given_a_device_behind_the_webhooks_back(user, pending, route, key):
    assert f"{key} could add a GPU" in write(user, route, pending, {key: "nvidia.com/gpu=all"})


def test_other_pods_may_name_devices_at_any_time(user):
    name = user.create(PODS, new_pod({"cdi.k8s.io/a": "nvidia.com/gpu=0"}))["metadata"]["name"]
    assert write(user, "pods", name, {"cdi.k8s.io/a": "nvidia.com/gpu=1"}) == ""


def test_the_rest_of_a_bound_pod_can_still_be_changed(user, bound):
    user.patch(f"{PODS}/{bound}", {"metadata": {"labels": {"a": "b"}, "finalizers": ["example.test/keep"]}})
    user.patch(f"{PODS}/{bound}/status", {"status": {"phase": "Succeeded"}})
    user.delete(f"{PODS}/{bound}", grace=0)
    user.patch(f"{PODS}/{bound}", {"metadata": {"finalizers": None}})
    assert user.find(f"{PODS}/{bound}") is None


def test_an_allowed_scheduler_assigns_in_two_writes_as_kai_does(lab, pending):
    binder = namespace_user(lab, "binder")
    assert write(binder, "pods", pending, ASSIGNMENT) == write(binder, "pods/binding", pending, {}) == ""
    assert annotations_of(binder, pending) == ASSIGNMENT


def test_a_namespace_that_is_left_out_has_neither_webhook_nor_guard(lab, unguarded):
    pod = new_pod(ASSIGNMENT, schedulerName="none")
    assert "failed calling webhook" in refusal(lab.api.create, PODS, pod)
    pod["metadata"]["namespace"] = "unguarded"
    assert refusal(unguarded.create, "/api/v1/namespaces/unguarded/pods", pod) == ""


def test_with_the_webhook_down_only_pods_that_should_get_a_share_are_refused(lab):
    def create(count, selector):
        body = builders.pod("p", None, whole(count), nodeSelector=selector)
        return refusal(lab.api.create, f"{PODS}?dryRun=All", body)

    assert create(1, {"pool": "shared"}) == ""  # there is no policy yet
    clients = {"plain": {}, "shared": {"clientsPerGpu": 10}, "whole": {"clientsPerGpu": 1}}
    spec = {
        "pools": [{"name": name, "nodeSelector": {"pool": name}, **more} for name, more in clients.items()]
    }
    apply_policy(lab, spec)
    status = {"observedGeneration": 1, "accepted": True, "message": "", "inForce": spec}
    lab.api.patch(f"{POLICIES}/default/status", {"status": status})
    message = wait_for(lambda: create(1, {"pool": "shared", "zone": "a"}), "the guard to see the policy")
    assert "a share of the pool shared, but the gpuslice webhook did not answer" in message
    assert "the pool whole" in create(4, {"pool": "whole"})
    others = [
        (1, {}),
        (1, {"pool": "plain"}),
        (1, {"zone": "a"}),
        (2, {"pool": "shared"}),
        (0, {"pool": "shared"}),
    ]
    assert [create(*each) for each in others] == [""] * len(others)


def test_a_request_that_the_webhook_missed_is_refused(lab):
    def create(marker):
        pod = new_pod({REQUEST: "4Gi"}, schedulerName="default-scheduler")
        pod["spec"]["containers"][0]["resources"] = {"limits": {keys.MARKER_RESOURCE: marker}}
        return refusal(lab.api.create, f"{PODS}?dryRun=All", pod)

    path = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/gpuslice"
    webhooks = lab.api.get(path)["webhooks"]
    lab.api.patch(path, {"webhooks": []})
    try:
        wait_for(lambda: not create("1"), "the webhook to be dropped")
        for zero in ("0", "0Ki", "0e3"):
            assert "the gpuslice webhook did not prepare it" in create(zero)
    finally:
        lab.api.patch(path, {"webhooks": webhooks})


def two_teams(*pools):
    teams = [{"name": "b", "namespaces": ["x", "y"]}, {"name": "a", "namespaces": ["y"]}]
    for team, pool in zip(teams, pools, strict=False):
        team["pool"] = pool
    return {"teams": teams, "pools": [{"name": "p", "nodeSelector": {"pool": "p"}}]}


@pytest.mark.parametrize(
    ("spec", "complaint"),
    [
        (
            {
                "classes": [
                    {"name": "b", "namespaces": ["x", "y"]},
                    {"name": "c"},
                    {"name": "a", "namespaces": ["y"]},
                ]
            },
            "spec.classes: a and b both list the namespace y. Keep it in one class",
        ),
        (
            {"classes": [{"name": "a", "namespaces": ["x", "x"]}, {"name": "b", "allowedNamespaces": ["x"]}]},
            "",
        ),
        (two_teams(), "spec.teams: a and b both list the namespace y. Keep it in one team"),
        (two_teams("p", "p"), "spec.teams: a and b both list the namespace y"),
        (two_teams("p"), ""),
    ],
)
def test_a_namespace_is_in_one_class_and_one_team(lab, spec, complaint):
    applied = lab.kubectl(
        "apply", "--dry-run=server", "-f", "-", input=json.dumps(policy_body(spec)), check=False
    )
    assert complaint in applied.stderr
    assert bool(applied.returncode) == bool(complaint)
