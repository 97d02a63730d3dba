#include "telemetry/log.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <latch>
#include <sstream>

#include "check.h"
#include "telemetry/model_stats.h"

namespace embserve::testing {
namespace {

constexpr Nanos kPatience = 60'000'000'000;

class CapturedLog {
 public:
  explicit CapturedLog(log::Format format) { log::start(fileno(file_), format, log::Level::kInfo); }
  ~CapturedLog() {
    log::start(fileno(file_), log::Format::kJson, log::Level::kCritical);
    log::flush(kPatience);
    fclose(file_);
  }

  std::vector<std::string> lines() {
    CHECK(log::flush(kPatience));
    std::string all(lseek(fileno(file_), 0, SEEK_CUR), '\0');
    CHECK(pread(fileno(file_), all.data(), all.size(), 0) == std::ssize(all));
    std::vector<std::string> lines;
    std::istringstream stream(all);
    for (std::string line; std::getline(stream, line);) lines.push_back(line);
    return lines;
  }

 private:
  FILE* file_ = tmpfile();
};

}  // namespace

TEST(threads_that_have_exited_lose_no_record) {
  constexpr int kThreads = 16, kEach = 200, kWaves = 3;
  CapturedLog captured(log::Format::kJson);
  for (int wave = 0; wave < kWaves; ++wave) {  // Later waves take over the earlier ones' rings.
    std::latch together(kThreads);
    on_threads(kThreads, [&](int thread) {
      for (int64_t i = 0; i < kEach; ++i) {
        log::write(log::Level::kInfo, "test", "hello",
                   {{"thread", int64_t{thread}}, {"i", wave * kEach + i}});
        if (i == 0) together.arrive_and_wait();
      }
    });
    CHECK(log::flush(kPatience));
  }
  std::vector<int> next(kThreads);
  for (const std::string& line : captured.lines()) {
    int thread, i;
    CHECK(sscanf(&line[line.find("\"thread\"")], "\"thread\":%d,\"i\":%d}", &thread, &i) == 2);
    CHECK(i == next[thread]++);
  }
  CHECK(std::ranges::count(next, kWaves * kEach) == kThreads);
}

TEST(threads_never_wait_for_a_blocked_stream) {
  constexpr uint64_t kRecords = 30'000;
  int ends[2];
  CHECK(pipe(ends) == 0);
  log::start(ends[1], log::Format::kJson, log::Level::kInfo);
  const uint64_t before = log::dropped();
  const std::string padding(200, 'x');
  for (uint64_t i = 0; i < kRecords; ++i) log::write(log::Level::kInfo, "test", padding);
  const uint64_t dropped = log::dropped() - before;
  CHECK(dropped > 0);
  CHECK(!log::flush(/*patience=*/50'000'000));

  uint64_t arrived = 0;
  for (char bytes[4096]; arrived + dropped < kRecords;) {
    arrived += std::count(bytes, bytes + read(ends[0], bytes, sizeof bytes), '\n');
  }
  CHECK(log::flush(kPatience));
  fcntl(ends[0], F_SETFL, O_NONBLOCK);
  char more;
  CHECK(arrived + dropped == kRecords && read(ends[0], &more, 1) == -1);
}

TEST(threads_with_bad_ids_give_one_line_and_an_exact_count) {
  CapturedLog captured(log::Format::kJson);
  ModelStats stats("model", "1", {"first", "second"});
  std::latch together(16);
  on_threads(16, [&](int) {
    together.arrive_and_wait();
    for (int i = 0; i < 1000; ++i) stats.add_unknown_ids(/*table=*/1, /*count=*/3, "feature");
  });
  CHECK(stats.unknown_ids(0) == 0 && stats.unknown_ids(1) == 48'000);
  CHECK(captured.lines().size() == 1);
}

TEST(log_text_stays_on_its_line) {
  for (log::Format format : {log::Format::kJson, log::Format::kText}) {
    CapturedLog captured(format);
    log::write(log::Level::kDebug, "test", "too slight");
    log::write(log::Level::kError, "test", "a\nb\x1b[31m", {{"id", "x\" y=1\r\n"}, {"ratio", 0.5}});
    log::write(log::Level::kError, "test", std::string(1 << 20, 'z'));
    const std::vector<std::string> lines = captured.lines();
    CHECK(lines.size() == 2 && lines[1].size() < 1 << 15);
    CHECK(lines[0].ends_with(format == log::Format::kJson
                                 ? R"("a\nb\u001b[31m","id":"x\" y=1\u000d\n","ratio":0.5})"
                                 : R"("a\nb\u001b[31m" id="x\" y=1\u000d\n" ratio=0.5)"));
  }
}

}  // namespace embserve::testing
