"""Runs the experiments in order, and puts the report together."""

import asyncio
import contextlib
import itertools
from datetime import UTC, datetime
from importlib.metadata import version

from gpuslice.core.request.quantity import format_mib
from gpuslice.core.request.types import ComputeMode
from gpuslice.qualify import exhaustion, faults, links, neighbours, resizing, timing
from gpuslice.qualify.events import Ready
from gpuslice.qualify.judge import judge
from gpuslice.qualify.results import WHOLE_GPU, Experiment, Mode, Report, Settings, Subject
from gpuslice.qualify.sizes import CONTEXT_MIB
from gpuslice.qualify.stage import Own, Part, Runs, Stage, Stopped
from gpuslice.qualify.thresholds import Thresholds
from gpuslice.terminal.errors import Failure
from gpuslice.terminal.interrupts import say

_STAND_IN_MODEL = "Stand-in"
_SECONDS_BEFORE_EXPLAINING = 10


async def qualify(stage: Stage, settings: Settings, own: dict[str, Own], thresholds: Thresholds) -> Report:
    """Nothing is left running afterwards, even if this is cancelled."""
    try:
        report = await _measure(stage, settings, own)
        if Experiment.HARDWARE in settings.experiments:
            await _try_hardware(stage, report, thresholds)
        return judge(report, thresholds)
    finally:
        await stage.clear()


async def _measure(stage: Stage, settings: Settings, own: dict[str, Own]) -> Report:
    started_at = datetime.now(UTC).isoformat(timespec="seconds")
    say("Waiting for a whole GPU")
    subject = await _subject(stage)
    exhausts = Experiment.EXHAUSTION in settings.experiments
    if exhausts and (needed := exhaustion.room_needed_mib(settings.limit_mib)) > subject.usable_mib:
        raise Failure(
            f"going past a limit of {format_mib(settings.limit_mib)} takes a GPU of {format_mib(needed)}, "
            f"and this one has {format_mib(subject.usable_mib)}. Lower --limit"
        )

    trials = timing.trials(settings)
    if trials and settings.tenants > (most := subject.usable_mib // CONTEXT_MIB):
        raise Failure(
            f"each copy needs {format_mib(CONTEXT_MIB)} for its CUDA context and its work, "
            f"so this GPU has room for {most}. Lower --tenants"
        )
    exhausted: tuple[Mode, ...] = (WHOLE_GPU, *settings.modes) if exhausts else ()
    limited = settings.modes if exhausts else ()
    shares_sms = Experiment.CONTENTION in settings.experiments and ComputeMode.SM_SHARING in settings.modes
    total = len(exhausted) + 2 * len(limited) + len(trials) + neighbours.RUNS * shares_sms
    numbers = itertools.count(1)
    minutes = len(trials) * (settings.warm_up_seconds + settings.seconds) / 60
    say(
        f"Qualifying {subject.model} ({subject.gpu}) on {subject.node}"
        + f". The timed runs take {minutes:.0f} minutes" * (minutes >= 1.5)
    )
    runs = Runs(stage, subject, settings, lambda title: say(f"[{next(numbers)}/{total}] {title}"))
    timer = timing.Timer(runs, own)
    outcomes = [each for mode in exhausted for each in await exhaustion.exhaust(runs, mode)]
    bursts = [await exhaustion.burst(runs, mode) for mode in limited]
    resizes = [await resizing.grow(runs, mode) for mode in limited]
    timings = [each for trial in trials for each in await timer.time(trial)]
    ceiling = await neighbours.ceiling(runs) if shares_sms else None
    drain = await neighbours.drain(runs) if shares_sms else None  # last, since a failure can hang MPS
    return Report(
        version=1,
        gpuslice=version("gpuslice"),
        started_at=started_at,
        subject=subject,
        settings=settings,
        exhaustion=tuple(outcomes),
        bursts=tuple(bursts),
        resizes=tuple(resizes),
        timings=tuple(timings),
        ceiling=ceiling,
        drain=drain,
        notes=tuple(stage.notes),
    )


async def _try_hardware(stage: Stage, report: Report, thresholds: Thresholds) -> None:
    """Only what is declared, and last, since a fault can hang MPS."""
    runs = Runs(stage, report.subject, report.settings, say)
    declared = [
        (mode, needs.hardware)
        for mode in report.settings.modes
        for needs in thresholds.classes.values()
        if needs.hardware and mode in needs.compute_modes
    ]
    if any(needs.min_link_gb_per_second is not None for _, needs in declared):
        report.link = await links.measure(runs)
    modes = dict.fromkeys(mode for mode, needs in declared if needs.fault)
    report.faults = tuple([await faults.provoke(runs, mode) for mode in modes])


async def _subject(stage: Stage) -> Subject:
    try:
        probe = await stage.start(Part("first workload", ("hold", "256")))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SECONDS_BEFORE_EXPLAINING):
                await probe.first(Ready)
        if probe.waiting:
            say(f"Still waiting: {probe.waiting}")
        ready = await probe.first(Ready)
    except Stopped as stop:
        raise Failure(stop.problem.reason) from None
    subject = await stage.settle()
    await stage.clear()
    stand_in = any(model.startswith(_STAND_IN_MODEL) for model in (ready.model, subject.model))
    return subject.model_copy(update={"cuda": ready.cuda, "stand_in": stand_in})
