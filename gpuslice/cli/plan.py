"""`gpuslice plan`: its options. The arithmetic is in `gpuslice.simulate.plan`."""

from fractions import Fraction
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from gpuslice.cli.options import Format, Output, fail, print_report
from gpuslice.core.request.quantity import BYTES_PER_MIB, format_mib, parse_number, to_mib
from gpuslice.core.request.types import ComputeMode
from gpuslice.qualify.sizes import LARGEST_GPU_MIB, LARGEST_NUMBER


def _number(text: str) -> Fraction:
    number = parse_number(text)
    if number is None or not Fraction(1, LARGEST_NUMBER) <= number <= LARGEST_NUMBER:
        raise typer.BadParameter(
            f"{text!r} must be a number above 0 and up to a million, as 1.5, with no unit"
        )
    return number


def _bytes(text: str) -> int:
    from gpuslice.core.request.values import BadAnnotation, read_size_with_unit

    try:
        size = read_size_with_unit("", text)
    except BadAnnotation as error:
        raise typer.BadParameter(str(error).removeprefix(": ")) from None
    if size > LARGEST_GPU_MIB * BYTES_PER_MIB:
        raise typer.BadParameter(f"{text!r} is more than any GPU has. Write a size such as 80Gi")
    return size


def plan(
    gpus: Annotated[int, Option(min=1, max=100_000, metavar="N", help="How many GPUs there are.")],
    jobs: Annotated[int, Option(min=1, max=10**9, metavar="N", help="How many jobs there are.")],
    job_memory: Annotated[int, Option(parser=_bytes, metavar="SIZE", help="The slice of each, as 22Gi.")],
    job_hours: Annotated[
        Fraction, Option(parser=_number, metavar="HOURS", help="How long one takes, alone on a GPU.")
    ],
    gpu_memory: Annotated[
        int | None,
        Option(parser=_bytes, metavar="SIZE", help="A GPU's usable memory. Default: the qualification's."),
    ] = None,
    hourly_rate: Annotated[
        Fraction | None, Option(parser=_number, metavar="PRICE", help="What an hour of one GPU costs.")
    ] = None,
    slowdown: Annotated[
        Fraction | None,
        Option(parser=_number, metavar="TIMES", help="How many times longer a job takes beside others."),
    ] = None,
    qualification: Annotated[
        Path | None, Option(metavar="JSON", help="Take the slowdown from a report of `gpuslice qualify`.")
    ] = None,
    compute_mode: Annotated[
        ComputeMode | None, Option(help="Whose slowdown to take. Default: time-slicing.")
    ] = None,
    jobs_per_gpu: Annotated[
        int | None,
        Option(min=1, max=48, metavar="N", help="At most. Default: as many as were qualified, or as fit."),
    ] = None,
    output: Output = Format.TEXT,
) -> None:
    """Compare a batch of jobs' time and cost on shared GPUs and on one GPU each."""
    from gpuslice.cli.text.plan import describe
    from gpuslice.qualify.slowdown import read_slowdown
    from gpuslice.simulate.plan import Batch, compare

    if compute_mode and not qualification:
        raise typer.BadParameter("--compute-mode picks a slowdown from --qualification. Remove it")
    gpu_mib, source = gpu_memory and gpu_memory // BYTES_PER_MIB, "given"
    if qualification and not slowdown:
        slowdown, tenants, qualified_mib, source = read_slowdown(
            qualification, compute_mode or ComputeMode.TIME_SLICING
        )
        if jobs_per_gpu and jobs_per_gpu > tenants:
            fail(f"{qualification} measured only {tenants} jobs on a GPU. Qualify more, or give --slowdown")
        gpu_mib, jobs_per_gpu = gpu_mib or qualified_mib, jobs_per_gpu or tenants
    elif qualification or not slowdown:
        raise typer.BadParameter("give either --slowdown, such as 1.5, or --qualification")
    if slowdown < 1:
        raise typer.BadParameter("--slowdown must be at least 1. For jobs that take 50% longer, write 1.5")
    if not gpu_mib:
        raise typer.BadParameter("give --gpu-memory, such as 80Gi")
    if (job_mib := to_mib(job_memory)) > gpu_mib:
        sizes = f"a job of {format_mib(job_mib)} does not fit a GPU of {format_mib(gpu_mib)}"
        fail(f"{sizes}. Lower --job-memory, or plan for larger GPUs")

    batch = Batch(
        gpus=gpus, gpu_mib=gpu_mib, jobs=jobs, job_mib=job_mib, job_hours=job_hours, slowdown=slowdown
    )
    print_report(compare(batch, source, jobs_per_gpu, hourly_rate), output, describe)
