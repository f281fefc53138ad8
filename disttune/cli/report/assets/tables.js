// The tables of buckets, finalists and failures.

const ROWS_A_PAGE = 32;

const head = (label, className) => html("th", { scope: "col", class: className }, label);
const numberCell = (text) => html("td", { class: "number" }, text);
const badge = (text, kind = "") => html("span", { class: `badge ${kind}` }, text);
const nameCell = (finalist, family, ...more) =>
  html("td", { class: "name" }, swatch(lookOf(finalist, family)), quoted(finalist.name), more);

function table(heads, items, noun, build) {
  const body = html("tbody");
  const more = paged(body, items, ROWS_A_PAGE, noun, build);
  return html("div", { class: "table" },
    html("div", { class: "scroller" }, html("table", {}, html("thead", {}, html("tr", {}, heads)), body)),
    more);
}

function bucketTable(family, rows) {
  const ranks = ranksIn(rows.map((row) => row.ratios));
  const hasGain = rows.some((row) => row.gain);
  const compact = isCrowd(ranks);
  const heads = [head("n"), head("pick"), head("time", "number"), hasGain && head("gain", "number"), rankHeads(ranks, compact)];
  return table(heads, rows, "buckets", (row) => {
    let detail = null;
    const toggle = ({ currentTarget: button }) => {
      const opens = !detail?.isConnected;
      detail ??= html("tr", { class: "detail" }, html("td", { colspan: line.cells.length }, bucketDetail(family, row)));
      if (opens) line.after(detail);
      else detail.remove();
      button.setAttribute("aria-expanded", opens);
    };
    const label = `Finalists for n = ${row.size}`;
    const line = html("tr", {},
      html("th", { scope: "row" }, html("button", { "aria-expanded": "false", "aria-label": label, click: toggle }, String(row.size))),
      nameCell(row.pick, family, row.notes && badge(row.notes)),
      numberCell(duration(row.pick.us, row.pick.margin)),
      hasGain && numberCell(times(row.gain)),
      ranks.map((rank) => rankCell(rank, row.ratios.get(rank), row.slow.includes(rank), percent(row.ratios.get(rank)), compact)));
    return line;
  });
}

function bucketDetail(family, row) {
  const peers = family.rows.filter(({ size, owner }) => size === row.size && owner != null);
  const spent = row.seconds == null ? "" : ` · ${row.seconds} s`;
  return html("div", { class: "bucket" },
    finalistTable(family, row),
    html("p", { class: "quiet" }, html("bdi", {}, row.method), spent),
    row.search && searchPanels(row.search),
    peers.length > 1 && ownPickTable(family, peers));
}

function finalistTable(family, row) {
  const ranks = ranksIn(row.finalists.map((finalist) => finalist.rankUs));
  const heads = [head("finalist"), head("time", "number"), html("td", { class: "interval" }), head("vs pick", "number"), head("samples", "number"), rankHeads(ranks)];
  return table(heads, row.finalists, "finalists", (finalist) =>
    html("tr", {},
      nameCell(finalist, family, finalist === row.pick && row.notes && badge(row.notes)),
      numberCell(duration(finalist.us, finalist.margin)),
      html("td", { class: "interval" }, interval(finalist, row, family)),
      numberCell(finalist === row.pick ? html("strong", {}, "pick") : finalist.us && row.pick.us ? percent(finalist.us / row.pick.us, 1) : "–"),
      numberCell(String(finalist.samples ?? "–")),
      ranks.map((rank) => {
        const us = finalist.rankUs.get(rank);
        const text = us && (finalist.us ? digits(us, finalist.us) : duration(us));
        return rankCell(rank, us / finalist.typicalUs, finalist.slow.includes(rank), text);
      })));
}

// For ranks that tuned one bucket, each on its own.
function ownPickTable(family, peers) {
  const heads = [head("rank"), head("its own pick"), head("time", "number"), head("gain", "number"), head("vs typical", "rank")];
  return table(heads, peers, "ranks", ({ owner, pick, gain, notes, ratios, slow }) =>
    html("tr", {},
      html("th", { scope: "row" }, String(owner)),
      nameCell(pick, family, notes && badge(notes)),
      numberCell(duration(pick.us, pick.margin)),
      numberCell(times(gain)),
      rankCell(owner, ratios.get(owner), slow.includes(owner), percent(ratios.get(owner)))));
}

function failureGroup({ kind, isRejection, cases }) {
  const distinct = (field) => [...new Set(cases.map((item) => item[field]))];
  const candidates = distinct("candidate");
  const summary = [
    badge(isRejection ? "rejected" : "failed", isRejection ? "rejected" : "failed"),
    candidates.length === 1 ? quoted(candidates[0]) : counted(candidates.length, "candidate"),
    ` in ${counted(distinct("bucket").length, "bucket")}: `,
    html("bdi", { class: "quiet" }, [kind, cases[0].message].filter(Boolean).join(": ")),
    distinct("message").length > 1 && html("span", { class: "quiet" }, " (the numbers vary)"),
  ];
  const heads = [head("candidate"), head("bucket"), head("first on rank", "number"), head("message")];
  return disclosure({ class: "failure" }, summary, () =>
    table(heads, cases, "cases", ({ candidate, bucket, rank, message }) =>
      html("tr", {},
        html("td", { class: "name" }, quoted(candidate)),
        html("td", { class: "name" }, quoted(bucket)),
        numberCell(String(rank ?? "–")),
        html("td", { class: "name" }, html("bdi", {}, message)))));
}
