"""What a cache can tell about an op's tactics: which one a user's text means, and whether to refuse it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from disttune.cache import Entry, describe_tactic, tactic_text
from disttune.cache.pins import name_among
from disttune.cache.tactics import without_modules
from disttune.cli import rows
from disttune.cli.cache_input import known_choices, listing
from disttune.cli.files.tactic_parser import parse_tactic
from disttune.cli.terminal import UsageError

_OUR_RUNNERS = ("Tactics", "Triton")  # of a tunable function and of a kernel: always alone, and unknown to users


class Choice(NamedTuple):
    runner: str | None
    tactic: Any  # encoded


class _Known(NamedTuple):
    runner: str
    tactic: Any
    label: str  # as `show` prints it


def _text(tactic: Any) -> str:
    return without_modules(tactic_text(tactic))


class KnownTactics:
    """From the picks and the evidence of an op's entries."""

    def __init__(self, op: str, entries: Sequence[Entry]) -> None:
        self._op = op
        self._known: dict[tuple[str, str], _Known] = {}
        self._failures: dict[tuple[str, str], str] = {}
        self._runners: dict[str, str] = {}  # what a pin calls each, by what a user may call it
        self._is_whole = bool(entries)  # the entries name every candidate that was listed
        self._has_several_runners = any(len(entry.key.runners) > 1 for entry in entries)
        for entry in sorted(entries, key=lambda entry: -entry.tuned_at_us):  # the newest knows the classes best
            self._learn(entry)

    def _learn(self, entry: Entry) -> None:
        for identity in entry.key.runners:
            name = name_among(identity, entry.key.runners)
            self._runners |= {identity: name, name: name}
        evidence, named = entry.evidence, set()
        found = [(name_among(entry.runner, entry.key.runners), entry.tactic)]
        trials = *evidence.finalists, *evidence.failures, *evidence.set_aside, *evidence.others
        found += [(trial.runner, trial.tactic) for trial in trials]
        for runner, tactic in found:
            # A function's default is pinned by its name, which holds even if the list is put in another order.
            own = evidence.named_default[0] if tactic == -1 and evidence.named_default not in ((), (-1,)) else tactic
            named.add(key := (runner, _text(own)))
            if key not in self._known:
                self._known[key] = _Known(runner, own, rows.tactic_label(entry, tactic).removesuffix(rows.DEFAULT))
        for failure in evidence.failures:
            where = f"in {rows.bucket_text(entry)} ({failure.kind}: {failure.message})"
            self._failures.setdefault((failure.runner, _text(failure.tactic)), where)
        self._is_whole &= evidence.listed == len(named)

    def choice_for(self, text: str) -> Choice:
        text = text.strip().removesuffix(rows.PINNED).removesuffix(rows.DEFAULT)
        prefix = max((name for name in self._runners if text.startswith(f"{name} ")), key=len, default=None)
        runner, text = (None, text) if prefix is None else (self._runners[prefix], text[len(prefix) :].strip())
        if text == "default":
            return Choice(runner, -1)
        known = [item for item in self._known.values() if runner in (None, item.runner)]
        matches = [item for item in known if text in (item.label, rows.tactic_words(item.tactic))]
        matches = matches or [item for item in known if item.tactic == text]
        if not matches:
            tactic = parse_tactic(text, [item.tactic for item in self._known.values()])
            if not (matches := [item for item in known if _text(item.tactic) == _text(tactic)]):
                return Choice(runner, tactic) if runner or tactic == -1 else self._for_any_runner(tactic, text)
        runners = sorted({item.runner for item in matches})
        if len(runners) > 1 and self._has_several_runners:
            raise UsageError(
                f"several runners have the tactic {text}: write {listing(self._each(runners, text), ' or ')}"
            )
        return Choice(self._only(runners), matches[0].tactic)

    def _for_any_runner(self, tactic: Any, text: str) -> Choice:
        runners = sorted(set(self._runners.values()))
        if self._has_several_runners:
            raise UsageError(
                f"the file doesn't say which runner has the tactic {text}{known_choices(self._labels())} "
                f"(to pin another, write {listing(self._each(runners, text), ' or ')})"
            )
        return Choice(self._only(runners), tactic)

    def _only(self, runners: list[str]) -> str | None:
        """Even an op's one runner is named, so that the pin still holds when it gets another."""
        is_ours = not self._has_several_runners and all(runner in _OUR_RUNNERS for runner in runners)
        return runners[0] if len(runners) == 1 and not is_ours else None

    def objection_to(self, choice: Choice) -> str | None:
        """Why it is a mistake, if the file can tell."""
        shown, text = describe_tactic(choice.tactic), _text(choice.tactic)
        for (runner, failed), failure in self._failures.items():
            if failed == text and choice.runner in (None, runner):
                return f"{shown} failed when {self._op} was tuned, {failure}"
        if self._is_whole and not self.has(choice):
            return f"{self._op} has no tactic {shown}{known_choices(self._labels())}"
        return None

    def has(self, choice: Choice) -> bool:
        text = _text(choice.tactic)
        return choice.tactic == -1 or any(text == known and choice.runner in (None, r) for r, known in self._known)

    def _labels(self) -> set[str]:
        return {f"{k.runner} {k.label}" if self._has_several_runners else k.label for k in self._known.values()}

    @staticmethod
    def _each(runners: list[str], text: str) -> list[str]:
        return [f'"{runner} {text}"' for runner in runners]
