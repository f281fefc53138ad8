// One op: its line in the list, and what opens under it.

const FAMILIES_A_PAGE = 8;
const FAILURE_GROUPS_A_PAGE = 10;

// `families` and `failures` are those of the op's that the filter lets through.
function opSection({ op, families, failures }, open) {
  const covered = op.withDefault < op.buckets ? ` in ${whole(op.withDefault)} of them` : "";
  const slow = op.stragglers.length > 4 ? counted(op.stragglers.length, "slow rank") : `rank ${op.stragglers.join(", ")}`;
  const summary = [
    html("h3", {}, quoted(op.name)),
    html("span", { class: "badges" },
      op.stragglers.length > 0 && badge(`▲ ${slow}`, "straggler"),
      ["pinned", "rejected", "failed", "unfinished", "unverified"].map((kind) => op[kind] > 0 && badge(`${whole(op[kind])} ${kind}`, kind))),
    html("span", { class: "figures" },
      html("span", {}, counted(op.buckets, "bucket")),
      html("span", {}, op.gain ? [html("strong", {}, times(op.gain)), ` gain${covered}`] : op.pinned ? "gain unknown" : "no default"),
      html("span", {}, op.spent === "-" ? "–" : `${op.spent} spent`)),
  ];
  return disclosure({ class: "op card", open }, summary, () => {
    const hidden = op.families.length - families.length + op.failures.length - failures.length;
    const [familyList, failureList] = [html("div"), html("div", { class: "failures" })];
    return [
      familyList,
      paged(familyList, families, FAMILIES_A_PAGE, "families of buckets", (family) => familySection(readFamily(family))),
      failures.length > 0 && failureList,
      paged(failureList, failures, FAILURE_GROUPS_A_PAGE, "kinds of failure", (group) => failureGroup(readFailures(group))),
      hidden > 0 && html("p", { class: "more" }, `The filter hides ${whole(hidden)} of this op's families and kinds of failure.`),
    ];
  });
}

function familySection(family) {
  const owners = [...new Set(family.rows.map(({ owner }) => owner))].sort((a, b) => a - b);
  const body = html("div", { class: "panels" });
  const show = (owner) => {
    const rows = family.rows.filter((row) => row.owner === owner);
    const panels = rows[0].size == null ? [bucketDetail(family, rows[0])] : [latencyFigure(family, rows), bucketTable(family, rows)];
    body.replaceChildren(...panels.filter(Boolean));
  };
  show(owners[0]);
  const chooser = owners[0] != null && html("label", { class: "quiet" }, "Each rank's own picks: ",
    html("select", { change: ({ target }) => show(owners[target.selectedIndex]) },
      owners.map((owner) => html("option", {}, `rank ${owner}`))));
  return html("section", { class: "family" },
    html("div", { class: "title" },
      (family.shapes || family.terms) && html("h4", {}, quoted(family.shapes), " ", html("bdi", { class: "quiet" }, family.terms)),
      chooser),
    body);
}
