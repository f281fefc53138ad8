"""Pipeline stages mostly run the same ops, one after the other. A later one takes what an earlier one has tuned."""

import itertools
import time
from collections.abc import Sequence

from disttune.cache import Entry
from disttune.comm.mailbox import Address, Mailbox
from disttune.serving.call import LookupKey
from disttune.session.summary import RunSummary

_ANSWER_WITHIN_S = 1.0  # a thread answers, so only a stage that is stopped, or has none, takes longer


class Stages:
    """`earlier` has this rank's counterpart in each earlier stage. The listener lasts as long as `scope`."""

    def __init__(self, mailbox: Mailbox, scope: Address, earlier: Sequence[int], summary: RunSummary) -> None:
        self._mailbox, self._scope, self._earlier, self._summary = mailbox, scope, set(earlier), summary
        self._serials = itertools.count()
        mailbox.listen((*scope, "stage's question"), self._answer)

    def tuned_earlier(self, lookup_keys: Sequence[LookupKey], doing: str) -> list[Entry]:
        """The finished entries that they have made in this block. It never waits for them to tune."""
        if not self._earlier:
            return []
        here, started = (*self._scope, "stage's answer", next(self._serials)), time.monotonic()
        answers: dict[int, list[Entry]] = {}

        def pending() -> set[int]:
            answers.update(self._mailbox.take(here))
            return self._earlier - answers.keys() if time.monotonic() - started < _ANSWER_WITHIN_S else set()

        self._mailbox.send(self._earlier, (*self._scope, "stage's question"), (here, lookup_keys))
        self._mailbox.wait(here, pending, doing, gives_up=True)
        self._earlier &= answers.keys()  # so that silence is paid for once
        return list({entry.key: entry for rank in sorted(answers) for entry in answers[rank]}.values())

    def _answer(self, address: Address, sender: int, question: tuple[Address, Sequence[LookupKey]]) -> None:
        reply_to, lookup_keys = question
        wanted = [(key, environment, None, None) for key, environment, _ in lookup_keys]
        entries = [self._summary.entries.get(key) for key in wanted if key in self._summary.tuned]
        self._mailbox.send([sender], reply_to, [entry for entry in entries if entry is not None and entry.complete])
