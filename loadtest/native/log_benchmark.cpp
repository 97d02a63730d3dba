// Times log calls with three fields, and counts the records that reach the file. The calls come in
// bursts, with pauses in which the log's thread drains the ring.
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <thread>
#include <vector>

#include "telemetry/log.h"

int main() {
  using namespace embserve;
  constexpr int kBursts = 200;
  constexpr int64_t kBurstRecords = 1000;
  FILE* sink = tmpfile();
  log::start(fileno(sink), log::Format::kJson, log::Level::kInfo);

  std::vector<double> nanos;
  for (int burst = 0; burst < kBursts; ++burst) {
    Stopwatch stopwatch;
    for (int64_t i = 0; i < kBurstRecords; ++i) {
      log::write(log::Level::kInfo, "embserve.access", "inference",
                 {{"model", "dlrm-small"}, {"status", int64_t{200}}, {"rows", i}});
    }
    nanos.push_back(static_cast<double>(stopwatch.lap()) / kBurstRecords);
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  log::flush(10'000'000'000);

  rewind(sink);
  long lines = 0;
  for (int c; (c = getc_unlocked(sink)) != EOF;) lines += c == '\n';
  std::ranges::sort(nanos);
  printf(
      "A log call takes %.0f ns (median burst). Of %ld records, %ld were written and %lu "
      "dropped.\n",
      nanos[kBursts / 2], kBursts * kBurstRecords, lines, log::dropped());
}
