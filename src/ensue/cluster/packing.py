"""Moves what a job has made in a mirror into the worker's store, from which the caller fetches it."""

from __future__ import annotations

import os

from ensue import observations, paths
from ensue.cluster import chunks
from ensue.cluster.databases import without_checkpoints
from ensue.cluster.mirror import Mirror
from ensue.cluster.protocol import Change, JobResult, RunJob, holds_workers_path
from ensue.cluster.supply import Supply
from ensue.cluster.translate import Translation
from ensue.errors import EnsueError
from ensue.execute.job import Interventions, Report
from ensue.fingerprint import files
from ensue.fingerprint.states import UNKNOWN
from ensue.records import Value
from ensue.store import packed_place
from ensue.store.capture import Captured
from ensue.store.local import Store
from ensue.store.scanner import Scanner
from ensue.store.unpacking import Finding


class Packer:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._holding_secrets: set[str] = set()  # Digests.

    def discard_secrets(self) -> None:
        for digest in self._holding_secrets:
            self._store.discard(digest)

    def pack(
        self, request: RunJob, report: Report, translation: Translation, mirror: Mirror, supply: Supply
    ) -> JobResult:
        job, trace = request.job, translation.trace()
        # A command's printed result is text, in which one path can stand for another.
        report = report._replace(stdout=report.stdout.replace(os.fsencode(mirror.real("/")), b"/"))
        # What the guard saved in the mirror were only copies.
        result = JobResult(
            report._replace(trace=trace, interventions=Interventions()),
            wrote_outside=translation.wrote_outside,
            unsupplied=_unsupplied(report, translation, mirror, supply),
        )
        if job.kind == "host":  # The caller's own import of the build file has written the same there.
            return result
        scanner = Scanner(mirror.base, job.secrets, job.names_a_secret)
        touched = _touched(request, report, mirror)
        try:
            changes: dict[str, Change] = {}
            for path in touched:
                name = translation.local_name(paths.normal(mirror.real(path), os.getcwd()))
                change = mirror.store_change(path, supply.before(path), name in trace.appended, scanner)
                if change.state != change.before or change.is_appended:
                    changes[name] = change
            changes = without_checkpoints(changes, self._store)
            value, is_unsearchable = self._store_value(report, mirror, scanner)
            result = result._replace(changes=changes, value=value, is_value_unsearchable=is_unsearchable)
        finally:
            mirror.tidy(touched)
        scanner.scan(report.stdout)
        if scanner.found_secret:
            self._holding_secrets |= result.digests()
        captured = Captured(refusal=job.refusal, secret=scanner.found_secret)
        result = result._replace(report=result.report._replace(captured=tuple(captured)))
        made = {digest: self._store.blob_path(digest) for digest in result.digests()}
        if not chunks.are_small(made):
            return result
        return result._replace(small_files=[chunk for batch in chunks.batches(made) for chunk in batch])

    def _store_value(self, report: Report, mirror: Mirror, scanner: Scanner) -> tuple[str, bool]:
        """Return the digest of the task's result, unless that is in the report, and whether it is unsearchable."""
        if "value" not in report.reply:
            return "", False
        value = Value(*report.reply["value"])
        for path in value.paths:
            if mirror.callers(path):
                raise EnsueError(
                    f"its result names {os.path.relpath(path)} by its full path on the worker, which means nothing "
                    "elsewhere; return a path that is relative to the project"
                )
        digest, stored = "", value.data or report.reply["file"]
        finding = packed_place.in_value(stored, [mirror.base])
        scanner.found_root = finding is Finding.FOUND
        scanner.unpack_value(stored)
        if value.data is not None:
            scanner.scan(value.data)
        else:
            digest = self._store.put(scanner.scanned(files.chunks(report.reply["file"])))
            os.unlink(report.reply["file"])
        if scanner.found_root:
            if digest:
                self._store.discard(digest)
            raise EnsueError(holds_workers_path("its result"))
        return digest, finding is Finding.UNREADABLE


def _touched(request: RunJob, report: Report, mirror: Mirror) -> list[str]:
    """Return the caller's paths of all that the job may have changed, seen by the tracer or not."""
    found = [mirror.callers(os.path.abspath(path)) for path in report.trace.written]
    for top in request.surveyed:
        folder, name = (top, "") if os.path.isdir(top) else os.path.split(top)
        path = mirror.callers(os.path.normpath(os.path.join(os.path.realpath(folder), name)))
        found += mirror.changed_below(path) if path else ()
    return [path for path in dict.fromkeys(found) if path]


def _unsupplied(report: Report, translation: Translation, mirror: Mirror, supply: Supply) -> list[str]:
    found = []
    for tokens in report.trace.phases.values():
        for key in tokens:
            path = mirror.callers(os.path.abspath(key[1:])) if key[0] in observations.OF_FILES else ""
            if path and supply.before(path) == UNKNOWN:
                found.append(key[0] + translation.local_name(key[1:]))
    return found
