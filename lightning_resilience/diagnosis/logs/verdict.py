"""Finds the first real failure among a log's sightings, and tells it from the errors that follow from it."""

import signal
from collections.abc import Sequence

from lightning_resilience.diagnosis.incident import Incident
from lightning_resilience.diagnosis.logs.causes import (
    explain_cause,
    explain_death,
    explain_exception,
    explain_our_verdict,
)
from lightning_resilience.diagnosis.logs.failure_log import OWN_DEATHS, FailureLog, status_of
from lightning_resilience.diagnosis.logs.reader import LogReader, Sighting
from lightning_resilience.diagnosis.logs.waits import explain_wait


def diagnose(reader: LogReader) -> Incident | None:
    """None if the log shows no failure."""
    log = FailureLog(reader)
    ours = [s for s in log.all if s.name == "our verdict"]
    if ours:
        return explain_our_verdict(log, ours[0])
    waits, hints, reports = log.with_role("timeout", "loss"), log.with_role("hint"), log.reports
    stops = [s for s in hints if s.name == "told to stop" and _before(s, reports)][:1]
    # Lightning and Slurm kill whatever is left.
    sweeps = [s for s in log.all if s.name == "Lightning's launcher" or "CANCELLED AT" in s.text]
    deaths = [s for s in reports if status_of(s) in OWN_DEATHS and log.precedes_timeouts(s) and _before(s, stops)]
    deaths = [s for s in deaths if s.name not in ("srun", "shell") or _before(s, sweeps)]
    causes = [s for s in log.with_role("cause") if not _is_aftermath(log, s, deaths, stops)]
    if causes and (log.precedes_timeouts(causes[0]) or causes[0].name != "time limit" or not waits):
        # Across files there is no order: a known cause is the likeliest first, and the scheduler the last.
        firsts = reversed({s.file: s for s in reversed(causes)}.values())
        return explain_cause(log, min(firsts, key=lambda s: (s.name == "time limit", s.signature is None)), causes)
    if deaths:
        return explain_death(log, deaths[0])
    failed = {log.names.rank(s) for s in reports if status_of(s) == 1}
    if fatal := [s for s in log.last_words if log.never_waited(s) and log.names.rank(s) in failed]:
        return explain_exception(log, fatal)
    suspects = [s for s in log.with_role("suspect") if log.precedes_timeouts(s) and _before(s, reports)]
    suspects = [s for s in suspects if log.never_waited(s) or _before(s, waits)]
    if suspects and not stops and _before(suspects[0], hints):
        return explain_exception(log, suspects)
    # Healthy jobs print these too.
    network = [s for s in hints if s.name == "network" and log.precedes_timeouts(s)]
    if network and (waits or reports or network[0].exception or "certain" in network[-1].fields):
        return explain_cause(log, network[0], network)
    hints = [s for s in hints if s.name != "network"]
    if waits and (not hints or _before(waits[0], hints)):
        return _exit_or_wait(log, waits)
    if hints and (stops or not reports or _before(hints[0], reports)):
        return explain_cause(log, hints[0], hints)
    if not reports:
        return explain_exception(log, log.with_role("suspect")) if log.with_role("suspect") else None
    return explain_death(log, min(reports, key=lambda report: status_of(report) == -signal.SIGTERM))


def _before(one: Sighting, others: Sequence[Sighting]) -> bool:
    """Whether it is ahead of the first of the others, as far as one file's order shows."""
    return not others or one.file != others[0].file or one.offset <= others[0].offset


def _is_aftermath(log: FailureLog, cause: Sighting, deaths: Sequence[Sighting], stops: Sequence[Sighting]) -> bool:
    """Processes raise all sorts of things while a job is taken down."""
    if cause.signature and (cause.signature.kind != "exception" or cause.name == "hardware"):
        return False
    if not _before(cause, stops) or not (cause.signature or _before(cause, deaths)):
        return True
    if log.precedes_timeouts(cause):
        return False
    if cause.signature:
        return log.names.rank(cause) is not None and not log.never_waited(cause)
    return not (log.never_waited(cause) and _before(cause, log.reports))


def _exit_or_wait(log: FailureLog, waits: Sequence[Sighting]) -> Incident | None:
    first = waits[0]
    if first.role == "loss" and None not in log.waiters:
        for report in log.reports:  # a rank that ended without losing anyone is the one that was lost
            in_time = first.name == "lost peer" or report.offset < first.offset
            if in_time and log.never_waited(report) and status_of(report) != -signal.SIGTERM:
                return explain_death(log, report)
    ends = [s for s in log.all if s.name == "finished"]
    only_warnings = not log.reports and all(s.name == "lost store" and not s.exception for s in waits)
    if ends and only_warnings and _before(ends[0], waits):
        return None  # rank 0 was the first to finish
    return explain_wait(log, next((s for s in waits if s.name == "absent ranks"), first))
