#include "batch/batch.h"

#include <algorithm>

#include "tables/cpu/lookup.h"

namespace embserve {

Batch::Batch(std::vector<Piece> pieces) : pieces_(std::move(pieces)) {
  columns_.reserve(first().features.size() + 1);
  columns_.push_back(0);
  for (const Request::Bags& bags : first().features) {
    columns_.push_back(columns_.back() + bags.row_shape.count());
  }
  for (const Piece& piece : pieces_) {
    rows_ += piece.end - piece.begin;
    latest_deadline_ = std::max(latest_deadline_, piece.request->deadline);
  }
  count_ids();
  record.rows = rows_;
  record.requests = std::ssize(pieces_);
}

void Batch::count_ids() {
  const Schema& schema = *first().schema;
  ids_by_table_.assign(schema.stats->tables.size(), 0);
  bag_count_ = id_count_ = 0;
  for (const Piece& piece : pieces_) {
    for (int feature = 0; feature < std::ssize(schema.features); ++feature) {
      const auto [begin, end] = bag_range(piece, feature);
      const int64_t ids = piece.request->offsets[end] - piece.request->offsets[begin];
      bag_count_ += end - begin;
      id_count_ += ids;
      ids_by_table_[schema.features[feature].table] += ids;
    }
  }
}

void Batch::leave_out_shared_features() {
  has_shared_bags_ = false;
  count_ids();
}

std::pair<int64_t, int64_t> Batch::bag_range(const Piece& piece, int feature) const {
  const Request::Bags& bags = piece.request->features[feature];
  if (piece.request->shared(bags)) return {bags.first, bags.first + has_shared_bags_};
  return {bags.first + piece.begin, bags.first + piece.end};
}

int64_t Batch::merged_bytes(const BatchLayout& layout, int input) const {
  const bool once = shares_dense_input(input) && !layout.repeats_shared;
  return (once ? std::ssize(pieces_) : layout.dense_rows) * first().dense_inputs[input].row_bytes();
}

void Batch::lay_out_embeddings(BatchLayout& layout) const {
  const bool apart = !layout.repeats_shared && pieces_.size() == 1;
  layout.columns.resize(first().features.size());
  const auto place = [&](bool after_rows, int64_t next) {
    for (int i = 0; i < std::ssize(layout.columns); ++i) {
      if ((apart && shares_feature(i)) != after_rows) continue;
      layout.columns[i] = std::exchange(next, next + columns_[i + 1] - columns_[i]);
    }
    return next;
  };
  layout.stride = std::max<int64_t>(place(false, 0), 1);  // The lookup gives 0 another meaning.
  layout.shared_start = round_up<int64_t>(rows_ * layout.stride, 16);
  layout.floats = place(true, layout.shared_start);
}

BatchLayout Batch::lay_out(int64_t dense_rows, bool repeat_shared) const {
  if (dense_rows < rows_) throw std::invalid_argument("a batch can't be padded to fewer rows");
  BatchLayout layout{};
  const auto place = [&](int64_t bytes) {
    return std::exchange(layout.bytes, layout.bytes + round_up<int64_t>(bytes, 64));
  };
  layout.dense_rows = dense_rows;
  layout.repeats_shared = repeat_shared;
  for (int input = 0; input < std::ssize(first().dense_inputs); ++input) {
    layout.dense_inputs.push_back(place(merged_bytes(layout, input)));
  }
  layout.slots = place(first().features.size() * sizeof(Slot));
  layout.offsets = place((bag_count_ + 1) * sizeof(int64_t));
  layout.ids = place(id_count_ * sizeof(int64_t));
  layout.weights = first().schema->has_weights ? place(id_count_ * sizeof(float)) : -1;
  lay_out_embeddings(layout);
  return layout;
}

void Batch::merge_dense(const BatchLayout& layout, std::byte* memory) const {
  for (int i = 0; i < std::ssize(layout.dense_inputs); ++i) {
    const bool shared = shares_dense_input(i);
    const int64_t row_bytes = first().dense_inputs[i].row_bytes();
    std::byte* const start = memory + layout.dense_inputs[i];
    std::byte* out = start;
    for (const Piece& piece : pieces_) {
      const OwnedTensor& input = piece.request->dense_inputs[i];
      out = std::copy_n(input.data.data() + (shared ? 0 : piece.begin * row_bytes),
                        (shared ? 1 : piece.end - piece.begin) * row_bytes, out);
    }
    // Copies of the first row serve as the padding, and also as the repeats of a shared row.
    while (out < start + merged_bytes(layout, i)) out = std::copy_n(start, row_bytes, out);
  }
}

void Batch::merge(const BatchLayout& layout, std::byte* memory) {
  merge_dense(layout, memory);
  auto* slots = reinterpret_cast<Slot*>(memory + layout.slots);
  auto* offsets = reinterpret_cast<int64_t*>(memory + layout.offsets);
  auto* ids = reinterpret_cast<int64_t*>(memory + layout.ids);
  auto* weights = layout.weights < 0 ? nullptr : reinterpret_cast<float*>(memory + layout.weights);
  int64_t bags = 0;
  offsets[0] = 0;
  for (int feature = 0; feature < std::ssize(first().features); ++feature) {
    const int64_t first_bag = bags;
    for (const Piece& piece : pieces_) {
      const Request& request = *piece.request;
      const auto [begin, end] = bag_range(piece, feature);
      const int64_t from = request.offsets[begin], to = offsets[bags];
      const int64_t count = request.offsets[end] - from;
      std::copy_n(request.ids.data() + from, count, ids + to);
      if (weights) std::copy_n(request.weights.data() + from, count, weights + to);
      for (int64_t bag = begin; bag < end; ++bag) {
        offsets[++bags] = request.offsets[bag + 1] - from + to;
      }
    }
    slots[feature] = {first_bag, bags - first_bag, layout.columns[feature]};
  }
  end_stage(kMerge);
}

void Batch::look_up(const LookupPlan& plan, Isa isa, const BatchLayout& layout,
                    const std::byte* memory, float* out, int threads, const RemoteLookup* remote) {
  const std::vector<Feature>& features = plan.features();
  const auto same = [](const Feature& held, const FeatureSpec& spec) {
    return held.dim == spec.dim && held.pooling == spec.pooling;
  };
  if (!std::ranges::equal(features, first().schema->features, same)) {
    throw std::invalid_argument("these are another model's tables");
  }
  const auto* merged = reinterpret_cast<const Slot*>(memory + layout.slots);
  std::vector<Slot> slots(merged, merged + features.size());
  int64_t left_out = 0;
  bool row_types[kRowTypeCount] = {};
  for (size_t i = 0; i < features.size(); ++i) {
    slots[i].column -= left_out;
    if (!features[i].rows && !remote) left_out += columns_[i + 1] - columns_[i];
    row_types[static_cast<int>(features[i].type)] |= features[i].rows != nullptr;
  }

  const LookupCall call{.features = features.data(),
                        .feature_count = static_cast<int32_t>(features.size()),
                        .batch = rows_,
                        .slots = slots.data(),
                        .ids = {memory + layout.ids, /*wide=*/true},
                        .id_count = id_count_,
                        .spare_ids = false,
                        .offsets = {memory + layout.offsets, /*wide=*/true},
                        .weights = layout.weights < 0
                                       ? nullptr
                                       : reinterpret_cast<const float*>(memory + layout.weights),
                        .out = out,
                        .out_stride = layout.stride - left_out};
  const auto look_up_here = [&] {
    if (lookup_on_cpu(call, isa, threads) != LookupStatus::kOk) {
      throw std::logic_error("a checked batch failed its lookup");
    }
    for (int type = 0; type < kRowTypeCount; ++type) {
      if (!row_types[type]) continue;
      record.ran(cpu_lookup_kernel(name_of(isa), name_of(static_cast<RowType>(type))));
    }
  };
  remote ? remote->look_up(call, latest_deadline_, record, look_up_here) : look_up_here();
  end_stage(kLookup);
}

void Batch::publish_record() {
  const Nanos busy = first().context->is_part ? 0 : monotonic_now() - started_;
  first().schema->stats->add_batch(record, ids_by_table_, busy);
  const auto shared = std::make_shared<const BatchRecord>(std::move(record));
  for (const Piece& piece : pieces_) {
    piece.request->context->record.with([&](Context::Record& own) { own.trace.ran_in(shared); });
  }
}

std::vector<int64_t> Batch::finish(std::span<const RowsView> outputs) {
  if (outputs.size() != first().schema->outputs.size()) {
    throw std::invalid_argument("the model has another number of outputs");
  }
  publish_record();
  std::vector<RowsView> rest(outputs.begin(), outputs.end());
  std::vector<int64_t> ended;
  for (const Piece& piece : pieces_) {
    bool last;
    try {
      last = piece.request->deliver(piece.begin, piece.end, rest);
    } catch (const std::bad_alloc&) {
      last = piece.request->fail({ErrorKind::kOutOfMemory, "memory ran out: try again shortly"});
    } catch (const std::exception& error) {
      last = piece.request->fail({ErrorKind::kInternal, text("the model failed: ", error.what())});
    }
    if (last) ended.push_back(piece.ticket);
    for (RowsView& output : rest) {
      output.data += (output.shared ? 1 : piece.end - piece.begin) * output.stride;
    }
  }
  return ended;
}

std::vector<int64_t> Batch::fail(const RequestError& error) {
  publish_record();
  std::vector<int64_t> ended;
  for (const Piece& piece : pieces_) {
    if (piece.request->fail(error)) ended.push_back(piece.ticket);
  }
  return ended;
}

}  // namespace embserve
