// Writes a recommendation's reply, and records it for the metrics, for feedback and for the log.
#include <limits>

#include "recommend/recommendation.h"
#include "wire/columns.h"
#include "wire/instances.h"

namespace embserve {
namespace {

// JSON has no infinity, so a masked score is written as the lowest number of its type.
template <class Float>
Float finite(double score) {
  return std::max(static_cast<Float>(score), std::numeric_limits<Float>::lowest());
}

double read_back(float written) {
  char digits[32];
  double read = 0;
  std::from_chars(digits, std::to_chars(digits, std::end(digits), written).ptr, read);
  return read;
}

// One stage's inputs, read a second time. The calls that ran have long let go of theirs.
struct InputsAgain {
  InputsAgain(const Schema& schema, Message read) : message(std::move(read)) {
    message.is_counted = false;
    add_defaults(schema, message);
    inputs.emplace(schema, message.tensors, message);
  }

  Message message;
  std::optional<Inputs> inputs;
};

}  // namespace

std::pair<const Recommendation::Ranked&, int64_t> Recommendation::outputs_of(
    const Candidate& candidate) const {
  const Ranked& own =
      std::ranges::upper_bound(ranked_, candidate.place, {}, &Ranked::first_place)[-1];
  return {own, candidate.place - own.first_place};
}

bool Recommendation::scores_are_float32() const {
  const auto [of, index, weight] = asked_.score[0];
  return asked_.score.size() == 1 && weight == 1 && of != Question::Term::kColumn &&
         (of == Question::Term::kSearch || stages_->ranker->outputs[index].dtype == DType::kFp32);
}

void Recommendation::write_item(JsonWriter& json, const Candidate& candidate) const {
  catalog_.keys().write(candidate.item, json.key("item"));
  scores_are_float32() ? json.key("score").value(finite<float>(candidate.score))
                       : json.key("score").value(finite<double>(candidate.score));
  if (asked_.fields) {
    json.key("fields").object([&] {
      for (const int field : *asked_.fields) {
        const CatalogColumn& column = catalog_.columns[field];
        column.write(candidate.item, json.key(column.form.name));
      }
    });
  }
  if (!asked_.outputs) return;
  json.key("outputs").object([&] {
    for (const int output : *asked_.outputs) {
      const auto [ranked, row] = outputs_of(candidate);
      const OutputSpec& spec = stages_->ranker->outputs[output];
      write_row(json.key(spec.name), ranked.outputs[output], row, spec.row_shape == Shape{1});
    }
  });
}

std::vector<float> Recommendation::probabilities() const {
  std::vector<float> all;
  if (!stages_->ranker || stages_->ranker->score_output < 0) return all;
  for (const Candidate& candidate : chosen_) {
    const auto [ranked, row] = outputs_of(candidate);
    const std::byte* const scores = ranked.outputs[stages_->ranker->score_output].data.data();
    all.push_back(as_probability(*stages_->ranker, reinterpret_cast<const float*>(scores)[row]));
  }
  return all;
}

void Recommendation::observe_inputs(Observer& observer) const {
  const bool wants_items = asked_.options.explain || stages_->last().stats->would_sample_inputs();
  if (!wants_items && !context_->log_entry) return;
  std::optional<InputsAgain> ranker, query;
  const auto read_ranker = [&](size_t count) {
    std::vector<int32_t> items(count);
    std::ranges::transform(std::span(chosen_).first(count), items.begin(), &Candidate::item);
    ranker.emplace(*stages_->ranker,
                   read_context(asked_.context, *stages_->ranker, catalog_, items));
  };
  try {
    // The log takes only the context, for which one item is enough.
    if (stages_->ranker && !chosen_.empty()) read_ranker(wants_items ? chosen_.size() : 1);
  } catch (const RequestError&) {
    // Together the items may exceed a limit, which the ranker has met by taking them in parts.
    if (asked_.options.explain) throw;
    read_ranker(1);
  }
  if (query_call_) query.emplace(*stages_->query, read_context(asked_.context, *stages_->query));
  observer.see_inputs(ranker ? &*ranker->inputs : nullptr, query ? &*query->inputs : nullptr,
                      asked_.options.explain);
}

void Recommendation::observe_reply(Observer& observer) const {
  const int64_t rows = std::ssize(chosen_);
  std::vector<std::string> keys;
  std::vector<float> scores;
  for (const Candidate& candidate : chosen_) {
    keys.push_back(catalog_.key_of(candidate.item));
    scores.push_back(finite<float>(candidate.score));
  }
  observer.see_keys(std::vector<std::optional<std::string_view>>(keys.begin(), keys.end()));
  observer.see_scores(scores);
  const size_t logged =
      context_->log_entry && rows && stages_->ranker ? stages_->ranker->outputs.size() : 0;
  for (size_t output = 0; output < logged; ++output) {
    const OwnedTensor& some = outputs_of(chosen_[0]).first.outputs[output];
    const auto is_alike = [&](const Candidate& candidate) {
      const Shape& shape = outputs_of(candidate).first.outputs[output].shape;
      return shape[0] > 0 && shape.without_rows() == some.shape.without_rows();
    };
    if (!std::ranges::all_of(chosen_, is_alike)) continue;  // It was freed, or its length varies.
    const OwnedTensor gathered(some.dtype, some.shape.without_rows().with_rows(rows));
    const int64_t bytes = some.row_bytes();
    for (std::byte* next = gathered.data.data(); const Candidate& candidate : chosen_) {
      const auto [ranked, row] = outputs_of(candidate);
      next = std::copy_n(ranked.outputs[output].data.data() + row * bytes, bytes, next);
    }
    observer.see_output(output, gathered, /*is_returned=*/true);
  }
  observer.see_reply(rows, {}, probabilities(), {});
}

void Recommendation::count_and_prefetch() const {
  ItemCounts& counts = stages_->last().stats->items;
  ++counts.recommendations;
  counts.searched += searched_;
  counts.left_out += left_out_;
  counts.short_results += std::ssize(chosen_) < asked_.top_k;

  std::vector<int32_t> items(chosen_.size());
  std::ranges::transform(chosen_, items.begin(), &Candidate::item);
  catalog_.keys().prefetch(items);
  for (const int field : asked_.fields.value_or(std::vector<int>())) {
    catalog_.columns[field].prefetch(items);
  }
}

std::optional<std::vector<std::pair<int32_t, double>>> Recommendation::finish_plainly() {
  if (asked_.fields || asked_.outputs) return std::nullopt;
  count_and_prefetch();
  std::vector<std::pair<int32_t, double>> all;
  all.reserve(chosen_.size());
  for (const bool is_float32 = scores_are_float32(); const Candidate& own : chosen_) {
    all.emplace_back(own.item,
                     is_float32 ? read_back(finite<float>(own.score)) : finite<double>(own.score));
  }
  return all;
}

std::string Recommendation::finish() {
  count_and_prefetch();
  Observer observer(*context_);
  if (context_->is_served) {
    observe_inputs(observer);
    observe_reply(observer);
  }
  std::string reply;
  reply.reserve(48 * chosen_.size() + 16);
  JsonWriter json(reply);
  json.object([&] {
    json.key("items").array([&] {
      for (const Candidate& candidate : chosen_) json.object([&] { write_item(json, candidate); });
    });
    if (!observer.explanation().empty()) json.key("explanation").raw(observer.explanation());
    context_->record.with([&](Context::Record& record) {
      record.trace.rows = std::ssize(chosen_);
      record.trace.stages[kEncode] += stopwatch_.lap();
      if (asked_.options.trace) record.trace.write_so_far(json.key("trace"), context_->opened);
    });
  });
  return reply;
}

}  // namespace embserve
