"""`gpuslice report`: its options."""

import os
import re
import sys
from collections.abc import Iterator
from datetime import UTC, datetime
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from urllib.parse import urlsplit

import typer
from typer import Option

from gpuslice.cli import options
from gpuslice.cli.options import AllNamespaces, Context, Format, Kubeconfig, Namespace
from gpuslice.terminal.words import printable

if TYPE_CHECKING:
    from gpuslice.core.policy.chargeback import HourlyRates
    from gpuslice.core.policy.spec import Policy
    from gpuslice.usage.history import History

_UNIT_SECONDS = {"w": 7 * 86400, "d": 86400, "h": 3600, "m": 60, "s": 1}
_LONGEST_DAYS = 400
_BY_LABEL = "label:"

Headers = Annotated[
    list[str] | None,
    Option(metavar="'NAME: VALUE'", help="Send this to Prometheus, as X-Scope-OrgID. May be repeated."),
]


class Grouping(StrEnum):
    WORKLOAD = "workload"
    CLASS = "class"
    NAMESPACE = "namespace"
    TEAM = "team"
    POD = "pod"


class ReportFormat(StrEnum):
    TEXT = "text"
    JSON = "json"
    CSV = "csv"


def _grouping(text: str) -> str:
    if text in list(Grouping) or re.fullmatch(rf"{_BY_LABEL}[A-Za-z0-9][-A-Za-z0-9_./]{{0,316}}", text):
        return text
    raise typer.BadParameter(f"it must be {', '.join(Grouping)}, or a pod label as in label:cost-center")


def prometheus_url(text: str) -> str:
    try:
        parts = urlsplit(text)
        after_host = parts.path + parts.query + parts.fragment
        if parts.netloc and "@" in after_host:  # the user would pass for the host
            raise typer.BadParameter("write /, ? and # in a password as %2F, %3F and %23")
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and text.isprintable():
            return text
    except ValueError:
        pass
    raise typer.BadParameter("it is not a URL such as http://localhost:9090")  # the text may hold a password


def _seconds(text: str) -> int:
    if not re.fullmatch(r"([0-9]{1,9}[wdhms])+", text):
        raise typer.BadParameter(f"{text!r} is not a length of time. Write it as 7d, 36h or 1h30m")
    seconds = sum(int(count) * _UNIT_SECONDS[unit] for count, unit in re.findall(r"(\d+)(\w)", text))
    if not 0 < seconds <= _LONGEST_DAYS * 86400:
        raise typer.BadParameter(f"it must be from 1s to {_LONGEST_DAYS}d")
    return seconds


def _moment(text: str) -> float:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise typer.BadParameter(
            f"{text!r} is not a time such as 2026-12-01 or 2026-12-01T09:00+01:00"
        ) from None
    if moment.year < 2000:
        raise typer.BadParameter("it must be in this century")
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _matches(pairs: list[str], namespace: str | None) -> dict[str, str]:
    matches = {"namespace": namespace} if namespace else {}
    for pair in pairs:
        label, equals, value = pair.partition("=")
        if not (equals and re.fullmatch(r"[A-Za-z]\w*", label, re.ASCII) and value.isprintable()):
            raise typer.BadParameter(
                f"{pair!r} is not LABEL=VALUE, as in cluster=paris", param_hint="--match"
            )
        if label in matches or label == "namespace":
            raise typer.BadParameter(f"give {label} once, and a namespace with -n", param_hint="--match")
        matches[label] = value
    return matches


