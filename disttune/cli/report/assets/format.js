// Numbers as text.

const WHOLE = new Intl.NumberFormat("en-US");
const whole = (number) => WHOLE.format(number);
const counted = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
const times = (ratio) => (ratio == null ? "–" : `${ratio.toFixed(2)}×`);
const unitOf = (us) => (us >= 1e6 ? [1e6, "s"] : us >= 1e3 ? [1e3, "ms"] : [1, "µs"]);
const placesFor = (value) => (value >= 100 ? 1 : value >= 10 ? 2 : 3);

// In the unit and to the places of `like`, so that a row's figures can be compared.
function digits(us, like) {
  const [unit] = unitOf(like);
  return (us / unit).toFixed(placesFor(like / unit));
}

function duration(us, margin = null) {
  if (us == null) return "–";
  return `${digits(us, us)}${margin == null ? "" : ` ± ${digits(margin, us)}`} ${unitOf(us)[1]}`;
}

function roundDuration(us) {
  const [unit, name] = unitOf(us);
  return `${Number((us / unit).toPrecision(4))} ${name}`;
}

function percent(ratio, places = 0) {
  const change = Number(((ratio - 1) * 100).toFixed(places));
  return `${change > 0 ? "+" : change < 0 ? "−" : ""}${Math.abs(change).toFixed(places)}%`;
}
