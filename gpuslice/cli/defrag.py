"""`gpuslice defrag` and `drain`: move pods, to make room or to clear a GPU."""

import sys
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from gpuslice.cli import options
from gpuslice.cli.cordon import GpuName, NodeName, Reason, check_reason
from gpuslice.cli.options import INSTALL_NAMESPACE, Context, Format, InstallNamespace, Kubeconfig, Output

if TYPE_CHECKING:
    from gpuslice.advice.defrag import DefragReport, Staying
    from gpuslice.advice.drain import DrainReport
    from gpuslice.fleet.moves import Outcome
    from gpuslice.kube.api import Api


class For(StrEnum):
    PODS = "pods"
    GPUS = "gpus"
    NODES = "nodes"


def defrag(
    goal: Annotated[
        For | None,
        Option(
            "--for",
            help="Let waiting pods run, or empty GPUs or nodes. Default: pods if that helps any, else gpus.",
        ),
    ] = None,
    most_moves: Annotated[
        int, Option("--max-moves", metavar="N", min=1, max=10_000, help="Move at most this many pods.")
    ] = 50,
    apply: Annotated[bool, Option("--apply", help="Carry the moves out, and wait for them.")] = False,
    output: Output = Format.TEXT,
    install_namespace: InstallNamespace = INSTALL_NAMESPACE,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Show the fewest moves that would let waiting pods run, or would empty GPUs or nodes.

    To move a pod is to evict it, with room held for its replacement. The exit status is 1 if a move fails.
    """
    import msgspec

    from gpuslice.advice.defrag import Goal, plan_defrag
    from gpuslice.cli.text import moves as text
    from gpuslice.fleet.load import load
    from gpuslice.fleet.moves import carry_out

    async def work(api: "Api") -> "tuple[DefragReport, list[Outcome]]":
        fleet = await load(api, install_namespace)
        if doubt := fleet.doubt():
            print(doubt, file=sys.stderr)
        plan = await plan_defrag(api, fleet, Goal(goal) if goal else None, most_moves)
        if output is Format.TEXT:
            print(text.describe_plan(plan.report, will_apply=apply), flush=True)
        purpose = (plan.report.goal or Goal.GPUS).purpose
        return plan.report, await carry_out(api, install_namespace, plan.steps * apply, purpose, _tell)

    report, outcomes = options.with_cluster(kubeconfig, context, work)
    if output is Format.JSON:
        options.print_json(msgspec.to_builtins(report) | {"outcomes": outcomes if apply else None})
    elif outcomes:
        print(text.summarise(outcomes))
    raise typer.Exit(not all(each.done for each in outcomes))


def drain(
    node: NodeName,
    gpu: GpuName,
    reason: Reason = "",
    dry_run: Annotated[bool, Option("--dry-run", help="Show the moves, and change nothing.")] = False,
    timeout: Annotated[
        int, Option(metavar="SECONDS", min=0, max=10**9, help="How long to wait for disruption budgets.")
    ] = 300,
    output: Output = Format.TEXT,
    install_namespace: InstallNamespace = INSTALL_NAMESPACE,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Cordon one GPU, and move its slices to other GPUs.

    The exit status is 1 if a pod stays. The report says why.
    """
    from gpuslice.advice import drain as draining
    from gpuslice.cli.text import moves as text

    async def work(api: "Api") -> "DrainReport":
        if dry_run:
            return await draining.preview(api, install_namespace, node, gpu)
        return await draining.drain(
            api, install_namespace, node, gpu, reason=reason, seconds=timeout, on_news=_tell
        )

    check_reason(reason)
    report = options.with_cluster(kubeconfig, context, work)
    options.print_report(report, output, text.describe_drain)
    raise typer.Exit(not (dry_run or (report.drained and not text.unplaced(report.outcomes))))


def _tell(news: "Outcome | Staying") -> None:
    from gpuslice.cli.text.moves import describe_news

    for line in describe_news(news):
        print(line, file=sys.stderr)
