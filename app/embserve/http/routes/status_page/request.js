// The form that sends a request, and the view of the reply and its explanation.

const MOST_ROWS = 20;
const MOST_VALUES = 60;

// Each model's bodies by route, which keep the user's edits while another model is shown.
const drafts = new Map();
let formModel = null;

/** Points the form at a model. If the form is already there, what the user typed stays. */
async function offerForm(name, versions) {
  const option = (value, text) => having({ value }, el("option", text));
  const named = versions.map(({ version }) => option(version, `Version ${version}`));
  show($("version"), option("", "Any version"), named);
  if (name === formModel) return;
  clearForm();
  const draft = drafts.get(name) ?? (await examplesOf(name));
  // Another poll may have filled the form meanwhile. After a failure, the next poll tries again.
  if (!draft || formModel !== null || name !== latest?.chosen) return;
  drafts.set((formModel = name), draft);
  const { bodies, has_placeholders } = draft;
  $("route").replaceChildren(...Object.keys(bodies).map((route) => option(route, `:${route}`)));
  $("body").value = bodies[$("route").value];
  $("placeholders").hidden = !has_placeholders;
  $("send").disabled = $("body").disabled = false;
}

function examplesOf(model) {
  const asked = call(`v2/status/examples?${new URLSearchParams({ model })}`, 10);
  return asked.then((reply) => reply.ok && reply.json()).catch(() => null);
}

function clearForm() {
  formModel = null;
  $("body").value = $("version").value = "";
  $("send").disabled = $("body").disabled = $("reply").hidden = true;
  show($("reply"));
}

$("body").oninput = () => (drafts.get(formModel).bodies[$("route").value] = $("body").value);
$("route").onchange = () =>
  ($("body").value = drafts.get(formModel)?.bodies[$("route").value] ?? "");
$("request").onsubmit = async (event) => {
  event.preventDefault();
  const model = formModel;
  $("send").disabled = true;
  const view = await send(model).catch((error) => [notice("bad", error.message)]);
  if (model !== formModel) return;
  $("reply").replaceChildren();
  show($("reply"), view);
  $("send").disabled = $("reply").hidden = false;
  $("reply").scrollIntoView({ block: "nearest" });
};

async function send(model) {
  const version = $("version").value && `/versions/${$("version").value}`;
  const path = `v1/models/${encodeURIComponent(model)}${version}:${$("route").value}`;
  const body = withExplain($("body").value);
  const reply = await call(path, 60, { method: "POST", body }).catch(() => {
    throw new Error("The server didn't answer.");
  });
  const text = await reply.text();
  const content = parsed(text);
  const answeredBy = reply.headers.get("X-Model-Version");
  const rows = content?.predictions ?? content?.items;
  const explanation = Object.entries(content?.explanation ?? {});
  return [
    el(
      "div.heading",
      el("h3", "Reply"),
      el(`span.pill.${reply.ok ? "good" : "bad"}`, reply.status),
      answeredBy && el("span.pill", `Version ${answeredBy}`),
      el("code.quiet", reply.headers.get("X-Request-Id")),
    ),
    !rows && notice("bad", content?.error ?? "The reply is not from embserve."),
    explanation.map(unknownNotice),
    rows && el("div.answer", resultsTable(rows), explanationTable(explanation)),
    el("details", el("summary", "The whole reply"), el("pre", text)),
  ];
}

/** Edits the text, because parsing and writing it again would round large ids. */
function withExplain(text) {
  if (!/^\s*\{/.test(text)) throw new Error("The request must be a JSON object.");
  if (Object.hasOwn(parsed(text) ?? {}, "explain")) return text;
  // The key goes last, so that the places in the server's error messages match the user's text.
  return text.replace(/\}\s*$/, `${/^\s*\{\s*\}/.test(text) ? "" : ","}"explain":true}`);
}

/** Returns null if the text isn't JSON. Integers beyond 2**53 keep their digits. */
function parsed(text) {
  const exact = (_, value, { source = "" } = {}) =>
    /^-?\d{16,}$/.test(source) ? BigInt(source) : value;
  try {
    return JSON.parse(text, exact);
  } catch {
    return null;
  }
}

function written(value) {
  if (typeof value === "string") return JSON.stringify(value);
  if (Array.isArray(value)) return `[${some(value, 8, written).join(", ")}]`;
  if (value && typeof value === "object") {
    return Object.entries(value)
      .map(([key, own]) => `${key}: ${written(own)}`)
      .join(", ");
  }
  return String(typeof value === "number" && value % 1 ? Number(value.toPrecision(6)) : value);
}

/** Maps a list's first entries, and says how many more there are. */
function some(list, most, each, more = (text) => text) {
  const rest = list.length > most ? [more(`and ${list.length - most} more`)] : [];
  return [...list.slice(0, most).map(each), ...rest];
}

function resultsTable(results) {
  if (!results.length) return el("p.quiet", "The reply has no rows.");
  const rows = results.map((row) => (row?.constructor === Object ? row : { output: row }));
  const names = Object.keys(rows[0]);
  const cells = (row, index) => [index, ...names.map((name) => el("code", written(row[name])))];
  return table(
    "results",
    ["Row", ...names],
    some(rows, MOST_ROWS, cells, (more) => ["", more]),
  );
}

function unknownNotice([name, { unknown = [] }]) {
  const values = some(unknown, 10, written).join(", ");
  return (
    values && notice("bad", "The model doesn't know ", el("b", values), " in ", el("b", name), ".")
  );
}

function explanationTable(inputs) {
  if (!inputs.length) return null;
  const rows = inputs.flatMap(([name, input]) => {
    const cells = (_, row) => [
      row === 0 && el("b", name),
      input.shared ? "all" : row,
      valuesOf(input, row),
      outcomeOf(input, row),
    ];
    return some(input.values, MOST_ROWS, cells, (more) => ["", "", more, ""]);
  });
  return table("explanation", ["Input", "Row", "Values", "Became"], rows);
}

function valuesOf(input, row) {
  const chip = (value) => {
    const isUnknown = input.unknown?.some((own) => String(own) === String(value));
    if (!isUnknown) return el("code.value", written(value));
    return el("code.value.bad", written(value), el("small", " unknown"));
  };
  return [
    some(input.values[row], MOST_VALUES, chip),
    !input.values[row].length && el("span.quiet", "empty "),
    input.defaulted.includes(row) && el("small.warn", " the default"),
    input.from_catalog.includes(row) && el("small.quiet", " from the catalog"),
  ];
}

function outcomeOf(input, row) {
  const listed = (values) => some(values, MOST_VALUES, written).join(", ");
  const lookup = ({ table, rows }) => {
    const own = rows[row] ?? rows[0] ?? [];
    const text = own.length ? `row${own.length > 1 ? "s" : ""} ${listed(own)}` : "no rows";
    return el("div", text, table && el("span.quiet", ` of ${table}`));
  };
  // These lists describe the whole input, so only its first row shows them.
  const remark = (label, list) =>
    row === 0 && list?.length > 0 && el("div.warn", `${label} ${listed(list)}`);
  return [
    input.rows && lookup(input),
    Object.values(input.lookups ?? {}).map(lookup),
    input.scaled && el("div", listed(input.scaled[row])),
    remark("Cut off:", input.cut_off),
    remark("Filled columns:", input.filled),
    remark("Clipped columns:", input.clipped),
  ];
}
