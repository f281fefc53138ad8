// The list of ops, with its filter and its order.

const OPS_A_PAGE = 100;
const FAMILIES_OPEN = 24; // with more, several ops start closed

const ops = data.ops.map(readOp);

const ONLY = {
  all: () => true,
  slow: (op) => op.stragglers.length > 0,
  failed: (op) => op.failed + op.rejected > 0,
  doubtful: (op) => op.unfinished + op.unverified > 0,
  pinned: (op) => op.pinned > 0,
};

// The largest comes first, and ties stay in the order of their names.
const ORDER = {
  name: () => 0,
  gain: (op) => op.gain ?? 0,
  seconds: (op) => op.seconds,
  failures: (op) => op.failed + op.rejected,
};

// Each word must be in the op's name, or in the family or the failure itself.
function match(op, words) {
  const rest = words.filter((word) => !folded(op.name).includes(word));
  const having = (items, textOf) => items.filter((item) => rest.every((word) => textOf(item).includes(word)));
  return { op, families: having(op.families, familyText), failures: having(op.failures, failuresText) };
}

function listOps() {
  const words = folded(byId("filter").value).split(/\s+/).filter(Boolean);
  const weight = ORDER[byId("order").value];
  const matches = ops
    .filter(ONLY[byId("only").value])
    .map((op) => match(op, words))
    .filter(({ families, failures }) => families.length + failures.length > 0)
    .sort((a, b) => weight(b.op) - weight(a.op));
  const open = matches.length === 1 || matches.reduce((sum, { families }) => sum + (families.length || 1), 0) <= FAMILIES_OPEN;
  const list = html("div");
  const more = paged(list, matches, OPS_A_PAGE, "ops", (found) => opSection(found, open));
  byId("ops").replaceChildren(list, more);
  byId("matches").textContent = `${matches.length < ops.length ? `${whole(matches.length)} of ` : ""}${counted(ops.length, "op")}`;
}

let typing;
byId("filter").addEventListener("input", () => {
  clearTimeout(typing);
  typing = setTimeout(listOps, 120);
});
byId("only").addEventListener("change", listOps);
byId("order").addEventListener("change", listOps);
byId("scale").addEventListener("change", repaintAll);
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.ctrlKey || event.metaKey || event.target === byId("filter")) return;
  event.preventDefault();
  byId("filter").focus();
});

byId("rank-charts").append(...data.devices.map(rankFigure));
byId("controls").hidden = !ops.length;
listOps();
