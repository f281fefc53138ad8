"""What a call does in FlashInfer's tuning mode: its buckets are tuned, prepared, and handed to FlashInfer's cache."""

import contextlib
import threading
from collections.abc import Iterator

import torch

from disttune.comm import DistributedError
from disttune.comm.traffic import communication_barred, has_other_ranks
from disttune.integrations.flashinfer import internals
from disttune.integrations.flashinfer.request import Request
from disttune.integrations.flashinfer.runner import Trials
from disttune.log import describe_error
from disttune.session.scope import Scope
from disttune.spec import FALLBACK
from disttune.tuner import AutoTuner
from disttune.verify.state import CannotRestoreError


class _Thread(threading.local):
    outer: Trials | None = None  # of the call that is being tuned


_thread = _Thread()


def is_nested() -> bool:
    """Whether a runner that is being tuned makes this call. Then it can't wait for the ranks of FlashInfer's group."""
    return _thread.outer is not None


def note_ranking() -> None:
    if _thread.outer is not None:
        _thread.outer.lists_by_ranking = True


def tune(request: Request, trials: Trials, scope: Scope) -> bool:
    """Returns whether the same call can skip this from now on."""
    outer, chooser = _thread.outer, AutoTuner.get().chooser
    # A runner builds its tactics from a shortlist, and those are checked as a whole.
    is_shortlist = outer is not None and request.after is not None
    call = request.call(trials, checks=not is_shortlist)
    scope.notices.said(("unverified", request.site.op))  # the takeover says what becomes of such a bucket
    _thread.outer = trials
    try:
        with chooser.turn(call) as has_turn:
            if has_turn and request.after is None:
                _compile_ahead(request, trials)
                _rank_parts(request, trials)
        is_settled = chooser.tune(call, scope)
    finally:
        _thread.outer = outer
    if trials.unstorable is not None:
        request.site.warn(
            "unstorable", f"%r has tactics that can't be stored, and so aren't tried: {trials.unstorable}"
        )
    return is_settled


def communicates(request: Request, trials: Trials) -> bool:
    """Whether the default does. Every rank finds that alike, whatever its budget, and nothing is sent."""
    if is_nested() or not trials.profiles or not has_other_ranks():
        return False
    runner, profile = request.runners[0], trials.profiles[0]
    _thread.outer = trials
    try:
        with AutoTuner.get().chooser.turn(request.call(trials)) as has_turn, communication_barred() as barred:
            if has_turn:
                with _failures_ignored(), trials.undone(request.inputs, trials.kwargs):
                    inputs = trials.build(profile)
                    if internals.needs_preparation(runner):
                        internals.prepare(runner, inputs, [FALLBACK], profile, trials.kwargs)
                    with internals.measuring():
                        runner(inputs, tactic=FALLBACK, **trials.kwargs)
            return barred.attempt is not None
    finally:
        _thread.outer = None


def hand_over(request: Request, trials: Trials, *, has_tuned: bool) -> None:
    """Leave the runners and FlashInfer's cache as its own tuning would."""
    picks = []
    for profile in trials.profiles:
        lookup = request.look_up(shapes := profile.get_opt_shapes())
        if not lookup.has_pick:
            # The call's own bucket is counted with the call.
            if not has_tuned and request.bucket(shapes) != request.bucket(request.shapes):
                request.site.count(lookup)
        # In FlashInfer's file, a default that has won no race would keep its own tuner from ever trying.
        elif not (lookup.entry and lookup.entry.evidence.kept_default):
            picks.append((profile, lookup))
    unprepared = [
        (profile, runner, lookup.tactic)
        for profile, lookup in picks
        if (lookup.runner_index, lookup.tactic) != (0, FALLBACK)
        and internals.needs_preparation(runner := request.runners[lookup.runner_index])
    ]
    try:
        with trials.undone(request.inputs, trials.kwargs) if unprepared else contextlib.nullcontext():
            for profile, runner, tactic in unprepared:
                internals.prepare(runner, trials.build(profile), [tactic], profile, trials.kwargs)
    except (torch.OutOfMemoryError, CannotRestoreError) as error:
        cause = describe_error(error).replace("%", "%%")
        request.site.warn("unprepared", f"the picks of %r run unprepared, as from FlashInfer's own file: {cause}")
    for profile, lookup in picks:
        found, time_us = (
            (True, lookup.runner_index, lookup.tactic, profile),
            lookup.entry and lookup.entry.evidence.time_us,
        )
        internals.publish(request.tuner, request.op, request.runners, request.config, request.inputs, found, time_us)


def _compile_ahead(request: Request, trials: Trials) -> None:
    missing = [profile for profile in trials.profiles if not request.look_up(profile.get_opt_shapes()).has_pick]
    for runner in request.runners if missing else ():
        with contextlib.suppress(Exception):  # it is a hint, to FlashInfer too
            internals.compile_ahead(request.tuner, request.op, runner, request.inputs, missing)


def _rank_parts(request: Request, trials: Trials) -> None:
    """Inside the op's own tuning each rank would rank them alone, and the ranks would list different tactics."""
    with _failures_ignored(), trials.undone(request.inputs, trials.kwargs), communication_barred():
        for profile in trials.profiles:
            inputs = trials.build(profile)
            for runner in request.runners:
                runner.get_valid_tactics(inputs, profile)
            if not trials.lists_by_ranking:
                return


@contextlib.contextmanager
def _failures_ignored() -> Iterator[None]:
    try:
        yield
    except DistributedError:
        raise
    except Exception:  # the tuning meets it again, and tells all the ranks
        return
