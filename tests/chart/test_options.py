"""The chart's other set-ups, each installed and run. GPU nodes are hand-made."""

import base64
import http.client
import json
import shutil
import socket
import ssl
from datetime import UTC, datetime, timedelta

import pytest
import yaml
from cryptography.x509.oid import ExtendedKeyUsageOID

from gpuslice.core.request.keys import INVENTORY
from gpuslice.lab.cluster import CRDS
from gpuslice.lab.controlplane.services import WEBHOOKS
from gpuslice.lab.errors import LabError
from gpuslice.lab.install.helm import CHART
from gpuslice.lab.install.release import CORE, installed
from gpuslice.lab.processes.workspace import Process
from gpuslice.lab.waiting import wait_for
from gpuslice_extender.tls.certificates import issue
from tests.builders import sized
from tests.chart.conftest import GPU_TAINT, client, refusal, until
from tests.pods import Pods, gpus_of, pause_pods

pytestmark = pytest.mark.long

ONE_REPLICA = {"extender": {"replicas": 1}}


def place(lab, release, name="p", annotations=None, **spec):
    pods = Pods(lab)
    pods.create(name, sized(app="4Gi") if annotations is None else annotations, **spec)
    return until(release, pods, name, "bound")


def broken_chart(tmp_path, template, right, wrong):
    chart = shutil.copytree(CHART, tmp_path / "chart")
    text = (chart / "templates" / template).read_text()
    assert right in text
    (chart / "templates" / template).write_text(text.replace(right, wrong))
    return chart


@pytest.mark.parametrize(
    ("template", "right", "wrong", "failure"),
    [
        ("extender-rbac.yaml", "[list, watch, create]", "[list, create]", 'cannot watch resource "leases"'),
        ("extender.yaml", "--webhook-listen", "--webhook-address", "No such option.*--webhook-address"),
    ],
)
def test_a_missing_verb_or_a_wrong_flag_fails_the_install(fresh, tmp_path, template, right, wrong, failure):
    chart = broken_chart(tmp_path, template, right, wrong)
    with installed(fresh, ONE_REPLICA, chart=chart) as release, pytest.raises(LabError, match=failure):
        release.wait_for(lambda: False, "the fault to show")


def test_an_admins_own_scheduler_places_pods_over_mutual_tls(fresh):
    """The steps are those of docs/install.md. Here the extender has only its own roles."""
    node = fresh.add_node("gpu", taints=[GPU_TAINT])
    with installed(fresh, {"scheduler": {"bundled": False, "name": "own"}, **ONE_REPLICA}) as release:
        fresh.api.patch(f"{CORE}/secrets/gpuslice-tls", {"data": {"scheduler.crt": ""}})
        release.settle()
        release.wait_for(lambda: "scheduler.key" in secret(fresh), "the scheduler's certificate")
        for name in ("ca.crt", "scheduler.crt", "scheduler.key"):
            directory = fresh.workspace.write(
                f"own/{name.replace('scheduler', 'client')}", secret(fresh)[name]
            ).parent
        text = fresh.api.get(f"{CORE}/configmaps/gpuslice-scheduler")["data"]["scheduler.yaml"]
        configuration = yaml.safe_load(text.replace("/etc/kubernetes/gpuslice", str(directory)))
        configuration["clientConnection"] = {"kubeconfig": str(fresh.kubeconfig)}
        file = fresh.workspace.write("own/scheduler.json", configuration)
        command = [fresh.plane.programs / "kube-scheduler", f"--config={file}", "--secure-port=0"]
        Process(fresh.workspace, "own-scheduler", command, env=fresh.plane.services_env).start()
        assert gpus_of(place(fresh, release))[0] in node.uuids

        port = release.resolve(host := "gpuslice-extender.gpuslice.svc", 8443)
        tls = ssl.create_default_context(cafile=directory / "ca.crt")
        with pytest.raises(OSError, match=r"(?i)certificate|closed|reset|EOF|pipe"):
            bind_a_missing_pod(host, port, tls)
        tls.load_cert_chain(directory / "client.crt", directory / "client.key")
        assert "there is no pod" in bind_a_missing_pod(host, port, tls)


def secret(lab):
    data = lab.api.get(f"{CORE}/secrets/gpuslice-tls").get("data", {})
    return {name: base64.b64decode(content).decode() for name, content in data.items()}


def bind_a_missing_pod(host, port, tls):
    connection = http.client.HTTPConnection(host, timeout=10)
    with tls.wrap_socket(
        socket.create_connection(("127.0.0.1", port)), server_hostname=host
    ) as connection.sock:
        body = {"PodName": "missing", "PodNamespace": "default", "PodUID": "missing", "Node": "gpu"}
        connection.request("POST", "/bind", json.dumps(body))
        return json.load(connection.getresponse())["Error"]


