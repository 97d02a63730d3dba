// Shows the chosen model: its versions and split, its charts and its inputs.

function servingText(model) {
  if (model.unloaded) return "Unloaded";
  if (model.default === null) return "Not served";
  if (model.split) return `Split ${model.split}`;
  return `Version ${model.default}${String(model.pinned) === model.default ? ", pinned" : ""}`;
}

function toneOf(version) {
  const index = latest.versions.findIndex((own) => own.version === version);
  return index < 0 ? "bad" : `tone-${index % 4}`;
}

function modelView(model, versions) {
  const headings = ["Version", "Traffic", "Requests/s", "Failed/s", "p99", "Device", "Imported"];
  const rows = versions.map((own) => versionRow(model, own));
  const trouble = ([version, text]) => notice("warn", el("b", `Version ${version}: `), text);
  return [
    el("div.heading", el("h2", model.name), el("span.pill", servingText(model))),
    model.split && sharesBar(model.arms),
    Object.keys(model.refused).map((version) => refusalNotice(model, version)),
    Object.entries(model.troubles).map(trouble),
    rows.length > 0 && table("figures", headings, rows),
  ];
}

function refusalNotice(model, version) {
  const arm = model.arms.find((own) => own.version === version);
  const standIn = arm?.answered_by !== version && arm?.answered_by;
  let lead = version ? `Version ${version} was refused` : "The model's folder has a problem";
  if (standIn) lead += `, so version ${standIn} answers its ${arm.percent}% of the traffic`;
  const level = standIn || model.default === null ? "bad" : "warn";
  return notice(level, el("b", `${lead}.`), el("br"), model.refused[version]);
}

function versionRow(model, { version, device, age_seconds }) {
  const arms = model.split ? model.arms : [{ answered_by: model.default, percent: 100 }];
  const share = sum(arms.map((arm) => (arm.answered_by === version ? arm.percent : 0)));
  const gains = [samples.at(-1).gains.get(version)].filter(Boolean);
  return [
    el(`b.dot.${toneOf(version)}`, version),
    share ? `${Number(share.toFixed(4))}%` : "if named",
    figure(total(gains, "rate")),
    figure(total(gains, "failures")),
    figure(p99Ms(gains), " ms"),
    device,
    ageText(age_seconds),
  ];
}

function sharesBar(arms) {
  const part = ({ version, percent, answered_by }, index) => {
    const x = `${sum(arms.slice(0, index).map((arm) => arm.percent))}%`;
    const tone = answered_by === version ? toneOf(version) : "bad";
    return having({ x, y: "-50%", width: `${percent}%`, height: "200%" }, el(`rect.${tone}`));
  };
  return el("svg.shares", arms.map(part));
}

function ageText(seconds) {
  for (const [unit, size] of Object.entries({ day: 86400, hour: 3600, minute: 60 })) {
    const count = Math.floor(seconds / size);
    if (count > 0) return new Intl.RelativeTimeFormat("en").format(-count, unit);
  }
  return "just now";
}

function charts(versions) {
  const line = (name, tone, value) => {
    const point = (sample) => [
      (latest.at - sample.at) / 1000,
      value([...sample.gains.values()], sample),
    ];
    return { name, tone, points: samples.map(point) };
  };
  const rateOf = ({ version }) =>
    line(`v${version}`, toneOf(version), (_, sample) => sample.gains.get(version)?.rate);
  const level = (key) => (_, sample) => total(sample.versions, key);
  return [
    chart("Requests a second", "", CHART_SECONDS, [
      line("failed", "bad", (gains) => total(gains, "failures")),
      ...versions.map(rateOf),
    ]),
    chart("Latency", " ms", CHART_SECONDS, [
      line("mean", "quiet", meanMs),
      line("p99", "tone-2", p99Ms),
    ]),
    chart("Queue", "", CHART_SECONDS, [
      line("under way", "quiet", level("open")),
      line("waiting", "tone-2", level("waiting")),
    ]),
  ];
}

function inputsView(versions) {
  const used = versions.filter((own) => own.inputs.length);
  if (!used.length) return el("p.quiet", "No requests yet. Inputs appear after the first one.");
  const inputs = used.map((own) => new Map(own.inputs));
  const share = (kind, ...counts) => {
    const own = counts.filter((each) => each?.all && kind in each);
    const part = total(own, kind) / total(own, "all");
    const text = part > 0 && part < 0.001 ? "<0.1%" : figure(Math.round(part * 1000) / 10, "%");
    return el(kind === "unknown" && part > 0.05 ? "b.bad" : part > 0 ? "span" : "span.quiet", text);
  };
  const row = (name) => {
    const counts = inputs.map((own) => own.get(name));
    const others = ["missing", "zero", "clipped"].map((kind) => share(kind, ...counts));
    return [name, ...counts.map((own) => share("unknown", own)), ...others];
  };
  // Each version has its own vocabularies, so each has a column of unknown values.
  const unknown = used.map(({ version }) =>
    versions.length > 1 ? `Unknown in v${version}` : "Unknown",
  );
  const names = [...new Set(inputs.flatMap((own) => [...own.keys()]))];
  return [
    table("figures", ["Input", ...unknown, "Missing", "Zero", "Clipped"], names.map(row)),
    el("p.quiet", "Shares of the values that were sampled since each version was loaded."),
  ];
}
