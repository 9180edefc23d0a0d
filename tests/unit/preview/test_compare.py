"""`policy diff` on pods that the real placer bound. tests/cluster/test_policy_diff.py applies its answer."""

import json

import msgspec
import pytest
from typer.testing import CliRunner

from gpuslice.advice.trial import Trial
from gpuslice.cli.main import app
from gpuslice.cli.text.policy import describe
from gpuslice.core.policy.spec import Policy
from gpuslice.core.request import keys
from gpuslice.fleet.load import Fleet
from gpuslice.kube import records
from gpuslice.preview.compare import compare
from gpuslice.preview.files import read_proposal
from gpuslice.preview.replay import Replay
from tests import builders
from tests.builders import GI, container, portion, sized
from tests.unit.advice.scene import Scene
from tests.virtual_time import in_virtual_time

IN_POOL = {"nodeSelector": {"pool": "a"}}
SM_SHARING = {keys.CONTAINER_MODE.format("app"): "sm-sharing"}
SMALL = {"name": "small", "size": "2Gi"}


def pool(**fields):
    return {"pools": [{"name": "a", **IN_POOL, **fields}]}


def quota(size):
    return {"quotas": [{"namespace": "default", "gpuMemory": size}]}


class Cluster:
    """Nodes with one GPU of 16Gi, of which the first has the label pool=a."""

    def __init__(self, spec=None, nodes=("n",)):
        self.fleet = Fleet("gpuslice", lambda: 0)
        self.fleet.cache.policy.current = Policy.model_validate(spec or {})
        self._put = {watch.kind: watch.put for watch in self.fleet.watches}
        for name in nodes:
            labels = {keys.DEDICATED: "true", "pool": "a" if name == nodes[0] else "b"}
            inventory = {keys.INVENTORY: json.dumps(builders.inventory(name, [16 * GI]))}
            metadata = {"name": name, "labels": labels, "annotations": inventory}
            body = {"metadata": metadata, "status": {"allocatable": {"pods": "110"}}}
            self._put[records.Node](msgspec.convert(body, records.Node))
            self.fleet.cache.ledger.set_lease(name, 60)

    def add(self, name, annotations, namespace="default", **spec):
        """It is bound as the extender would bind it, or else it waits."""
        body = builders.pod(name, annotations, **spec)
        body["metadata"]["namespace"] = namespace
        pod, placer = builders.record(body), Trial(self.fleet).placer
        if applicant := pod.applicant():
            if found := placer.find(applicant, placer.table.mask(list(self.fleet.nodes))).best(
                pod.resources()
            ):
                case = placer.case(placer.table.node(found.node), applicant)
                pod.metadata.annotations |= applicant.annotations(placer.policy, case, found.assignment)
                pod.spec.node_name = found.node
            else:
                pod.status.conditions = [records.meta.Condition("Unschedulable")]
        self._put[records.Pod](pod)
        return self

    def preview(self, spec, namespaces=("default",)):
        return compare(Replay(self.fleet), Policy.model_validate(spec), namespaces)

    def changes(self, spec):
        found = self.preview(spec).pods
        return {pod: f"{each.after.outcome}: {each.after.detail}" for each in found for pod in each.pods}