def define_cert_managers_kinds(lab):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    for kind in ("Issuer", "Certificate"):
        spec = {
            "group": "cert-manager.io",
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": (plural := f"{kind.lower()}s")},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        }
        lab.api.create(CRDS, {"metadata": {"name": f"{plural}.cert-manager.io"}, "spec": spec})
        lab.kubectl("wait", "--for=condition=established", f"crd/{plural}.cert-manager.io")


def act_as_cert_manager(lab):
    """Issue what the Certificate named by the webhook's annotation asks for, and inject its CA."""
    webhooks = lab.api.get(f"{WEBHOOKS}/gpuslice")
    namespace, name = webhooks["metadata"]["annotations"]["cert-manager.io/inject-ca-from"].split("/")
    spec = lab.api.get(f"/apis/cert-manager.io/v1/namespaces/{namespace}/certificates/{name}")["spec"]
    known = {"server auth": ExtendedKeyUsageOID.SERVER_AUTH, "client auth": ExtendedKeyUsageOID.CLIENT_AUTH}
    usages, now = [known[usage] for usage in spec["usages"] if usage in known], datetime.now(UTC)
    pair = issue(spec["dnsNames"], usages, now, now + timedelta(days=1))
    certificate, key = (base64.b64encode(pem).decode() for pem in pair)
    data = {"tls.crt": certificate, "tls.key": key, "ca.crt": certificate}
    lab.api.create(f"{CORE}/secrets", {"metadata": {"name": spec["secretName"]}, "data": data})
    for hook in webhooks["webhooks"]:
        hook["clientConfig"]["caBundle"] = certificate
    lab.api.request("PUT", f"{WEBHOOKS}/gpuslice", webhooks)


def test_the_extender_runs_on_the_certificate_that_cert_manager_is_asked_for(fresh):
    """cert-manager itself is not run."""
    define_cert_managers_kinds(fresh)
    node = fresh.add_node("gpu")
    with installed(fresh, {"certManager": {"enabled": True}, **ONE_REPLICA}) as release:
        act_as_cert_manager(fresh)
        release.settle()
        assert gpus_of(place(fresh, release))[0] in node.uuids
    fresh.api.delete(f"{CORE}/secrets/gpuslice-tls")


def test_a_scheduler_pinned_to_another_version_is_warned_of(fresh):
    with installed(fresh) as release:
        assert "WARNING" not in release.apply()
        notes = release.apply({"scheduler": {"image": {"tag": "v1.27.0"}}})
        assert "WARNING: kube-scheduler is v1.27.0, and the cluster is v1." in notes


def test_the_api_server_accepts_the_plain_yaml(fresh):
    applied = fresh.kubectl("apply", "--dry-run=server", "--filename", CHART.parent / "gpuslice.yaml")
    assert "daemonset.apps/gpuslice-enforcer created" in applied.stdout


def test_node_pods_go_where_gpus_are_and_leave_for_a_driver_upgrade(fresh):
    def nodes_of(component):
        pods = fresh.api.items(f"{CORE}/pods?labelSelector=app.kubernetes.io/component={component}")
        return {pod["spec"].get("nodeName") for pod in pods if "deletionTimestamp" not in pod["metadata"]}

    client = "nvidia.com/gpu.deploy.client"
    shared = fresh.add_node("shared", labels={client: "true"}, taints=[GPU_TAINT])
    fresh.add_node("whole", dedicated=False, labels={"nvidia.com/gpu.present": "true"})
    fresh.add_node("cpu", gpus=(), dedicated=False)
    with installed(fresh):
        wait_for(lambda: (nodes_of("enforcer"), nodes_of("mps")) == ({"shared", "whole"}, {"shared"}), "pods")
        fresh.api.patch(shared.path, {"metadata": {"labels": {client: "paused-for-driver-upgrade"}}})
        wait_for(lambda: (nodes_of("enforcer"), nodes_of("mps")) == ({"whole"}, set()), "pods to leave")


def test_the_extender_borrows_with_the_charts_rights_and_an_uninstall_leaves_no_holder(fresh):
    node = fresh.add_node("gpu", [16384], dedicated=False, taints=[GPU_TAINT])
    values = {"policy": {"scaleUp": {"enabled": True}}, "image": {"pullSecrets": ["registry"]}}
    with installed(fresh, values | ONE_REPLICA) as release:
        release.settle()
        for name in "ab":
            Pods(fresh).create(name, sized(app="12Gi"))

        def bound_holders():
            return [pod for pod in pause_pods(fresh, "holder") if "nodeName" in pod["spec"]]

        [holder] = release.wait_for(bound_holders, "a holder on the tainted node")
        release.wait_for(lambda: pause_pods(fresh, "placeholder"), "a placeholder")
        assert holder["spec"]["containers"][0]["imagePullPolicy"] == "Never"
        assert holder["spec"]["imagePullSecrets"] == [{"name": "registry"}]
        assert holder["metadata"]["annotations"] == {"karpenter.sh/do-not-disrupt": "true"}

        budget = "/apis/policy/v1/namespaces/gpuslice/poddisruptionbudgets/gpuslice-holders-in-use"
        assert fresh.api.find(budget) is None
        inventory = json.loads(fresh.api.get(node.path)["metadata"]["annotations"][INVENTORY])
        inventory["gpus"][0] |= {"kubelet": "held", "holder": holder["metadata"]["uid"]}
        fresh.api.patch(node.path, {"metadata": {"annotations": {INVENTORY: json.dumps(inventory)}}})
        assert release.wait_for(lambda: fresh.api.find(budget), "a budget")["spec"]["minAvailable"] == 1

        spec = holder["spec"] | {"hostPID": True}
        extender = client(fresh, "gpuslice-extender", "gpuslice")
        forged = {"metadata": {"name": "forged"}, "spec": spec}
        assert "only unprivileged pause pods" in refusal(extender.create, f"{CORE}/pods", forged)

        release.uninstall()
        release.wait_for(
            lambda: not pause_pods(fresh, "holder") + pause_pods(fresh, "placeholder"), "both to go"
        )
        release.wait_for(lambda: not fresh.api.find(budget), "the budget to go")
