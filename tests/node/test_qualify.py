"""`gpuslice qualify`, with the workloads that ship, the real bindings and NVRTC, and a stand-in libcuda."""

import json
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from gpuslice.core.request.types import ComputeMode
from gpuslice.lab.node.images import WORKLOAD_IMAGE
from gpuslice.lab.standin.host import on_the_machine
from gpuslice.lab.waiting import wait_for
from gpuslice.qualify.results import measured_slowdown, read_report
from tests.builders import GI
from tests.doctor import chart_objects
from tests.node.conftest import inventory_of, sliced_node
from tests.pods import PODS, set_policy

pytestmark = pytest.mark.long

node = sliced_node(gpus=[8 * GI, 8 * GI], backend="dmem")

ROOT = Path(__file__).parents[2]
QUALIFY = [str(Path(sys.executable).with_name("gpuslice")), "qualify"]
BRIEF = ["--limit=2Gi", "--repeats=2", "--seconds=0.2", "--warm-up=0", "--timeout=90"]
HELD = ["plain", "pooled", "virtual", "children"]
THRESHOLDS = """
classes:
  all:
    exhaustion: {maxOverhead: 400Mi, maxPauseSeconds: 90, reclaim: true, resize: true}
    contention: {maxP99Ms: 1000000, maxSlowdown: 1000000, maxCappedShare: 0.3, drain: true}
    latency:
      bursty: {maxErrorPercent: 100}
"""
HARDWARE = "classes: {all: {hardware: {minLinkGbPerSecond: 100, fault: neighbour-carries-on}}}"


@pytest.fixture
def files(tmp_path):
    (tmp_path / "thresholds.yaml").write_text(THRESHOLDS)
    return [f"--thresholds={tmp_path}/thresholds.yaml", f"--json={tmp_path}/report.json", *BRIEF]


@pytest.fixture
def on_cluster(lab, pods, files):
    with chart_objects(lab):
        yield [*QUALIFY, f"--kubeconfig={lab.kubeconfig}", *files]


def run(command, status):
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def verdicts(report, mode):
    return {check.name: check.verdict for check in report.checks if check.mode == mode}


def granted(report, mode):
    return {e.path: [a.granted_mib for a in e.attempts] for e in report.exhaustion if e.mode == mode}


def test_exhaustion_passes_in_a_pool_where_the_driver_holds_limits(node, lab, on_cluster, tmp_path):
    set_policy(lab, {"pools": [{"name": "new", "nodeSelector": {"gpuslice.dev/dedicated": "true"}}]})
    options = ["--pool=new", "--experiment=exhaustion", "--mode=time-slicing", f"--html={tmp_path}/r.html"]
    result = run([*on_cluster, *options], 0)

    report = read_report(tmp_path / "report.json")
    assert verdicts(report, "time-slicing") == dict.fromkeys([*HELD, "reclaim", "resize"], "pass")
    # The stand-in's context is 300Mi, and a step 64Mi.
    alone = dict.fromkeys(["plain", "pooled", "virtual"], [1728] * 2)
    escaped = {"managed": [2560] * 2, "pytorch": []}
    assert granted(report, "time-slicing") == {**alone, "children": [1088] * 2, **escaped}
    assert granted(report, "whole-gpu")["plain"] == [2560]
    assert "CUDA_ERROR_MPS_CLIENT_TERMINATED" in report.bursts[0].borrower_ended_by
    subject = report.subject
    assert (subject.node, subject.pool, subject.driver, subject.cuda) == (
        node.name,
        "new",
        "615.71.09",
        "13.4",
    )
    assert subject.runtime.startswith("containerd://")
    assert {uuid for each in node.driver.containers() for uuid in each.named} == {subject.gpu}
    assert "[2/4] time-slicing: exhaustion" in result.stderr
    for text in result.stdout, (tmp_path / "r.html").read_text():
        assert "escaped, as expected" in text
        assert "The GPU is a stand-in" in text
    assert lab.api.items(PODS) == []


def test_exhaustion_fails_where_the_driver_ignores_limits_that_read_back(node, on_cluster, tmp_path):
    node.driver.ignore_limits(True)
    options = [node.name, "--gpu=1", "--experiment=exhaustion", "--mode=sm-sharing", "--repeats=1", "-ojson"]
    result = run([*on_cluster, *options], 1)

    report = json.loads(result.stdout)
    assert (report["verdict"], report["subject"]["gpu"]) == ("fail", node.driver.uuids[1])
    found = {check["name"]: (check["verdict"], check["found"]) for check in report["checks"]}
    assert [found[path] for path in HELD] == [("fail", "escaped to 2560Mi")] * len(HELD)
    assert found["resize"] == ("fail", "escaped to 2560Mi under a limit of 1536Mi")


def test_a_tenants_fault_closes_nothing_and_data_crosses_a_link(node, on_cluster, tmp_path):
    node.driver.bridge(*node.driver.uuids)
    wait_for(lambda: inventory_of(node)["gpus"][0].get("nvlinks"), "the links to show")
    (tmp_path / "thresholds.yaml").write_text(HARDWARE)
    run([*on_cluster, node.name, "--experiment=hardware", "--mode=time-slicing"], 3)

    report = read_report(tmp_path / "report.json")
    assert verdicts(report, "time-slicing") == {"minLinkGbPerSecond": "not measured", "fault": "pass"}
    assert "stand-in" in report.link.problem.reason


