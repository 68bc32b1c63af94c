"""The rules by which a candidate's trial earns a label."""

from __future__ import annotations

from collections.abc import Sequence

from inplace_check.facts import Candidate
from inplace_check.patching.changes import Change
from inplace_check.replay.budget import Budget
from inplace_check.verification import sentences
from inplace_check.verification.comparison import Comparison, lost_gradients
from inplace_check.verification.reference import Reference
from inplace_check.verification.trial import Trial
from inplace_check.verification.values import Match
from inplace_check.verification.verdict import Verdict


def label(
    candidate: Candidate, trial: Trial, reference: Reference, not_run: Sequence[Change], budget: Budget
) -> Verdict:
    if trial.diagnoses:
        return Verdict(None, sentences.STILL_FAULTY, tuple(diagnosis.conflict for diagnosis in trial.diagnoses))
    if trial.ending.kind == "error" and trial.ending != reference.trial.ending:
        return Verdict(None, sentences.raises(trial.ending))
    if not reference.trial.faithful:
        return Verdict("unverified", sentences.OUT_OF_MEMORY)
    if reference.loss_is_nan:
        return Verdict("unverified", sentences.NOT_A_NUMBER)
    if "out of time" in (trial.ending.kind, reference.trial.ending.kind):
        return Verdict("unverified", sentences.out_of_time(budget))
    if trial.ending != reference.trial.ending:
        return Verdict("unverified", sentences.ends_elsewhere(trial, reference.trial, budget))
    verdict = _by_results(candidate, trial, reference, budget)
    if verdict.safety is not None and not_run:
        return Verdict("unverified", sentences.not_run(not_run[0]))
    if verdict.safety is not None and _gradients_were_out_of_reach(reference):
        return Verdict("unverified", sentences.no_backward(reference.trial.ending, budget))
    return verdict


def _by_results(candidate: Candidate, trial: Trial, reference: Reference, budget: Budget) -> Verdict:
    comparison = reference.compare(trial)
    evidence = comparison.evidence()
    if comparison.match is Match.SAME:
        return Verdict("same-results", sentences.same(comparison, reference.trial, budget), evidence=evidence)
    if names := lost_gradients(trial, reference.trial, reference.allowances):
        return Verdict(None, sentences.lost(names))
    if comparison.match is Match.NEARLY:
        return Verdict("unverified", sentences.nearly(comparison), evidence=evidence)
    only_leftovers = all(difference.subject in ("tensor", "number") for difference in comparison.differences)
    if candidate.predicts and not _first_forward_differs(comparison):
        reason = sentences.changes_behavior(candidate.predicts, comparison)
        return Verdict("changes-behavior", reason, evidence=evidence, only_leftovers=only_leftovers)
    if all(difference.subject == "tensor" and difference.is_new for difference in comparison.differences):
        # The cell's own temporaries: an alias of the written tensor that no later computation reads.
        return Verdict("changes-behavior", sentences.differs(comparison), evidence=evidence, only_leftovers=True)
    noise = reference.against_itself.differences
    if unsteady := [difference for difference in noise if difference.subject not in ("tensor", "number")]:
        return Verdict("unverified", sentences.unsteady(unsteady[0]))
    return Verdict(None, sentences.FIRST_FORWARD_DIFFERS if candidate.predicts else sentences.differs(comparison))


def _first_forward_differs(comparison: Comparison) -> bool:
    return any(
        (difference.subject, difference.backward_pass, difference.match) == ("loss", 1, Match.DIFFERENT)
        for difference in comparison.differences
    )


def _gradients_were_out_of_reach(reference: Reference) -> bool:
    """A run that ends before any backward pass proves only values, which is enough where no gradient is involved."""
    trial = reference.trial
    if trial.pass_count or trial.ending.kind == "completed":
        return False
    return trial.ending.kind != "bounded" or not all(conflict.code.is_refused_write for conflict in reference.conflicts)
