"""The page's script, in headless Chromium."""

import json
import math
import os
import re
import shutil
from html import unescape

import pytest

from tests.cli.report.samples import HOSTILE, Page, failure, hostile_entries, searched, with_ranks
from tests.cli.report.test_page import spoiled_entries
from tests.launch.jobs import run

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"

# Uses the page in a frame, so that the page and its policy stay as they are.
DRIVER = """<!doctype html><pre></pre><iframe src="page.html" width="1200" height="900"></iframe><script>
onload = async () => {
  const page = frames[0].document, seen = { errors: [] };
  const all = (selector) => [...page.querySelectorAll(selector)];
  const texts = (selector) => all(selector).map((node) => node.textContent);
  const pause = () => new Promise((done) => setTimeout(done, 200));
  const filter = (words) => {
    page.getElementById("filter").value = words;
    page.getElementById("filter").dispatchEvent(new Event("input"));
    return pause();
  };
  const openAll = async () => {
    for (const level of ["op", "failure"]) {
      all(`details.${level}`).forEach((details) => (details.open = true, details.dispatchEvent(new Event("toggle"))));
    }
    frames[0].dispatchEvent(new Event("beforeprint"));
  };
  frames[0].addEventListener("error", (event) => seen.errors.push(event.message));
  seen.start = [all(".op").length, all(".plot").length, texts("#ops > .more")[0]];
  all("#ops > .more button").at(-1).click();
  seen.ops = all(".op").length;

  await filter("matmul 4x4096");
  await openAll();
  seen.matmul = {
    ops: texts(".op h3"), bars: all(".plot .error").length, picks: all(".plot .ring").length,
    slow: texts("td.slow"), cells: all("td.rank").length,
  };
  all("th button")[0].click();
  seen.finalists = texts(".detail .name");
  await filter("shared memory");
  seen.failure = texts(".failure summary");

  await filter("searched");
  await openAll();
  seen.search = {
    trials: all(".search .plot .other .mark").length, records: texts(".search .records title"),
    effects: texts(".search tbody td"), caption: texts(".search figcaption")[0],
  };

  seen.text = "";
  for (const words of ["onerror", "op1", "op2"]) {
    await filter(words);
    await openAll();
    all("th button").forEach((button) => button.click());
    seen.text += page.getElementById("ops").textContent;
    seen.errors.push(...page.getElementById("ops").innerHTML.match(/<img|<script|NaN|Infinity|undefined/g) ?? []);
  }
  seen.title = page.title;
  document.querySelector("pre").textContent = JSON.stringify(seen);
};
</script>"""


@pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium")
def test_the_page_lists_filters_plots_and_keeps_text_as_text(tmp_path):
    matmul = [
        with_ranks(size, (1, 1, 1.5, 1), "matmul", failures=[failure(9, "no shared memory")]) for size in (1, 2, 4)
    ]
    hostile = [entry for entry in hostile_entries(HOSTILE[0]) if entry.key.op == HOSTILE[0]]
    rows = [({HOSTILE[0]: n % 2, "warps": 4}, math.inf if n == 3 else (40, 10)[n % 2]) for n in range(20)]
    entries = [
        *matmul,
        searched(rows),
        *hostile,
        *spoiled_entries(),
        *(with_ranks(1, (1, 1), f"z{n}") for n in range(100)),
    ]
    page = Page.of({entry.storage_key: entry for entry in entries}.values())
    (tmp_path / "page.html").write_text(page.source, encoding="utf-8")
    (tmp_path / "driver.html").write_text(DRIVER)
    flags = [*FLAGS.split(), "--disable-component-update", *(["--no-sandbox"] if os.geteuid() == 0 else [])]
    flags += [f"--user-data-dir={tmp_path / 'profile'}", "--allow-file-access-from-files", "--virtual-time-budget=9000"]
    output = run([CHROMIUM, *flags, "--dump-dom", (tmp_path / "driver.html").as_uri()])
    seen = json.loads(unescape(re.search("<pre>(.*?)</pre>", output, re.DOTALL)[1]))

    ops = len({entry.key.op for entry in entries})
    assert seen["errors"] == []
    assert seen["start"] == [100, 0, f"100 of {ops} ops shownShow all"] and seen["ops"] == ops
    assert seen["matmul"] == {"ops": ["matmul"], "bars": 9, "picks": 3, "slow": ["▲ +50%"] * 3, "cells": 12}
    assert seen["finalists"] == ["'a'", "'b'", "default"]
    assert seen["failure"] == ["failed9 in 3 buckets: RuntimeError: no shared memory"]
    assert seen["search"] == {
        "trials": 19,
        "records": ["trial 1: 40.00 µs", "trial 2: 10.00 µs"],
        "effects": [HOSTILE[0], "1", "0", "3.50\u00d7"],  # 4, less what so few trials leave in doubt
        "caption": "the best so far19 trials1 failed",
    }
    assert HOSTILE[0] in seen["text"] and seen["title"] == "cache.json · disttune report"
