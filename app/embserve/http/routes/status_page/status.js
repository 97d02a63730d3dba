// Polls the server, and shows its state and its list of models.

const POLL_SECONDS = 2;

let timer = 0;
let polls = 0;

const chosenModel = () => new URLSearchParams(location.hash.slice(1)).get("model");
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const linkTo = (model) => `#${new URLSearchParams({ model })}`;

async function poll() {
  clearTimeout(timer);
  const turn = ++polls;
  const query = chosenModel() === null ? "" : `?${linkTo(chosenModel()).slice(1)}`;
  const reply = await call(`v2/status${query}`, 5).catch(() => null);
  const status = reply?.ok && (await reply.json().catch(() => null));
  if (turn !== polls) return; // A later poll has taken over.
  if (reply?.status === 401) return lock();
  timer = setTimeout(() => document.hidden || poll(), POLL_SECONDS * 1000);
  document.body.classList.toggle("stale", !status);
  if (!status) return showLoss(reply);
  // Naming the model keeps the page on it when others are added.
  if (!query && status.chosen !== null) history.replaceState(null, "", linkTo(status.chosen));
  record(status);
  render();
}

/** Removes everything that the server has told the page, and asks for the key. */
function lock() {
  latest = null;
  drafts.clear();
  clearForm();
  for (const id of ["about", "banners", "models", "model", "charts", "inputs"]) show($(id));
  showState("warn", "Locked");
  $("content").hidden = true;
  $("unlock").hidden = false;
  $("wrong-key").hidden = !apiKey;
  $("key").select();
}

function showState(level, text) {
  $("state").className = `pill dot ${level}`;
  show($("state"), text);
}

function showLoss(reply) {
  const cause = reply ? `The status request got a ${reply.status}.` : "The server doesn't answer.";
  const since = latest && ` The figures are from ${new Date(latest.at).toLocaleTimeString()}.`;
  showState("bad", "No connection");
  show($("banners"), notice("bad", cause, " The page keeps trying.", since));
}

function render() {
  const { models, versions, loading, problems, log_dropped: dropped } = latest;
  const model = models.find(({ name }) => name === latest.chosen);
  $("unlock").hidden = true;
  $("content").hidden = false;
  $("live").hidden = !versions.length;
  $("filter").hidden = models.length <= 8 && !$("filter").value;
  show($("about"), latest.embserve, dropped && " · logging predictions");
  if (loading) showState("warn", "Loading");
  else showState(...(problems.length ? ["bad", "Not ready"] : ["good", "Ready"]));
  show(
    $("banners"),
    !loading && problems.map((problem) => notice("bad", `Not ready: ${problem}`)),
    Object.entries(dropped ?? {}).map(droppedNotice),
  );
  const matches = ({ name }) => name.toLowerCase().includes($("filter").value.toLowerCase());
  show($("model-count"), counted(models.length, "model"));
  show($("models"), models.filter(matches).map(modelLink));
  show($("model"), model ? modelView(model, versions) : emptyView());
  if (!versions.length) return;
  show($("charts"), charts(versions));
  show($("inputs"), inputsView(versions));
  offerForm(model.name, versions);
}

function droppedNotice([place, count]) {
  const why = place === "disk" ? "it couldn't write to its disk" : `its ${place} was full`;
  const requests = counted(count, "request");
  return count > 0 && notice("warn", `The prediction log has lost ${requests}, because ${why}.`);
}

function emptyView() {
  const view = (title, ...text) => [el("h2", title), el("p", text)];
  if (latest.loading) return view("Loading the models", "Each appears when it has loaded.");
  if (latest.models.length) return view("No such model", `There is no model "${latest.chosen}".`);
  const [command, flag] = [el("code", "embserve import"), el("code", "--watch")];
  return view("No models yet", "Add one with ", command, ". With ", flag, ", the server loads it.");
}

function modelLink(model) {
  const refused = Object.keys(model.refused).filter(Boolean);
  const isTroubled = Object.keys(model.troubles).length > 0;
  let level = isTroubled || Object.keys(model.refused).length ? "warn" : "good";
  if (model.default === null) level = model.unloaded ? "quiet" : "bad";
  const link = el(
    "a",
    el("b", el(`span.dot.${level}`), model.name),
    el("span.quiet", model.default !== null && figure(model.rate, "/s")),
    el("small.quiet", servingText(model)),
    refused.length > 0 && el(`small.${level}`, `Refused version ${refused.join(", ")}`),
    isTroubled && el("small.warn", "Needs attention"),
  );
  return having({ href: linkTo(model.name), "aria-current": model.name === latest.chosen }, link);
}

$("unlock").onsubmit = (event) => {
  event.preventDefault();
  apiKey = $("key").value.trim();
  $("key").value = "";
  poll();
};
$("filter").oninput = render;
window.onhashchange = poll;
document.onvisibilitychange = () => document.hidden || poll();
poll();
