#include "dense/execution.h"

#include "base/thread_pool.h"

namespace embserve {
namespace {

using Program = DenseProgram;

// A block is the unit of work for a thread. Its rows share one pass over each large layer's
// weights.
constexpr int64_t kMostBlockRows = 128, kBlockBytes = 2 << 20;
// With fewer rows, reading the weights would cost more than using them, so memory may grow for
// these.
constexpr int64_t kFewestBlockRows = 24, kMostBlockBytes = 64 << 20;
// A tile's values stay in the L2 cache beside the weights. A call of torch needs many rows to pay.
constexpr int64_t kTileBytes = 128 << 10, kTileBytesWithTorch = 4 << 20;
// This much work takes about 50 µs, which is several times the cost of waking a pool thread.
constexpr int64_t kLeastWorkPerThread = 4'000'000;

int64_t aligned(int64_t bytes) { return round_up<int64_t>(bytes, 64); }

}  // namespace

// Runs a phase on one block of instances.
class Execution::Worker {
 public:
  Worker(const Execution& execution, Program::Scope scope, std::byte* memory)
      : execution_(execution),
        program_(execution.program_),
        scope_(scope),
        memory_(memory),
        symbols_(execution.symbols_) {}

  void run(int64_t begin, int64_t end, std::span<const int64_t> tile_sizes) {
    block_ = begin;
    for (const Program::Group& group : program_.phases[scope_].groups) {
      const int64_t tiles = ceil_div(end - begin, tile_sizes.front());
      tile_sizes = tile_sizes.subspan(1);
      for (int64_t tile = 0; tile < tiles; ++tile) {
        tile_ = begin + (end - begin) * tile / tiles;
        const int64_t tile_end = begin + (end - begin) * (tile + 1) / tiles;
        for (const Program::Step& step : group.steps) {
          for (int64_t next = tile_; next < tile_end;) next = run_step(step, next, tile_end);
        }
      }
    }
  }

 private:
  // Runs a step on as many instances as have evenly spaced operands and the same sizes. Returns the
  // first instance that is left.
  int64_t run_step(const Program::Step& step, int64_t begin, int64_t end) {
    const std::span<const int64_t> ends = execution_.request_ends_;
    const int64_t request = std::ranges::upper_bound(ends, begin) - ends.begin();
    const auto locate = [&](int index) {
      const Program::Value& value = program_.values[index];
      const Place& place = execution_.places_[index];
      if (value.scope == Program::kConstant && place.address) return place.address;
      if (value.scope != scope_) {
        end = std::min(end, ends[request]);
        return place.address + request * place.pitch;
      }
      if (place.address) return place.address + begin * place.pitch;
      const int64_t origin = value.storage == Program::Value::kTile ? tile_ : block_;
      return memory_ + place.offset + (begin - origin) * place.pitch;
    };
    for (const auto [value, symbol] : step.windows) {
      memcpy(&symbols_[symbol], locate(value), 2 * sizeof(int64_t));
      if (program_.values[value].scope == scope_) end = begin + 1;
    }

    thread_local Buffer<View> views;
    Nest nest{1, {}, {views.reserve(step.operands.size()), step.operands.size()}};
    for (View* view = nest.views.data(); const Program::Access& access : step.operands) {
      const Program::Value& value = program_.values[access.value];
      const int64_t bytes = size_of(value.dtype);
      view->data = locate(access.value) + access.offset(symbols_) * bytes;
      view->dtype = value.dtype;
      view->strides[0] = value.scope == scope_ ? execution_.places_[access.value].pitch : 0;
      std::ranges::transform(access.strides, view++->strides + 1,
                             [&](const Size& stride) { return stride(symbols_) * bytes; });
    }
    nest.extents[0] = end - begin;
    for (const Size& extent : step.extents) nest.extents[nest.rank++] = extent(symbols_);
    const ops::Setting setting{EMBSERVE_FOR_ISA(program_.isa, kDenseKernels), symbols_};
    if (!nest.is_empty()) {
      std::visit([&](const auto& op) { ops::run(op, nest, setting); }, step.operation);
    }
    return end;
  }

