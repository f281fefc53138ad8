"""The search engine. It asks a `sample` function for latencies, and knows nothing of devices, ranks or files."""

from disttune.search.engine import Race
from disttune.search.front import explore, race
from disttune.search.guided import GuidedProposer
from disttune.search.result import Measurement, TuningResult
from disttune.search.space import Space

__all__ = [
    "GuidedProposer",
    "Measurement",
    "Race",
    "Space",
    "TuningResult",
    "explore",
    "race",
]
