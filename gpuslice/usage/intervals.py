"""The queries that tell what each slice, or whole GPU, did in one part of the period.

Most read one metric, and the joins happen here. That keeps Prometheus's work in proportion to the samples.
"""

import asyncio
import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct

from gpuslice.core.policy.chargeback import metric_label
from gpuslice.usage.prometheus import Client

# A target has these labels too. Unless honor_labels is on, Prometheus then renames ours to exported_*.
_CLASHING = ("namespace", "pod", "container")
_INFO = ("uid", "node", "model", "workload_kind", "workload", "class", "charged_team")
# How to merge a figure's series, what to take of each over time, and its metric.
_FIGURES = {
    "share": ("max", "max", "share_ratio"),
    "request": ("max", "max", "memory_request_bytes"),
    "peak": ("max", "max", "memory_peak_bytes"),
    # Each new enforcer pod begins new series. Sums and counts weigh each by how long it lasted.
    "scrapes": ("sum", "count", "memory_request_bytes"),
    "requested": ("sum", "sum", "memory_request_bytes"),
    "closed": ("sum", "sum", "closed_ratio"),
    "measurements": ("sum", "count", "memory_used_bytes"),
    "used": ("sum", "sum", "memory_used_bytes"),
    "compute_measurements": ("sum", "count", "compute_ratio"),
    "compute": ("sum", "sum", "compute_ratio"),
}
_LOOKBACK_SECONDS = 300  # for how long Prometheus takes a series to go on after its last sample

_Labels = tuple[str, ...]
Matches = Mapping[str, str | Collection[str]]  # the value that each label must have, or those that it may
Span = tuple[float, float]


class Holding(StrEnum):
    """What a container has. The values are those in the metrics' names."""

    SLICE = "slice"
    WHOLE_GPU = "whole_gpu"


class Workload(NamedTuple):
    namespace: str
    kind: str
    name: str


class UsageInterval(Struct, frozen=True, gc=False):
    """One container on one GPU during one part of the window. A figure is None where nothing was measured."""

    holding: Holding
    workload: Workload
    class_name: str
    team: str
    labels: tuple[str, ...]  # the values of the pod labels that were asked for
    pod: str
    uid: str
    container: str
    node: str
    gpu: str
    model: str
    start: float  # of the part
    seconds: float
    span: Span | None  # when it began and ended within the part, unless its seconds are sampled
    share: float | None  # of its GPU, at its largest
    request_bytes: float  # at its largest
    mean_request_bytes: float
    closed_share: float  # of its GPU, on average
    measurements: int  # the scrapes that had its use
    measured_seconds: float
    used_bytes: float | None  # their mean
    peak_bytes: float | None
    compute_seconds: float | None
    compute_measured_seconds: float


