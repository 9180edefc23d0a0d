"""`gpuslice simulate`: its options, and its report in the terminal."""

import importlib.resources
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from gpuslice.cli import options
from gpuslice.cli.options import Context, Format, Kubeconfig, Output
from gpuslice.terminal.layout import table
from gpuslice.terminal.words import counted

if TYPE_CHECKING:
    from gpuslice.core.request.types import Portion
    from gpuslice.simulate.compare import Comparison


class ChooserName(StrEnum):
    GPUSLICE = "gpuslice"
    FGD = "fgd"
    BEST_FIT = "best-fit"
    NO_SHARING = "no-sharing"


def simulate(
    nodes: Annotated[Path | None, Option(metavar="CSV", help="The node list.")] = None,
    pods: Annotated[Path | None, Option(metavar="CSV", help="The pod list.")] = None,
    cluster: Annotated[bool, Option("--cluster", help="Take both lists from the live cluster.")] = False,
    example: Annotated[bool, Option("--example", help="Take the example lists.")] = False,
    portion: Annotated[
        str | None,
        Option(metavar="SHARE", help="Suppose that pods with one whole GPU need only this, as 0.5."),
    ] = None,
    load: Annotated[
        int | None,
        Option(min=1, max=1000, metavar="PERCENT", help="Draw pods at random until they ask for this much."),
    ] = None,
    seeds: Annotated[
        int | None, Option(min=1, max=100, help="With --load, how many draws to average. Default: 3.")
    ] = None,
    departures: Annotated[
        bool, Option("--departures", help="Let pods come and go at their creation_time and deletion_time.")
    ] = False,
    queue: Annotated[
        bool, Option("--queue", help="Let pods wait for room, and report the waits by size and by team.")
    ] = False,
    policy: Annotated[
        Path | None,
        Option(metavar="FILE", help="With --queue, a SharingPolicy to try, or Helm values with one."),
    ] = None,
    chooser: Annotated[
        list[ChooserName] | None, Option(help="Replay only this one. May be repeated.")
    ] = None,
    plot: Annotated[Path | None, Option(metavar="SVG", dir_okay=False, help="Write a plot here.")] = None,
    output: Output = Format.TEXT,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Replay pods, to see what sharing would save or who would wait."""
    from gpuslice.core.request.values import BadAnnotation, read_portion
    from gpuslice.simulate.compare import compare
    from gpuslice.simulate.lists import read_workload
    from gpuslice.simulate.plot import draw
    from gpuslice.simulate.snapshot import take_snapshot

    if [bool(nodes or pods), cluster, example].count(True) != 1 or bool(nodes) != bool(pods):
        raise typer.BadParameter("give --nodes with --pods, or --cluster, or --example")
    if queue and (load or cluster or chooser or plot):
        raise typer.BadParameter(
            "--queue follows the times in a pod list, once. Remove --load, --cluster, --chooser and --plot"
        )
    if policy and not queue:
        raise typer.BadParameter("--policy needs --queue")
    if departures and (load or cluster):
        raise typer.BadParameter("--departures follows the times in a pod list. Remove --load and --cluster")
    if seeds and not load:
        raise typer.BadParameter("--seeds needs --load: without it, pods come once, in their own order")
    if (kubeconfig or context) and not cluster:
        raise typer.BadParameter("--kubeconfig and --context need --cluster")
    if plot and (plot.suffix.lower() != ".svg" or not plot.parent.is_dir()):
        raise typer.BadParameter("--plot must name an .svg file in a folder that exists")
    try:
        shrunk = None if portion is None else read_portion("--portion", portion)
    except BadAnnotation:
        raise typer.BadParameter("--portion must be above 0 and below 1, as in 0.25") from None
    if example:
        folder = Path(str(importlib.resources.files("gpuslice.simulate") / "example"))
        nodes, pods = folder / "nodes.csv", folder / ("busy-day.csv" if queue else "pods.csv")

    if nodes and pods and queue:
        _with_a_queue(nodes, pods, policy, shrunk, output)
        return
    if nodes and pods:
        workload = read_workload(nodes, pods, departures=departures)
    else:
        workload = options.with_cluster(kubeconfig, context, take_snapshot)
    if shrunk:
        workload = workload.with_whole_gpus_as(shrunk)
    runs = [workload.at_load(load / 100, seed) for seed in range(seeds or 3)] if load else [workload]
    choosers = list(dict.fromkeys(chooser or ChooserName))
    with options.progress_bar(len(runs) * len(choosers), "Replaying") as bar:
        comparison = compare(workload, runs, choosers, departures=departures, done=lambda: bar.update(1))

    options.print_report(comparison, output, _describe)
    if plot:
        try:
            plot.write_text(draw(comparison), encoding="utf-8")
        except OSError as error:
            options.fail(f"cannot write {plot}: {error.strerror}")


def _with_a_queue(
    nodes: Path, pods: Path, policy_file: Path | None, shrunk: "Portion | None", output: Format
) -> None:
    from gpuslice.cli.policy import read_policy
    from gpuslice.cli.text.waits import describe
    from gpuslice.core.policy.spec import Policy
    from gpuslice.simulate.queue_lists import read_queued_workload
    from gpuslice.simulate.queueing import replay_with_queue
    from gpuslice.simulate.waits import sum_up

    policy = read_policy(policy_file) if policy_file else Policy()
    workload = read_queued_workload(nodes, pods, policy)
    if shrunk:
        workload = workload.with_whole_gpus_as(shrunk)
    with options.progress_bar(len(workload.jobs), "Replaying") as bar:
        history = replay_with_queue(workload, policy, started=lambda: bar.update(1))
    options.print_report(sum_up(workload, policy, history), output, describe)


def _describe(comparison: "Comparison") -> str:
    pods = counted(round(comparison.gpu_pods), "GPU pod")
    if comparison.departures:
        story = (
            f"Over {comparison.end:,.2f} hours, {pods} came.\nALLOCATED is a mean, and GPUS IN USE a peak."
        )
    else:
        story = f"The demand of {pods} is {comparison.end:.0f}% of that."
        story += f" Figures are means of {comparison.runs} draws." * (comparison.runs > 1)
    lines = [
        f"The fleet has {counted(comparison.gpus, 'GPU')} on {counted(comparison.nodes, 'node')}. {story}",
        "",
    ]
    rows: list[tuple[str, ...]] = [("CHOOSER", "ALLOCATED", "PODS PLACED", "PODS LEFT OUT", "GPUS IN USE")]
    for outcome in comparison.outcomes:
        counts = outcome.gpu_pods_placed, comparison.gpu_pods - outcome.gpu_pods_placed, outcome.gpus_in_use
        rows.append((outcome.chooser, f"{outcome.allocated_percent:.1f}%", *(f"{n:,.0f}" for n in counts)))
    lines += table(rows, right=range(1, 5))
    for ours in (outcome for outcome in comparison.outcomes if outcome.chooser == ChooserName.GPUSLICE):
        shared, unshared = round(ours.gpus_in_use), round(ours.gpus_without_sharing)
        if unshared > shared:
            verdict = f"They would take {unshared:,} without sharing, so it saves {unshared - shared:,}."
        else:
            verdict = "Sharing saves none. If pods with a whole GPU could do with less, try --portion 0.5."
        if shared:
            lines += ["", f"The pods that gpuslice placed take {counted(shared, 'GPU')}. {verdict}"]
    if comparison.approximate:
        lines += [
            "",
            "Percentages are approximate, and can pass 100: sizes in MiB count by the fleet's mean GPU.",
        ]
    if comparison.misfits:
        lines += ["", "Some of the listed pods fit no node, even an empty one:"]
        lines += [
            f"  {counted(count, 'pod')}: {cause}" for cause, count in list(comparison.misfits.items())[:10]
        ]
    return "\n".join(lines)
