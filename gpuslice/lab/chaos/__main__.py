"""`make chaos`. docs/chaos.md is its manual."""

import logging
import os
import platform
import sys
import tempfile
from collections import Counter
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from gpuslice.lab.chaos.containers import REPAIR_SECONDS
from gpuslice.lab.chaos.faults import KINDS
from gpuslice.lab.chaos.run import Figures, Settings, run
from gpuslice.lab.errors import InvariantError, LabError
from gpuslice.lab.node import missing_prerequisite

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)

# A promise about one of these is judged only when it happens. The keys are those of the history's counts.
_OCCASIONS = {
    "resized": "Resizes granted",
    "groups": "Groups started",
    "held": "Pods that started after GPUs were held for them",
    "above a guarantee": "Evictions for another team, judged against a guarantee",
    "near a guarantee": "Evictions that left a team less than one such pod above its guarantee",
    "moved": "Moves judged",
    "under a budget": "Evictions judged against a disruption budget",
}


class Backend(StrEnum):
    MISC = "misc"
    DMEM = "dmem"


@app.command()
def main(
    seed: Annotated[int, Option(help="Decides the pods and the faults.")] = 1,
    pods: Annotated[int, Option(min=1, help="At least this many arrive.")] = 10_000,
    faults: Annotated[int, Option(min=0, help=f"With {len(KINDS)} or more, every kind strikes.")] = 200,
    real_node: Annotated[
        bool, Option(help="Without it, the run needs no root and has no faults of a node.")
    ] = True,
    backend: Annotated[Backend, Option(help="How the stand-in driver keeps limits.")] = Backend.MISC,
    slack: Annotated[
        float,
        Option(min=0, metavar="SECONDS", help=f"How far past {REPAIR_SECONDS} s a limit may be repaired."),
    ] = 2,
    logs: Annotated[
        Path | None, Option(file_okay=False, help="Where to keep the logs. Default: a new temporary folder.")
    ] = None,
) -> None:
    """Break a lab cluster while pods come and go. The exit status is 1 if any promise is broken."""
    if real_node and (reason := missing_prerequisite()):
        sys.exit(f"error: {reason}. Or pass --no-real-node")
    os.environ.setdefault("GOGC", "400")  # Kubernetes' programs then trade memory for CPU time
    logs = logs or Path(tempfile.mkdtemp(prefix="chaos-"))
    try:
        _log_to(logs)
    except OSError as error:
        sys.exit(f"error: cannot write to {logs}: {error.strerror}. Choose another folder with --logs")
    settings = Settings(seed, pods, faults, backend.value if real_node else None, slack, logs)
    try:
        print(report(settings, run(settings)))
    except (InvariantError, LabError) as error:
        sys.exit(f"error: {error}\nThe seed was {seed}, and the logs are in {logs}")
    print(f"\nThe logs are in {logs}")


def _log_to(folder: Path) -> None:
    """The faults go to the terminal. The file has every change to a pod among them."""
    folder.mkdir(parents=True, exist_ok=True)
    terminal = logging.StreamHandler()
    terminal.setLevel(logging.INFO)
    handlers: list[logging.Handler] = [terminal, logging.FileHandler(folder / "history.log", "w")]
    logging.basicConfig(format="%(asctime)s %(message)s", handlers=handlers)
    logging.getLogger("gpuslice").setLevel(logging.DEBUG)


def report(settings: Settings, figures: Figures) -> str:
    counts, machine = figures.counts, f"{os.cpu_count()} {platform.machine()} cores"
    kinds = ", ".join(
        f"{kind.name} {figures.faults[kind.name]}" for kind in KINDS if figures.faults[kind.name]
    )
    rows = {
        "Run": f"seed {settings.seed}, {figures.seconds:.0f} s on {machine}",
        "Pods, with holders": ", ".join(f"{counts[word]:,} {word}" for word in ("made", "bound", "evicted")),
        "Faults": f"{figures.faults.total()}: {kinds}",
        **{measure: f"{counts[key]:,}" for key, measure in _OCCASIONS.items()},
        "Changes to pods judged": f"{counts['changes']:,}",
        "After each round's last fault, all that fits ran in": ", ".join(
            f"{seconds:.0f} s" for seconds in figures.settling_seconds
        ),
    }
    if real := figures.containers:
        rows[f"Containers judged, on the stand-in driver ({settings.backend})"] = f"{len(real.seen):,}"
        rows["Of those, lost their limit to a fault"] = (
            f"{len(real.exposed)}, for at most {real.longest_seconds:.1f} s with the enforcer running"
        )
    lines = [f"| {measure} | {result} |" for measure, result in rows.items()]
    return "\n".join(["", "| Measure | Result |", "|---|---|", *lines, "", _verdict(counts)])


def _verdict(counts: Counter[str]) -> str:
    if missed := [f"  {measure}" for key, measure in _OCCASIONS.items() if not counts[key]]:
        warning = "WARNING: no promise was broken, but some were NEVER JUDGED. This run had none of these:"
        return "\n".join([warning, *missed, "Run again with more --pods."])
    return "No promise was broken."


if __name__ == "__main__":
    app(prog_name="python -m gpuslice.lab.chaos")
