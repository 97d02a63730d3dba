#include "telemetry/log.h"

#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <mutex>
#include <thread>
#include <vector>

#include "base/byte_ring.h"
#include "telemetry/log_record.h"

namespace embserve::log {
namespace {

using namespace std::chrono_literals;

// The log thread polls at this interval, because waking it would cost writers a system call.
constexpr auto kIdlePeriod = 10ms;

// One thread's ring. After the thread exits, the ring is still drained, and a new thread reuses it.
struct Lane {
  ByteRing ring;
  std::atomic<bool> taken{true};
  Lane* next = nullptr;
};

std::atomic<Lane*> lanes{nullptr};
std::atomic<int> least_level{INT32_MAX};
std::atomic<int> destination{-1};
std::atomic<Format> line_format{Format::kJson};
std::atomic<uint64_t> drops{0};
std::atomic<uint64_t> finished_passes{0};

class LaneLease {
 public:
  LaneLease() {
    for (lane_ = lanes.load(); lane_; lane_ = lane_->next) {
      if (!lane_->taken.exchange(true)) return;
    }
    lane_ = new Lane;
    lane_->next = lanes.load();
    while (!lanes.compare_exchange_weak(lane_->next, lane_)) {
    }
  }
  ~LaneLease() { lane_->taken = false; }

  ByteRing& ring() const { return lane_->ring; }

 private:
  Lane* lane_;
};

// Most pieces of a record are a few bytes, for which calling memcpy costs more than the copy.
EMBSERVE_INLINE void copy_short(char* out, const char* from, size_t size) {
  const auto from_both_ends = [&](size_t width) {
    memcpy(out, from, width);
    memcpy(out + size - width, from + size - width, width);
  };
  if (size > 16 || size < 4) {
    memcpy(out, from, size);
  } else {
    size >= 8 ? from_both_ends(8) : from_both_ends(4);
  }
}

void write_out(std::string_view bytes) {
  const int file = destination;
  while (!bytes.empty()) {
    const ssize_t written = ::write(file, bytes.data(), bytes.size());
    if (written >= 0) {
      bytes.remove_prefix(written);
    } else if (errno == EAGAIN) {
      pollfd writable{file, POLLOUT, 0};
      poll(&writable, 1, /*timeout=*/100);
    } else if (errno != EINTR) {
      drops += std::ranges::count(bytes, '\n');
      return;
    }
  }
}

// Prints the records of all rings in time order. Returns the number of bytes printed.
size_t drain_once() {
  struct Line {
    Nanos time;
    size_t start;
    size_t size;
  };
  std::vector<Line> lines;
  std::string printed;
  for (Lane* lane = lanes.load(); lane; lane = lane->next) {
    lane->ring.drain([&](std::string_view packed) {
      const size_t start = printed.size();
      const Nanos time = print_packed(packed, line_format, printed);
      lines.push_back({time, start, printed.size() - start});
      return true;
    });
  }
  std::ranges::stable_sort(lines, {}, &Line::time);
  std::string ordered;
  ordered.reserve(printed.size());
  for (const Line& line : lines) ordered.append(printed, line.start, line.size);
  write_out(ordered);
  return ordered.size();
}

[[noreturn]] void drain_forever() {
  pthread_setname_np(pthread_self(), "embserve-log");
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  for (;;) {
    const bool busy = drain_once() > ByteRing::kCapacity / 8;
    ++finished_passes;
    if (!busy) std::this_thread::sleep_for(kIdlePeriod);
  }
}

}  // namespace

void start(int file_descriptor, Format format, Level least) {
  destination = file_descriptor;
  line_format = format;
  least_level = static_cast<int>(least);
  static std::once_flag once;
  std::call_once(once, [] { std::thread(drain_forever).detach(); });
}

void write(Level level, std::string_view logger, std::string_view message,
           std::span<const Field> fields) {
  if (static_cast<int>(level) < least_level.load(std::memory_order_relaxed)) return;
  thread_local const LaneLease lease;
  const Record record{wall_now(), level, logger, message, fields};
  size_t size = 0;
  record.pack([&](const void*, size_t bytes) { size += bytes; });
  const bool kept = lease.ring().push(size, [&](char* out) {
    record.pack([&](const void* piece, size_t bytes) {
      copy_short(out, static_cast<const char*>(piece), bytes);
      out += bytes;
    });
  });
  if (!kept) drops.fetch_add(1, std::memory_order_relaxed);
}

bool flush(Nanos patience) {
  if (destination < 0) return true;
  // The current pass may already have visited this thread's ring, so wait for the next pass too.
  const uint64_t enough = finished_passes + 2;
  const Nanos deadline = monotonic_now() + patience;
  while (finished_passes < enough) {
    if (monotonic_now() > deadline) return false;
    std::this_thread::sleep_for(1ms);
  }
  return true;
}

uint64_t dropped() { return drops; }

}  // namespace embserve::log
