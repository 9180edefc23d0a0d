"""From what workloads report, to verdicts and reports. The workloads here are scripts of made-up figures."""

import asyncio
import itertools
import json
from html.parser import HTMLParser

import msgspec
import pytest

from gpuslice.cli.text.qualify import describe
from gpuslice.core.request.types import ComputeMode
from gpuslice.kube.records.detailed_pods import DetailedPod
from gpuslice.qualify import manifest, page
from gpuslice.qualify.events import Progress, Tried
from gpuslice.qualify.exhaustion import carried_on, longest_pause
from gpuslice.qualify.judge import grew, held, judge, reclaimed
from gpuslice.qualify.pods import ended_from_outside
from gpuslice.qualify.qualification import qualify
from gpuslice.qualify.results import (
    Attempt,
    Burst,
    Exhaustion,
    Problem,
    Report,
    Resize,
    Settings,
    Subject,
    measured_slowdown,
    read_report,
)
from gpuslice.qualify.sizes import NO_PYTORCH, PATHS
from gpuslice.qualify.stage import Own, Part, Stopped, Tenant
from gpuslice.qualify.thresholds import ExhaustionThresholds, read_thresholds
from gpuslice.terminal.errors import Failure

HOSTILE = "<script>alert(1)</script>\x1b[2J"
THRESHOLDS = {
    "tight": {"contention": {"maxP99Ms": 7, "maxLoadSlowdown": 2.5, "maxSlowdown": 3}},
    HOSTILE: {"latency": {"steady": {"maxP99Ratio": 3, "minPerSecond": 450}, "bursty": {"maxP50Ms": 6}}},
}


