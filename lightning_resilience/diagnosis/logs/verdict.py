"""Finds the first real failure among a log's sightings, and tells it from the errors that follow from it."""

import signal
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from lightning_resilience._util.console import name_ranks
from lightning_resilience._util.redaction import redact
from lightning_resilience.diagnosis.evidence import Alarm, Error, Evidence
from lightning_resilience.diagnosis.incident import Incident, Kind
from lightning_resilience.diagnosis.logs.identities import Identities
from lightning_resilience.diagnosis.logs.reader import LogReader, Sighting
from lightning_resilience.diagnosis.logs.tracebacks import activity
from lightning_resilience.diagnosis.stacks import users_frame
from lightning_resilience.diagnosis.verdict import UNKNOWN_PHASE, judge, overview, signal_name

_SIGNALS = {"Killed": "SIGKILL", "Segmentation fault": "SIGSEGV", "Bus error": "SIGBUS", "Aborted": "SIGABRT"}
# No launcher and no peer ends a process with these, short of a timeout.
_OWN_DEATHS = (-signal.SIGKILL, -signal.SIGSEGV, -signal.SIGBUS)
_KINDS: dict[str, Kind] = {"died": "killed", "exited": "killed", "hung": "hang", "made progress": "hang"}
_KINDS |= {"raised": "exception", "fell out of step": "desync", "received SIG": "preempted"}
_MOST_QUOTES, _MOST_RANKS = 3, 10**6
_SAME_SIZE_EVERYWHERE = ("ALLREDUCE", "BROADCAST", "_ALLGATHER_BASE", "_REDUCE_SCATTER_BASE")
_FOLLOWERS = {"timeout": "timeouts", "loss": "broken connections", "report": "exits"}
_LAUNCHERS_ONLY = "The launcher only says how it ended. Keep each rank's own output (torchrun --tee 3, srun --label)."


def diagnose(reader: LogReader) -> Incident | None:
    """None if the log shows no failure."""
    return _Diagnosis(reader).incident()


def _status(sighting: Sighting) -> int:
    name = sighting.fields.get("signal", "")
    number = getattr(signal, _SIGNALS.get(name, name), None) if name else None
    status = -int(number) if number else int(sighting.fields.get("status", 1))
    return 128 - status if 128 < status < 160 else status  # a shell's way to tell a signal


def _before(one: Sighting, others: Sequence[Sighting]) -> bool:
    """Whether it is ahead of the first of the others, as far as one file's order shows."""
    return not others or one.file != others[0].file or one.offset <= others[0].offset


def _minority(groups: Iterable[list[int]]) -> list[int]:
    by_count = sorted(map(set, groups), key=len)
    return sorted(by_count[0]) if by_count and len(by_count[0]) < len(by_count[-1]) else []


def _prefix(sighting: Sighting) -> str:
    return "" if sighting.source.rank is None else f"[rank{sighting.source.rank}]: "


def _ranks_in(text: str) -> list[int]:
    spans = ([int(end) for end in part.split("-") if end.strip()] for part in text.split(",") if part.strip(" -"))
    return sorted({rank for span in spans for rank in range(span[0], min(span[-1], _MOST_RANKS) + 1)})


