#include "runtime/pipeline.h"

#include <algorithm>

namespace embserve {
namespace {

constexpr size_t kMostPrograms = 256;

// A thread's memory, which it keeps from one batch to the next.
struct Workspace {
  Buffer<std::byte> merged, hoisted, results;
  Buffer<float> pooled;

  void release_if_huge() {
    for (Buffer<std::byte>* buffer : {&merged, &hoisted, &results}) buffer->release_if_huge();
    pooled.release_if_huge();
  }
};

}  // namespace

std::vector<Feed> feeds_of(const Batch& batch) {
  const Request& request = batch.first();
  std::vector<Feed> feeds;
  feeds.reserve(request.dense_inputs.size() + request.features.size());
  for (int i = 0; i < std::ssize(request.dense_inputs); ++i) {
    feeds.push_back({request.dense_inputs[i].shape.without_rows(), batch.shares_dense_input(i)});
  }
  for (int i = 0; i < std::ssize(request.features); ++i) {
    feeds.push_back({request.features[i].row_shape, batch.shares_feature(i)});
  }
  return feeds;
}

// One batch on its way through the pipeline.
class Pipeline::Run {
 public:
  Run(const Pipeline& pipeline, Batch& batch, int threads)
      : pipeline_(pipeline), batch_(batch), threads_(threads), feeds_(feeds_of(batch)) {
    for (int64_t end = 0; const Piece& piece : batch.pieces()) {
      request_ends_.push_back(end += piece.end - piece.begin);
    }
  }
  ~Run() { memory_.release_if_huge(); }

  bool choose(const Program& program) {
    if (std::optional<Symbols> symbols = program->bind(feeds_)) {
      program_ = program;
      symbols_ = std::move(*symbols);
    }
    return program_ != nullptr;
  }

  std::vector<int64_t> finish() {
    std::shared_ptr<const SharedWork> work;
    if (batch_.is_piece_with_shared_rows()) {
      // The first piece to get here does the shared work, while any other pieces wait for it.
      work = batch_.pieces()[0].request->shared_work.with([&](auto& kept) {
        if (!kept || (program_ && kept->program.lock() != program_)) kept = do_shared_work();
        return kept;
      });
    }
    if (!layout_) {
      if (work) batch_.leave_out_shared_features();
      look_up(work.get());
      if (!work) hoist(memory_.hoisted);
    }
    if (!program_) return batch_.finish(embeddings());
    return batch_.finish(run_rows(work ? work->hoisted : memory_.hoisted));
  }

 private:
  std::shared_ptr<const SharedWork> do_shared_work() {
    auto work = std::make_shared<SharedWork>();
    work->program = program_;
    look_up(nullptr);
    const float* const pooled = memory_.pooled.data();
    std::copy(pooled + layout_->shared_start, pooled + layout_->floats,
              work->embeddings.reserve(layout_->floats - layout_->shared_start));
    hoist(work->hoisted);
    return work;
  }

  // Merges the batch, runs its lookup, and gives the feeds their addresses.
  void look_up(const SharedWork* work) {
    const BatchLayout& layout = layout_.emplace(batch_.lay_out(batch_.rows(), false));
    std::byte* const merged = memory_.merged.reserve(layout.bytes);
    float* const pooled = memory_.pooled.reserve(layout.floats);
    batch_.merge(layout, merged);
    batch_.look_up(pipeline_.plan_, pipeline_.isa_, layout, merged, pooled, threads_,
                   pipeline_.remote_);
    auto feed = feeds_.begin();
    for (size_t i = 0; i < layout.dense_inputs.size(); ++i, ++feed) {
      feed->data = merged + layout.dense_inputs[i];
      feed->pitch = batch_.first().dense_inputs[i].row_bytes();
    }
    for (int64_t column : layout.columns) {
      float* const first = work && feed->shared
                               ? work->embeddings.data() + (column - layout.shared_start)
                               : pooled + column;
      feed->data = reinterpret_cast<std::byte*>(first);
      feed++->pitch = layout.stride * int64_t{sizeof(float)};
    }
    if (program_) execution_.emplace(*program_, std::move(symbols_), feeds_, request_ends_);
  }

