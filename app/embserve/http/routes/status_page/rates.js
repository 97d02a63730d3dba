// Turns the server's counters into rates and latencies, and keeps a minute of them.

const CHART_SECONDS = 60;

let latest = null; // The last reading, with each model's rate since the reading before it.
let samples = []; // What the chosen model's versions did between readings, oldest first.

function record(status) {
  // Counters start again with the process, and with each load of a version.
  const before = latest?.process === status.process ? latest : null;
  const seconds = status.clock - before?.clock;
  const bySerial = (list = []) => new Map(list.map((own) => [own.serial, own]));
  const [models, versions] = [bySerial(before?.models), bySerial(before?.versions)];
  for (const model of status.models) {
    model.rate = (model.requests - models.get(model.serial)?.requests) / seconds;
  }
  const gains = status.versions.map((own) => [
    own.version,
    gain(own, versions.get(own.serial), seconds),
  ]);
  status.at = Date.now();
  if (status.chosen !== latest?.chosen) samples = [];
  samples = samples.filter(({ at }) => at > status.at - CHART_SECONDS * 1000);
  samples.push({
    at: status.at,
    gains: new Map(gains.filter(([, own]) => own)),
    versions: status.versions,
  });
  latest = status;
}

/** Returns what a version did between two readings, or nothing if there is no earlier reading. */
function gain(now, before, seconds) {
  if (!before) return null;
  const counts = now.latency.counts.map((count, index) => count - before.latency.counts[index]);
  const requests = now.requests - before.requests;
  const spent = now.latency.sum - before.latency.sum;
  const failed = requests - sum(counts);
  return {
    rate: requests / seconds,
    failures: failed / seconds,
    counts,
    spent,
    bounds: now.latency.bounds,
  };
}

const total = (gains, key) => (gains.length ? sum(gains.map((own) => own[key])) : NaN);
const meanMs = (gains) => (1000 * total(gains, "spent")) / sum(gains.flatMap((own) => own.counts));

/** Estimates the p99 by interpolating within a bucket, as Prometheus does. */
function p99Ms(gains) {
  const counts =
    gains[0]?.counts.map((_, index) => sum(gains.map((own) => own.counts[index]))) ?? [];
  let rank = 0.99 * sum(counts);
  for (const [index, count] of counts.entries()) {
    const low = gains[0].bounds[index - 1] ?? 0;
    const high = gains[0].bounds[index] ?? low;
    if (count && rank <= count) return 1000 * (low + ((high - low) * rank) / count);
    rank -= count;
  }
  return NaN;
}
