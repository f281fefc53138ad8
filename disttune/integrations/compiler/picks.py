"""`picks.state` changes whenever a CUDA graph of tuned ops has to be recorded again.

A graph replays the picks that it was recorded with, and runs no Python that could tune. So code that is compiled with
CUDA graphs guards on this. It is a module's attribute because Dynamo evaluates those, where it would trace a property.
"""

from disttune.integrations.compiler.op import op_names
from disttune.spec import FALLBACK
from disttune.spec.identity import digest
from disttune.tuner import AutoTuner

TUNING = "tuning"

_known: tuple[object, str] = None, ""


def __getattr__(name: str) -> str:
    global _known
    if name != "state":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    tuner = AutoTuner.get()
    if tuner.is_tuning_mode:
        return TUNING
    table = tuner.state.table
    generation, state = _known
    if generation is not table.generation:
        generation, names = table.generation, op_names()
        entries = [entry for entry in table.in_use() if entry.key.op in names and entry.tactic != FALLBACK]
        picks = {repr((entry.key, entry.tactic, entry.round_up_to)) for entry in entries}
        pins = {repr((pin.scope, pin.runner, pin.tactic)) for pin in table.pins.all() if pin.op in names}
        state = digest("".join(sorted(picks | pins)))
        _known = generation, state
    return state
