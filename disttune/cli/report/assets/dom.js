// Building elements. Strings become text nodes, so no name or message is ever read as markup.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (value !== false && value != null) node.setAttribute(name, value === true ? "" : value);
  }
  for (const child of children.flat(Infinity)) if (child !== false && child != null) node.append(child);
  return node;
}

const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const byId = (id) => document.getElementById(id);

// A user's text, which mustn't reorder what is around it.
const quoted = (text) => html("bdi", { class: "code" }, text);

// A <details> whose body is built when it first opens.
function disclosure(attributes, summary, build) {
  let built = false;
  const details = html("details", attributes, html("summary", {}, summary));
  const reveal = () => {
    if (!details.open || built) return;
    built = true;
    fill(details, {}, [build()]);
  };
  details.addEventListener("toggle", reveal);
  reveal();
  return details;
}

// Puts `items` into `list` a page at a time. Returns the line that says how many are left.
function paged(list, items, pageSize, noun, build) {
  const line = html("p", { class: "more" });
  let shown = 0;
  const show = (number) => {
    const added = items.slice(shown, shown + number).map(build);
    fill(list, {}, added);
    shown += added.length;
    const left = items.length - shown;
    const button = (label, amount) => html("button", { click: () => focusWithin(show(amount)[0]) }, label);
    line.hidden = !left;
    line.replaceChildren();
    fill(line, {}, [
      `${whole(shown)} of ${whole(items.length)} ${noun} shown`,
      left > pageSize && button(`Show ${pageSize} more`, pageSize),
      button("Show all", left),
    ]);
    return added;
  };
  show(pageSize);
  return line;
}

// The button that was pressed is gone, so the keyboard goes on from the first new item.
function focusWithin(node) {
  const target = node.querySelector("summary, button") ?? fill(node, { tabindex: -1 }, []);
  target.focus({ preventScroll: true });
}

// An empty box that `draw(width)` fills when it comes near the window, and again when its width changes.
const canvases = new WeakMap();
const nearby = new IntersectionObserver(
  (changes) => changes.forEach(({ target, isIntersecting }) => (isIntersecting ? resized.observe(target) : resized.unobserve(target))),
  { rootMargin: "400px" },
);
const resized = new ResizeObserver((changes) => changes.forEach(({ target }) => paint(target)));

function canvas(className, draw) {
  const box = html("div", { class: `canvas ${className}` });
  canvases.set(box, { draw, width: 0 });
  nearby.observe(box);
  return box;
}

function paint(box) {
  const state = canvases.get(box);
  if (!box.clientWidth || box.clientWidth === state.width) return;
  state.width = box.clientWidth;
  box.replaceChildren(state.draw(state.width));
}

function repaintAll() {
  for (const box of document.querySelectorAll(".canvas")) {
    canvases.get(box).width = 0;
    nearby.unobserve(box);
    resized.unobserve(box);
    nearby.observe(box);
  }
}

addEventListener("beforeprint", () => document.querySelectorAll(".canvas").forEach(paint));
