"""The doctor's judgement. Each case changes one thing in a healthy cluster, or in one with no install."""

import asyncio
import re
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest

from gpuslice.cli.text.doctor import describe
from gpuslice.core.request.label_selector import Selector
from gpuslice.doctor import gather
from gpuslice.doctor.checks import cluster
from gpuslice.doctor.facts import GUARDS, Refused, Unseen
from gpuslice.doctor.judge import judge
from gpuslice.doctor.setup import BadInput, Values, read_setup, read_values
from gpuslice.kube.api import ApiError
from gpuslice.kube.records.cluster import ResourceQuota
from gpuslice.kube.records.detailed_pods import DetailedPod
from tests.unit.doctor.clusters import (
    BARE,
    BEHIND_KAI,
    BESIDE_OPERATOR,
    DENIED,
    EXPIRED,
    GPU,
    HEALTHY,
    LIVE,
    OLD_DRIVER,
    OWN_SCHEDULER,
    SILENT,
    before,
    daemon_sets,
    extender,
    healthy,
    helms,
    in_pool,
    node,
    on_gpus,
    own,
    pending,
    pod,
    policy,
    reporting,
    sliced,
    webhook,
)
from tests.unit.doctor.findings import assert_found, covered, statuses

CHART = Path(__file__).parents[3] / "manifests" / "chart"


@pytest.mark.parametrize(
    "facts",
    [
        HEALTHY,
        own(
            sliced_pods=[sliced(bound=True)],
            control_plane_schedulers=[pod("kube-scheduler", image="k:v1.34.1")],
        ),
        BESIDE_OPERATOR,
    ],
    ids=["full", "own scheduler", "extender-only"],
)
def test_a_healthy_install_passes_every_check(facts):
    assert set(statuses(facts).values()) == {"ok"}
    assert judge(facts, Values()).exit_status == 0


def test_the_enforcer_alone_is_not_faulted_for_having_no_extender():
    assert {key: status for key, status in statuses(BEHIND_KAI).items() if status != "ok"} == {
        ("scheduler", False): "unknown"
    }


def quota(resource):
    body = {"metadata": {"namespace": "team", "name": "q"}, "spec": {"hard": {resource: "4k"}}}
    return msgspec.convert(body, ResourceQuota)


def test_a_quota_that_still_binds_is_not_mentioned():
    quotas = [quota("requests.nvidia.com/gpu"), quota("requests.gpuslice.dev/gpu-memory")]
    assert ("quotas", False) not in statuses(healthy(resource_quotas=quotas))