@pytest.mark.parametrize(
    ("old", "asked", "new", "expected"),
    [
        (
            {},
            portion(0.5),
            {"sharingMode": "disabled"},
            "refused: asked for 0.5 of a GPU, but GPU sharing is",
        ),
        ({}, portion(0.5), {"sharingMode": "advisory"}, "starts: 0.5 of a GPU, with no enforced limit"),
        ({}, portion(0.5), {"denyGpus": ["GPU-n-0"]}, "waits: the SharingPolicy does not share"),
        ({}, portion(0.5), quota("4Gi"), "waits: that is more than its namespace's whole quota of 4Gi"),
        ({}, portion(0.5), quota("8Gi"), None),
        ({}, {keys.WHOLE_GPUS: "1"}, quota("8Gi"), "waits"),
        ({}, portion(0.25) | {keys.PORTION_LIMIT: "0.5"}, {"maxLimitPercent": 150}, "refused"),
        ({}, portion(0.25) | {keys.PORTION_LIMIT: "0.5"}, {"maxLimitPercent": 200}, None),
        ({}, {keys.MIB: "1024", keys.MIB_LIMIT: "2Gi"}, {"maxLimitPercent": 100}, "refused"),
        ({}, portion(0.5) | SM_SHARING, {"computeModes": ["time-slicing"]}, "refused"),
        ({}, portion(0.5), {"computeModes": ["sm-sharing"]}, "starts: 0.5 of a GPU, by sm-sharing"),
        ({"classes": [SMALL]}, {keys.CLASS: "small"}, {}, "refused"),
        (
            {"classes": [SMALL]},
            {keys.CLASS: "small"},
            {"classes": [SMALL | {"size": "3Gi"}]},
            "starts: 3Gi on",
        ),
        (
            {"classes": [SMALL]},
            {keys.CLASS: "small"} | sized(app="1Gi"),
            {"classes": [SMALL | {"size": "3Gi"}]},
            None,
        ),
        (
            {"classes": [SMALL]},
            {keys.CLASS: "small"},
            {"classes": [SMALL | {"allowedNamespaces": ["x"]}]},
            "refused",
        ),
        ({"classes": [SMALL | {"namespaces": ["default"]}]}, portion(0.5), {}, "starts: 0.5 of a GPU"),
        (
            {},
            sized(app="4Gi"),
            {"classes": [SMALL | {"namespaces": ["default"], "maxSize": "2Gi"}]},
            "refused",
        ),
        (pool(clientsPerGpu=4), {keys.SHARES: "app"}, pool(clientsPerGpu=2), "starts: 1/2 of a GPU"),
        (pool(clientsPerGpu=4), {keys.SHARES: "app"}, {}, "whole-gpus"),
    ],
)
def test_a_running_pod_is_judged_by_what_it_asked_for(old, asked, new, expected):
    cluster = Cluster(old).add("p", asked, **IN_POOL)
    assert not cluster.fleet.cache.queue
    assert cluster.changes(old) == {}
    found = cluster.changes(new).get("p")
    assert found is None if expected is None else found.startswith(expected), found


def test_a_replacement_may_move_to_a_node_that_its_selector_allows():
    cluster = Cluster({"denyGpus": ["GPU-m-0"]}, nodes=("n", "m"))
    cluster.add("free", portion(0.25)).add("tied", portion(0.25), **IN_POOL)
    assert list(cluster.changes({"denyGpus": ["GPU-n-0"]})) == ["tied"]


def test_a_whole_gpu_pod_would_get_a_share_of_a_new_pool():
    whole = container("app", resources={"limits": {keys.GPU_RESOURCE: "1"}})
    cluster = Cluster().add("picks", {}, containers=[whole], nodeName="n", **IN_POOL)
    cluster.add("other", {}, containers=[whole], nodeName="n")
    assert cluster.changes(pool(clientsPerGpu=4)) == {"picks": "starts: 1/4 of a GPU"}


def team(name="t", namespaces=("default",), **fields):
    return {"teams": [{"name": name, "namespaces": list(namespaces), **fields}]}


