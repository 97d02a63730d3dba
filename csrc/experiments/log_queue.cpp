#include "experiments/log_queue.h"

#include <algorithm>

#include "base/error.h"

namespace embserve {
namespace {

// Entries are taken in small batches, while the processor's cache still has them.
constexpr size_t kBatchBytes = 256 << 10, kRowGroupBytes = 8 << 20;

}  // namespace

double LogQueue::batch_bytes() const { return std::min(kBatchBytes, most_bytes_ / 4); }

std::shared_ptr<LogEntry> LogQueue::begin(std::shared_ptr<const LogForm> form,
                                          const Context& context, std::string_view route,
                                          const Split* split,
                                          const std::optional<std::string>& unit) {
  if ((context.id.random >> 11) * 0x1p-53 >= sample_) return nullptr;
  Block block;
  spare_blocks_.with([&](std::vector<Block>& spare) {
    if (!spare.empty()) block = std::move(spare.back()), spare.pop_back();
  });
  auto entry = std::make_shared<LogEntry>(std::move(form), context, std::move(block));
  entry->add(LogForm::kRoute, route);
  if (split) entry->add(LogForm::kSplit, split->text);
  if (split && unit) {
    // An omitted input stays out of the log, but its hash still tells one user from another.
    entry->add(LogForm::kUnit, omitted.contains(split->by) ? text("#", xxh64(*unit, 0)) : *unit);
  }
  return entry;
}

void LogQueue::push(std::shared_ptr<LogEntry> entry) {
  const double bytes = entry->expanded_bytes();
  const bool fills_batch = state_.with([&](State& state) {
    if (state.bytes + bytes > most_bytes_) return ++dropped_, false;
    state.entries.push_back(std::move(entry));
    return std::exchange(state.bytes, state.bytes + bytes) < batch_bytes() &&
           state.bytes >= batch_bytes();
  });
  if (fills_batch) filled_.notify_one();
}

LogQueue::Entries LogQueue::take_batch(Nanos until) {
  const auto due = [&](const State& state) {
    return state.is_closed || state.bytes >= batch_bytes() ? 0 : until;
  };
  return state_.at(filled_, due, [&](State& state) {
    Entries taken;
    for (double bytes = 0; bytes < 2 * kBatchBytes && !state.entries.empty();) {
      const double own = state.entries.front()->expanded_bytes();
      bytes += own, state.bytes -= own;
      taken.push_back(std::move(state.entries.front()));
      state.entries.pop_front();
    }
    return taken;
  });
}

void LogQueue::keep_blocks(const Entries& entries) {
  spare_blocks_.with([&](std::vector<Block>& spare) {
    size_t bytes = 0;
    for (const Block& block : spare) bytes += block.capacity();
    for (const auto& entry : entries) {
      // A block that was mostly empty would make a small entry count as a large one.
      if (!entry->fills_block() || (bytes += entry->bytes()) > 4 * kBatchBytes) continue;
      spare.push_back(std::move(*entry).release_block());
    }
  });
}

std::vector<std::shared_ptr<LogTable>> LogQueue::take(Nanos until) {
  std::vector<std::shared_ptr<LogTable>> tables = std::move(last_tables_);
  for (const auto& table : tables) table->clear();
  size_t requests = 0;
  try {
    for (double bytes = 0; bytes <= std::min(kRowGroupBytes, most_bytes_ / 4);) {
      const Entries entries = take_batch(until);
      requests += entries.size();
      if (entries.empty()) break;
      for (const auto& entry : entries) {
        const auto own = std::ranges::find(tables, entry->form, &LogTable::form);
        (own == tables.end() ? tables.emplace_back(new LogTable(entry->form)) : *own)
            ->append(*entry);
        bytes += entry->expanded_bytes();
      }
      keep_blocks(entries);
    }
  } catch (const std::bad_alloc&) {
    dropped_ += requests;
    return {};
  }
  std::erase_if(tables, [](const auto& table) { return table->requests == 0; });
  return last_tables_ = std::move(tables);
}

bool LogQueue::has_ended() const {
  return state_.with([](const State& state) { return state.is_closed && state.entries.empty(); });
}

void LogQueue::close() {
  state_.with([](State& state) { state.is_closed = true; });
  filled_.notify_one();
}

}  // namespace embserve
