"""How many replicas of the workloads in some files would fit now, and where."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec import Struct, structs

from gpuslice.advice.changing import changing_room, while_running
from gpuslice.advice.explain import Explanation, Group, explain
from gpuslice.advice.remedies import higher_bounds, smaller_group
from gpuslice.advice.rollouts import max_unavailable
from gpuslice.advice.scheduler_checks import Rules
from gpuslice.advice.trial import Trial
from gpuslice.core.policy.resolve import Applicant
from gpuslice.core.policy.spec import Policy
from gpuslice.core.request.assignment import has_slices
from gpuslice.core.request.refusal import Cause
from gpuslice.fleet.load import VIEWER_ROLE, Fleet, NoAccess, load, pods_in
from gpuslice.kube.api import Api, ignoring
from gpuslice.kube.records import Pod
from gpuslice.lint.inputs import Finding, Manifest, Severity, dotted, files_in, read_manifests
from gpuslice.lint.judge import judge
from gpuslice.lint.misplaced import misplaced
from gpuslice.lint.pods import Workload
from gpuslice.lint.workloads import template_of, workloads_in
from gpuslice.terminal.words import counted

MOST_REPLICAS = 10_000
_MOST_MORE = 1000  # counted beyond the replicas that were asked for
_NEVER_MODELLED = ("preemption", "new nodes", "ResourceQuotas", "what LimitRanges and other webhooks add")


class Room(Struct, frozen=True, rename="camel"):
    fit: int
    nodes: dict[str, int]
    borrowed_gpus: int  # that would be borrowed for those replicas
    more: int  # that would fit once all the workloads are placed
    more_is_exact: bool
    next_replica: Explanation | None  # why it would not fit, if some of the replicas do not


class Entry(Struct, rename="camel"):
    file: str
    line: int
    object: str
    namespace: str
    request: str
    replicas: int
    not_modelled: list[str]
    part: str | None = None  # of an operator's object: where it describes these pods
    room: Room | None = None  # None if the caller cannot see the fleet
    notes: list[str] = []  # what can happen to a replica's slice while it runs
    surges: bool = False  # an update needs room for one more replica before it ends an old one


class Report(Struct, rename="camel"):
    workloads: list[Entry] = []
    findings: list[Finding] = []
    not_modelled: list[str] = []
    waiting: dict[str, str] = {}  # with no view of the fleet: the namespaces' waiting pods, and why
    limited: str | None = None
    notes: list[str] = []

    @property
    def has_errors(self) -> bool:
        return any(finding.severity is Severity.ERROR for finding in self.findings)

    @property
    def exit_status(self) -> int:
        if self.has_errors or any(each.room and each.room.fit < each.replicas for each in self.workloads):
            return 1
        return 3 if self.limited else 0


class _Candidate(Struct, frozen=True):
    entry: Entry
    pod: Pod
    applicant: Applicant


def read_workloads(paths: Sequence[Path]) -> tuple[list[Workload], list[Finding]]:
    workloads, findings = list[Workload](), list[Finding]()
    for item in (item for file in files_in(paths) for item in read_manifests(file)):
        if isinstance(item, Manifest):
            workloads += (found := workloads_in(item))
            findings += misplaced(item, found)
        else:
            findings.append(item)
    return workloads, findings


async def try_workloads(
    api: Api,
    report: Report,
    workloads: Sequence[Workload],
    namespace: str,
    replicas: int | None,
    installed_in: str,
) -> None:
    """Fill in the report."""
    fleet = None
    try:
        fleet = await load(api, installed_in)
    except NoAccess as denied:
        report.limited = (
            f"The room is unknown, because {denied.lack}. With the ClusterRole {VIEWER_ROLE}, this would "
            "check the request against the SharingPolicy, and show how many replicas fit and where."
        )
    policy = fleet.policy if fleet else None
    candidates = [
        each for w in workloads for each in _prepare(w, policy, namespace, replicas, report.findings)
    ]
    report.workloads = [each.entry for each in candidates]
    if report.has_errors:
        return
    if fleet:
        count_room(fleet, candidates, report)
    else:
        for name in sorted({each.entry.namespace for each in candidates}):
            report.waiting |= await _waiting_in(api, name)


def _prepare(
    workload: Workload, policy: Policy | None, namespace: str, replicas: int | None, findings: list[Finding]
) -> Iterator[_Candidate]:
    judgement, manifest = judge(workload, policy, namespace), workload.manifest
    findings += judgement.findings
    if not ((pod := judgement.pod) and (applicant := pod.applicant())):
        return
    try:
        gaps = list(Rules(pod).not_modelled(judgement.spec))
    except msgspec.ValidationError as error:
        problem = str(error).replace("`", "")
        findings.append(
            manifest.error(workload.place("spec"), f"its affinity or tolerations are not valid: {problem}")
        )
        return
    wanted = workload.replicas if replicas is None else replicas
    if replicas is None and not workload.is_counted:
        message = f"fit cannot tell how many of these pods run at once, and takes {wanted}. Give --replicas"
        findings.append(manifest.warning(workload.where, message))
    if wanted > MOST_REPLICAS:
        message = f"it has more than {MOST_REPLICAS:,} replicas. Try fewer, with --replicas"
        findings.append(manifest.error(workload.where[:-1], message))
    if manifest.at("spec", "volumeClaimTemplates") and not pod.has_volume_claims:
        gaps.append("where its volumes can be attached")
    request = str(applicant.asked(policy) if policy else applicant.request)
    line = manifest.document.line(*workload.where)
    part = dotted(workload.where) if template_of(manifest) is None else None
    entry = Entry(manifest.file, line, manifest.title, applicant.namespace, request, wanted, gaps, part)
    entry.notes = list(while_running(applicant, policy))
    if manifest.kind == "Deployment":
        entry.surges = max_unavailable(manifest.at("spec", "strategy"), wanted) == 0
    yield _Candidate(entry, pod, applicant)


def count_room(fleet: Fleet, candidates: Sequence[_Candidate], report: Report) -> None:
    """Workloads take their room in the order of the files."""
    trial, parties = Trial(fleet), defaultdict[object, list[_Candidate]](list)
    for number, each in enumerate(candidates):
        parties[each.pod.group() or number].append(each)
    for party in parties.values():
        trial = _place(trial, party)
    for each in candidates:
        if (room := each.entry.room) and not room.next_replica:
            more = trial.fork().fill(each.pod, each.applicant, _MOST_MORE).total()
            each.entry.room = structs.replace(room, more=more, more_is_exact=more < _MOST_MORE)
    if held := {uuid for hold in trial.placer.promised.values() for uuid in hold.gpus}:
        report.notes.append(f"Room on {counted(len(held), 'GPU')} is held for waiting pods, and is left out.")
    if ahead := sum(pod.unschedulable for pod in fleet.cache.queue):
        report.not_modelled.append(f"{counted(ahead, 'waiting pod')} that may take room first")
    report.not_modelled += (*changing_room(fleet), *_NEVER_MODELLED)


def _place(trial: Trial, party: Sequence[_Candidate]) -> Trial:
    """One workload, or those of one group. Return the trial with the room that they would take."""
    after, placed = trial.fork(), 0
    for each in party:
        allowance, nodes = after.plan.allowance, after.fill(each.pod, each.applicant, each.entry.replicas)
        why = explain(after, each.pod, each.applicant) if nodes.total() < each.entry.replicas else None
        borrowed, placed = allowance - after.plan.allowance, placed + nodes.total()
        each.entry.room = Room(nodes.total(), dict(nodes.most_common()), borrowed, 0, True, why)
    group, given = party[0].pod.group(), sum(each.entry.replicas for each in party)
    if not (group and given) or trial.placer.placed(group):
        return after
    # Another system's size also counts members with no slices.
    needed = min(group.size, given) if group.counts_all else group.size
    if placed >= needed:
        return after
    if given < needed:
        cause, fact = Cause.GROUP_INCOMPLETE, f"its group needs {needed:,} pods, and the files make {given:,}"
    else:
        cause = Cause.GROUP_NO_ROOM
        fact = f"its group needs {needed:,} pods at once, and {placed:,} would fit"
    found = [smaller_group(placed)] if placed else []

    def start(within: Trial) -> Trial | None:
        filled = within.fork()
        count = sum(filled.fill(each.pod, each.applicant, each.entry.replicas).total() for each in party)
        return filled if count >= needed else None

    found += higher_bounds(trial, party[0].applicant, start)
    for each in party:
        why = each.entry.room.next_replica if each.entry.room and given >= needed else None
        why = why or Explanation([Group(cause.code, fact, trial.names)], None, [])
        why = structs.replace(why, remedies=found, notes=[f"None would start: {fact}.", *why.notes])
        each.entry.room = Room(0, {}, 0, 0, True, why)
    return trial


async def _waiting_in(api: Api, namespace: str) -> dict[str, str]:
    with ignoring(403):
        return {
            str(pod.ref): next(c.message for c in pod.status.conditions if c.reason == "Unschedulable")
            for pod in await pods_in(api, namespace)
            if pod.unschedulable and has_slices(pod.metadata.annotations)
        }
    return {}