class Reader:
    """Reads the series of one kind of holding whose clashing labels have one prefix."""

    def __init__(
        self,
        client: Client,
        prefix: str,
        matches: Matches,
        step: int,
        holding: Holding = Holding.SLICE,
        pod_labels: Sequence[str] = (),
    ) -> None:
        self._client = client
        self._holding = holding
        self._step = step
        self._slice = (*(prefix + label for label in _CLASHING), "gpu")
        self._of_pod = (*self._slice, "uid")
        self._identity = (*self._slice, *_INFO, *map(metric_label, pod_labels))
        self._prefix = prefix
        # The info metric decides which slices count. The others lack most of its labels.
        self._info = self._metric("info", self._selector(matches))
        self._in_namespace = self._selector({k: v for k, v in matches.items() if k == "namespace"})
        # During an upgrade two enforcers report each slice, perhaps with different labels. One must count.
        merged = f"max by ({','.join(self._identity)}) ({self._info})"
        self._exists = f"topk by ({','.join(self._of_pod)}) (1, {merged})"

    async def running(self, at: float) -> set[str]:
        return {uid for (uid,) in await self._ask("max", ("uid",), self._info, at)}

    async def intervals(self, start: float, length: int) -> list[UsageInterval]:
        end, scrapes, steps = start + length, f"[{length}s]", f"[{length}s:{self._step}s]"
        slices = await self._ask("max", self._identity, f"max_over_time({self._info}{scrapes})", end)
        if not slices:
            return []
        counts, spans, by_name, by_uid = await asyncio.gather(
            self._ask("max", self._identity, f"count_over_time({self._exists}{steps})", end),
            self._spans(start, length),
            self._figures(self._slice, lambda name: self._metric(name, self._in_namespace) + scrapes, end),
            self._figures_of_namesakes(slices, steps, end),
        )
        owners = Counter(labels[: len(self._of_pod)] for labels in slices)
        intervals = []
        for labels in slices:
            of_name, of_pod = by_name.get(labels[: len(self._slice)], {}), labels[: len(self._of_pod)]
            figures = by_uid.get(labels, of_name)
            if not (figures.get("request") and figures.get("scrapes")):
                continue
            seconds, span = float(counts.get(labels, 0) * self._step), spans.get(of_pod)
            # Only samples tell when a pod changed its team, or what it held under an enforcer of 0.1.0.
            if span and owners[of_pod] == 1 and seconds <= span[1] - span[0] + self._step + _LOOKBACK_SECONDS:
                seconds = span[1] - span[0]
            else:
                span = None
            # A step can miss a peak, and a namesake's only errs towards a larger size.
            figures = {**figures, "peak": of_name.get("peak", math.nan)}
            intervals.append(_interval(self._holding, labels, start, seconds, span, figures))
        return intervals

    async def moments(self, event: str, start: float, length: int) -> dict[str, float]:
        """When each pod was "created" or "placed", by UID."""
        samples = f"gpuslice_pod_{event}_timestamp_seconds{{{self._in_namespace}}}[{length}s]"
        found = await self._ask("max", ("uid",), f"max_over_time({samples})", start + length)
        return {uid: moment for (uid,), moment in found.items()}

    async def totals(self, start: float, length: int) -> dict[str, list[tuple[str, float, float]]]:
        """The GPUs that were held, used, wasted and busy at each step: a model, a time and a number."""
        same = ",".join(self._slice)
        share, request, used, closed, compute = (
            f"max by ({same}) ({self._metric(name, self._in_namespace)})"
            for name in (
                "share_ratio",
                "memory_request_bytes",
                "memory_used_bytes",
                "closed_ratio",
                "compute_ratio",
            )
        )
        figures = {
            "held": f"({share} + {closed} or {share})",
            "used": f"({share} * {used} / {request})",
            "wasted": f"({share} * clamp_min(1 - {used} / {request}, 0))",
            "compute": compute,
        }
        models = f"max by ({same},model) ({self._info})"
        sums = (f"sum by (model) ({each} * on ({same}) group_right () {models})" for each in figures.values())
        steps = f"[{length}s:{self._step}s]"
        answers = await asyncio.gather(*(self._client.query(each + steps, start + length) for each in sums))
        return {
            name: [(each.metric.get("model", ""), *value) for each in answer for value in each.values]
            for name, answer in zip(figures, answers, strict=True)
        }

    async def _spans(self, start: float, length: int) -> dict[_Labels, Span]:
        """A scrape just after the part shows that a container ran to the part's end."""
        end, longer = start + length, f"[{length + _LOOKBACK_SECONDS}s]"
        since, seen = await asyncio.gather(
            *(
                self._ask(
                    merge,
                    self._of_pod,
                    f"{merge}_over_time({self._metric(name, self._in_namespace)}{longer})",
                    end + _LOOKBACK_SECONDS,
                )
                for merge, name in (("min", "since_timestamp_seconds"), ("max", "seen_timestamp_seconds"))
            )
        )
        first, last = math.ceil(start), math.ceil(end)
        return {
            key: (begins := min(max(since[key], first), last), max(min(seen[key], last), begins))
            for key in since.keys() & seen.keys()
        }

    async def _figures_of_namesakes(
        self, slices: Iterable[_Labels], steps: str, at: float
    ) -> dict[_Labels, dict[str, float]]:
        """Pods with one name and one GPU, as a StatefulSet's, share series. Only info has their UIDs."""
        names = Counter(of_pod[:-1] for of_pod in {labels[: len(self._of_pod)] for labels in slices})
        if not (pods := {pod for (_, pod, _, _), count in names.items() if count > 1}):
            return {}
        chosen, same = f"{self._in_namespace},{self._prefix}pod{_one_of(pods)}", ",".join(self._slice)

        def samples(name: str) -> str:
            figure = f"max by ({same}) ({self._metric(name, chosen)})"
            return f"({figure} * on ({same}) group_right () {self._exists}){steps}"

        return await self._figures(self._identity, samples, at)

    async def _figures(
        self, labels: _Labels, samples: Callable[[str], str], at: float
    ) -> dict[_Labels, dict[str, float]]:
        queries = (
            self._ask(merge, labels, f"{function}_over_time({samples(metric)})", at)
            for merge, function, metric in _FIGURES.values()
        )
        figures: dict[_Labels, dict[str, float]] = defaultdict(dict)
        for name, answer in zip(_FIGURES, await asyncio.gather(*queries), strict=True):
            for key, value in answer.items():
                figures[key][name] = value
        return figures

    def _metric(self, name: str, selector: str) -> str:
        return f"gpuslice_{self._holding}_{name}{{{selector}}}"

    def _selector(self, matches: Matches) -> str:
        matchers = ['exported_pod!=""' if self._prefix else 'exported_pod=""']
        for label, value in matches.items():
            prefix = self._prefix if label in _CLASHING else ""
            matchers.append(
                prefix + label + (f"={_quoted(value)}" if isinstance(value, str) else _one_of(value))
            )
        return ",".join(matchers)

    async def _ask(self, merge: str, labels: _Labels, expression: str, at: float) -> dict[_Labels, float]:
        samples = await self._client.query(f"{merge} by ({','.join(labels)}) ({expression})", at)
        return {
            tuple(sample.metric.get(label, "") for label in labels): sample.value[1]
            for sample in samples
            if math.isfinite(sample.value[1])
        }


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)  # PromQL reads a string as JSON writes it