  void hoist(Buffer<std::byte>& hoisted) {
    if (!program_) return;
    execution_->hoist(hoisted, threads_);
    ran(DenseProgram::kConstant);
    ran(DenseProgram::kRequest);
  }

  void ran(DenseProgram::Scope scope) {
    const KernelCalls& kernels = program_->phases[scope].kernels;
    batch_.record.kernels.insert(batch_.record.kernels.end(), kernels.begin(), kernels.end());
  }

  std::vector<RowsView> embeddings() const {
    std::vector<RowsView> outputs;
    for (const Feed& feed : std::span(feeds_).last(batch_.first().features.size())) {
      outputs.push_back({DType::kFp32, feed.row_shape, feed.data, feed.pitch, feed.shared});
    }
    return outputs;
  }

  std::vector<RowsView> run_rows(const Buffer<std::byte>& hoisted) {
    std::vector<RowsView> views;
    int64_t bytes = 0;
    const auto size = [&](const RowsView& view) {
      return round_up<int64_t>(batch_.rows() * view.stride, 64);
    };
    for (const DenseProgram::Output& output : program_->outputs) {
      const Shape shape = execution_->output_shape(static_cast<int>(views.size()));
      views.push_back({output.dtype, shape, nullptr, shape.count() * size_of(output.dtype)});
      bytes += size(views.back());
    }
    std::vector<std::byte*> outputs;
    for (std::byte* next = memory_.results.reserve(bytes); RowsView& view : views) {
      view.data = outputs.emplace_back(std::exchange(next, next + size(view)));
    }
    execution_->run(hoisted, outputs, threads_);
    ran(DenseProgram::kRow);
    batch_.end_stage(kDense);
    return views;
  }

  static inline thread_local Workspace memory_;

  const Pipeline& pipeline_;
  Batch& batch_;
  const int threads_;
  std::vector<Feed> feeds_;
  std::vector<int64_t> request_ends_;
  Program program_;
  Symbols symbols_;
  std::optional<BatchLayout> layout_;
  std::optional<Execution> execution_;
};

Pipeline::Pipeline(const LookupPlan& plan, Isa isa, Program usual, const RemoteLookup* remote)
    : plan_(plan),
      remote_(remote),
      isa_(isa),
      usual_(std::move(usual)),
      others_(std::make_shared<const std::vector<Program>>()) {}

void Pipeline::add(Program program) {
  // The old list is freed outside the lock, because freeing a program may wait for the GIL.
  const auto old = others_.with([&](auto& others) {
    std::vector<Program> kept{std::move(program)};
    kept.insert(kept.end(), others->begin(),
                others->begin() + std::min(others->size(), kMostPrograms - 1));
    return std::exchange(others, std::make_shared<const std::vector<Program>>(std::move(kept)));
  });
}

Work Pipeline::brief_work() const {
  constexpr int64_t kMultiplies = 32 << 20, kBytes = 2 << 20, kRows = 64;
  if (remote_ || (usual_ && (usual_->calls_torch || usual_->symbol_count > 0))) return {};
  const int64_t multiplies = usual_ ? usual_->phases[DenseProgram::kRow].work.constant : 0;
  int64_t widest = 16;
  for (const Feature& feature : plan_.features()) widest = std::max<int64_t>(widest, feature.dim);
  return {std::min({kRows, kMultiplies / (multiplies + 1), kBytes / (4 * plan_.width() + 1)}),
          kBytes / (4 * widest)};
}

std::optional<std::vector<int64_t>> Pipeline::run(Batch& batch, int threads, Program own) const {
  Run run(*this, batch, threads);
  const auto fits = [&](const Program& program) { return run.choose(program); };
  const bool can_run =
      own ? fits(own) : !usual_ || std::ranges::any_of(*others_.copy(), fits) || fits(usual_);
  return can_run ? std::optional(run.finish()) : std::nullopt;
}

}  // namespace embserve
