"""Replays the unchanged code and each candidate, and gives the labels."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from inplace_check.diagnosis.diagnose import Diagnosis
from inplace_check.facts import Candidate, Conflict
from inplace_check.patching import stale
from inplace_check.patching.changes import Change, changes_of
from inplace_check.replay.budget import Budget
from inplace_check.replay.compiling import filename_of
from inplace_check.replay.errors import OutOfTime, Unreplayable
from inplace_check.replay.runnable import Runnable
from inplace_check.replay.sandbox import Sandbox
from inplace_check.sources.text import Source
from inplace_check.verification import sentences
from inplace_check.verification.labels import label
from inplace_check.verification.reference import Reference
from inplace_check.verification.trial import Plan, Trial, run_trial
from inplace_check.verification.values import Match
from inplace_check.verification.verdict import Verdict

# The unchanged code may take this share of the time that is left, so that a candidate can follow it as far.
_REFERENCE_SHARE = 0.45
# A run shorter than this is timed a second time, since the first one warms up.
_TOO_SHORT_TO_TIME = 0.03

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Investigation:
    """`diagnoses` is empty if the fault did not recur. `note` says why not, or why the replay was cut short."""

    diagnoses: list[Diagnosis]
    note: str | None = None


class Verifier:
    """The user's state is back in place whenever a method returns or raises."""

    def __init__(self, runnable: Runnable | None, conflicts: Sequence[Conflict], budget: Budget) -> None:
        self._runnable = runnable
        self._conflicts = conflicts
        self._budget = budget
        self._seconds_left = budget.seconds
        self._deadline = 0.0
        self._sandbox: Sandbox | None = None
        self._references: dict[tuple[Source, ...], Reference] = {}
        self._judged_against: dict[int, tuple[Candidate, Reference]] = {}
        self._obstacle = sentences.NOT_RUNNABLE if runnable is None else None

    def investigate(self) -> Investigation:
        return self._within_budget(self._investigate, lambda reason: Investigation([], reason))

    def judge(self, candidate: Candidate) -> Verdict:
        return self._within_budget(lambda: self._judge(candidate), lambda reason: Verdict("unverified", reason))

    def conclude(self, offers: Sequence[tuple[Candidate, Verdict]]) -> list[tuple[Candidate, Verdict]]:
        """Runs each verified offer once more, with PyTorch's own check and no recorder, and times it."""
        concluded = []
        for candidate, verdict in offers:
            if verdict.safety != "unverified" and id(candidate) in self._judged_against:
                verdict = self._confirmed(candidate, verdict, timed_twice=len(offers) > 1)
            if verdict.safety is not None:
                concluded.append((candidate, verdict))
        return concluded

    def _within_budget(self, job: Callable[[], _Result], otherwise: Callable[[str], _Result]) -> _Result:
        if self._obstacle:
            return otherwise(self._obstacle)
        self._deadline = time.monotonic() + self._seconds_left
        try:
            return job()
        except OutOfTime:
            return otherwise(sentences.out_of_time(self._budget))
        except Unreplayable as obstacle:
            return otherwise(str(obstacle))
        finally:
            self._seconds_left = self._deadline - time.monotonic()

    def _investigate(self) -> Investigation:
        reference = self._reference()
        if not reference.met_fault:
            return Investigation([], sentences.fault_not_met(reference.trial, self._budget))
        stale.note_leaves_reached(reference.runnable.born_after, reference.trial.older_leaves.values())
        return Investigation(reference.trial.diagnoses, sentences.cut_short(reference.trial.ending, self._budget))

    def _judge(self, candidate: Candidate) -> Verdict:
        if any(source.tree is None for source in candidate.sources):
            return Verdict(None, "The edited code is not valid Python.")
        reference = self._reference()
        if not reference.met_fault:
            return Verdict("unverified", sentences.fault_not_met(reference.trial, self._budget))
        trial = reference.try_out(candidate)
        if earlier := _cells_to_run_first(_not_run(candidate, trial), reference.runnable):
            reference = self._reference(earlier)
            if not reference.met_fault:
                return Verdict("unverified", sentences.fault_not_met(reference.trial, self._budget))
            trial = reference.try_out(candidate)
        self._judged_against[id(candidate)] = candidate, reference
        return label(candidate, trial, reference, _not_run(candidate, trial), self._budget)

    def _confirmed(self, candidate: Candidate, verdict: Verdict, *, timed_twice: bool) -> Verdict:
        def confirm() -> Verdict:
            reference = self._judged_against[id(candidate)][1]
            trial = reference.try_out(candidate, plain=True)
            if trial.ending.kind == "error" and trial.ending != reference.trial.ending:
                return Verdict(None, sentences.raises(trial.ending))
            if trial.ending.kind != reference.trial.ending.kind or verdict.evidence is None:
                return verdict
            if verdict.safety == "same-results" and (comparison := reference.compare(trial)).match is not Match.SAME:
                return Verdict("unverified", sentences.plain_run_differs(comparison))
            seconds = trial.seconds
            if timed_twice and seconds < _TOO_SHORT_TO_TIME:
                seconds = min(seconds, reference.try_out(candidate, plain=True).seconds)
            return replace(verdict, evidence=replace(verdict.evidence, seconds=seconds))

        # The recorder makes the same check as PyTorch, so the verdict stands if there is no time to confirm it.
        return self._within_budget(confirm, lambda _: verdict)

    def _reference(self, earlier: tuple[Source, ...] = ()) -> Reference:
        assert self._runnable is not None
        if earlier not in self._references:
            runnable = self._runnable.preceded_by(earlier) if earlier else self._runnable
            self._references[earlier] = Reference(runnable, self._conflicts, self._run)
        return self._references[earlier]

    def _run(self, **fields: Any) -> Trial:
        assert self._runnable is not None
        if self._sandbox is None:
            self._sandbox = Sandbox(self._runnable.namespace, self._budget.copy_bytes(), self._deadline)
        now = time.monotonic()
        if now >= self._deadline:
            raise OutOfTime
        deadline = self._deadline if fields.get("reference") else now + (self._deadline - now) * _REFERENCE_SHARE
        return run_trial(self._sandbox, Plan(deadline=deadline, **fields))


def _not_run(candidate: Candidate, trial: Trial) -> list[Change]:
    changes = [change for source in candidate.sources for change in changes_of(source, candidate.settings)]
    return [
        change
        for change in changes
        if trial.lines.isdisjoint((filename_of(change.source), line) for line in change.lines)
    ]


def _cells_to_run_first(not_run: Sequence[Change], runnable: Runnable) -> tuple[Source, ...]:
    """Earlier cells with an edit to the code that builds an object, which takes effect only when they run."""
    replayed = {cell.origin.digest for cell in runnable.cells}
    originals = [change.source.original for change in not_run if change.is_top_level or change.builds]
    cells = (cell for cell in originals if cell.origin.kind == "cell" and cell.origin.digest not in replayed)
    return tuple(dict.fromkeys(cells))