CALL_FAILED = 'failed calling webhook "requests.gpuslice.dev": '
CLUSTER_CASES = [
    ("kubernetes", healthy(kubernetes="v1.29.9"), "fail", "1.30 or later"),
    ("kubernetes", healthy(kubernetes="v1.30.0+k3s1"), "ok", ""),
    ("kubernetes", healthy(kubernetes="devel"), "unknown", "devel"),
    ("slices", on_gpus({"uuid": "GPU-b"}), "fail", "1 pod lost a GPU (default/p): n no longer has GPU-a"),
    ("slices", on_gpus({"healthy": False, "problem": "Xid 79"}), "fail", "GPU 0 of n is unhealthy (Xid 79)"),
    ("nodes", healthy(nodes=[]), "fail", "no node shows"),
    ("nodes", healthy(nodes=DENIED), "blocked", "you may not look"),
    ("namespace", healthy(webhook=webhook("other")), "fail", "namespace other"),
    ("policy", healthy(policy=policy("advisory")), "ok", "not capped"),
    ("policy", healthy(policy=policy("disabled")), "warn", "kubectl edit"),
    ("policy", in_pool("enforced", "disabled"), "ok", "In the pool p, enforced"),
    ("policy", healthy(policy=policy("enforced", warnings=["a share is small"])), "warn", "a share is small"),
    ("policy", healthy(policy=helms("disabled")), "warn", "values --set policy.sharingMode=enforced"),
    ("policy", healthy(policy=helms("x", accepted=False)), "fail", "helm upgrade mine CHART -n gpuslice"),
    ("policy", healthy(policy=policy("x", accepted=False, message="bad mode")), "fail", "bad mode"),
    ("quotas", healthy(resource_quotas=[quota("requests.nvidia.com/gpumem")]), "warn", "ones: team/q"),
    ("pod-security", BARE, "unknown", "kubectl create namespace gpuslice"),
    ("pod-security", healthy(privileged_trial=Refused("violates PodSecurity")), "fail", "enforce=privileged"),
    ("pod-security", healthy(privileged_trial=Refused("kyverno says no")), "warn", "kyverno"),
    ("pod-security", healthy(namespace_labels={cluster._ENFORCE: "baseline"}), "fail", "enforce=privileged"),
    ("pod-security", healthy(privileged_trial=DENIED), "blocked", ""),
    (
        "pod-security",
        healthy(namespace_labels={cluster._ENFORCE: "privileged"}, privileged_trial=DENIED),
        "ok",
        "labelled",
    ),
    ("runtime-class", replace(BARE, runtime_classes={}), "fail", "CDI only"),
    ("runtime-class", healthy(runtime_classes={}, deployments=extender(runtime_class="")), "ok", "none"),
    ("extender", BARE, "unknown", "not installed"),
    ("extender", healthy(deployments={}), "fail", "no Deployment"),
    ("extender", healthy(deployments={}, daemon_sets={}), "ok", "the chart does not run"),
    ("extender", healthy(deployments={}, daemon_sets={}, leases={}), "unknown", "no extender holds"),
    ("extender", healthy(deployments=extender(replicas=1)), "warn", "one replica"),
    ("extender", healthy(deployments=extender(replicas=0)), "fail", "scaled to zero"),
    ("extender", healthy(deployments=extender(readyReplicas=1)), "warn", "1 of 2"),
    ("extender", healthy(leases={"gpuslice-extender": EXPIRED}), "fail", "leader's Lease"),
    (
        "extender",
        healthy(deployments=extender(readyReplicas=0), pods=[pod("extender", waiting="ImagePullBackOff")]),
        "fail",
        "cannot get the image gpuslice:0.2.0",
    ),
    (
        "extender",
        healthy(
            deployments=extender(readyReplicas=0, conditions=[{"type": "ReplicaFailure", "message": "quota"}])
        ),
        "fail",
        "refused: quota",
    ),
    ("webhook", replace(BESIDE_OPERATOR, webhook=None), "ok", "needs none"),
    ("webhook", healthy(webhook=None), "fail", "no MutatingWebhookConfiguration"),
    ("webhook", healthy(webhook=None, deployments={}), "warn", "no limit"),
    ("webhook", healthy(sliced_trial=Refused(CALL_FAILED + "i/o timeout")), "fail", "port 10250"),
    ("webhook", healthy(sliced_trial=Refused(CALL_FAILED + "x509: unknown authority")), "fail", "caBundle"),
    ("webhook", healthy(sliced_trial=Refused('failed calling webhook "other.io"')), "unknown", "other.io"),
    (
        "webhook",
        healthy(sliced_trial=Refused('admission webhook "pods.gpuslice.dev" denied the request: no')),
        "ok",
        "answered",
    ),
    ("webhook", healthy(sliced_trial=Refused('RuntimeClass "nvidia" not found')), "fail", "runtimeClassName"),
    ("webhook", healthy(sliced_trial=Refused("the gpuslice webhook did not prepare it")), "fail", "edited"),
    ("webhook", healthy(sliced_trial=DetailedPod()), "fail", "unchanged"),
    ("webhook", healthy(sliced_trial=DetailedPod(), webhook=DENIED), "blocked", ""),
    ("webhook", healthy(sliced_trial=sliced("volcano")), "fail", "went to volcano"),
    ("webhook", healthy(sliced_trial=None), "fail", "matches no namespace"),
    ("scheduler", healthy(leases={"gpuslice-scheduler": EXPIRED}), "fail", "-c kube-scheduler"),
    ("scheduler", OWN_SCHEDULER, "unknown", "no sliced pod"),
    ("scheduler", own(sliced_pods=[sliced(why="1 Insufficient gpuslice.dev/slices")]), "fail", "default/p"),
    ("scheduler", own(sliced_pods=[sliced(why='Post "https://e/filter": refused')]), "fail", "urlPrefix"),
    ("scheduler", own(sliced_pods=[sliced(why="1 gpuslice: asked for 1Gi")]), "ok", "has called"),
    ("scheduler", own(sliced_pods=[sliced(why="1 Insufficient cpu")]), "unknown", ""),
    ("skew", healthy(deployments=extender("v1.35.0")), "fail", "newer than"),
    ("skew", healthy(deployments=extender("v1.34.0@sha256:1")), "ok", "v1.34.0 matches"),
    ("skew", healthy(deployments=extender("v1.33.7")), "warn", "as is allowed"),
    ("skew", healthy(deployments=extender("v1.32.11")), "fail", "more than one minor"),
    ("skew", healthy(deployments=extender("latest")), "unknown", "latest"),
    ("skew", OWN_SCHEDULER, "unknown", "kube-system"),
    ("skew", own(control_plane_schedulers=[pod("kube-scheduler", image="k:v1.31.0")]), "fail", "v1.31.0"),
    ("holders", healthy(pods=[pod("holder", waiting="ErrImagePull")] * 3), "fail", "2 more cannot get"),
    ("holders", healthy(pods=[pending("holder", "Too many pods")]), "warn", "holder-x for n cannot"),
    ("holders", healthy(pods=[pending("holder", created="1970-01-01T00:16:30Z")]), "warn", "no scheduler"),
    ("rollout", healthy(pods=[pending("enforcer", "no cpu")]), "warn", "enforcer-x is Pending"),
    ("guards", healthy(missing_guards=["gpuslice-extender"]), "warn", "gpuslice-extender"),
    ("guards", replace(BEHIND_KAI, missing_guards=["gpuslice-extender"]), "ok", ""),
    ("guards", healthy(missing_guards=["gpuslice-shares"]), "warn", "gpuslice-shares"),
    ("guards", replace(BEHIND_KAI, missing_guards=["gpuslice-shares"]), "ok", ""),
    ("rights", healthy(extender_records_holds=False), "warn", "may not patch pods/status"),
    (
        "rights",
        healthy(extender_records_holds=Unseen("create subjectaccessreviews")),
        "blocked",
        "you may not",
    ),
    ("guards", healthy(missing_guards=["gpuslice-pods"]), "warn", "gpuslice-pods"),
    ("versions", healthy(own_version="0.3.0"), "warn", "this command is 0.3.0"),
    ("versions", healthy(pods=[pod("extender", version="0.0.9")]), "warn", "0.0.9, 0.2.0"),
    ("versions", healthy(daemon_sets=daemon_sets(image="gpuslice:x")), "warn", "gpuslice:x"),
]


