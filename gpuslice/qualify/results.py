"""A qualification's report, as `gpuslice qualify -o json` writes it and `gpuslice plan` reads it."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel

from gpuslice.core.request.types import ComputeMode
from gpuslice.core.state.inventory import first_problem
from gpuslice.files.text import decode
from gpuslice.terminal.errors import Failure

WHOLE_GPU: Literal["whole-gpu"] = "whole-gpu"
Mode = ComputeMode | Literal["whole-gpu"]
Positive = Annotated[float, Field(gt=0)]

_LARGEST_FILE = 16 * 2**20


class Experiment(StrEnum):
    EXHAUSTION = "exhaustion"
    CONTENTION = "contention"
    LATENCY = "latency"
    HARDWARE = "hardware"  # only as far as it is declared, since it takes a second GPU or logs an Xid


USUAL_EXPERIMENTS = Experiment.EXHAUSTION, Experiment.CONTENTION, Experiment.LATENCY


class Verdict(StrEnum):
    PASS = "pass"
    FAIL = "fail"
    NOT_MEASURED = "not measured"


def _alias(name: str) -> str:
    return to_camel(name).replace("Mib", "MiB")


class _Model(BaseModel):
    # Unknown fields are ignored, so that an older command can read a newer report.
    model_config = ConfigDict(alias_generator=_alias, populate_by_name=True, allow_inf_nan=False)


class Problem(_Model):
    """Why there is no result: something broke, which fails, or could not be tried, which is not measured."""

    verdict: Verdict = Verdict.NOT_MEASURED
    reason: str


class Subject(_Model):
    """What was qualified."""

    node: str
    pool: str | None = None
    gpu: str  # its UUID
    model: str
    usable_mib: int
    driver: str = ""
    cuda: str = ""  # the newest that the driver supports
    runtime: str = ""  # of containers; "local" with --local
    backend: str | None = None  # dmem or misc
    sharing_mode: str = ""
    image: str | None = None
    stand_in: bool = False


class Settings(_Model):
    experiments: tuple[Experiment, ...] = USUAL_EXPERIMENTS
    modes: tuple[ComputeMode, ...] = tuple(ComputeMode)
    limit_mib: int = 4096  # of the slice that is exhausted
    repeats: int = 3
    seconds: float = 30
    warm_up_seconds: float = 5
    rate: float = 100  # requests a second, for each copy of the service
    tenants: int = 2  # how many copies of one workload share the GPU
    own_service: str | None = None
    own_load: str | None = None


class Attempt(_Model):
    """Allocating in steps until refused, or well past the limit, and then freeing everything."""

    granted_mib: int
    refused: bool
    kept_mib: int  # still in use afterwards
    neighbour_carried_on: bool | None = None  # None on a whole GPU, which has no neighbour
    neighbour_pause_seconds: float | None = None  # the longest that it went without finishing anything


class Exhaustion(_Model):
    mode: Mode
    path: str  # the way of allocating
    processes: int = 1  # each has a CUDA context, which comes out of the limit
    attempts: tuple[Attempt, ...] = ()
    problem: Problem | None = None


class Resize(_Model):
    """One process allocates until it is refused, both before and after its slice grows."""

    mode: ComputeMode
    from_mib: int
    to_mib: int
    granted_before_mib: int = 0
    granted_after_mib: int = 0
    seconds: float | None = None  # from asking for the size until the process was seen to have the memory
    problem: Problem | None = None


class Burst(_Model):
    """A container bursts past its request, and then the owner of that memory asks for it.

    Stored reports call the bursting container the borrower.
    """

    mode: ComputeMode
    borrower_request_mib: int = 0
    borrower_granted_mib: int = 0
    owner_asked_mib: int = 0
    owner_granted_mib: int = 0
    borrower_ended_by: str | None = None
    problem: Problem | None = None


class Ceiling(_Model):
    """A load under a compute ceiling, against the same load with none."""

    percent: int
    sms: int = 0  # that CUDA shows it
    all_sms: int = 0
    share_of_work: float | None = None
    problem: Problem | None = None


class Drain(_Model):
    """Two busy MPS clients are stopped, one after the other, and then a third starts."""

    neighbour_carried_on: bool = False
    next_started: bool = False
    problem: Problem | None = None


class Figures(_Model):
    per_second: float  # of the slowest copy
    start_seconds: float  # from asking for the copies until the last was at work
    warm_up_worst_ms: float | None = None
    # Each is None if there were too few requests to tell.
    p50_ms: float | None = None
    p95_ms: float | None = None
    p99_ms: float | None = None
    curve: tuple[tuple[float, float], ...] = ()  # percentile and milliseconds, for plots
    # Against the same workload alone on a whole GPU.
    slowdown: Positive | None = None
    p99_ratio: Positive | None = None


class Link(_Model):
    """Copies in one direction between two GPUs that are reported as linked."""

    gb_per_second: float | None = None
    problem: Problem | None = None


class Fault(_Model):
    """A workload writes to a bad address, beside a neighbour. Then another workload starts."""

    mode: ComputeMode
    xids: tuple[int, ...] | None = None  # None on a cluster, where only the enforcer hears them
    closed_by: str | None = None
    neighbour_carried_on: bool = False
    problem: Problem | None = None


class Timing(_Model):
    """One side of a timed run."""

    experiment: Experiment
    mode: Mode
    workload: str
    beside: str | None = None  # the other side; its own name if the others are copies of it
    arrivals: str | None = None  # steady or bursty; None for a load, which never waits
    completed: int = 0
    errors: int = 0
    figures: Figures | None = None
    problem: Problem | None = None


class Check(_Model):
    """One threshold of one service class, in one compute mode."""

    service_class: str = Field(alias="class")
    mode: ComputeMode
    experiment: Experiment
    name: str
    threshold: str
    found: str
    verdict: Verdict


class Report(_Model):
    version: Literal[1]
    kind: Literal["Qualification"] = "Qualification"
    gpuslice: str = ""  # its version
    started_at: str = ""
    verdict: Verdict = Verdict.NOT_MEASURED
    subject: Subject
    settings: Settings = Settings()
    thresholds: dict[str, Any] = {}  # as declared
    checks: tuple[Check, ...] = ()
    exhaustion: tuple[Exhaustion, ...] = ()
    bursts: tuple[Burst, ...] = ()
    resizes: tuple[Resize, ...] = ()
    link: Link | None = None
    faults: tuple[Fault, ...] = ()
    timings: tuple[Timing, ...] = ()
    ceiling: Ceiling | None = None
    drain: Drain | None = None
    notes: tuple[str, ...] = ()

    def to_json(self) -> str:
        return json.dumps(self.model_dump(mode="json", by_alias=True), indent=2)  # it escapes C1 controls


def read_report(path: Path) -> Report:
    fix = "Save one with `gpuslice qualify --json FILE`"
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_FILE + 1)
        if len(content) > _LARGEST_FILE:
            raise ValueError(f"it is larger than {_LARGEST_FILE >> 20}Mi")
        return Report.model_validate(json.loads(decode(content)))
    except OSError as error:
        raise Failure(f"cannot read {path}: {error.strerror}") from None
    except ValidationError as error:
        raise Failure(f"{path} is not a qualification of version 1: {first_problem(error)}. {fix}") from None
    except (ValueError, RecursionError) as error:
        raise Failure(f"{path} is not a qualification in JSON: {error}. {fix}") from None


def measured_slowdown(report: Report, mode: ComputeMode) -> float | None:
    """How many times longer a job took when `report.settings.tenants` copies of it shared the GPU.

    None if that was not measured, as on a stand-in.
    """
    slowdowns = [
        timing.figures.slowdown
        for timing in report.timings
        if timing.mode == mode and timing.beside == timing.workload and not timing.arrivals
        if timing.figures and timing.figures.slowdown
    ]
    return None if report.subject.stand_in else max(slowdowns, default=None)