def report(
    prometheus: Annotated[
        str,
        Option(
            envvar="GPUSLICE_PROMETHEUS",
            parser=prometheus_url,
            metavar="URL",
            help="It must scrape the enforcers.",
        ),
    ],
    since: Annotated[
        int, Option(parser=_seconds, metavar="TIME", help="How far to look back, as 30d or 12h.")
    ] = "7d",  # type: ignore[assignment]
    until: Annotated[
        float | None,
        Option(parser=_moment, metavar="DATE", help="Look back from this time, in UTC. Default: now."),
    ] = None,
    by: Annotated[
        str | None,
        Option(
            parser=_grouping,
            metavar="TABLE",
            help="Print one table in full: workload, namespace, class, team, label:KEY, or pod for a row for "
            "each pod and GPU. Default: the top of each.",
        ),
    ] = None,
    headroom: Annotated[
        int, Option(min=0, max=1000, metavar="PERCENT", help="What advised sizes add to the peak.")
    ] = 20,
    match: Annotated[
        list[str] | None,
        Option(metavar="LABEL=VALUE", help="Only series with this label, as cluster=paris. May be repeated."),
    ] = None,
    header: Headers = None,
    namespace: Namespace = None,
    all_namespaces: AllNamespaces = False,
    output: Annotated[
        ReportFormat, Option("--output", "-o", help="The form of the report.")
    ] = ReportFormat.TEXT,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Show the GPU-hours that pods held, used and wasted, their cost, and better sizes.

    A bearer token for Prometheus goes in GPUSLICE_PROMETHEUS_TOKEN.
    """
    import asyncio

    from gpuslice.cli.text.report import describe
    from gpuslice.usage.rates import rates_of
    from gpuslice.usage.spreadsheet import write_csv
    from gpuslice.usage.summary import summarize

    namespace = options.chosen_namespaces(namespace, all_namespaces, kubeconfig, context)
    matches = _matches(match or [], namespace)
    policy = _policy(kubeconfig, context)
    prices = rates_of(policy)
    rates = None if isinstance(prices, str) else prices
    listed = () if isinstance(policy, str) else policy.report_labels
    asked = [by.removeprefix(_BY_LABEL)] if by and by.startswith(_BY_LABEL) else []
    labels = list(dict.fromkeys([*listed, *asked]))
    cuts = [change.starts_at for change in rates.changes] if rates else []
    history = asyncio.run(_history(prometheus, since, until, matches, header or [], labels, cuts))
    history.notes += _notes(history, prices, matches, asked)
    summary = summarize(history, rates, namespace, headroom, audit=by == Grouping.POD)
    if output is ReportFormat.CSV:
        write_csv(summary, by or Grouping.WORKLOAD, sys.stdout)
        for note in summary.notes:
            print("note:", printable(note), file=sys.stderr)
    else:
        options.print_report(summary, Format(output), lambda summary: describe(summary, by))


def _notes(
    history: "History", prices: "HourlyRates | str", matches: dict[str, str], labels: list[str]
) -> Iterator[str]:
    if not history.intervals:
        if matches and not history.running:
            wanted = " and ".join(f"{label}={value}" for label, value in matches.items())
            yield f"Only pods with {wanted} were looked for. -A alone shows them all."
        return
    if isinstance(prices, str):
        yield f"There are no costs, because {prices}."
    for key in labels:
        if not any(each.labels[history.pod_labels.index(key)] for each in history.intervals):
            yield f"No pod had the label {key}. It is recorded only while the policy's reportLabels lists it."


async def _history(
    url: str,
    seconds: int,
    until: float | None,
    matches: dict[str, str],
    headers: list[str],
    labels: list[str],
    cuts: list[int],
) -> "History":
    from gpuslice.usage.history import read_history
    from gpuslice.usage.prometheus import TOKEN_VARIABLE, connect

    with options.progress_bar(seconds, "Reading") as bar:
        async with connect(url, os.environ.get(TOKEN_VARIABLE, "").strip(), headers) as client:
            return await read_history(
                client, seconds, until, matches, bar.update, pod_labels=labels, cuts=cuts
            )


def _policy(kubeconfig: Path | None, context: str | None) -> "Policy | str":
    """The policy, or why it cannot be read. The rest of the report needs no cluster."""
    from gpuslice.usage.rates import read_policy

    if not (kubeconfig or options.knows_a_cluster()):
        return "there is no kubeconfig with which to read the SharingPolicy"
    return options.with_cluster(kubeconfig, context, read_policy)
