"""Replays the unchanged code and each candidate, and gives the labels."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch

from inplace_check.diagnosis.diagnose import Diagnosis
from inplace_check.facts import Candidate, Conflict
from inplace_check.patching import stale
from inplace_check.replay.budget import Budget
from inplace_check.replay.errors import OutOfTime, Unreplayable
from inplace_check.replay.leftovers import note_inherited
from inplace_check.replay.runnable import Runnable
from inplace_check.replay.sandbox import Sandbox
from inplace_check.sources.text import Source
from inplace_check.verification import earlier_cells, sentences
from inplace_check.verification.labels import Hearing
from inplace_check.verification.reference import Reference
from inplace_check.verification.trial import Plan, Trial, run_trial
from inplace_check.verification.verdict import Verdict

# The shares of the remaining time for the unchanged code, so that a candidate can follow it as far, and for a
# second try from earlier cells, which may load data or train.
_REFERENCE_SHARE, _SECOND_TRY_SHARE = 0.5, 0.2
# A run shorter than this is timed a second time, since the first one warms up.
_TOO_SHORT_TO_TIME = 0.02
# Each of a step's backward passes may run into a dead graph of its own.
_DEAD_GRAPH_ROUNDS = 4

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

    def investigate(self) -> Investigation:
        if self._runnable is None:
            return Investigation([])
        return self._within_budget(self._investigate, lambda reason: Investigation([], reason))

    def judge(self, candidate: Candidate) -> Verdict:
        if any(source.tree is None for source in candidate.sources):
            return Verdict(None, sentences.NOT_PYTHON)
        if self._runnable is None:
            return Verdict("unverified", sentences.NOT_REPLAYED)
        return self._within_budget(lambda: self._judge(candidate), lambda reason: Verdict("unverified", reason))

    def conclude(self, offers: Sequence[tuple[Candidate, Verdict]]) -> list[tuple[Candidate, Verdict]]:
        """Where the user has a choice, makes the offers' times fit to be compared."""
        return [
            (candidate, self._retimed(candidate, verdict) if offers[1:] else verdict) for candidate, verdict in offers
        ]

    def _within_budget(self, job: Callable[[], _Result], otherwise: Callable[[str], _Result]) -> _Result:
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
        if self._reference().met_older_graph:
            self._cut_dead_graphs()
        reference = self._best_reference()
        if not reference.met_fault:
            return Investigation([], sentences.fault_not_met(reference.trial, self._budget))
        if not reference.earlier:
            stale.note_leaves_reached(reference.runnable.born_after, reference.trial.older_leaves.values())
        return Investigation(reference.trial.diagnoses, sentences.cut_short(reference.trial.ending, self._budget))

    def _cut_dead_graphs(self) -> None:
        """A run that failed before the check may have left its graph in a list or an attribute, and hides the fault.

        Such graphs are cut only if the code then fails by itself. Otherwise an earlier cell made them on purpose.
        """
        from inplace_check.replay.dead_graphs import dead_among

        assert self._sandbox is not None
        first = reference = self._reference()
        born_after, tensors, dead = first.runnable.born_after, self._sandbox.objects.of_type(torch.Tensor), []
        try:
            for _ in range(_DEAD_GRAPH_ROUNDS):
                if not reference.met_older_graph or not (found := dead_among(tensors, reference.trial.failed_graph)):
                    break
                dead += found
                note_inherited(born_after, dead)
                self._references.clear()
                reference = self._reference()
        finally:
            if reference.met_older_graph or not reference.met_fault:
                note_inherited(born_after, ())
                self._references[()] = first

    def _judge(self, candidate: Candidate) -> Verdict:
        reference = self._best_reference()
        if not reference.met_fault:
            return Verdict("unverified", sentences.fault_not_met(reference.trial, self._budget))
        hearing = Hearing(candidate, reference, self._budget)
        if cells := earlier_cells.cells_for_edits(hearing.not_run, reference.runnable):
            reference = self._reference((*cells, *reference.earlier))
            if not reference.met_fault:
                return Verdict("unverified", sentences.not_run(hearing.not_run[0]))
            hearing = Hearing(candidate, reference, self._budget)
        verdict = hearing.verdict()
        # If the failed run already wrote these very values, the difference that a rule predicts cannot show.
        if verdict.safety == "same-results" and candidate.predicts and reference.is_blind:
            reference = self._fresh_reference() or reference
            verdict = Hearing(candidate, reference, self._budget).verdict()
        first = self._reference()
        if verdict.safety is not None and reference is not first and first.trial.ending.kind == "error":
            verdict = replace(verdict, reason=f"{verdict.reason} {sentences.run_first(first.trial.ending)}")
        self._judged_against[id(candidate)] = candidate, reference
        return verdict

    def _retimed(self, candidate: Candidate, verdict: Verdict) -> Verdict:
        evidence = verdict.evidence
        if evidence is None or (seconds := evidence.seconds or math.inf) > _TOO_SHORT_TO_TIME:
            return verdict
        reference = self._judged_against[id(candidate)][1]
        again = self._within_budget(lambda: reference.time(candidate), lambda _: seconds)
        return replace(verdict, evidence=replace(evidence, seconds=min(seconds, again)))

    def _best_reference(self) -> Reference:
        reference = self._reference()
        if reference.met_fault or reference.trial.ending.kind not in ("completed", "error"):
            return reference
        return self._fresh_reference() or reference

    def _fresh_reference(self) -> Reference | None:
        assert self._runnable is not None
        cells = earlier_cells.cells_for_fresh_state(self._conflicts, self._runnable)
        return reference if cells and (reference := self._reference(cells)).met_fault else None

    def _reference(self, earlier: tuple[Source, ...] = ()) -> Reference:
        assert self._runnable is not None
        if earlier not in self._references:
            runnable = self._runnable.preceded_by(earlier) if earlier else self._runnable
            self._references[earlier] = Reference(runnable, earlier, self._conflicts, self._run)
        return self._references[earlier]

    def _run(self, **fields: Any) -> Trial:
        assert self._runnable is not None
        if self._sandbox is None:
            self._sandbox = Sandbox(self._runnable.namespace, self._budget.copy_bytes(), self._deadline)
        now = time.monotonic()
        if now >= self._deadline:
            raise OutOfTime
        share = 1.0 if fields.get("reference") else _SECOND_TRY_SHARE if self._references else _REFERENCE_SHARE
        return run_trial(self._sandbox, Plan(deadline=now + (self._deadline - now) * share, **fields))
