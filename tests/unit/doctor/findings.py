"""Reads the doctor's findings about a cluster."""

from gpuslice.doctor.judge import judge
from gpuslice.doctor.setup import Values


def statuses(facts, **values):
    report = judge(facts, Values.model_validate(values))
    return {(finding.check, bool(finding.nodes)): finding.status for finding in report.findings}


def assert_found(facts, check, status, words, *, of_node):
    findings = [each for each in judge(facts, Values()).findings if each.check == check]
    findings = [each for each in findings if bool(each.nodes) == of_node]
    finding = findings[0]  # the worst
    assert finding.status == status, findings
    assert words in f"{finding.message} {finding.fix} {finding.command}"
    assert finding.fix or status in ("ok", "unknown")


def covered(cases):
    """The checks that have a case which does not pass."""
    return {check for check, _, status, _ in cases if status in ("fail", "warn")}
