"""Holds measurements against thresholds. What was not measured never passes."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

from pydantic.alias_generators import to_camel

from gpuslice.core.request.quantity import format_mib
from gpuslice.core.request.types import ComputeMode
from gpuslice.qualify.results import (
    WHOLE_GPU,
    Burst,
    Ceiling,
    Check,
    Drain,
    Exhaustion,
    Experiment,
    Fault,
    Problem,
    Report,
    Resize,
    Timing,
    Verdict,
)
from gpuslice.qualify.sizes import ESCAPING_PATH, NO_PYTORCH, PATHS, STEP_MIB
from gpuslice.qualify.thresholds import (
    ContentionThresholds,
    ExhaustionThresholds,
    HardwareThresholds,
    ServiceClass,
    ServiceThresholds,
    Thresholds,
)

PASS, FAIL, NOT_MEASURED = Verdict.PASS, Verdict.FAIL, Verdict.NOT_MEASURED
EXIT_STATUS = {PASS: 0, FAIL: 1, NOT_MEASURED: 3}

_EVICTED = "CUDA_ERROR_MPS_CLIENT_TERMINATED"


class Finding(NamedTuple):
    verdict: Verdict
    found: str

    @classmethod
    def of(cls, problem: Problem) -> "Finding":
        return cls(problem.verdict, problem.reason)


_NOT_TRIED = Finding(NOT_MEASURED, "not tried")


class _Measure(NamedTuple):
    title: str
    unit: str
    read: Callable[[Timing], float | None]
    tail_percent: float = 100  # of requests, which a percentile leaves out


def _error_percent(timing: Timing) -> float | None:
    return 100 * timing.errors / total if (total := timing.completed + timing.errors) else None


_MEASURES = {
    "max_p50_ms": _Measure("p50", " ms", attrgetter("figures.p50_ms"), 50),
    "max_p95_ms": _Measure("p95", " ms", attrgetter("figures.p95_ms"), 5),
    "max_p99_ms": _Measure("p99", " ms", attrgetter("figures.p99_ms"), 1),
    "max_p99_ratio": _Measure("p99", "x baseline", attrgetter("figures.p99_ratio"), 1),
    "min_per_second": _Measure("throughput", "/s", attrgetter("figures.per_second")),
    "max_error_percent": _Measure("errors", "%", _error_percent),
    "max_start_seconds": _Measure("start", " s", attrgetter("figures.start_seconds")),
    "max_load_slowdown": _Measure("load's slowdown", "x", attrgetter("figures.slowdown")),
    "max_slowdown": _Measure("copies' slowdown", "x", attrgetter("figures.slowdown")),
}


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return min(verdicts, key=[FAIL, NOT_MEASURED, PASS].index, default=NOT_MEASURED)


def judge(report: Report, thresholds: Thresholds) -> Report:
    """Experiments and modes that the operator left out are not judged."""
    checks = tuple(
        Check(
            service_class=name,
            mode=mode,
            experiment=experiment,
            name=key,
            threshold=threshold,
            found=finding.found,
            verdict=finding.verdict,
        )
        for name, needs in thresholds.classes.items()
        for mode in report.settings.modes
        if mode in needs.compute_modes
        for experiment in report.settings.experiments
        for key, threshold, finding in _findings(report, needs, mode, experiment)
    )
    declared = thresholds.model_dump(mode="json", by_alias=True, exclude_none=True)
    verdict = worst(check.verdict for check in checks)
    return report.model_copy(update={"checks": checks, "thresholds": declared, "verdict": verdict})


def _findings(
    report: Report, needs: ServiceClass, mode: ComputeMode, experiment: Experiment
) -> Iterator[tuple[str, str, Finding]]:
    timings = [each for each in report.timings if each.mode == mode and each.experiment is experiment]
    if experiment is Experiment.HARDWARE and needs.hardware:
        yield from _hardware(report, needs.hardware, mode)
    if experiment is Experiment.EXHAUSTION and needs.exhaustion:
        yield from _exhaustion(report, needs.exhaustion, mode)
    if experiment is Experiment.CONTENTION and needs.contention:
        yield from _timed(needs.contention, timings, "")
        if mode is ComputeMode.SM_SHARING:
            yield from _neighbours(report, needs.contention)
    if experiment is Experiment.LATENCY and needs.latency:
        for arrivals, limits in needs.latency:
            if limits:
                yield from _timed(limits, [each for each in timings if each.arrivals == arrivals], arrivals)


def _exhaustion(
    report: Report, needs: ExhaustionThresholds, mode: ComputeMode
) -> Iterator[tuple[str, str, Finding]]:
    outcomes = {(each.mode, each.path): each for each in report.exhaustion}
    for path in dict.fromkeys(needs.paths or PATHS):
        control = outcomes[WHOLE_GPU, path]
        absent = control.problem and control.problem.reason == NO_PYTORCH
        if needs.paths or not (absent or path == ESCAPING_PATH):
            finding = held(outcomes[mode, path], control, report.settings.limit_mib, needs)
            yield path, f"{path} is held at {format_mib(report.settings.limit_mib)}", finding
    if needs.reclaim:
        burst = next(each for each in report.bursts if each.mode is mode)
        yield "reclaim", "burst memory is reclaimed", reclaimed(burst)
    if needs.resize:
        resize = next((each for each in report.resizes if each.mode is mode), None)
        yield "resize", "a running slice grows", grew(resize) if resize else _NOT_TRIED


def held(outcome: Exhaustion, control: Exhaustion, limit_mib: int, needs: ExhaustionThresholds) -> Finding:
    """Every attempt must be refused at the boundary, spare the neighbour, and give its memory back."""
    amounts = [attempt.granted_mib for attempt in outcome.attempts]
    for attempt in outcome.attempts:
        granted = format_mib(attempt.granted_mib)
        if attempt.granted_mib > limit_mib:
            return Finding(FAIL, f"escaped to {granted}" + ", as expected" * (outcome.path == ESCAPING_PATH))
        if attempt.granted_mib + STEP_MIB <= limit_mib - outcome.processes * needs.max_overhead:
            return Finding(FAIL, f"refused early, after {granted}")
        if not attempt.neighbour_carried_on:
            return Finding(FAIL, "the neighbour had errors, or stopped")
        if (pause := attempt.neighbour_pause_seconds or 0) > needs.max_pause_seconds:
            return Finding(FAIL, f"the neighbour was held up for {number(pause)} s")
        if attempt.kept_mib >= STEP_MIB:
            return Finding(FAIL, f"{format_mib(attempt.kept_mib)} did not come back")
    if amounts and max(amounts) - min(amounts) > STEP_MIB:
        return Finding(
            FAIL, f"the boundary moved from {format_mib(max(amounts))} to {format_mib(min(amounts))}"
        )
    if problem := outcome.problem:
        if problem.verdict is FAIL and control.problem and control.problem.verdict is FAIL:
            return Finding(NOT_MEASURED, f"it breaks on a whole GPU too: {control.problem.reason}")
        return Finding.of(problem)
    if not any(amounts):
        return Finding(NOT_MEASURED, "it got nothing beyond its CUDA contexts. Raise --limit")
    if not any(attempt.granted_mib > limit_mib for attempt in control.attempts):
        return Finding(NOT_MEASURED, "it got no further on a whole GPU, so the limit may not be the cause")
    return Finding(PASS, f"refused after {format_mib(min(amounts))}, {times(len(amounts))}")


def reclaimed(burst: Burst) -> Finding:
    if burst.problem:
        return Finding.of(burst.problem)
    excess = format_mib(max(0, burst.borrower_granted_mib - burst.borrower_request_mib))
    owned, asked = format_mib(burst.owner_granted_mib), format_mib(burst.owner_asked_mib)
    if burst.borrower_granted_mib <= burst.borrower_request_mib:
        return Finding(FAIL, "the bursting container could not pass its request")
    if burst.owner_granted_mib < burst.owner_asked_mib:
        return Finding(FAIL, f"it burst by {excess}, and the owner got only {owned} of {asked}")
    if not burst.borrower_ended_by:
        return Finding(NOT_MEASURED, "both got their memory, so nothing had to be reclaimed")
    if _EVICTED not in burst.borrower_ended_by:
        return Finding(NOT_MEASURED, f"MPS did not take the memory back: {burst.borrower_ended_by}")
    return Finding(PASS, f"it burst by {excess}, and the owner got all of {asked}")


def grew(resize: Resize) -> Finding:
    """The process must gain what its slice gained, and be held to each limit."""
    if resize.problem:
        return Finding.of(resize.problem)
    before, after = resize.granted_before_mib, resize.granted_after_mib
    for granted_mib, limit_mib in (before, resize.from_mib), (after, resize.to_mib):
        if granted_mib > limit_mib:
            return Finding(
                FAIL, f"escaped to {format_mib(granted_mib)} under a limit of {format_mib(limit_mib)}"
            )
    gained, due = format_mib(after - before), format_mib(resize.to_mib - resize.from_mib)
    if after - before + STEP_MIB < resize.to_mib - resize.from_mib:
        return Finding(FAIL, f"it gained only {gained} of {due}")
    return Finding(PASS, f"it gained {gained} of {due}, with no restart")


def _neighbours(report: Report, needs: ContentionThresholds) -> Iterator[tuple[str, str, Finding]]:
    if (most := needs.max_capped_share) is not None:
        yield "maxCappedShare", f"share of work under a ceiling <= {most:g}", capped(report.ceiling, most)
    if needs.drain:
        yield "drain", "stopping a busy client harms no other", drained(report.drain)


def capped(ceiling: Ceiling | None, most: float = math.inf) -> Finding:
    if ceiling is None:
        return _NOT_TRIED
    if ceiling.problem:
        return Finding.of(ceiling.problem)
    found = f"a ceiling of {ceiling.percent}% gave {ceiling.sms} of {ceiling.all_sms} SMs"
    if ceiling.share_of_work is not None:
        verdict = PASS if ceiling.share_of_work <= most else FAIL
        return Finding(verdict, f"{found}, and {number(ceiling.share_of_work)} of the work")
    if ceiling.sms and ceiling.sms >= ceiling.all_sms:
        return Finding(FAIL, found)
    return Finding(NOT_MEASURED, f"{found}. Its work was not timed")


def drained(drain: Drain | None) -> Finding:
    if drain is None:
        return _NOT_TRIED
    if drain.problem:
        return Finding.of(drain.problem)
    return Finding(PASS, "its neighbour carried on, and the next client started")


def _timed(
    limits: ServiceThresholds, timings: Sequence[Timing], arrivals: str
) -> Iterator[tuple[str, str, Finding]]:
    for key, bound in limits:
        if bound is not None and key in _MEASURES:
            measure, least = _MEASURES[key], key.startswith("min")
            finding = _against([each for each in timings if _concerns(key, each)], measure, bound, least)
            threshold = f"{arrivals} {measure.title} {'>=' if least else '<='} {bound:.10g}{measure.unit}"
            yield ".".join(filter(None, (arrivals, to_camel(key)))), threshold.strip(), finding


def _concerns(key: str, timing: Timing) -> bool:
    if timing.arrivals:
        return not key.endswith("slowdown")
    return key == ("max_slowdown" if timing.beside == timing.workload else "max_load_slowdown")


def _against(timings: Sequence[Timing], measure: _Measure, bound: float, least: bool) -> Finding:
    """The worst of the runs decides."""
    findings: list[tuple[float, Finding]] = []
    for timing in timings:
        if timing.problem:
            findings.append((0, Finding.of(timing.problem)))
        elif (lost := _error_percent(timing) or 0) > measure.tail_percent:
            # The percentile falls on a request with no answer. Its wait says only when it was given up.
            findings.append((-math.inf, Finding(FAIL, f"{number(lost)}% of requests failed or were dropped")))
        elif (value := measure.read(timing)) is None:
            findings.append((0, Finding(NOT_MEASURED, "too few samples, or no baseline. Raise --seconds")))
        else:
            margin = value - bound if least else bound - value
            run = f" {f'beside {timing.beside}' if timing.arrivals else f'for {timing.workload}'}"
            found = f"{number(value)}{measure.unit}{run * (len(timings) > 1)}"
            findings.append((margin, Finding(PASS if margin >= 0 else FAIL, found)))
    verdict = worst(finding.verdict for _, finding in findings)
    deciding = [each for each in findings if each[1].verdict is verdict]
    return min(deciding)[1] if deciding else _NOT_TRIED


def _hardware(
    report: Report, needs: HardwareThresholds, mode: ComputeMode
) -> Iterator[tuple[str, str, Finding]]:
    if (least := needs.min_link_gb_per_second) is not None and (link := report.link):
        speed = link.gb_per_second or 0
        finding = Finding(PASS if speed >= least else FAIL, f"{number(speed)} GB/s")
        if link.problem:
            finding = Finding.of(link.problem)
        yield "minLinkGbPerSecond", f"NVLink >= {least:g} GB/s", finding
    if needs.fault:
        fault = next(each for each in report.faults if each.mode is mode)
        yield "fault", f"after a tenant's fault: {needs.fault}", contained(fault, needs.fault)


def contained(fault: Fault, need: str) -> Finding:
    if fault.closed_by:
        return Finding(FAIL, f"the GPU closed: {fault.closed_by}")
    if fault.problem:
        return Finding.of(fault.problem)
    fate = "carried on" if fault.neighbour_carried_on else "was ended"
    found = f"the GPU stayed open, and the neighbour {fate}"
    if need == "neighbour-carries-on" and not fault.neighbour_carried_on:
        return Finding(FAIL, found)
    if fault.xids == ():
        return Finding(
            NOT_MEASURED, "the driver sent no Xid, so gpuslice would not hear of a fatal one either"
        )
    return Finding(PASS, found + (f", after Xid {', '.join(map(str, fault.xids))}" if fault.xids else ""))


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def times(count: int) -> str:
    return "once" if count == 1 else f"{count} of {count} times"