  const Execution& execution_;
  const Program& program_;
  const Program::Scope scope_;
  std::byte* const memory_;
  Symbols symbols_;
  int64_t block_ = 0, tile_ = 0;  // The first instance of the current block, and of its tile.
};

Execution::Execution(const DenseProgram& program, Symbols symbols, std::span<const Feed> feeds,
                     std::span<const int64_t> request_ends)
    : program_(program), symbols_(std::move(symbols)), request_ends_(request_ends) {
  places_.reserve(program.values.size());
  for (const Program::Value& value : program.values) {
    Place& place = places_.emplace_back();
    place.pitch = value.pitch(symbols_) * size_of(value.dtype);
    if (value.storage == Program::Value::kWeights) {
      place.address = program.weights[value.index]->data();
    } else if (value.storage == Program::Value::kInput) {
      place = {feeds[value.index].data, 0, feeds[value.index].pitch};
    }
  }
}

int64_t Execution::instances(Program::Scope scope) const {
  if (scope == Program::kConstant) return 1;
  return scope == Program::kRequest ? std::ssize(request_ends_) : request_ends_.back();
}

int64_t Execution::bytes_per_instance(const Program::Slots& slots) const {
  int64_t total = 1;
  for (const std::vector<int>& slot : slots) {
    int64_t largest = 0;
    for (int value : slot) largest = std::max(largest, places_[value].pitch);
    total += largest;
  }
  return total;
}

// Places the slots one after another from the offset `start`, and returns where they end.
int64_t Execution::lay_out(const Program::Slots& slots, int64_t instances, int64_t start) {
  int64_t end = start;
  for (const std::vector<int>& slot : slots) {
    start = end;
    for (int value : slot) {
      places_[value].offset = start;
      end = std::max(end, start + aligned(instances * places_[value].pitch));
    }
  }
  return end;
}

// Returns the bytes that the hoisted values take. They get their addresses unless `memory` is null.
int64_t Execution::lay_out_hoisted(std::byte* memory) {
  int64_t end = 0;
  for (size_t i = 0; i < places_.size(); ++i) {
    if (program_.values[i].storage != Program::Value::kHoisted) continue;
    if (memory) places_[i].address = memory + end;
    end += aligned(instances(program_.values[i].scope) * places_[i].pitch);
  }
  return end;
}

void Execution::run_phase(Program::Scope scope, int threads) {
  const Program::Phase& phase = program_.phases[scope];
  if (phase.groups.empty()) return;
  const int64_t count = instances(scope), row_bytes = bytes_per_instance(phase.slots);
  const int64_t workers =
      std::clamp<int64_t>(count * phase.work(symbols_) / kLeastWorkPerThread, 1,
                          program_.calls_torch ? 1 : std::min<int64_t>(threads, count));
  const int64_t fewest = std::clamp<int64_t>(kMostBlockBytes / row_bytes, 1, kFewestBlockRows);
  // Each block reads all the weights, so its own values may take as much memory as they do.
  const int64_t block_bytes = std::max(kBlockBytes, phase.weight_bytes);
  const int64_t most = std::clamp(block_bytes / row_bytes, fewest, kMostBlockRows);
  const int64_t blocks = std::min(round_up(ceil_div(count, most), workers), count);
  const int64_t block_size = ceil_div(count, blocks);

  const int64_t tiles_start = lay_out(phase.slots, block_size, 0);
  const int64_t tile_bytes = program_.calls_torch ? kTileBytesWithTorch : kTileBytes;
  int64_t bytes = tiles_start;
  std::vector<int64_t> tile_sizes;
  for (const Program::Group& group : phase.groups) {
    tile_sizes.push_back(
        std::clamp<int64_t>(tile_bytes / bytes_per_instance(group.slots), 1, block_size));
    bytes = std::max(bytes, lay_out(group.slots, tile_sizes.back(), tiles_start));
  }
  const auto run_block = [&](int block) {
    thread_local Buffer<std::byte> memory;
    Worker(*this, scope, memory.reserve(bytes))
        .run(count * block / blocks, count * (block + 1) / blocks, tile_sizes);
    memory.release_if_huge();
  };
  parallel_for(static_cast<int>(blocks), static_cast<int>(workers), std::ref(run_block));
}

void Execution::hoist(Buffer<std::byte>& hoisted, int threads) {
  lay_out_hoisted(hoisted.reserve(lay_out_hoisted(nullptr)));
  run_phase(Program::kConstant, threads);
  run_phase(Program::kRequest, threads);
}

Shape Execution::output_shape(int output) const {
  Shape shape;
  for (const Size& size : program_.outputs[output].row_shape) shape.append(size(symbols_));
  return shape;
}

void Execution::run(const Buffer<std::byte>& hoisted, std::span<std::byte* const> outputs,
                    int threads) {
  lay_out_hoisted(hoisted.data());
  for (size_t i = 0; i < places_.size(); ++i) {
    const Program::Value& value = program_.values[i];
    if (value.storage == Program::Value::kOutput) places_[i].address = outputs[value.index];
  }
  run_phase(Program::kRow, threads);
}

std::optional<std::vector<OwnedTensor>> run_alone(const DenseProgram& program,
                                                  std::span<const Feed> feeds, int64_t rows) {
  std::optional<Symbols> symbols = program.bind(feeds);
  if (!symbols) return std::nullopt;
  Execution execution(program, std::move(*symbols), feeds, {&rows, 1});
  std::vector<OwnedTensor> outputs;
  std::vector<std::byte*> addresses;
  for (const Program::Output& output : program.outputs) {
    const Shape shape = execution.output_shape(static_cast<int>(outputs.size()));
    addresses.push_back(outputs.emplace_back(output.dtype, shape.with_rows(rows)).data.data());
  }
  Buffer<std::byte> hoisted;
  execution.hoist(hoisted, /*threads=*/1);
  execution.run(hoisted, addresses, /*threads=*/1);
  return outputs;
}

}  // namespace embserve
