// A search's progress over its trials, and which parameters mattered.

const SLOWEST_SHOWN = 10; // times the best, so that a few very slow trials don't flatten the rest

function searchPanels({ total, timed, failed, effects }) {
  const heads = [head("parameter"), head("best value"), head("worst value"), head("slower by", "number")];
  const key = (className, mark, label) => html("span", {}, swatch({ className, mark }), label);
  const left = total - timed.length - failed.length;
  return html("div", { class: "panels search" },
    timed.length > 0 && html("figure", {},
      canvas("plot", (width) => progressPlot(total, timed, failed, width)),
      html("figcaption", {},
        key("s0", MARKS[0], "the best so far"),
        key("other", SMALL_DOT, counted(timed.length, "trial")),
        failed.length > 0 && key("s1", "M-.7-4h1.4v8h-1.4z", `${whole(failed.length)} failed`),
        left > 0 && html("span", { class: "quiet" }, `${whole(left)} not timed here, or not stored`))),
    effects.length > 0 && table(heads, effects, "parameters", ({ parameter, best, worst, ratio }) =>
      html("tr", {}, [parameter, best, worst].map((text) => html("td", {}, quoted(text))), numberCell(times(ratio)))));
}

function progressPlot(total, timed, failed, width) {
  const [least, slowest] = extent(timed.map(([, us]) => us));
  const most = Math.min(slowest, SLOWEST_SHOWN * least);
  const pad = Math.max((most / least) ** 0.06, 1.01);
  const [floor, right] = [PLOT.height - PLOT.bottom, width - PLOT.right];
  const height = scale(Math.log, least / pad, most * pad, floor, PLOT.top);
  const y = (us) => height(Math.min(us, most));
  const last = Math.max(total, timed.at(-1)[0], failed.at(-1) ?? 0);
  const x = scale((number) => number, 1, last, PLOT.left + PLOT.inset, right - PLOT.inset);

  let best = Infinity;
  const records = timed.filter(([, us]) => us < best && (best = us));
  const steps = records.map(([number, us], index) => (index ? `H${x(number)}V${y(us)}` : `M${x(number)} ${y(us)}`));
  const point = (mark) => ([number, us]) =>
    svg("path", { class: "mark", d: mark, transform: `translate(${x(number)} ${y(us)})` },
      svg("title", {}, `trial ${number}: ${duration(us)}`));
  const label = `The best time fell from ${duration(records[0][1])} to ${duration(best)}, at trial ${records.at(-1)[0]}.`;
  return svg("svg", { width, height: PLOT.height, role: "img", "aria-label": label },
    gridLines(least / pad, most * pad, height, width, roundDuration),
    svg("path", { class: "axis", d: `M${PLOT.left} ${floor}H${right}` }),
    sizeLabels([...new Set([0, 1, 2, 3, 4].map((part) => Math.round((last * part) / 4) || 1))].map((size) => ({ size })), x, floor),
    svg("text", { x: (PLOT.left + width) / 2, y: PLOT.height - 3, "text-anchor": "middle" }, "trial"),
    svg("path", { class: "error s1", d: failed.map((number) => `M${x(number)} ${floor - 1}v-6`).join("") }),
    svg("g", { class: "other" }, timed.map(point(SMALL_DOT))),
    svg("g", { class: "s0 records" }, svg("path", { class: "line", d: `${steps.join("")}H${x(last)}` }), records.map(point(MARKS[0]))));
}
