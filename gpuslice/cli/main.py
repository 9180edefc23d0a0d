"""The `gpuslice` command. Each subcommand imports what it needs, which keeps `--help` quick."""

import importlib.util
import io
import sys
from typing import Annotated, Any

import typer
from typer import Option
from typer.core import TyperGroup

from gpuslice.cli.cordon import cordon, uncordon
from gpuslice.cli.defrag import defrag, drain
from gpuslice.cli.doctor import doctor
from gpuslice.cli.fit import fit
from gpuslice.cli.kubectl_flags import as_click_takes_them
from gpuslice.cli.lint import lint
from gpuslice.cli.migrate import migrate
from gpuslice.cli.options import fail
from gpuslice.cli.plan import plan
from gpuslice.cli.policy import policy
from gpuslice.cli.qualify import qualify
from gpuslice.cli.report import report
from gpuslice.cli.resize import resize
from gpuslice.cli.simulate import simulate
from gpuslice.cli.status import status
from gpuslice.cli.top import top
from gpuslice.cli.ui import console, ui
from gpuslice.cli.why import why
from gpuslice.terminal.errors import Failure


class _Commands(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, as_click_takes_them(args))

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Failure as error:
            fail(error)


app = typer.Typer(cls=_Commands, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"gpuslice {version('gpuslice')}")
        raise typer.Exit


@app.callback()
def main(
    _version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Share NVIDIA GPUs between Kubernetes pods, with memory limits that the driver enforces."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale may lack the letters of a user's names
        sys.stdout.reconfigure(errors="backslashreplace")


@app.command()
def demo(
    keep: Annotated[
        bool, Option("--keep", help="Leave the cluster up until Ctrl-C, and print its kubeconfig.")
    ] = False,
) -> None:
    """Show gpuslice at work on a throwaway cluster. No GPU is needed."""
    if not importlib.util.find_spec("gpuslice.lab"):
        fail(
            "the demo is left out of gpuslice's image. Run it on your own machine: "
            "in a checkout, `make demo`, or `pip install .` and then `gpuslice demo`."
        )
    from gpuslice.cli.demo import run_demo

    raise typer.Exit(run_demo(keep=keep))


for command in (
    doctor,
    why,
    fit,
    resize,
    lint,
    plan,
    report,
    qualify,
    simulate,
    cordon,
    uncordon,
    drain,
    defrag,
    status,
    top,
    ui,
    console,
    migrate,
):
    app.command()(command)
app.add_typer(policy, name="policy")
