// Unpacks what data.py wrote. An op's rows are unpacked only when they are shown or searched.

const data = JSON.parse(byId("data").textContent);
const shared = data.shared;

const byRank = (ranks, values) => new Map(shared[ranks].map((rank, index) => [rank, values[index]]));

function readOp(op) {
  const [failed, rejected, unfinished, unverified, pinned] = op.counts;
  return { ...op, spent: shared[op.spent], failed, rejected, unfinished, unverified, pinned };
}

function readFamily([shapes, terms, styled, rows]) {
  return {
    shapes: shared[shapes],
    terms: shared[terms],
    styled: styled.map((name) => shared[name]),
    rows: rows.map(readRow),
  };
}

function readRow([size, owner, gain, notes, method, seconds, ranks, packed, search]) {
  const finalists = packed.map(readFinalist);
  return {
    size, owner, gain, seconds, finalists,
    pick: finalists[0],
    notes: shared[notes],
    method: shared[method],
    ratios: ranks ? byRank(ranks[0], shared[ranks[1]]) : new Map(),
    slow: ranks ? ranks[2] : [],
    search: search && readSearch(search),
  };
}

function readSearch([total, timed, failed, effects]) {
  const readEffect = ([parameter, best, worst, ratio]) => ({ parameter: shared[parameter], best: shared[best], worst: shared[worst], ratio });
  return { total, timed, failed, effects: effects.map(readEffect) };
}

function readFinalist([name, isDefault, us, margin, samples, ranks, rankUs, typicalUs, slow = []]) {
  return {
    us, margin, samples, typicalUs, slow,
    name: shared[name],
    isDefault: Boolean(isDefault),
    rankUs: rankUs ? byRank(ranks, rankUs) : new Map(),
  };
}

function readFailures([kind, isRejection, cases]) {
  return {
    kind: shared[kind],
    isRejection,
    cases: cases.map(([candidate, bucket, rank, message]) => (
      { candidate: shared[candidate], bucket: shared[bucket], rank, message: shared[message] }
    )),
  };
}

// What the filter searches. Nobody types a multiplication sign.
const folded = (text) => text.toLowerCase().replaceAll("×", "x");
const searchTexts = new WeakMap();

function searchText(packed, collect) {
  if (!searchTexts.has(packed)) searchTexts.set(packed, folded([...new Set(collect(packed))].join("\n")));
  return searchTexts.get(packed);
}

const familyText = (family) =>
  searchText(family, ([shapes, terms, , rows]) => [
    shared[shapes],
    shared[terms],
    ...rows.flatMap(([size, , , notes, , , , finalists]) => [
      shared[shapes].replaceAll("n", size),
      shared[notes],
      ...finalists.map(([name]) => shared[name]),
    ]),
  ]);

const failuresText = (group) =>
  searchText(group, ([kind, , cases]) => [
    shared[kind],
    ...cases.flatMap(([candidate, bucket, , message]) => [shared[candidate], shared[bucket], shared[message]]),
  ]);