def _one_of(texts: Collection[str]) -> str:
    return f"=~{_quoted('|'.join(sorted(map(re.escape, texts))))}"


def _interval(
    holding: Holding,
    labels: _Labels,
    start: float,
    seconds: float,
    span: Span | None,
    figures: Mapping[str, float],
) -> UsageInterval:
    namespace, pod, container, gpu, uid, node, model, kind, name, class_name, team, *pod_labels = labels
    scrapes, measurements = figures["scrapes"], int(figures.get("measurements", 0))
    return UsageInterval(
        holding=holding,
        workload=Workload(namespace, kind, name),
        class_name=class_name,
        team=team,
        labels=tuple(pod_labels),
        pod=pod,
        uid=uid,
        container=container,
        node=node,
        gpu=gpu,
        model=model,
        start=start,
        seconds=seconds,
        span=span,
        share=figures.get("share"),
        request_bytes=figures["request"],
        mean_request_bytes=figures["requested"] / scrapes,
        closed_share=figures.get("closed", 0) / scrapes,
        measurements=measurements,
        measured_seconds=seconds * measurements / scrapes,
        used_bytes=figures["used"] / measurements if measurements and "used" in figures else None,
        peak_bytes=None if math.isnan(figures["peak"]) else figures["peak"],
        compute_seconds=seconds * figures["compute"] / scrapes if "compute" in figures else None,
        compute_measured_seconds=seconds * figures.get("compute_measurements", 0) / scrapes,
    )
