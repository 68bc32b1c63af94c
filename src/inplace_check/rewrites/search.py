"""Find the few best rewrites that mend a whole cell."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from inplace_check.facts import Candidate, Conflict
from inplace_check.rewrites import splices
from inplace_check.rewrites.live import Live
from inplace_check.rewrites.plans import Plan, plans_for
from inplace_check.rewrites.rule import Change, Fault, Rank
from inplace_check.sources.text import Source, Span
from inplace_check.verification.verdict import Verdict

MAX_OFFERS = 3
MAX_REPLAYS = 16
REPLAYS_AFTER_FIRST_OFFER = 3
MAX_ROUNDS = 6
TRIES_PER_ROUND = 3

Offer = tuple[Candidate, Verdict]


def find_fixes(
    conflicts: Sequence[Conflict], namespace: Mapping[str, Any], judge: Callable[[Candidate], Verdict]
) -> list[Offer]:
    """At most three offers, best first. `judge` replays a candidate; `namespace` is only looked at."""
    search = _Search(namespace, judge)
    offers: list[Offer] = []
    unproven: list[Offer] = []
    leads: set[int] = set()
    for plan in search.plans(conflicts):
        is_enough = not all(verdict.only_leftovers for _, verdict in offers + unproven)
        if search.replays_left <= 0 or (plan.rank == Rank.LAST and is_enough):
            break
        if plan.lead in leads or (offers and offers[0][1].only_leftovers and _has_leftovers(plan)):
            continue
        offer = search.pursue(_Draft(), plan, conflicts)
        if offer is None or any(offer[0].title == other.title for other, _ in offers + unproven):
            continue
        leads.add(plan.lead)
        search.replays_left = min(search.replays_left, REPLAYS_AFTER_FIRST_OFFER)
        if offer[1].safety == "unverified":
            # The obstacle may be this edit's own, so the search goes on, but for a proven fix or a real choice only.
            unproven += [offer] if not (offers or unproven) or _has_rival(plan) else []
            continue
        offers.append(offer)
        # After a plain fix that keeps results, a lesser one is only more to read and to wait for.
        if len(offers) == MAX_OFFERS or (offer[1].safety == "same-results" and not _has_rival(plan)):
            break
    return (sorted(offers, key=lambda offer: offer[1].only_leftovers) + unproven)[:MAX_OFFERS]


def _has_rival(plan: Plan) -> bool:
    return any(change.has_rival or change.predicts for change in plan.changes)


def _has_leftovers(plan: Plan) -> bool:
    return any(change.leftovers for change in plan.changes)


@dataclass(frozen=True)
class _Draft:
    """The edits so far, and the conflicts that they set out to mend."""

    sources: tuple[Source, ...] = ()
    changes: tuple[Change, ...] = ()
    met: tuple[frozenset[tuple[Any, ...]], ...] = ()

    def extended(self, plan: Plan, conflicts: Sequence[Conflict]) -> _Draft | None:
        edited = {source.original: source for source in self.sources}
        for source in dict.fromkeys(splice.source for splice in plan.splices):
            new = splices.apply(source, (splice for splice in plan.splices if splice.source is source))
            if new.tree is None or edited.get(source.original, source).text != source.text:
                return None
            edited[source.original] = new
        sources = tuple(source for source in edited.values() if source.text != source.original.text)
        return _Draft(sources, self.changes + plan.changes, (*self.met, frozenset(map(_identity, conflicts))))

    def candidate(self) -> Candidate:
        titles = _distinct(change.title for change in self.changes)
        title = ", and ".join([titles[0], *(title[0].lower() + title[1:] for title in titles[1:2])])
        firsts = {change.title: change for change in reversed(self.changes)}
        why = " ".join(firsts[title].why for title in titles[:2])
        predicts = _distinct(text for change in self.changes for text in (change.predicts, change.leftovers) if text)
        settings = {(id(s.target), s.attribute): s for change in self.changes for s in change.settings}
        title += ", with more changes" if len(titles) > 2 else ""
        onlooker = next((change.onlooker for change in self.changes if change.onlooker), None)
        return Candidate(title, why, self.sources, tuple(settings.values()), " ".join(predicts[:3]) or None, onlooker)

    def foresaw(self, verdict: Verdict) -> bool:
        """A rule that expects only other leftovers does not excuse other training."""
        is_free_to_differ = any(change.predicts for change in self.changes)
        return verdict.safety != "changes-behavior" or is_free_to_differ or verdict.only_leftovers


class _Search:
    def __init__(self, namespace: Mapping[str, Any], judge: Callable[[Candidate], Verdict]) -> None:
        self._namespace = namespace
        self._judge = judge
        self._tried: set[frozenset[str]] = set()
        self.replays_left = MAX_REPLAYS

    def plans(self, conflicts: Sequence[Conflict]) -> Iterator[Plan]:
        live = Live(self._namespace, conflicts)
        return plans_for([Fault(conflict, conflicts, live) for conflict in conflicts])

    def pursue(self, so_far: _Draft, plan: Plan, conflicts: Sequence[Conflict]) -> Offer | None:
        """Judges the plan, and goes on from whatever conflicts it leaves."""
        draft = so_far.extended(plan, conflicts)
        if draft is None or not draft.sources or self.replays_left <= 0:
            return None
        if (texts := frozenset(source.text for source in draft.sources)) in self._tried:
            return None
        self._tried.add(texts)
        self.replays_left -= 1
        candidate = draft.candidate()
        verdict = self._judge(candidate)
        if verdict.safety is not None:
            is_whole = plan.is_complete or verdict.safety != "unverified"
            return (candidate, verdict) if is_whole and draft.foresaw(verdict) else None
        left = frozenset(map(_identity, verdict.remaining))
        if not left or len(draft.met) == MAX_ROUNDS or any(left >= earlier for earlier in draft.met):
            return None
        helpful = tuple(answer for answer in plan.answers if _identity(answer[0]) not in left)
        if 0 < len(helpful) < len(plan.answers):
            return self.pursue(so_far, replace(plan, answers=helpful, is_complete=False), conflicts)
        further = itertools.islice(self.plans(verdict.remaining), TRIES_PER_ROUND)
        return next(filter(None, (self.pursue(draft, plan, verdict.remaining) for plan in further)), None)


def _identity(conflict: Conflict) -> tuple[Any, ...]:
    """Recognises a conflict after edits have moved its lines."""
    saves = {(save.node, _uncopied(span)) for save in conflict.saves if (span := save.operand or save.call.span)}
    writes = [write.call.span if not saves else write.target or write.call.span for write in conflict.writes[:1]]
    carriers = frozenset(carrier.name for carrier in conflict.carriers)
    return conflict.code, frozenset(saves), carriers, *(_uncopied(span) for span in writes if span)


def _uncopied(span: Span) -> str:
    return span.text.replace(".clone()", "")


def _distinct(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(texts))
