"""Measures the figures in docs/performance.md, and prints them as the rows of a Markdown table."""

import os
import platform
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated

import typer

from benchmarks import (
    agreement,
    awkward,
    borrowing,
    churn,
    commands,
    console,
    defrag,
    enforcer,
    failover,
    fairness,
    filter_cpu,
    fleets,
    follow_use,
    groups,
    hopeless,
    packing,
    priority,
    resize,
    scale,
    scrape,
    throughput,
)
from benchmarks.figure import Figure

_WITH_TRACES: dict[str, Callable[[Path], Iterable[Figure]]] = {
    "packing": packing.measure,
    "fleets": fleets.measure,
    "agreement": agreement.measure,
    "follow-use": follow_use.measure,
    "holds": fairness.measure_holds,
}
_WITHOUT: dict[str, Callable[[], Iterable[Figure]]] = {
    "throughput": throughput.measure,
    "scale": scale.measure,
    "filter": filter_cpu.measure,
    "churn": churn.measure,
    "hopeless": hopeless.measure,
    "awkward": awkward.measure,
    "scrape": scrape.measure,
    "enforcer": enforcer.measure,
    "borrowing": borrowing.measure,
    "priority": priority.measure,
    "groups": groups.measure,
    "shares": fairness.measure_shares,
    "resize": resize.measure,
    "defrag": defrag.measure,
    "failover": failover.measure,
    "commands": commands.measure,
    "console": console.measure,
}
_ALL = [*_WITH_TRACES, *_WITHOUT]

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


@app.command()
def main(
    names: Annotated[list[str] | None, typer.Argument(help=f"Default: {' '.join(_ALL)}.")] = None,
    traces: Annotated[Path | None, typer.Option(help="The folder with the traces.")] = None,
) -> None:
    """Run the benchmarks. The exit status is 1 if any target is missed."""
    names = names or _ALL
    if unknown := set(names) - set(_ALL):
        raise typer.BadParameter(f"there is no benchmark {unknown.pop()}. Choose from {', '.join(_ALL)}")
    if set(names) & set(_WITH_TRACES) and not (traces and (traces / packing.NODE_LIST).exists()):
        raise typer.BadParameter(
            f"give the folder that holds {packing.NODE_LIST}, as in `make bench TRACES=folder`. "
            "docs/performance.md says where to get it"
        )
    if "follow-use" in names and not (traces and (traces / follow_use.ARCHIVE).exists()):
        raise typer.BadParameter(
            f"the folder lacks {follow_use.ARCHIVE}. docs/performance.md says where to get it"
        )
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}\n")
    print("| Measure | Result | Baseline | Target | |\n|---|---|---|---|---|", flush=True)
    missed = False
    for name in names:
        for figure in _WITH_TRACES[name](traces) if traces and name in _WITH_TRACES else _WITHOUT[name]():
            print(figure, flush=True)
            missed |= figure.met is False
    raise typer.Exit(missed)


if __name__ == "__main__":
    app()
