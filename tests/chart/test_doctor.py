"""`gpuslice doctor` on what Helm really installs. NVIDIA's side of the node is a stand-in."""

import pytest

from gpuslice.lab.install.release import installed
from gpuslice.lab.waiting import wait_for
from tests.chart.conftest import KAI
from tests.conftest import real_node
from tests.doctor import examine, until

pytestmark = pytest.mark.long


def test_an_install_is_followed_from_its_first_moments_to_an_upgrade(cluster):
    kubeconfig = cluster.kubeconfig
    cluster.api.create("/api/v1/namespaces", {"metadata": {"name": "team", "labels": {"slices": "yes"}}})
    values = {"namespaceSelector": {"matchLabels": {"slices": "yes"}}}
    with real_node(cluster), installed(cluster, values) as release:
        # The node's real kubelet has no image for the chart's pods. The lab has not yet run them itself.
        wait_for(
            lambda: "cannot get the image" in examine(kubeconfig).one("enforcer", "fail")["message"],
            "the kubelet to miss the image",
        )
        assert until(kubeconfig, "webhook", "fail").having("fail") >= {"extender", "scheduler"}

        release.settle()
        release.wait_for(lambda: not examine(kubeconfig).exit_status, "the leaders to be elected")
        report = examine(kubeconfig)
        assert [finding for finding in report.findings if finding["status"] != "ok"] == []
        assert "in team, and sent the pod to gpuslice-scheduler" in report.one("webhook", "ok")["message"]
        assert examine(kubeconfig, "-n", "default").having("fail", "ok") == {"namespace"}

        release.apply({**values, "scheduler": {"image": {"tag": "v1.31.0"}}, "image": {"tag": "next"}})
        report = examine(kubeconfig)
        assert "more than one minor version behind" in report.one("skew", "fail")["message"]
        assert any("MPS pod is from before an upgrade" in each["message"] for each in report.findings)


def test_each_arrangement_is_read_from_the_install(cluster):
    kubeconfig = cluster.kubeconfig
    cluster.add_node("n")
    own_scheduler = {"bundled": False, "clientCA": cluster.plane.credentials.certificate.read_text()}
    with installed(cluster, {"scheduler": own_scheduler}) as release:
        report = until(kubeconfig, "webhook", "ok", release.wait_for)
        assert "sent the pod to default-scheduler" in report.one("webhook", "ok")["message"]
        assert {"scheduler", "skew"} <= report.having("unknown")

        assert "rights" in report.having("ok")
        # Helm makes it anew at the next upgrade.
        cluster.api.delete("/apis/rbac.authorization.k8s.io/v1/clusterroles/gpuslice-extender")
        until(kubeconfig, "rights", "warn")

        release.apply({"arrangement": "extender-only", "policy": {"sharingMode": "advisory"}})
        report = examine(kubeconfig)
        assert report.arrangement == "extender-only"
        assert "advisory" in report.one("policy", "ok")["message"]
        assert report.one("operator", "fail")["nodes"] == ["n"]

        release.apply({"arrangement": "enforcer-only", "otherSchedulers": {"allow": [KAI]}})
        report = examine(kubeconfig)
        assert (report.arrangement, report.having("fail")) == ("enforcer-only", set())
