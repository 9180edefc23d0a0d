"""`gpuslice cordon` and `uncordon`: keep new slices off one GPU."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from gpuslice.cli import options
from gpuslice.cli.options import Context, Format, Kubeconfig, Output
from gpuslice.terminal.words import printable

NodeName = Annotated[str, Argument(metavar="NODE", autocompletion=options.complete_nodes, show_default=False)]
GpuName = Annotated[str, Argument(metavar="GPU", help="Its index or UUID.", show_default=False)]
Reason = Annotated[str, Option(metavar="TEXT", help="Why, for the next admin.")]


def cordon(
    node: NodeName,
    gpu: GpuName,
    reason: Reason = "",
    output: Output = Format.TEXT,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Keep new slices off one GPU. The slices that it has keep running."""
    check_reason(reason)
    _mark(node, gpu, reason, output, kubeconfig, context)


def check_reason(reason: str) -> None:
    from gpuslice.fleet.cordon import LONGEST_REASON

    if len(reason) > LONGEST_REASON:
        options.fail(f"--reason may have at most {LONGEST_REASON} characters. Shorten it")


def uncordon(
    node: NodeName,
    gpu: GpuName,
    output: Output = Format.TEXT,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Let a cordoned GPU take slices again."""
    _mark(node, gpu, None, output, kubeconfig, context)


def _mark(
    node: str, gpu: str, reason: str | None, output: Format, kubeconfig: Path | None, context: str | None
) -> None:
    from gpuslice.fleet.cordon import set_cordon

    uuid, name, changed = options.with_cluster(
        kubeconfig, context, lambda api: set_cordon(api, node, gpu, reason)
    )
    report = {"node": node, "gpu": uuid, "cordoned": reason is not None, "changed": changed}
    state = "already " * (not changed) + ("uncordoned" if reason is None else "cordoned")
    options.print_report(report, output, lambda _: printable(f"{name} of {node} {state}"))
