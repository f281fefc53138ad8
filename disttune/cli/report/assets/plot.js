// Latency against bucket. Each series has both a colour and a shape.

const PLOT = { height: 250, left: 58, right: 14, top: 10, bottom: 38, inset: 16 };
const MARKS = [
  "M-4 0a4 4 0 1 0 8 0a4 4 0 1 0-8 0",
  "M-3.6-3.6h7.2v7.2h-7.2z",
  "M0-5L5 0L0 5L-5 0z",
  "M0 4.8L4.6-3.4H-4.6z",
  "M-1.6-4.6h3.2v3h3v3.2h-3v3h-3.2v-3h-3v-3.2h3z",
  "M4.8 0L-3.4 4.6V-4.6z",
  "M-4-4.2h8L1.2 0L4 4.2h-8L-1.2 0z",
];
const SMALL_DOT = "M-2.2 0a2.2 2.2 0 1 0 4.4 0a2.2 2.2 0 1 0-4.4 0";

function lookOf(finalist, family) {
  if (finalist.isDefault) return { className: "default", mark: MARKS[1] };
  const index = family.styled.indexOf(finalist.name);
  return index < 0 ? { className: "other", mark: SMALL_DOT } : { className: `s${index}`, mark: MARKS[index] };
}

const swatch = (look) =>
  svg("svg", { class: `swatch ${look.className}`, viewBox: "-7 -7 14 14", "aria-hidden": "true" },
    svg("path", { class: "mark", d: look.mark }));

function seriesOf(family, rows) {
  const series = new Map();
  rows.forEach((row, position) => {
    for (const finalist of row.finalists.filter(({ us }) => us)) {
      if (!series.has(finalist.name)) {
        series.set(finalist.name, { name: finalist.name, look: lookOf(finalist, family), points: [] });
      }
      series.get(finalist.name).points.push({ row, position, finalist });
    }
  });
  return [...series.values()].sort((a, b) => a.look.className.localeCompare(b.look.className));
}

function latencyFigure(family, rows) {
  const series = seriesOf(family, rows);
  if (!series.length) return null;
  const others = series.filter(({ look }) => look.className === "other").length;
  const figure = html("figure", {}, canvas("plot", (width) => latencyPlot(series, rows, width)));
  const key = (look, label) => {
    const emphasise = () => figure.setAttribute("data-only", look.className);
    const relax = () => figure.removeAttribute("data-only");
    const events = { pointerenter: emphasise, focus: emphasise, pointerleave: relax, blur: relax };
    return html("span", { tabindex: 0, ...events }, swatch(look), label);
  };
  return fill(figure, {}, [
    html("figcaption", {},
      series.filter(({ look }) => look.className !== "other").map(({ look, name }) => key(look, quoted(name))),
      others > 0 && key({ className: "other", mark: SMALL_DOT }, counted(others, "other finalist")),
      html("span", { class: "quiet" },
        svg("svg", { class: "swatch", viewBox: "-7 -7 14 14", "aria-hidden": "true" }, svg("circle", { class: "ring", r: 6 })),
        "the pick")),
  ]);
}

function latencyPlot(series, rows, width) {
  const relative = byId("scale").value === "relative" && rows.every((row) => row.pick.us);
  const range = ({ row, finalist: { us, margin } }) =>
    // A margin can be as large as its time, and zero has no logarithm.
    [Math.max(us - margin, us / 3), us, us + Math.min(margin, 2 * us)].map((v) => (relative ? v / row.pick.us : v));
  const [least, most] = extent(series.flatMap(({ points }) => points.flatMap(range)));
  const pad = Math.max((most / least) ** 0.06, 1.01);
  const floor = PLOT.height - PLOT.bottom;
  const y = scale(Math.log, least / pad, most * pad, floor, PLOT.top);
  const x = scale((size) => Math.log(size || 0.5), rows[0].size, rows.at(-1).size, PLOT.left + PLOT.inset, width - PLOT.right - PLOT.inset);

  const grid = gridLines(least / pad, most * pad, y, width, relative ? (value) => `${Number(value.toPrecision(4))}×` : roundDuration);
  const lines = series.map(({ name, look, points }) =>
    svg("g", { class: `series ${look.className}` },
      look.className !== "other" && svg("path", { class: "line", d: linePath(points, x, (point) => y(range(point)[1])) }),
      points.map((point) => {
        const { row, finalist } = point;
        const [low, middle, high] = range(point).map(y);
        return svg("g", { transform: `translate(${x(row.size)} ${middle})` },
          svg("title", {}, `${name}\nn = ${row.size}: ${duration(finalist.us, finalist.margin)}`),
          finalist.margin != null && svg("path", { class: "error", d: `M-3.5 ${low - middle}h7m-3.5 0V${high - middle}m-3.5 0h7` }),
          svg("path", { class: "mark", d: look.mark }),
          finalist === row.pick && svg("circle", { class: "ring", r: 8 }));
      })));
  const label = "The finalists' latency against bucket. The table that follows has the figures.";
  return svg("svg", { width, height: PLOT.height, role: "img", "aria-label": label },
    grid,
    svg("path", { class: "axis", d: `M${PLOT.left} ${floor}H${width - PLOT.right}` }),
    sizeLabels(rows, x, floor),
    svg("text", { x: (PLOT.left + width) / 2, y: PLOT.height - 3, "text-anchor": "middle" }, "bucket n (log scales)"),
    lines);
}

