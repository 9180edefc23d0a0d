"""`gpuslice resize`: its options, and its outcome in words."""

import re
import sys
from typing import Annotated

import typer
from typer import Argument, Option

from gpuslice.cli import options
from gpuslice.cli.options import Context, Format, Kubeconfig, Namespace, Output
from gpuslice.terminal.errors import Failure
from gpuslice.terminal.words import printable

_STILL_WAITING = 3  # an exit status. Click has 2 for a mistake in the options


def _pod_name(text: str) -> str:
    name = re.sub(r"^(po|pods?)/", "", text)
    if not re.fullmatch(r"[a-z0-9][-a-z0-9.]{0,252}", name):
        raise typer.BadParameter(
            f"{text!r} is not a pod's name. Give NAME or pod/NAME, and the namespace with -n"
        )
    return name


def _mib(text: str) -> int:
    from gpuslice.fleet.resize import read_mib

    try:
        return read_mib(text)
    except Failure as error:
        raise typer.BadParameter(printable(str(error)), param_hint="'SIZE'") from None


def resize(
    pod: Annotated[
        str,
        Argument(
            metavar="POD", parser=_pod_name, autocompletion=options.complete_pods, help="The pod's name."
        ),
    ],
    size: Annotated[str, Argument(metavar="SIZE", help="The new request on each GPU, such as 20Gi.")],
    container: Annotated[
        str | None, Option("--container", "-c", metavar="NAME", help="Needed if several have slices.")
    ] = None,
    timeout: Annotated[
        int,
        Option(
            metavar="SECONDS",
            min=0,
            max=10**9,
            help="How long to wait. The resize stays requested after that.",
        ),
    ] = 60,
    namespace: Namespace = None,
    output: Output = Format.TEXT,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Change the GPU memory of a running pod, with no restart, and wait for the outcome.

    The exit status is 0 once the size is in force, 1 if it is infeasible, and 3 if it still waits.
    """
    from gpuslice.core.request.resize import Progress, Stage
    from gpuslice.fleet import resize as resizing

    mib = _mib(size)
    told: Progress | None = None

    def tell(progress: Progress) -> None:
        nonlocal told
        told = progress
        print(printable(progress.sentence()), file=sys.stderr)

    chosen = options.chosen_namespace(namespace, kubeconfig, context)
    outcome = options.with_cluster(
        kubeconfig,
        context,
        lambda api: resizing.resize(api, chosen, pod, container, mib, seconds=timeout, on_news=tell),
    )
    options.print_report(outcome, output, lambda outcome: printable(outcome.sentence(told)))
    raise typer.Exit({resizing.APPLIED: 0, Stage.INFEASIBLE: 1}.get(outcome.state, _STILL_WAITING))
