// Builds the page's elements. A string always becomes a text node, so no name or value is markup.

const $ = (id) => document.getElementById(id);
const SVG_TAGS = ["svg", "path", "rect"];

/** Makes an element from "tag.class.class". It leaves out children that are false or null. */
function el(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = SVG_TAGS.includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  node.classList.add(...classes.filter(Boolean));
  node.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}

function having(attributes, node) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

/** Sets a node's children. Unchanged nodes stay, and so keep their focus, selection and scroll. */
function show(parent, ...children) {
  const wanted = [...el("div", children).childNodes];
  wanted.forEach((node, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(node);
    else if (!old.cloneNode().isEqualNode(node.cloneNode())) old.replaceWith(node);
    else if (!old.isEqualNode(node)) show(old, ...node.childNodes);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

function table(kind, headings, rows) {
  const row = (tag, cells) =>
    el(
      "tr",
      cells.map((cell) => el(tag, cell)),
    );
  const body = el(
    "tbody",
    rows.map((cells) => row("td", cells)),
  );
  return el("div.scroll", el(`table.${kind}`, el("thead", row("th", headings)), body));
}

const notice = (level, ...text) => el(`p.notice.${level}`, text);
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const figure = (number, unit = "") =>
  Number.isFinite(number) ? COMPACT.format(number) + unit : "–";

/** Draws each line's points, which are [seconds ago, value]. A value of NaN leaves a gap. */
function chart(title, unit, seconds, lines) {
  const values = lines.flatMap((line) => line.points.map(([, value]) => value));
  const highest = Math.max(...values.filter(Number.isFinite), 0) || 1;
  const step = 10 ** Math.floor(Math.log10(highest));
  const top = step * Math.ceil(highest / step);
  const paths = lines.map(({ tone, points }) => {
    const moves = points.map(([ago, value], index) => {
      if (!Number.isFinite(value)) return "";
      const place = `${(seconds - ago).toFixed(1)} ${(100 - (100 * value) / top).toFixed(1)}`;
      return Number.isFinite(points[index - 1]?.[1]) ? `L${place}` : `M${place}h0`;
    });
    return having({ d: moves.join("") }, el(`path.${tone}`));
  });
  const latest = ({ name, tone, points }) =>
    el(`span.dot.${tone}`, `${name} `, el("b", figure(points.at(-1)?.[1], unit)));
  const frame = { viewBox: `0 0 ${seconds} 100`, preserveAspectRatio: "none", "aria-hidden": true };
  return el(
    "figure.card",
    el("h3", title),
    el("div.legend", lines.map(latest)),
    el("div.axis.quiet", figure(top, unit)),
    having(frame, el("svg", paths)),
    el("div.axis.quiet", el("span", `${seconds} s ago`), el("span", "now")),
  );
}

// The key is never stored, and never goes into a URL.
let apiKey = "";

/** Calls the server that sent this page, under whatever path a proxy has put it. */
function call(path, seconds, options = {}) {
  const base = location.origin + location.pathname.replace(/\/?$/, "/");
  // A header holds bytes, so a key that isn't ASCII is sent as UTF-8.
  const token = String.fromCharCode(...new TextEncoder().encode(apiKey));
  const headers = apiKey ? { Authorization: `Bearer ${token}` } : {};
  return fetch(base + path, { ...options, headers, signal: AbortSignal.timeout(seconds * 1000) });
}