def test_on_one_machine_a_fault_is_heard_and_ends_only_an_sm_sharing_neighbour(node, pods, files, tmp_path):
    (tmp_path / "thresholds.yaml").write_text(HARDWARE)
    run(on_the_machine(node, [*QUALIFY, *files, "--local", "--experiment=hardware"]), 1)

    report = read_report(tmp_path / "report.json")
    assert [(each.mode, each.xids, each.neighbour_carried_on, each.problem) for each in report.faults] == [
        ("time-slicing", (31,), True, None),
        ("sm-sharing", (31,), False, None),
    ]
    assert "no NVLink" in report.link.problem.reason


def test_the_checks_of_links_and_xids_run_on_the_stand_in_too(node, pods):
    node.driver.bridge(*node.driver.uuids)
    checks = [sys.executable, "-m", "pytest", ROOT / "tests/gpu/test_links_and_xids.py", "-pno:cacheprovider"]
    result = run(on_the_machine(node, ["env", "GPUSLICE_TEST_FAULT=1", *checks, "-k", "not nvidia_smi"]), 0)
    assert "2 passed" in result.stdout


def test_own_images_take_each_side_and_an_interrupt_leaves_nothing(node, lab, pods, on_cluster):
    line = '{"event": "progress", "at": %s, "completed": 1}\\n'
    # The kubelet would turn $$ into $, and the script would then exit.
    script = f"trap 'exit 0' TERM; while [ $$ -gt 0 ] && sleep 0.05; do printf '{line}' $((n += 1)); done"
    own = [node.name, "--experiment=contention", "--mode=time-slicing"]
    for side in "service", "load":
        own += [f"--{side}-image={WORKLOAD_IMAGE}", f"--{side}-command={shlex.join(['sh', '-c', script])}"]
    with subprocess.Popen([*on_cluster, *own], stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("steady service beside load" in line for line in process.stderr)
            running = wait_for(lambda: len(found := lab.api.items(PODS)) == 2 and found, "both sides")
        finally:
            process.send_signal(signal.SIGINT)
        assert "Cleaning up" in process.stderr.read()
    assert process.returncode == 130
    assert [pod["spec"]["containers"][0]["image"] for pod in running] == [WORKLOAD_IMAGE] * 2
    assert lab.api.items(PODS) == []


def test_on_one_machine_limits_hold_and_timings_of_a_stand_in_never_pass(node, pods, files, tmp_path):
    node.enforcer.stop()
    node.stop_mps()  # so that it starts its own
    options = ["--local", "--mode=sm-sharing", "--repeats=1"]
    run(on_the_machine(node, [*QUALIFY, *files, *options]), 3)

    report = read_report(tmp_path / "report.json")
    timed = dict.fromkeys(
        ["maxP99Ms", "maxSlowdown", "maxCappedShare", "bursty.maxErrorPercent"], "not measured"
    )
    assert (
        verdicts(report, "sm-sharing") == dict.fromkeys([*HELD, "reclaim", "resize", "drain"], "pass") | timed
    )
    assert (report.ceiling.sms, report.ceiling.all_sms, report.ceiling.share_of_work) == (26, 108, None)
    assert len(report.timings) == 11
    for timing in report.timings:
        assert "stand-in" in timing.problem.reason
        assert timing.figures is None
        assert timing.completed + timing.errors or timing.arrivals == "bursty"  # it can miss every burst
    assert measured_slowdown(report, ComputeMode.SM_SHARING) is None
    assert (node.driver.allocations(), node.driver.mps_clients()) == ([], [])
    assert list(node.namespaces.cgroup.glob("gpuslice-qualify-*")) == []


def test_on_one_machine_a_second_interrupt_leaves_at_once_and_the_workload_is_still_told_to_end(
    node, pods, files, tmp_path
):
    """This one notes each SIGTERM, and ends only at the second."""
    notes = tmp_path / "notes"
    script = 'trap "echo TERM >> $0" TERM; echo $PPID > $0; while [ $(wc -l < $0) != 3 ]; do sleep 0.05; done'
    own = f"--service-command={shlex.join(['sh', '-c', f'exec >&- 2>&-; {script}', str(notes)])}"
    command = on_the_machine(node, [*QUALIFY, *files, "--local", "--experiment=latency", own])

    def noted(count):
        return wait_for(lambda: notes.exists() and notes.read_text().split()[count - 1 :], f"{count} notes")

    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        [pid] = noted(1)
        for count, name in (2, "TERM"), (3, "INT"):
            subprocess.run(node.namespaces.enter(["sh", "-c", f"kill -{name} {pid}"]), check=True)
            noted(count)
        assert "rmdir /sys/fs/cgroup/gpuslice-qualify-*" in process.stderr.read()
    assert process.returncode == 130
    [cgroup] = node.namespaces.cgroup.glob("gpuslice-qualify-*")
    wait_for(lambda: not (cgroup / "cgroup.procs").read_text(), "the workload to end")
    cgroup.rmdir()


def test_the_checks_for_real_hardware_run_on_the_stand_in_too(node, pods):
    """So that they are not broken on the day that someone has a GPU. The tests above cover the limit."""
    node.enforcer.stop()
    node.stop_mps()  # they start their own
    checks = [sys.executable, "-m", "pytest", ROOT / "tests/gpu", "-p", "no:cacheprovider"]
    result = run(
        on_the_machine(node, [*checks, "-k", "not (limit_holds or nvidia_smi or links_and_xids)"]), 0
    )
    assert "11 passed, 2 skipped" in result.stdout
    node.driver.upgrade("580.65.06")
    assert "1 passed" in run(on_the_machine(node, [*checks, "-k", "legacy"]), 0).stdout