class Script:
    """A stage where everything is slower by a known factor: 2 in sm-sharing, and 4 in time-slicing."""

    cannot_limit = None
    legacy_mps = False
    notes = ()

    def __init__(self, model="T", joins_mps=True, crashes=lambda part: False, differences=lambda part: {}):
        self.model, self.joins_mps, self.crashes, self.differences = model, joins_mps, crashes, differences
        self.tasks = []

    async def start(self, part):
        tenant = Tenant(part, patience=60)
        self.tasks.append(asyncio.create_task(self.play(tenant, part)))
        return tenant

    async def play(self, tenant, part):
        def say(event, **fields):
            tenant.hear(json.dumps({"event": event, **fields}).encode())

        factor = {None: 1, "sm-sharing": 2, "time-slicing": 4}[part.slice and part.slice.mode]
        sms = 26 if part.slice and part.slice.max_compute else 104
        say("ready", model=self.model, cuda="13.4", joinedMps=self.joins_mps, sms=sms)
        for second in itertools.count():
            if second and self.crashes(part):
                tenant.hear(b"Segmentation fault")
                tenant.exited(139)
                return
            latencies = [3 * factor] * 500 if part.name == "service" else []
            usual = {"at": second, "completed": len(latencies) or 400 // factor, "latenciesMs": latencies}
            say("progress", **usual | self.differences(part))
            await asyncio.sleep(0.001)

    async def settle(self):
        return Subject(node=HOSTILE, gpu="GPU-1", model=self.model, usable_mib=16384)

    async def lacks(self, mode):
        return None

    async def stop(self, tenant):
        tenant.end("was stopped")

    async def clear(self):
        while self.tasks:
            self.tasks.pop().cancel()


async def run(stage, **options):
    settings = Settings(experiments=("contention", "latency"), seconds=0.001, warm_up_seconds=0, **options)
    thresholds = read_thresholds(json.dumps({"classes": THRESHOLDS}).encode(), "t")
    return await qualify(stage, settings, {}, thresholds)


def verdicts(report, mode):
    return {check.name: check.verdict for check in report.checks if check.mode == mode}


async def test_each_threshold_is_held_against_its_own_runs_and_plan_can_read_the_slowdown(tmp_path):
    report = await run(Script())
    assert set(verdicts(report, "sm-sharing").values()) == {"pass"}
    assert [(c.name, c.verdict, c.found) for c in report.checks if c.mode == "time-slicing"] == [
        ("maxP99Ms", "fail", "12 ms beside bandwidth"),
        ("maxLoadSlowdown", "fail", "4x for bandwidth"),
        ("maxSlowdown", "fail", "4x"),
        ("steady.maxP99Ratio", "fail", "4x baseline"),
        ("steady.minPerSecond", "pass", "500/s"),
        ("bursty.maxP50Ms", "fail", "12 ms"),
    ]
    assert report.verdict == "fail"
    (tmp_path / "report.json").write_text(report.to_json(), encoding="utf-16")
    assert read_report(tmp_path / "report.json") == report
    assert [measured_slowdown(report, mode) for mode in ComputeMode] == [4, 2]


def capped_and_fast(part):
    return {"completed": 800} if part.slice and part.slice.max_compute else {}


@pytest.mark.parametrize(
    ("stage", "ceiling", "drain"),
    [
        ({}, "pass", "pass"),
        ({"differences": capped_and_fast}, "fail", "pass"),
        ({"crashes": lambda part: part.name == "neighbour"}, "pass", "fail"),
        ({"joins_mps": False}, "not measured", "not measured"),
    ],
)
async def test_a_ceiling_is_judged_by_the_work_done_and_a_drain_by_the_neighbour(stage, ceiling, drain):
    needs = read_thresholds(b"classes: {a: {contention: {maxCappedShare: 0.3, drain: true}}}", "t")
    settings = Settings(experiments=("contention",), seconds=0.001, warm_up_seconds=0)
    report = await qualify(Script(**stage), settings, {}, needs)
    assert verdicts(report, "sm-sharing") == {"maxCappedShare": ceiling, "drain": drain}
    assert verdicts(report, "time-slicing") == {}


async def test_a_report_from_before_ceilings_and_drains_opens(tmp_path):
    stored = json.loads((await run(Script())).to_json())
    del stored["ceiling"], stored["drain"]
    (tmp_path / "report.json").write_text(json.dumps(stored))
    report = read_report(tmp_path / "report.json")
    assert (report.verdict, measured_slowdown(report, ComputeMode.SM_SHARING)) == ("fail", 2)
    assert "Ceiling" not in describe(report, 200)


async def test_the_same_timings_from_a_stand_in_are_not_measured():
    report = await run(Script(model="Stand-in GPU"))
    assert {report.verdict, *(check.verdict for check in report.checks)} == {"not measured"}


async def test_sm_sharing_that_fell_back_to_time_slicing_is_not_measured():
    report = await run(Script(joins_mps=False))
    assert set(verdicts(report, "sm-sharing").values()) == {"not measured"}
    assert "did not join the MPS server" in report.checks[-1].found


async def test_a_crash_fails_when_shared_and_is_not_measured_if_it_also_happens_alone():
    shared = await run(Script(crashes=lambda part: part.name == "compute" and part.slice))
    assert verdicts(shared, "sm-sharing")["maxP99Ms"] == "fail"
    assert "the compute exited with status 139. It last printed: Segmentation fault" in describe(shared, 500)
    always = await run(Script(crashes=lambda part: part.name == "compute"))
    assert verdicts(always, "sm-sharing")["maxP99Ms"] == "not measured"
    assert verdicts(always, "sm-sharing")["bursty.maxP50Ms"] == "pass"


async def test_a_service_does_not_pass_beside_a_load_that_does_no_work():
    idle = {"completed": 0, "errors": 1}
    report = await run(
        Script(differences=lambda part: idle if part.name == "bandwidth" and part.slice else {})
    )
    assert verdicts(report, "sm-sharing")["maxP99Ms"] == "fail"
    assert "the bandwidth completed nothing" in describe(report, 500)


async def test_a_service_that_got_no_request_has_not_failed():
    quiet = {"completed": 0, "latenciesMs": []}
    stage = Script(differences=lambda part: quiet if part.name == "service" and part.slice else {})
    assert verdicts(await run(stage), "sm-sharing")["bursty.maxP50Ms"] == "not measured"


async def test_a_percentile_that_falls_on_a_request_with_no_answer_fails():
    """An overloaded service drops requests after the same wait, alone or not, which is a ratio of 1."""
    dropping = {"errors": 100, "latenciesMs": [3] * 500 + [1000] * 100}
    report = await run(Script(differences=lambda part: dropping if part.name == "service" else {}))
    found = {c.name: (c.verdict, c.found) for c in report.checks if c.mode == "sm-sharing"}
    assert found["steady.maxP99Ratio"] == ("fail", "16.7% of requests failed or were dropped")
    assert found["bursty.maxP50Ms"] == ("pass", "3 ms")


async def test_the_report_says_that_own_workloads_are_not_checked():
    assert "taken at their word" in describe(await run(Script(), own_service="theirs"), 500)
    assert "taken at their word" not in describe(await run(Script()), 500)


async def test_more_copies_than_have_room_for_a_context_are_refused_and_not_failed():
    with pytest.raises(Failure, match=r"room for 16\. Lower --tenants"):
        await run(Script(), tenants=17)


async def test_a_workload_that_hangs_once_it_has_its_gpu_fails():
    tenant = Tenant(Part("offender", ()), patience=0.001)
    tenant.hear(b'{"event": "ready", "model": "T", "cuda": "13.4", "joinedMps": false}')
    with pytest.raises(Stopped, match="made no progress") as stop:
        await tenant.first(Tried)
    assert stop.value.problem.verdict == "fail"


@pytest.mark.parametrize(
    ("metadata", "conditions", "reason", "how"),
    [
        ({}, [{"type": "Ready", "status": "False"}], "Error", None),
        ({"deletionTimestamp": "2026-01-01T00:00:00Z"}, [], "Completed", "was deleted"),
        (
            {},
            [{"type": "DisruptionTarget", "status": "True", "message": "disk"}],
            "Error",
            "was evicted: disk",
        ),
        ({}, [], "OOMKilled", "ran out of main memory"),
    ],
)
def test_a_pod_that_kubernetes_ends_has_not_crashed(metadata, conditions, reason, how):
    statuses = [{"name": manifest.CONTAINER, "state": {"terminated": {"reason": reason}}}]
    pod = {"metadata": metadata, "status": {"conditions": conditions, "containerStatuses": statuses}}
    pod = msgspec.convert(pod, DetailedPod)
    assert how in ended_from_outside(pod) if how else ended_from_outside(pod) is None


@pytest.mark.parametrize(
    ("lines", "reason"),
    [
        ([b"Loading", b'{"event": "loaded"}'], "reported nothing .* It last printed: Loading / {"),
        ([b'{"event": "progress", "at": 1, "completed": -1}'], "cannot be read .*completed"),
    ],
)
async def test_an_own_workload_that_does_not_report_properly_is_not_measured(lines, reason):
    tenant = Tenant(Part("load", Own("theirs", ())), patience=0.001)
    for line in lines:
        tenant.hear(line)
    with pytest.raises(Stopped, match=reason) as stop:
        await tenant.first(Progress)
    assert stop.value.problem.verdict == "not measured"


async def test_the_page_stands_alone_and_users_text_stays_text():
    report = await run(Script())
    tags, texts = [], []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.extend([tag, *dict(attributes)])
    parser.handle_data = texts.append
    parser.feed(page.render(report))
    assert tags.count("svg") == 5
    assert not {"script", "src", "href"} & set(tags)
    assert HOSTILE in texts
    assert "\x1b[2J" not in describe(report, 120)


def tried(*amounts, **differences):
    usual = {"refused": True, "kept_mib": 0, "neighbour_carried_on": True}
    attempts = [Attempt(granted_mib=mib, **usual) for mib in amounts[:-1]]
    last = Attempt(granted_mib=amounts[-1], **usual | differences)
    return Exhaustion(mode="time-slicing", path="plain", attempts=(*attempts, last))


@pytest.mark.parametrize(
    ("outcome", "control", "verdict", "found"),
    [
        (tried(3584, 3520), 5120, "pass", "refused after 3520Mi, 2 of 2 times"),
        (tried(3584, 4160), 5120, "fail", "escaped to 4160Mi"),
        (tried(3008), 5120, "fail", "refused early, after 3008Mi"),
        (tried(3584, 3456), 5120, "fail", "the boundary moved from 3584Mi to 3456Mi"),
        (tried(3584, 3584, neighbour_carried_on=False), 5120, "fail", "the neighbour had errors"),
        (tried(3584, 3584, neighbour_pause_seconds=3.1), 5120, "fail", "the neighbour was held up for 3.1 s"),
        (tried(0).model_copy(update={"processes": 4}), 5120, "not measured", "Raise --limit"),
        (tried(3584, 3584, kept_mib=64), 5120, "fail", "64Mi did not come back"),
        (tried(3584), 3584, "not measured", "the limit may not be the cause"),
    ],
)
def test_a_path_passes_only_if_every_attempt_holds(outcome, control, verdict, found):
    finding = held(outcome, tried(control), limit_mib=4096, needs=ExhaustionThresholds())
    assert (finding.verdict, found in finding.found) == (verdict, True), finding


@pytest.mark.parametrize(
    ("alone", "sliced", "verdict"),
    [
        (Problem(reason=NO_PYTORCH), Problem(reason=NO_PYTORCH), "pass"),
        (None, Problem(reason="its log broke off"), "not measured"),
        (None, Problem(reason="an illegal address", verdict="fail"), "fail"),
        (*[Problem(reason="no kernel image", verdict="fail")] * 2, "not measured"),
        (*[Problem(reason="PyTorch cannot use this GPU")] * 2, "not measured"),
    ],
)
def test_pytorch_is_left_out_only_if_it_is_not_installed(alone, sliced, verdict):
    outcomes = [
        Exhaustion(mode=mode, path=path, problem=problem)
        if path == "pytorch" and problem
        else tried(mib).model_copy(update={"mode": mode, "path": path})
        for mode, mib, problem in (("whole-gpu", 5120, alone), ("time-slicing", 3584, sliced))
        for path in PATHS
    ]
    subject = Subject(node="n", gpu="GPU-1", model="T", usable_mib=16384)
    report = Report(
        version=1, subject=subject, settings=Settings(modes=["time-slicing"]), exhaustion=outcomes
    )
    assert judge(report, read_thresholds(b"classes: {a: {exhaustion: {}}}", "t")).verdict == verdict


def test_only_pauses_that_touch_an_attempt_count_against_it():
    attempt = Tried("plain", 1, began=10, at=20, granted_mib=0, refused=True, kept_mib=0)
    assert longest_pause([Progress(at, 1) for at in (0, 9, 11, 18, 21, 40)], attempt) == 7
    assert longest_pause([Progress(9, 1), Progress(15, 0), Progress(21, 1)], attempt) == 12


def test_the_neighbour_must_work_on_past_the_attempt_without_an_error():
    attempt = Tried("plain", 1, began=10, at=20, granted_mib=0, refused=True, kept_mib=0)
    assert carried_on(
        [Progress(9, 0, errors=1), Progress(15, 1), Progress(21, 1), Progress(22, 0, 1)], attempt
    )
    assert not carried_on([Progress(15, 1, errors=1), Progress(21, 1)], attempt)
    assert not carried_on([Progress(15, 1), Progress(21, 0)], attempt)


@pytest.mark.parametrize(
    ("granted", "owned", "ended_by", "verdict"),
    [
        (12, 8, "the bursting container failed: CUDA_ERROR_MPS_CLIENT_TERMINATED from cuMemAlloc", "pass"),
        (12, 8, "the bursting container exited with status 139", "not measured"),
        (4, 8, None, "fail"),
        (12, 3, None, "fail"),
        (12, 8, None, "not measured"),
    ],
)
def test_reclaim_passes_only_if_burst_memory_was_taken_back(granted, owned, ended_by, verdict):
    asked = {"mode": "sm-sharing", "borrower_request_mib": 4, "owner_asked_mib": 8}
    burst = Burst(**asked, borrower_granted_mib=granted, owner_granted_mib=owned, borrower_ended_by=ended_by)
    assert reclaimed(burst).verdict == verdict


def test_overrides_reach_the_pod_but_cannot_hide_it_from_the_clean_up():
    overrides = {
        "metadata": {"name": "other", "labels": {"team": "a"}},
        "spec": {"schedulerName": "s", "tolerations": None, "containers": [{"env": [{"name": "A"}]}]},
    }
    template = manifest.Template("ours", patience=1, lifetime=9, overrides=overrides)
    pod = manifest.pod("p", "run", Part("load", Own("theirs", ())), ["n"], template)
    assert (pod["metadata"]["name"], pod["metadata"]["labels"]) == (
        "p",
        {"team": "a", manifest.RUN_LABEL: "run"},
    )
    assert (pod["spec"]["schedulerName"], "tolerations" in pod["spec"]) == ("s", False)
    [container] = pod["spec"]["containers"]
    assert (container["image"], container["command"], len(container["env"])) == ("theirs", [], 3)


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [
        (2752, 3776, "pass"),
        (2752, 3712, "pass"),
        (2752, 3264, "fail"),
        (2752, 5120, "fail"),
        (3136, 4096, "fail"),
    ],
)
def test_a_resize_passes_only_if_all_the_growth_came_and_both_limits_held(before, after, verdict):
    sizes = {"from_mib": 3072, "to_mib": 4096, "granted_before_mib": before, "granted_after_mib": after}
    assert grew(Resize(mode="time-slicing", **sizes)).verdict == verdict