@pytest.mark.parametrize(("check", "facts", "status", "words"), CLUSTER_CASES)
def test_a_check_of_the_cluster(check, facts, status, words):
    assert_found(facts, check, status, words, of_node=False)


def test_a_new_holder_and_a_waiting_placeholder_are_no_fault():
    facts = healthy(pods=[*HEALTHY.pods, pending("holder"), pending("placeholder", "no GPU")])
    assert set(statuses(facts).values()) == {"ok"}


def test_every_check_of_the_cluster_has_a_case_that_does_not_pass():
    assert covered(CLUSTER_CASES) >= set(cluster.checks(read_setup(HEALTHY, Values())))


@pytest.mark.parametrize("facts", [SILENT, before(inventory={})], ids=["expired", "uninstalled"])
def test_an_inventory_that_nothing_vouches_for_passes_nothing(facts):
    found = statuses(facts)
    assert {found[check, True] for check in ("driver", "gpus", "cgroup", "nri", "mps")} == {"unknown"}


@pytest.mark.parametrize(
    "fact",
    [
        *("nodes", "runtime_classes", "policy", "missing_guards", "deployments", "daemon_sets", "pods"),
        *("leases", "privileged_trial", "sliced_trial"),
    ],
)
def test_what_the_caller_may_not_see_is_neither_a_pass_nor_a_failure(fact):
    assert judge(healthy(**{fact: DENIED}), Values()).exit_status == 3


def test_the_values_say_what_to_expect_before_installing():
    old = before(labels={"nvidia.com/cuda.driver.major": "580"}, allocatable={"nvidia.com/gpu": "1"})
    old = replace(old, runtime_classes={})
    assert judge(old, Values()).exit_status == 1
    planned = statuses(
        old, policy={"sharingMode": "advisory"}, runtimeClassName="", arrangement="enforcer-only"
    )
    assert (planned["driver", True], planned["runtime-class", False]) == ("warn", "ok")
    assert planned["device-plugin", True] == "ok"
    assert statuses(HEALTHY, arrangement="enforcer-only") == statuses(HEALTHY)


