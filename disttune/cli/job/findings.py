"""What `tune --check-all` says at the end."""

from collections.abc import Collection

from disttune.cache.text import counted
from disttune.cli.terminal import say
from disttune.session.findings import Finding, Verdict, counts, describe


def report_findings(findings: Collection[Finding], *, quiet: bool) -> bool:
    """Returns whether a tactic has failed."""
    failed, others = describe(findings, Verdict.FAILED), describe(findings, Verdict.UNCHECKED, Verdict.REFUSED)
    for text in filter(None, (others, failed)):
        say(text)
    if not (failed or quiet):
        doubtful = {finding[:2] for finding in findings if finding.verdict is not Verdict.PASSED}
        passed = counts([finding for finding in findings if finding[:2] not in doubtful])
        say(f"{counted(sum(passed.values()), 'tactic')} of {counted(len(passed), 'op')} passed the check")
    return bool(failed)
