"""Tuning the buckets that production missed, from a call that differs from them only in its dynamic sizes.

They are tuned during that call, since only then are its arguments, its streams and its group of ranks sure to be there.
"""

import contextlib
import copy
import math
from collections.abc import Iterator
from typing import NamedTuple

from disttune.cache.miss_file import LoggedMiss
from disttune.cache.text import shapes_text
from disttune.log import describe_error
from disttune.selection.joining import meets_at_every_call, notes_of_all
from disttune.selection.participant import Participant
from disttune.selection.tune_call import participant_in, settle, tune_call
from disttune.serving.call import Call, Candidate
from disttune.serving.miss_reasons import differences
from disttune.session.missed import FAILED, TUNED, UNLIKE, MissedBuckets, Outcome
from disttune.session.scope import Scope
from disttune.spec.signature import inputs_text
from disttune.spec.space import Bucket, BucketSpace, Shapes


class _Place(NamedTuple):
    rounding: tuple[int, ...]
    bucket: Bucket
    key_shapes: Shapes  # only for an op that keeps its buckets to itself


class _Wish(NamedTuple):
    calls: int
    sizes: Bucket  # that production has called it with, so that the pick is checked there too


def tune_with_misses(call: Call, scope: Scope, missed: MissedBuckets) -> bool:
    """As `tune_call`, but first the logged misses that `call` can stand for, one at a time, the most frequent first."""
    own, is_nested = participant_in(call, scope), bool(scope.state.ops_in_progress)
    if is_nested and own.lockstep:  # its ranks meet only at calls outside trials
        return tune_call(call, scope)
    wishes, places = _wishes(own, missed)
    if meets_at_every_call(own) and not is_nested:
        # Their keys may differ, as shards do, but they must tune the same buckets in the same order.
        subject = f"listing the logged misses of {call.op!r} ({len(own.space.current)} dynamic)"
        everyones, wishes = notes_of_all(own, subject, wishes), {}
        for theirs in everyones:
            wishes |= {place: max(wish, wishes.get(place, wish)) for place, wish in theirs.items()}
    for place, wish in sorted(wishes.items(), key=lambda item: (-item[1].calls, item[0])):
        participant = participant_in(_resized(_in_bucket(call, place.key_shapes), wish.sizes), scope)
        participant.rounding, participant.space = place.rounding, participant.call.space(place.rounding)
        with _yielding_to_commoner(participant, missed, wish.calls):
            settle(participant, [place.bucket])
        missed.note({i: _outcome(participant, place.bucket, missed.misses[i]) for i in places.get(place, ())})
    with _yielding_to_commoner(own, missed, 0):
        return tune_call(call, scope)


def _wishes(own: Participant, missed: MissedBuckets) -> tuple[dict[_Place, _Wish], dict[_Place, list[int]]]:
    """The buckets to tune, and the misses in each."""
    lookup_key = own.lookup_key(own.space.current)
    wishes: dict[_Place, _Wish] = {}
    places: dict[_Place, list[int]] = {}
    unlike: dict[int, Outcome] = {}
    for index, miss in missed.to_compare(own.call.op, lookup_key).items():
        try:
            call = _in_bucket(own.call, miss.key.shapes)
            sizes = _dynamic_sizes(call, miss)
            # The text leaves out dimensions of size 1, so it is taken at the miss's own.
            is_like = list(map(len, miss.key.shapes)) == list(map(len, lookup_key[0].shapes))
            shapes = miss.key.shapes if is_like else lookup_key[0].shapes
            inputs = inputs_text(call.config, call.inputs, shapes, takes_gaps=call.traits.is_ready_made)
            # After an upgrade, the log still says which sizes production has.
            theirs = miss.key, miss.environment._replace(libraries=call.environment.libraries), miss.group_size
            reasons = differences(theirs, (lookup_key[0]._replace(inputs=inputs), *lookup_key[1:]), "called with")
            if sizes is None:
                reasons.append(f"other sizes in dimensions that aren't dynamic: called with {shapes_text(call.shapes)}")
            if reasons or sizes is None:
                unlike[index] = UNLIKE + len(reasons), "; ".join(reasons)
                continue
            resized = _resized(call, sizes)
            rounding = () if resized.space(own.rounding).is_beyond(own.rounding) else own.rounding
            space = resized.space(rounding)
            space.profile(space.current)
        except Exception as error:  # the op's own functions needn't know every size
            unlike[index] = UNLIKE, f"the op has no bucket for this size: {describe_error(error)}"
            continue
        place = _Place(rounding, space.current, () if call is own.call else miss.key.shapes)
        known = wishes.get(place, _Wish(0, sizes))
        wishes[place] = _Wish(known.calls + miss.calls, max(known.sizes, sizes))
        places.setdefault(place, []).append(index)
    missed.note(unlike)
    return wishes, places


def _dynamic_sizes(call: Call, miss: LoggedMiss) -> Bucket | None:
    """None if the miss differs from the call in another size of the key."""
    space = call.space()
    if not space.sizes:
        return () if space.key_shapes(()) == miss.key.shapes else None
    if [bool(shape) for shape in miss.shapes] != [bool(shape) for shape in call.shapes]:
        return None
    try:
        theirs = BucketSpace(call.config, tuple(s or own for s, own in zip(miss.shapes, call.shapes, strict=True)))
    except ValueError:  # it has too few dimensions
        return None
    return theirs.sizes if theirs.key_shapes(theirs.sizes) == space.key_shapes(theirs.sizes) else None


def _in_bucket(call: Call, key_shapes: Shapes) -> Call:
    inputs = call.traits.inputs_for(call.inputs, key_shapes)
    return call if inputs is None else Call(call.op, call.runners, call.config, inputs, call.kwargs)


def _resized(call: Call, sizes: Bucket) -> Call:
    """It keeps the call's tensors, from which each bucket's are built. Only the dynamic sizes come from the log."""
    resized, shapes = copy.copy(call), call.space().profile(sizes).get_opt_shapes()
    resized.shapes = tuple(shape or own for shape, own in zip(shapes, call.shapes, strict=True))
    return resized


@contextlib.contextmanager
def _yielding_to_commoner(participant: Participant, missed: MissedBuckets, calls: int) -> Iterator[None]:
    """Under a budget, time is kept for more frequent misses whose op the program has yet to call."""
    scope, whole = participant.scope, participant.scope.budget
    if whole.left_s == math.inf or scope.state.ops_in_progress:
        yield
        return
    ahead = missed.count_ahead(calls, participant.call.environment.device, scope.state.table)
    try:
        with missed.leaving_time_for(ahead, whole, scope.session.summary) as scope.budget:
            yield
    finally:
        scope.budget = whole


def _outcome(participant: Participant, bucket: Bucket, miss: LoggedMiss) -> Outcome:
    call, scope, lookup_key = participant.call, participant.scope, participant.lookup_key(bucket)
    if participant.pinned_pick(lookup_key) is not None:
        return TUNED, call.environment.libraries
    if scope.state.table.pins.find(lookup_key) is not None:
        return FAILED, "its pin can't be used: unpin it"
    entry = participant.entry_at(lookup_key)
    if entry is None or not isinstance(participant.settled_pick(bucket), Candidate):
        return FAILED, scope.session.summary.untuned.get(call.op, "its group didn't meet")
    if entry.tuning_id == miss.refused:
        return FAILED, f"it keeps the pick that these calls couldn't use: {miss.reason}"
    return TUNED, call.environment.libraries