def test_the_expected_defaults_are_the_charts():
    assert read_values(CHART / "values.yaml") == Values()
    assert '">={}.{}.0-0"'.format(*cluster.OLDEST_KUBERNETES) in (CHART / "Chart.yaml").read_text()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (b"a: [", "YAML"),
        (b"a: \x01", "YAML"),
        (b"a: 1\n---\nb: 2", "line 3: a second"),
        (b"- 1", "chart's values"),
        (b"arrangement: half", "full"),
    ],
)
def test_bad_values_are_explained(tmp_path, text, words):
    (file := tmp_path / "values.yaml").write_bytes(text)
    with pytest.raises(BadInput, match=words):
        read_values(file)


def test_a_node_left_to_whole_gpu_pods_fails_nothing_once_another_shares():
    whole = node("whole", labels={}, inventory=OLD_DRIVER)
    facts = healthy(nodes=[*HEALTHY.nodes, whole], leases=HEALTHY.leases | {"whole": LIVE})
    assert judge(facts, Values()).exit_status == 0
    assert judge(replace(facts, nodes=[whole]), Values()).exit_status == 1


def test_a_thousand_nodes_stay_readable():
    def inventory(number):
        gpus = [GPU | {"healthy": False, "problem": f"fault {number}"}]
        return OLD_DRIVER if number < 300 else {"gpus": gpus} if number < 500 else {}

    fleet = [node(f"n{number}", inventory=inventory(number)) for number in range(1000)]
    report = judge(
        healthy(nodes=fleet, leases=HEALTHY.leases | {each.name: LIVE for each in fleet}), Values()
    )
    text = describe(report, 120)
    assert [len(each.nodes) for each in report.findings if each.check == "driver"] == [300, 700]
    assert "On 300 nodes: n0, n1, n2, n3, ..." in text
    assert "196 more of this kind" in text
    assert len(text.splitlines()) < 80


def test_text_from_the_cluster_cannot_drive_the_terminal():
    hostile = "\x1b]0;title\x07\x9b2J\r\nok       driver \u202e[bold]{x}"
    facts = reporting({"gpus": [GPU | {"healthy": False, "problem": hostile + "x" * 9999}]})
    text = describe(judge(facts, Values()), 1000)
    assert r"\x1b]0;title\x07\x9b2J\r\nok       driver \u202e[bold]{x}" in text
    assert not set(text) & set("\x07\x9b\r\u202e")
    assert len(text) < 4000


async def test_kubelets_that_refuse_hang_or_do_not_say_are_told_apart(monkeypatch):
    """The API server proxies to no loopback address, so the lab's kubelet cannot be asked this way."""

    class Kubelets:
        async def call(self, _method, path, timeout):
            name = path.split("/")[4]
            if name == "hung":
                await asyncio.Event().wait()
            if name == "denied":
                raise ApiError(403, "forbidden")
            gauge = "" if name == "old" else f"kubelet_cgroup_version {name[1]}\n"
            return f"# TYPE kubelet_cgroup_version gauge\n{gauge}kubelet_running_pods 2\n".encode()

    monkeypatch.setattr(gather, "_SECONDS_FOR_KUBELETS", 0.2)
    found = await gather.ask_kubelets(Kubelets(), list(map(node, ["hung", "v1", "v2", "old", "denied"])))
    assert "time ran out" in str(found.pop("hung"))
    assert "you may not" in str(found.pop("denied"))
    assert found == {"v1": 1, "v2": 2}


def test_a_namespace_selector_becomes_a_query():
    expressions = [
        {"key": "a", "operator": "NotIn", "values": ["1", "2"]},
        {"key": "b", "operator": "Exists"},
        {"key": "c", "operator": "DoesNotExist"},
    ]
    selector = msgspec.convert({"matchLabels": {"d": "x"}, "matchExpressions": expressions}, Selector)
    assert str(selector) == "d=x,a notin (1,2),b,!c"


def test_it_knows_every_guard_of_the_chart():
    assert set(GUARDS) == set(re.findall(r"policyName: (\S+)", (CHART.parent / "gpuslice.yaml").read_text()))
