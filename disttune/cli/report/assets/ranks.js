// The ranks side by side: the chart at the top, and the cells of the tables.

const CHART = { height: 128, top: 20, bottom: 22, left: 40, widestSlot: 96, narrowestSlot: 5 };

function rankFigure(device) {
  return html("figure", {},
    data.devices.length > 1 && html("figcaption", {}, html("bdi", {}, device.name), html("span", { class: "quiet" }, counted(device.buckets, "bucket"))),
    canvas("bars", (width) => rankChart(device.ranks, width)));
}

function rankChart(ranks, width) {
  const slot = Math.max(Math.min((width - CHART.left) / ranks.length, CHART.widestSlot), CHART.narrowestSlot);
  const right = CHART.left + slot * ranks.length;
  const floor = CHART.height - CHART.bottom;
  const y = scale((ratio) => ratio, 0, Math.max(1.25, extent(ranks.map(([, ratio]) => ratio))[1]), floor, CHART.top);
  const labelEvery = 2 ** Math.max(0, Math.ceil(Math.log2(28 / slot)));
  const bars = ranks.map(([rank, ratio, buckets, slowBuckets, isStraggler], index) => {
    const middle = CHART.left + slot * (index + 0.5);
    const text = (top, words) => svg("text", { x: middle, y: top, "text-anchor": "middle" }, words);
    const roomy = slot >= 56;
    return svg("g", { class: isStraggler ? "bar straggler" : "bar" },
      svg("title", {}, `rank ${rank}: ${times(ratio)}, and slow in ${whole(slowBuckets)} of ${counted(buckets, "bucket")}`),
      svg("rect", { x: middle - slot * 0.36, y: y(ratio), width: slot * 0.72, height: floor - y(ratio), rx: Math.min(3, slot / 8) }),
      isStraggler ? text(y(ratio) - 6, roomy ? `▲ ${times(ratio)}` : `▲ ${rank}`) : slot >= 40 && text(Math.min(y(ratio), y(1)) - 6, times(ratio)),
      index % labelEvery === 0 && text(floor + 15, roomy ? `rank ${rank}` : String(rank)));
  });
  const label = ranks.map(([rank, ratio]) => `rank ${rank}: ${times(ratio)}`).join(", ");
  return svg("svg", { width: Math.floor(right), height: CHART.height, role: "img", "aria-label": label },
    bars,
    svg("path", { class: "typical", d: `M${CHART.left} ${y(1)}H${right}` }),
    svg("text", { x: 0, y: y(1) + 4 }, "typical"));
}

const ranksIn = (maps) => [...new Set(maps.flatMap((map) => [...map.keys()]))].sort((a, b) => a - b);

// With many ranks a cell is only a patch, so that they all fit.
const isCrowd = (ranks) => ranks.length > 16;

function rankHeads(ranks, compact = false) {
  if (compact) return html("th", { colspan: ranks.length, class: "rank patches" }, `ranks ${ranks[0]} to ${ranks.at(-1)}`);
  return ranks.map((rank) => html("th", { class: "rank", scope: "col" }, ranks.length > 4 ? `r${rank}` : `rank ${rank}`));
}

function rankCell(rank, ratio, isSlow, text, compact = false) {
  if (ratio == null || Number.isNaN(ratio)) return html("td", { class: compact ? "rank patch absent" : "rank" }, compact ? "" : "–");
  const shade = isSlow ? (ratio >= 1.3 ? "very slow" : "slow") : "";
  const title = `rank ${rank}: ${percent(ratio)} against the typical rank`;
  if (compact) return html("td", { class: `rank patch ${shade}`, title }, isSlow && `▲${rank}`);
  return html("td", { class: `rank ${shade}`, title }, isSlow && "▲ ", text);
}
