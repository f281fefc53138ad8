"""The page: its opening is rendered here, and the rest goes in as data for its script."""

import base64
import hashlib
import json
from datetime import UTC, datetime
from importlib import resources

import jinja2

from disttune.cache import Stored
from disttune.cache.text import counted
from disttune.cli.cache_input import as_served
from disttune.cli.report.comparisons import compare_ranks
from disttune.cli.report.data import page_data
from disttune.cli.report.results import read_result
from disttune.cli.report.stragglers import judge_ranks
from disttune.cli.report.text import elapsed, visible
from disttune.cli.report.totals import totals_of
from disttune.cli.rows import bucket_text, environment_text, pin_text

_SCRIPTS = ("dom.js", "format.js", "data.js", "plot.js", "ranks.js", "tables.js", "search.js", "op.js", "main.js")


def render(cache: Stored, name: str) -> str:
    entries, pins = cache
    results = [read_result(as_served(entry, cache)) for entry in entries]
    comparisons = compare_ranks(results)
    devices = judge_ranks(comparisons.values())
    style, script = _asset("page.css"), "\n".join(map(_asset, _SCRIPTS))
    # ASCII, and with no `<`, so nothing in it can end its element.
    data = json.dumps(page_data(results, comparisons, devices), separators=(",", ":"), allow_nan=False)
    return _template().render(
        name=name,
        ops=len({entry.key.op for entry in entries}),
        environments=sorted({entry.environment for entry in entries}),
        last_tuned=_date(max((entry.tuned_at_us for entry in entries), default=0)),
        totals=totals_of(results),
        pins=[(pin.op, bucket_text(pin), pin.device or "any", pin_text(pin)) for pin in pins.active()],
        devices=devices,
        stragglers=[(device.environment, straggler) for device in devices for straggler in device.stragglers],
        data=data.replace("<", "\\u003c"),
        style=style,
        script=script,
        style_digest=_digest(style),
        script_digest=_digest(script),
    )


def _template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, lstrip_blocks=True)
    environment.filters.update(visible=visible, counted=counted, elapsed=elapsed, times="{:,.2f}\u00d7".format)
    environment.filters.update(device=environment_text)
    return environment.from_string(_asset("page.html"))


def _asset(name: str) -> str:
    return (resources.files("disttune.cli.report") / "assets" / name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def _date(epoch_us: int) -> str:
    try:
        return datetime.fromtimestamp(epoch_us // 10**6, UTC).strftime("%Y-%m-%d %H:%M UTC") if epoch_us else ""
    except (OverflowError, OSError, ValueError):
        return ""
