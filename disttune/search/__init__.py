"""The search engine. It asks a `sample` function for latencies, and knows nothing of devices, ranks or files."""

from disttune.search.engine import Race
from disttune.search.front import race
from disttune.search.result import Measurement, TuningResult

__all__ = ["Measurement", "Race", "TuningResult", "race"]