class _Diagnosis:
    def __init__(self, reader: LogReader) -> None:
        self._all, self._is_complete = reader.sightings, not reader.scanner.skipped
        self._names = Identities(self._all)
        self._first_timeout: dict[str, int] = {}
        for sighting in self._with_role("timeout"):
            self._first_timeout.setdefault(sighting.file, sighting.offset)
        self._last_words = list(reader.last_words.values())
        #: Holds None if some waiter's rank is not known.
        self._waiters = {self._names.rank(s) for s in self._with_role("timeout", "loss")}
        forced = {s.fields["pid"] for s in self._all if s.name == "forced to end"}
        self._reports = [s for s in self._with_role("report") if s.fields.get("pid") not in forced]

    def incident(self) -> Incident | None:
        ours = [s for s in self._all if s.name == "our verdict"]
        if ours:
            return self._ours(ours[0])
        waits, hints, reports = self._with_role("timeout", "loss"), self._with_role("hint"), self._reports
        stops = [s for s in hints if s.name == "told to stop" and _before(s, reports)][:1]
        # Lightning and Slurm kill whatever is left.
        sweeps = [s for s in self._all if s.name == "Lightning's launcher" or "CANCELLED AT" in s.text]
        deaths = [s for s in reports if _status(s) in _OWN_DEATHS and self._precedes_timeouts(s) and _before(s, stops)]
        deaths = [s for s in deaths if s.name not in ("srun", "shell") or _before(s, sweeps)]
        causes = [s for s in self._with_role("cause") if not self._is_aftermath(s, deaths, stops)]
        if causes and (self._precedes_timeouts(causes[0]) or causes[0].name != "time limit" or not waits):
            # Across files there is no order: a known cause is the likeliest first, and the scheduler the last.
            firsts = reversed({s.file: s for s in reversed(causes)}.values())
            return self._cause(min(firsts, key=lambda s: (s.name == "time limit", s.signature is None)), causes)
        if deaths:
            return self._death(deaths[0])
        failed = {self._names.rank(s) for s in reports if _status(s) == 1}
        if fatal := [s for s in self._last_words if self._never_waited(s) and self._names.rank(s) in failed]:
            return self._exception(fatal)
        suspects = [s for s in self._with_role("suspect") if self._precedes_timeouts(s) and _before(s, reports)]
        suspects = [s for s in suspects if self._never_waited(s) or _before(s, waits)]
        if suspects and not stops and _before(suspects[0], hints):
            return self._exception(suspects)
        # Healthy jobs print these too.
        network = [s for s in hints if s.name == "network" and self._precedes_timeouts(s)]
        if network and (waits or reports or network[0].exception or "certain" in network[-1].fields):
            return self._cause(network[0], network)
        hints = [s for s in hints if s.name != "network"]
        if waits and (not hints or _before(waits[0], hints)):
            return self._exit_or_wait(waits)
        if hints and (stops or not reports or _before(hints[0], reports)):
            return self._cause(hints[0], hints)
        if not reports:
            return self._exception(self._with_role("suspect")) if self._with_role("suspect") else None
        return self._death(min(reports, key=lambda report: _status(report) == -signal.SIGTERM))

    def _is_aftermath(self, cause: Sighting, deaths: Sequence[Sighting], stops: Sequence[Sighting]) -> bool:
        """Processes raise all sorts of things while a job is taken down."""
        if cause.signature and (cause.signature.kind != "exception" or cause.name == "hardware"):
            return False
        if not _before(cause, stops) or not (cause.signature or _before(cause, deaths)):
            return True
        if self._precedes_timeouts(cause):
            return False
        if cause.signature:
            return self._names.rank(cause) is not None and not self._never_waited(cause)
        return not (self._never_waited(cause) and _before(cause, self._reports))

    def _exit_or_wait(self, waits: Sequence[Sighting]) -> Incident | None:
        first = waits[0]
        if first.role == "loss" and None not in self._waiters:
            for report in self._reports:  # a rank that ended without losing anyone is the one that was lost
                in_time = first.name == "lost peer" or report.offset < first.offset
                if in_time and self._never_waited(report) and _status(report) != -signal.SIGTERM:
                    return self._death(report)
        ends = [s for s in self._all if s.name == "finished"]
        only_warnings = not self._reports and all(s.name == "lost store" and not s.exception for s in waits)
        if ends and only_warnings and _before(ends[0], waits):
            return None  # rank 0 was the first to finish
        return self._wait(next((s for s in waits if s.name == "absent ranks"), first))

    def _never_waited(self, sighting: Sighting) -> bool:
        rank = self._names.rank(sighting)
        return rank is not None and rank not in self._waiters

    def _exception(self, raised: Sequence[Sighting]) -> Incident:
        plain = [s if s.role == "cause" else replace(s, signature=None) for s in raised if s.exception]
        return self._cause(plain[0], plain)

    def _with_its_rank(self, cause: Sighting) -> Sighting:
        """An error without a prefix is the rank's that the launcher reports, if only one can be meant."""
        is_exception = cause.signature is None or cause.signature.kind == "exception"
        if not is_exception or self._names.rank(cause) is not None or None in self._waiters:
            return cause
        status = 1 if cause.exception else -signal.SIGABRT
        reports = [s for s in self._reports if _status(s) == status and s.source.label in (cause.source.label, None)]
        local = self._names.local_rank(cause)
        ranks = {self._names.rank(s) for s in reports if self._never_waited(s) and local is None}
        return replace(cause, source=cause.source._replace(rank=ranks.pop())) if len(ranks) == 1 else cause

    def _with_role(self, *roles: str) -> list[Sighting]:
        return [sighting for sighting in self._all if sighting.role in roles]

    def _precedes_timeouts(self, sighting: Sighting) -> bool:
        return sighting.offset <= self._first_timeout.get(sighting.file, sighting.offset)

    def _evidence(self, sighting: Sighting) -> Evidence:
        """Its rank is -1 if the log does not tell."""
        rank, stack, error = self._names.rank(sighting), sighting.stack, None
        if sighting.exception:
            kind, message = sighting.exception
            text = redact(f"{stack.text.rpartition(chr(10))[0]}\n{kind}: {message}".strip())
            error = Error(kind, redact(message[:500]), text, follows_from_peer=sighting.role != "cause")
        waits_in = (sighting.fields.get("op") or activity(stack.frames)) if sighting.role != "cause" else None
        host = self._names.host(sighting) or ""
        frames = tuple(frame._replace(code=redact(frame.code)) for frame in stack.frames)
        return Evidence(
            -1 if rank is None else rank,
            host,
            "responsive",
            UNKNOWN_PHASE,
            0,
            waits_in=waits_in,
            frames=frames,
            error=error,
        )

    def _finish(self, incident: Incident, relied_on: Sequence[Sighting], remedy: str | None) -> Incident:
        chosen = set(map(id, relied_on))
        followers = Counter(_FOLLOWERS[s.role] for s in self._with_role(*_FOLLOWERS) if id(s) not in chosen)
        details = [*incident.details]
        if followers and relied_on[0].role in ("cause", "report", "hint"):
            details.append(f"The other errors follow from that: {', '.join(followers)}.")
        tables = [s for s in self._all if s.name == "torchrun's table"]
        if (
            tables
            and incident.culprit_ranks
            and not any(int(s.fields["rank"]) in incident.culprit_ranks for s in tables)
        ):
            details.append(f"torchrun's report names {name_ranks({int(s.fields['rank']) for s in tables})}: victims.")
        by_rank: dict[int, Evidence] = {}
        for sighting in [*relied_on, *self._with_role("timeout", "loss")]:
            if (found := self._evidence(sighting)).rank >= 0:
                by_rank.setdefault(found.rank, found)
        quotes = [
            {"file": s.file, "line": s.line, "text": redact(f"{_prefix(s)}{s.text}")} for s in relied_on[:_MOST_QUOTES]
        ]
        ranks = [overview(by_rank[rank]) for rank in sorted(by_rank)]
        return replace(incident, details=details, remedy=remedy or None, quotes=quotes, ranks=ranks)

    def _plain(self, kind: Kind, culprits: list[int], summary: str, sighting: Sighting) -> Incident:
        found = self._evidence(sighting)
        frame, error = users_frame(found.frames), found.error
        incident = Incident(kind, culprits, UNKNOWN_PHASE, 0, redact(summary), 0.0, line=frame and str(frame))
        return replace(
            incident,
            error_type=error.type if error else None,
            traceback=error.traceback if error and found.frames else None,
        )

    def _ours(self, sighting: Sighting) -> Incident:
        fields = sighting.fields
        kind = _KINDS.get(fields["deed"], "unreachable")
        culprits = [] if kind == "preempted" else _ranks_in(fields.get("ranks", ""))
        incident = replace(self._plain(kind, culprits, fields["verdict"], sighting), host=fields.get("host"))
        assert sighting.signature is not None
        return self._finish(incident, [sighting], sighting.signature.remedy)

    def _cause(self, first: Sighting, causes: Sequence[Sighting]) -> Incident:
        def likeness(sighting: Sighting) -> object:
            return sighting.name if sighting.signature else sighting.exception and sighting.exception[0]

        alike = [first, *(s for s in causes if s is not first and likeness(s) == likeness(first))]
        first = alike[0] = self._with_its_rank(first)
        signature, names = first.signature, self._names
        if signature and signature.kind == "killed" and names.rank(first) is None:  # the launcher knows whom it hit
            alike += [s for s in self._with_role("report") if _status(s) in _OWN_DEATHS][:2]
        evidence = {found.rank: found for s in reversed(alike) if (found := self._evidence(s)).rank >= 0}
        if signature is None and evidence:
            ordered = sorted(evidence.values(), key=lambda found: not found.frames)
            incident = judge(Alarm("error", ordered[0].rank), ordered, world_size=0, now=0.0)
            return self._finish(replace(incident, host=incident.host or None), alike, "Fix that error; it came first.")
        if signature is None:
            assert first.exception is not None
            summary = f"{names.who(first)} raised {': '.join(filter(None, first.exception))[:500]}"
            return self._finish(self._plain("exception", [], summary, first), alike, "Fix that error; it came first.")
        culprits = [] if signature.kind in ("preempted", "desync") else sorted(evidence)
        if signature.kind == "desync":
            calls = defaultdict(list)
            for sighting in alike:
                if "call" in sighting.fields and (rank := names.rank(sighting)) is not None:
                    calls[sighting.fields["call"]].append(rank)
            culprits = _minority(calls.values())
        host = next(filter(None, map(names.host, alike)), None)
        if signature.kind == "preempted":
            who, host = "the job", None
        elif evidence:
            who = name_ranks(culprits or evidence) + f" ({host})" * bool(host)
        else:
            who = f"node {host}" if host and signature.kind == "unreachable" else names.who(first)
            who = "the job" if who == "a process" and signature.kind == "unreachable" else who
        incident = self._plain(signature.kind, culprits, f"{who} {signature.what.format_map(first.fields)}", first)
        return self._finish(replace(incident, host=host), alike, signature.remedy)

    def _death(self, report: Sighting) -> Incident:
        status, found = _status(report), self._evidence(report)
        table = next(
            (s for s in self._all if s.name == "torchrun's table" and s.fields["pid"] == report.fields.get("pid")),
            report,
        )
        if found.rank >= 0:
            dead = replace(found, condition="exited", exit_status=status)
            incident = judge(Alarm("exit", dead.rank), [dead], world_size=0, now=0.0)
        else:
            how = f"died of {signal_name(-status)}" if status < 0 else f"exited with status {status}"
            incident = self._plain("killed", [], f"{self._names.who(report)} {how}", report)
        remedy = _LAUNCHERS_ONLY
        if status == -signal.SIGKILL:
            remedy = "That is likely the host's memory running out: look for the kernel's message with `dmesg -T`."
        elif status in _OWN_DEATHS:
            remedy = "Native code crashed. Run with PYTHONFAULTHANDLER=1 to get its stack."
        relied_on = [report] if table is report else [report, table]
        return self._finish(replace(incident, host=found.host or None), relied_on, remedy)

    def _wait(self, first: Sighting) -> Incident:
        signature, fields = first.signature, first.fields
        assert signature is not None
        alike = [s for s in self._all if s.name == first.name]
        doing = next(filter(None, (activity(s.stack.frames) for s in alike)), None)
        where = f" in {doing}" if doing else ""
        witness = next((s for s in alike if s.stack.frames), first)
        seconds = fields.get("seconds") or (f"{int(fields['ms']) / 1000:g}" if "ms" in fields else None)
        time = f"{seconds} s" if seconds else "too long"
        waiters = {rank for s in alike if (rank := self._names.rank(s)) is not None}
        who = name_ranks(waiters) if len(waiters) > 1 else self._names.who(first)
        if first.name in ("collective timeout", "dump"):
            return self._collectives([s for s in self._all if s.name == "collective timeout"], first)
        if first.name == "absent ranks":
            absent = _ranks_in(fields["ranks"])
            summary = f"{name_ranks(absent)} never joined: {who} waited {time}{where}"
            remedy = (
                "They stalled, or took another path, as with fewer batches. Read their output, and compare the counts."
            )
            return self._finish(self._plain("hang", absent, summary, witness), alike, remedy)
        if first.name == "lost store":
            named = [s for s in alike if "store" in s.fields]
            host = named[0].fields["store"] if named else None
            summary = f"the store's host, which is rank 0's node{f' ({host})' if host else ''}, went away"
            summary += f" while {who} waited{where}" if waiters else ""
            incident = replace(self._plain("unreachable", [0], summary, witness), host=host)
            return self._finish(incident, [first, *[s for s in named[:1] if s is not first]], signature.remedy)
        summary = f"{who} {signature.what.format(time=time)}{where}"
        summary += f" ({fields['joined']} joined)" if "joined" in fields else ""
        incident = replace(
            self._plain(signature.kind, [], summary, witness), details=["That is a waiter. The log names no culprit."]
        )
        return self._finish(incident, alike, signature.remedy)

    def _collectives(self, timeouts: Sequence[Sighting], first: Sighting) -> Incident:
        groups: dict[tuple[int, str, str], list[int]] = defaultdict(list)
        examples: dict[object, Sighting] = {}
        in_one_group, counted = True, set()
        for sighting in timeouts:
            fields, rank = sighting.fields, self._names.rank(sighting)
            in_one_group &= rank == int(fields["member"]) and fields.get("group", "0") == "0"
            if rank is not None and rank in counted:  # the collectives queued behind its first time out too
                continue
            counted.add(rank)
            size = fields.get("size", "") if fields["op"] in _SAME_SIZE_EVERYWHERE else ""
            examples.setdefault(key := (int(fields.get("seq", 0)), fields["op"], size), sighting)
            groups[key] += [] if rank is None else [rank]
        details = [
            f"{name_ranks(set(ranks)) if ranks else 'some rank'}: in {op}"
            + f" of {size} elements" * bool(size)
            + f", number {seq}" * bool(seq)
            for (seq, op, size), ranks in sorted(groups.items())[:6]
        ]
        kind, culprits, summary = self._read_collectives(groups, in_one_group)
        incident = replace(self._plain(kind, culprits, summary, first), details=details)
        assert first.signature is not None
        remedy = "Make every rank call the same collectives, in the same order and size. " * (kind == "desync")
        dumps = [s for s in self._all if s.name == "dump" and self._names.rank(s) in culprits]
        return self._finish(incident, [*examples.values(), *dumps] or [first], remedy + first.signature.remedy)

    def _read_collectives(
        self, groups: dict[tuple[int, str, str], list[int]], in_one_group: bool
    ) -> tuple[Kind, list[int], str]:
        waiters = {rank for ranks in groups.values() for rank in ranks}
        # After one rank's timeout, every rank says whether it has a collective pending.
        dumps = [s.fields for s in self._all if s.name == "dump" and s.fields["group"] == "0"]
        waiters |= {int(dump["member"]) for dump in dumps if dump["begun"] != dump["done"]}
        idle = sorted({int(dump["member"]) for dump in dumps} - waiters)
        sizes = [int(s.fields["world"]) for s in self._all if "world" in s.fields]
        sizes += [rank + 1 for s in self._all if (rank := self._names.rank(s)) is not None]
        silent = sorted(set(range(min(max(sizes, default=0), _MOST_RANKS))) - waiters)
        is_p2p = any(op in ("SEND", "RECV", "COALESCED") for _, op, _ in groups)
        if in_one_group and len(groups) > 1 and not is_p2p:
            culprits = _minority(groups.values())
            same_number = len({seq for seq, _, _ in groups}) == 1
            how = "in kind or size" if same_number else "in how many they have run"
            who = f"{name_ranks(culprits)} fell out of step" if culprits else "the ranks fell out of step"
            return "desync", culprits, f"{who}: their collectives differ {how}"
        if in_one_group and idle and waiters:
            return "hang", idle, f"{name_ranks(idle)} never joined the collective in which the others waited"
        # If most are silent, the log is probably just one node's.
        if in_one_group and self._is_complete and 0 < len(silent) <= len(waiters):
            return (
                "hang",
                silent,
                f"{name_ranks(silent)} never joined a collective and logged no timeout, while the others waited",
            )
        who = name_ranks(waiters) if waiters else "some ranks"
        return "hang", [], f"{who} timed out in a collective, and the log does not show for whom or why"