const gridLines = (low, high, y, width, text) =>
  ticks(low, high).map((value) => [
    svg("path", { class: "grid", d: `M${PLOT.left} ${y(value)}H${width - PLOT.right}` }),
    svg("text", { x: PLOT.left - 6, y: y(value) + 4, "text-anchor": "end" }, text(value)),
  ]);

// The line breaks at a bucket in which its candidate wasn't a finalist.
function linePath(points, x, y) {
  const follows = (point, index) => index > 0 && points[index - 1].position === point.position - 1;
  return points.map((point, index) => `${follows(point, index) ? "L" : "M"}${x(point.row.size)} ${y(point)}`).join("");
}

function sizeLabels(rows, x, floor) {
  let taken = -Infinity;
  return rows.map(({ size }) => {
    const half = String(size).length * 3.5 + 4;
    if (x(size) - half < taken) return null;
    taken = x(size) + half;
    return [
      svg("path", { class: "axis", d: `M${x(size)} ${floor}v4` }),
      svg("text", { x: x(size), y: floor + 17, "text-anchor": "middle" }, String(size)),
    ];
  });
}

const extent = (values) => values.reduce(([low, high], v) => [Math.min(low, v), Math.max(high, v)], [Infinity, -Infinity]);

function scale(transform, from, to, start, end) {
  const span = transform(to) - transform(from);
  return (value) => Number((start + (span ? (transform(value) - transform(from)) / span : 0.5) * (end - start)).toFixed(1));
}

// Round values for a logarithmic axis. Over a short range those are evenly spaced.
function ticks(low, high) {
  const found = [];
  if (high / low < 5) {
    const power = 10 ** Math.floor(Math.log10((high - low) / 5));
    const step = power * [1, 2, 5, 10].find((factor) => (high - low) / (power * factor) <= 6);
    for (let n = Math.ceil(low / step); n * step <= high; n++) found.push(n * step);
    return found;
  }
  const decades = Math.log10(high / low);
  for (let exponent = Math.floor(Math.log10(low)); 10 ** exponent <= high; exponent += Math.ceil(decades / 7)) {
    for (const factor of decades < 2.5 ? [1, 2, 5] : decades < 4 ? [1, 3] : [1]) found.push(factor * 10 ** exponent);
  }
  return found.filter((value) => low <= value && value <= high);
}

// One finalist's time and error bar, on a line that all of its bucket's finalists share.
function interval(finalist, row, family) {
  if (!finalist.us) return null;
  const reach = ({ us, margin }) => [us - Math.min(margin, us), us + Math.min(margin, us)];
  const [least, most] = extent(row.finalists.filter(({ us }) => us).flatMap(reach));
  const x = scale((us) => us, least, most, 7, 133);
  const [low, high] = reach(finalist).map(x);
  const look = lookOf(finalist, family);
  return svg("svg", { class: look.className, width: 140, height: 18, "aria-hidden": "true" },
    svg("path", { class: "grid", d: "M0 9H140" }),
    row.pick.us && svg("path", { class: "axis", d: `M${x(row.pick.us)} 0V18` }),
    finalist.margin != null && svg("path", { class: "error", d: `M${low} 6v6m0-3H${high}m0-3v6` }),
    svg("path", { class: "mark", d: look.mark, transform: `translate(${x(finalist.us)} 9)` }));
}