@pytest.mark.parametrize(
    ("old", "new", "bounds"),
    [
        ({}, team(max="7Gi"), [("max", 7)]),
        ({}, team(max="8Gi", guaranteed="2Gi"), []),
        (team(guaranteed="16Gi"), team(guaranteed="6Gi"), [("guaranteed", 6)]),
        (team(guaranteed="16Gi"), team(guaranteed="8Gi"), []),
        (team(guaranteed="2Gi"), team(guaranteed="4Gi"), []),
    ],
)
def test_a_team_is_over_a_new_maximum_or_loses_what_was_guaranteed(old, new, bounds):
    preview = Cluster(old).add("a", sized(app="8Gi")).preview(new)
    assert [(each.bound, each.bound_mib // GI) for each in preview.over_bounds] == bounds
    assert ("the team t holds 8Gi" in describe(preview)) == bool(bounds)


@pytest.mark.parametrize(
    ("new", "places"),
    [
        (team(guaranteed="32Gi"), []),
        (team(guaranteed="33Gi"), ["the fleet has 32Gi"]),
        (team(guaranteed="17Gi", pool="a") | pool(), ["the pool a has 16Gi"]),
    ],
)
def test_guarantees_that_cannot_all_be_met_are_warned_of(new, places):
    warnings = Cluster(nodes="nm").preview(new).warnings
    assert [each.partition(", and ")[2].partition(" now")[0] for each in warnings] == places


def test_a_guarantee_that_would_evict_at_once_is_pointed_out():
    cluster, owed = Cluster().add("guest", sized(app="16Gi"), "other"), team(guaranteed="8Gi")
    assert cluster.preview(owed).notes == []
    cluster.add("ours", sized(app="8Gi"))
    assert "t has 1 waiting pod, and could reclaim up to 8Gi from namespaces in no team" in describe(
        cluster.preview(owed)
    )
    assert cluster.preview(team()).notes == []


def test_a_team_that_goes_and_a_namespace_that_does_not_exist_are_named():
    preview = Cluster(team()).add("a", sized(app="8Gi")).preview(team("u", ["defualt"]))
    assert "the team t, with 1 pod" in describe(preview)
    assert "defualt, in the team u" in describe(preview)


@pytest.mark.parametrize(("most", "starting"), [("8Gi", []), ("12Gi", ["a", "b", "c"])])
@in_virtual_time
async def test_a_waiting_group_starts_only_as_a_whole(most, starting):
    scene = Scene(team(max="2Gi"), n=[16 * GI])
    for name in "abc":
        await scene.submit(name, sized(app="4Gi") | {keys.GROUP_SIZE: "3"}, owner="train")
    preview = compare(Replay(scene.fleet()), Policy.model_validate(team(max=most)), None)
    assert [name for each in preview.pods for name in each.pods] == starting


def test_waiting_pods_start_by_priority_until_the_room_is_gone():
    cluster = Cluster(quota("4Gi")).add("running", sized(app="4Gi"))
    for name, priority in (("low", 0), ("high", 9), ("middle", 5)):
        cluster.add(name, sized(app="6Gi"), priority=priority)
    assert cluster.changes({}) == dict.fromkeys(["high", "middle"], "starts: 6Gi on a GPU")
    assert list(cluster.changes(quota("10Gi"))) == ["high"]
    assert not cluster.preview({}).does_harm


def test_the_report_names_what_changes_is_exceeded_vanishes_and_does_not_exist():
    old = {"classes": [SMALL, {"name": "unused"}], **pool()}
    cluster = Cluster(old).add("a", {keys.CLASS: "small"}).add("b", sized(app="6Gi"))
    new = {"classes": [{"name": "tiny", "size": "256Mi", "namespaces": ["typo"]}], "preemption": False}
    preview = cluster.preview(new | quota("7Gi"))
    assert preview.does_harm
    assert describe(preview).split("\n\n")[:-2] == [
        """Settings that change:
  ~ preemption: true -> false
  - pools[a]: {"name": "a", "nodeSelector": {"pool": "a"}}
  - classes[small]: {"name": "small", "size": "2Gi"}
  - classes[unused]: {"name": "unused"}
  + classes[tiny]: {"name": "tiny", "size": "256Mi", "namespaces": ["typo"]}
  + quotas[default]: {"namespace": "default", "gpuMemory": "7Gi"}""",
        "These pods would be refused when they are next created:\n  default/pod/a: "
        + preview.pods[0].after.detail,
        """These running pods would wait when they are next created:
  default/pod/b: that would exceed its namespace's quota of 7Gi""",
        """Over their bounds:
  the namespace default holds 8Gi, and its quota would be 7Gi. Its new pods would wait""",
        "In use, but not in the new policy:\n  the class small, with 1 pod\n  the pool a, with 2 pods",
        "Namespaces that do not exist:\n  typo, in the class tiny",
    ]
    assert [warning.partition(":")[0] for warning in preview.warnings] == ["class tiny"]
    assert "may not list namespaces" in cluster.preview(new, None).notes[0]


@pytest.mark.parametrize(
    ("old", "new", "is_repriced"),
    [
        ({"default": 1}, {"default": 2}, True),
        ({"default": 1}, {}, True),
        ({"default": 1}, {"default": 1, "currency": "EUR"}, True),
        ({"default": 1}, {"default": 1, "changes": [{"from": "1969-12-31", "default": 2}]}, True),
        ({"default": 1}, {"default": 1, "changes": [{"from": "1970-01-02", "default": 2}]}, False),
        ({"default": 1}, {"default": 1, "byModel": {"Absent": 2}}, False),
        ({}, {"default": 1}, False),
    ],
)
def test_a_rate_that_would_change_earlier_bills_is_warned_of(old, new, is_repriced):
    preview = Cluster({"hourlyRates": old}).preview({"hourlyRates": new})  # on 1970-01-01
    assert (len(preview.repriced), preview.does_harm) == (is_repriced, is_repriced)
    assert ("Past hours would get another price" in describe(preview)) == is_repriced


def test_only_a_setting_that_takes_another_value_is_a_change():
    def paths(old, new):
        return [each.path for each in Cluster(old).preview(new).settings]

    assert paths({}, {"sharingMode": "enforced", "borrowing": {"spareGpus": 0}}) == []
    assert paths(pool(), pool(preemption=True)) == ["pools[a].preemption"]  # it no longer inherits
    two = [{"name": name, **IN_POOL} for name in "ab"]
    assert paths({"pools": two}, {"pools": two[::-1]}) == ["the order of pools"]


HEAD = "apiVersion: gpuslice.dev/v1alpha1\nkind: SharingPolicy\nmetadata: {name: default}\n"


@pytest.mark.parametrize(
    "text",
    [
        HEAD + "spec: {preemption: false, hourlyRates: {changes: [{from: 2027-01-01, default: 1}]}}",
        "apiVersion: v1\nkind: Namespace\n---\n"
        + HEAD
        + "spec: {preemption: false}\nstatus: {accepted: true}",
        "replicas: 2\npolicy: {preemption: false}",
    ],
)
def test_a_policy_is_read_from_a_manifest_or_from_helm_values(tmp_path, text):
    (file := tmp_path / "policy.yaml").write_text(text)
    policy, findings = read_proposal(file)
    assert (policy.preemption, findings) == (False, [])


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "it has no policy"),
        (
            "policy:\n  preemtion: false",
            "<stdin>:2: error: policy.preemtion is not a field. Did you mean preemption?",
        ),
        (
            HEAD.replace("SharingPolicy", "sharingpolicy"),
            ":2: error: sharingpolicy/default: the kind must be",
        ),
        (f"{HEAD}---\n{HEAD}", "this is a second policy"),
    ],
)
def test_a_bad_file_is_refused_before_any_cluster_is_asked(text, complaint):
    result = CliRunner().invoke(app, ["--context", "none", "policy", "diff", "-f", "-"], input=text)
    assert (result.exit_code, result.stdout) == (1, "")
    assert complaint in result.stderr


def test_one_pods_topology_spread_does_not_keep_another_waiting():
    by_zone = [{"topologyKey": "zone", "whenUnsatisfiable": "DoNotSchedule"}]
    cluster = Cluster(quota("1Gi")).add("a", portion(0.5), topologySpreadConstraints=by_zone)
    assert cluster.add("b", portion(0.5)).changes({}) == {"b": "starts: 0.5 of a GPU"}
