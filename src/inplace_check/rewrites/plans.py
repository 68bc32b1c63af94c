"""Combining the rules' answers to single conflicts into plans for the whole cell."""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from inplace_check.codes import Code
from inplace_check.facts import Conflict
from inplace_check.rewrites.catalogue import RULES
from inplace_check.rewrites.layout import Unfit
from inplace_check.rewrites.onlookers import onlooker_of
from inplace_check.rewrites.rule import Change, Family, Fault, Rank, Rule, family_of
from inplace_check.rewrites.splices import Splice
from inplace_check.rewrites.writes import Write
from inplace_check.support import warn_of_bug

# A fresh tensor in the variable does not help a later write of these kinds.
_EACH_WRITE_FAILS = (Code.OUT_ARGUMENT, Code.OVERLAPPING_OPERAND)


@dataclass(frozen=True)
class Option:
    """One way to mend one conflict. `variant` counts the rule's earlier answers; `rewritten` are whole writes."""

    rule: int
    variant: int
    rank: Rank
    changes: tuple[Change, ...]
    rewritten: frozenset[ast.AST] = frozenset()


@dataclass(frozen=True)
class Plan:
    """`lead` is the rule that was preferred wherever it fits."""

    lead: int
    rank: Rank
    answers: tuple[tuple[Conflict, tuple[Change, ...]], ...]
    is_complete: bool

    @property
    def changes(self) -> tuple[Change, ...]:
        return tuple(change for _, changes in self.answers for change in changes)

    @property
    def splices(self) -> list[Splice]:
        return list(dict.fromkeys(splice for change in self.changes for splice in change.splices))


def plans_for(faults: Sequence[Fault]) -> Iterator[Plan]:
    """Distinct plans, the likeliest first."""
    if any(family_of(fault.conflict) is Family.REFUSAL for fault in faults):
        # Past a refused write the replay only imitates the code, and the graph that it leaves may not be the real one.
        faults = [fault for fault in faults if family_of(fault.conflict) is not Family.STALE_GRAPH]
    menus = [options_for(fault) for fault in faults]
    leads = sorted({(option.rank, option.rule, option.variant) for menu in menus for option in menu})
    seen: set[frozenset[Splice]] = set()
    for rank, rule, variant in leads:
        ordered = [sorted(menu, key=lambda o: (o.rank, o.rule, o.variant) != (rank, rule, variant)) for menu in menus]
        # Once the first choices have been tried, any of them may be what failed, so the safest fill the gaps.
        if seen and rank >= Rank.FALLBACK:
            ordered = [sorted(menu, key=lambda o: (o.rule != rule, o.rank != Rank.FALLBACK)) for menu in ordered]
        plan = _combine(rule, rank, zip(faults, ordered, strict=True))
        if (key := frozenset(plan.splices)) not in seen:
            seen.add(key)
            yield plan


def _combine(lead: int, rank: Rank, menus: Iterable[tuple[Fault, list[Option]]]) -> Plan:
    answers = []
    changes: list[Change] = []
    splices: set[Splice] = set()
    rewritten: set[ast.AST] = set()
    is_complete = True
    for fault, menu in sorted(menus, key=lambda pair: not pair[1] or pair[1][0].rule != lead):
        if fault.writes and all(_is_mended(write, fault, rewritten, changes) for write in fault.writes):
            continue
        for option in menu:
            new = {splice for change in option.changes for splice in change.splices} - splices
            if not any(one.collides(other) for one in new for other in splices):
                if new:
                    answers.append((fault.conflict, option.changes))
                    changes += option.changes
                splices |= new
                rewritten |= option.rewritten
                break
        else:
            is_complete = False
    return Plan(lead, rank, tuple(answers), is_complete)


def _is_mended(write: Write, fault: Fault, rewritten: set[ast.AST], changes: list[Change]) -> bool:
    if write.node in rewritten and not fault.saves_in(write.statement):
        return True
    return family_of(fault.conflict) is Family.REFUSAL and _is_spared(write, fault, changes)


def _is_spared(write: Write, fault: Fault, changes: Iterable[Change]) -> bool:
    return fault.conflict.code not in _EACH_WRITE_FAILS and any(write.follows(change.rebinds) for change in changes)


def options_for(fault: Fault) -> list[Option]:
    rules = [(number, rule) for number, rule in enumerate(RULES) if family_of(fault.conflict) in rule.mends]
    options: list[Option] = []
    for number, rule in rules:
        if rule.propose:
            changes = _usable(rule.propose(fault), fault.writes[:1])
            options += [Option(number, variant, change.rank, (change,)) for variant, change in enumerate(changes)]
        elif rule.rewrite and fault.writes:
            for variant, change in enumerate(_usable(rule.rewrite(fault.writes[0], fault), fault.writes[:1])):
                first = Option(number, variant, change.rank, (change,), frozenset([fault.writes[0].node]))
                options.append(_with_later_writes(first, fault, [rule, *(other for _, other in rules)]))
    return sorted(options, key=lambda option: (option.rank, option.rule, option.variant))


def _with_later_writes(option: Option, fault: Fault, rules: list[Rule]) -> Option:
    for write in fault.writes[1:]:
        if write.node in option.rewritten or _is_spared(write, fault, option.changes):
            continue
        taken = [splice for change in option.changes for splice in change.splices]
        answers = [change for rule in rules if rule.rewrite for change in _usable(rule.rewrite(write, fault), [write])]
        fitting = [c for c in answers if not any(new.collides(old) for new in c.splices for old in taken)]
        if not fitting:
            return dataclasses.replace(option, rank=Rank.LAST)
        best = min(fitting, key=lambda change: change.rank)
        changes, rewritten = (*option.changes, best), option.rewritten | {write.node}
        option = dataclasses.replace(option, rank=max(option.rank, best.rank), changes=changes, rewritten=rewritten)
    return option


def _usable(changes: Iterable[Change], writes: Sequence[Write]) -> list[Change]:
    found = []
    try:
        for change in changes:
            if change.splices and all(splice.source.editable for splice in change.splices):
                found.append(_with_onlooker(change, writes))
    except Unfit:
        pass
    except Exception as bug:
        warn_of_bug(bug, "one kind of fix was left out")
    return found


def _with_onlooker(change: Change, writes: Sequence[Write]) -> Change:
    if not writes or not (change.rebinds or change.leftovers):
        return change
    return dataclasses.replace(change, onlooker=onlooker_of(writes[0], is_rebound=change.rebinds is not None))
