"""The admission policies, against the real API server. No part of gpuslice runs.

The pods here name an allowed scheduler, which takes them past the webhook and leaves the guards on their own.
"""

import itertools

import pytest

from gpuslice.lab.install.release import installed
from gpuslice.lab.waiting import wait_for
from tests import builders
from tests.chart.conftest import KAI, client, namespace_user, refusal
from tests.pods import PODS

DEVICES = "nvidia.com/container.app.gpus.devices"
REQUEST = "nvidia.com/container.app.gpu-memory.request"
ASSIGNMENT = builders.assigned("app", "4Gi", "GPU-a")
UNGUARDED = {"key": "kubernetes.io/metadata.name", "operator": "NotIn", "values": ["unguarded"]}
NAMES = (f"pod-{number}" for number in itertools.count())


@pytest.fixture(scope="module")
def lab(cluster):
    values = {"otherSchedulers": {"allow": [KAI]}, "namespaceSelector": {"matchExpressions": [UNGUARDED]}}
    for name in ("own", "other"):
        cluster.add_node(name)
    with installed(cluster, values):
        forged = new_pod(ASSIGNMENT)
        wait_for(lambda: refusal(cluster.api.create, f"{PODS}?dryRun=All", forged), "the guards to apply")
        yield cluster


@pytest.fixture(scope="module")
def user(lab):
    return namespace_user(lab, "user")


@pytest.fixture(scope="module")
def extender(lab):
    return client(lab, "gpuslice-extender", "gpuslice")


@pytest.fixture
def pending(user):
    return user.create(PODS, new_pod({REQUEST: "4Gi"}))["metadata"]["name"]


@pytest.fixture
def bound(extender, pending):
    extender.create(f"{PODS}/{pending}/binding", binding(pending, ASSIGNMENT))
    return pending


def new_pod(annotations, **spec):
    return builders.pod(next(NAMES), annotations, **{"schedulerName": KAI["name"], **spec})


def binding(name, annotations):
    return {"metadata": {"name": name, "annotations": annotations}, "target": {"kind": "Node", "name": "own"}}


def annotated(annotations):
    return {"metadata": {"annotations": annotations}}


def write(api, route, name, annotations):
    """Try to put annotations on a pod by one of the four routes."""
    if route == "bindings":
        return refusal(api.create, "/api/v1/namespaces/default/bindings", binding(name, annotations))
    if route == "pods/binding":
        return refusal(api.create, f"{PODS}/{name}/binding", binding(name, annotations))
    return refusal(api.patch, f"{PODS}/{name}{route.removeprefix('pods')}", annotated(annotations))


def annotations_of(api, name):
    return api.get(f"{PODS}/{name}")["metadata"]["annotations"]
