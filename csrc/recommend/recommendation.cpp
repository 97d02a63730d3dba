#include "recommend/recommendation.h"

#include <cmath>
#include <random>

#include "wire/instances.h"

namespace embserve {
namespace {

// Without a ranker, a search for `limit_per` starts with this many times as many items as are
// wanted.
constexpr int64_t kSurplusForLimits = 4;
constexpr int64_t kSampledItems = 16;

std::shared_ptr<Context> context_of_a_part() {
  auto context = std::make_shared<Context>();
  context->is_part = true;
  return context;
}

bool is_usable(const OwnedTensor& output, int64_t row, bool masked) {
  if (!is_float(output.dtype)) return true;
  const int64_t count = output.shape.without_rows().count();
  const auto all_valid = [&](const auto* values) {
    return std::all_of(values + row * count, values + (row + 1) * count,
                       [&](auto value) { return std::isfinite(value) || (masked && value < 0); });
  };
  const std::byte* const data = output.data.data();
  return output.dtype == DType::kFp32 ? all_valid(reinterpret_cast<const float*>(data))
                                      : all_valid(reinterpret_cast<const double*>(data));
}

std::vector<double> as_doubles(const OwnedTensor& output) {
  std::vector<double> values(output.shape.count());
  widen({"", output.dtype, output.dtype, output.shape, output.data.data()}, values.data());
  return values;
}

}  // namespace

Recommendation::Recommendation(std::shared_ptr<const Stages> stages,
                               std::shared_ptr<const Corpus> corpus,
                               std::shared_ptr<Context> context, std::string_view body)
    : stages_(std::move(stages)),
      corpus_(std::move(corpus)),
      catalog_(*corpus_->catalog),
      context_(std::move(context)),
      asked_((context_->begin_decoding(monotonic_now()), read_question(body, *stages_, catalog_))) {
  deadline = deadline_for(asked_.options, context_->opened);
  stages_->last().stats->items.unknown_keys += asked_.unknown_keys;
  if (needs_query() && asked_.similar_to.empty()) {
    query_call_ = std::make_unique<Call>(stages_->query, context_of_a_part(),
                                         read_context(asked_.context, *stages_->query));
  }
  const Nanos spent = stopwatch_.lap();
  context_->record.with([&](Context::Record& record) { record.trace.stages[kDecode] += spent; });
}

bool Recommendation::needs_query() const {
  return stages_->query && !(stages_->ranker && asked_.retrieve == 0);
}

int64_t Recommendation::expected_bytes() const {
  constexpr int64_t kItemBytes = 96, kJsonGrowth = 4;
  const int64_t items = std::max<int64_t>(catalog_.size(), 1);
  int64_t each = kItemBytes;
  for (const int column : asked_.fields.value_or(std::vector<int>())) {
    each += kItemBytes + kJsonGrowth * catalog_.columns[column].bytes() / items;
  }
  for (const int output : asked_.outputs.value_or(std::vector<int>())) {
    const Shape shape = stages_->ranker->outputs[output].row_shape.value_or(Shape{});
    each += kItemBytes + kJsonGrowth * sizeof(float) * std::max<int64_t>(shape.count(), 1);
  }
  return std::min(asked_.top_k, items) * each;
}

void Recommendation::end_step(const char* name, int64_t items_in, int64_t items_out) {
  const Step step{name, items_in, items_out, stopwatch_.lap()};
  context_->record.with([&](Context::Record& record) { record.trace.add(step); });
}

void Recommendation::resume() {
  const Nanos waited = stopwatch_.lap();
  context_->record.with([&](Context::Record& record) { record.trace.stages[kQueue] += waited; });
}

void Recommendation::start() {
  const Nanos waited = stopwatch_.lap();
  Nanos ran = 0;
  if (query_call_) ran = context_->take_over(*query_call_->context());
  context_->record.with([&](Context::Record& record) {
    record.trace.stages[kQueue] += std::max<Nanos>(waited - ran, 0);
    if (query_call_) record.trace.add({"query", 0, 0, ran});
  });
  if (needs_query()) make_query();
  apply_filter();
  to_retrieve_ = asked_.top_k * (asked_.limits.empty() ? 1 : kSurplusForLimits);
  if (stages_->ranker || asked_.score.size() > 1 || asked_.score[0].weight <= 0 ||
      asked_.score[0].of != Question::Term::kSearch) {
    to_retrieve_ = std::max(stages_->retrieve, asked_.top_k);
  }
  to_retrieve_ = asked_.retrieve.value_or(to_retrieve_);
  plan_searches();

  if (asked_.included.empty()) return;
  Bitmap included;
  for (const int32_t item : asked_.included) included.set(item, allowed_[item]);
  const int64_t count = included.count();
  if (count == 0) return;
  only_included_ = included;
  if (stages_->ranker) {
    for (const int32_t item : included.items()) add_candidate({item, 0});
  } else {
    searches_.push_back({query_, std::move(included), count, /*exact=*/true});
  }
}

void Recommendation::make_query() {
  const ItemVectors& vectors = *corpus_->vectors;
  query_.resize(vectors.dim);
  if (query_call_) {
    const std::vector<OwnedTensor> outputs = query_call_->take_outputs();
    const OwnedTensor& output = outputs.at(stages_->query_output);
    if (output.dtype != DType::kFp32 || output.shape.count() != vectors.dim) {
      throw std::logic_error("the query is not a vector of the items' width");
    }
    memcpy(query_.data(), output.data.data(), output.bytes());
  } else {
    std::vector<double> sums(vectors.dim);
    int64_t count = 0;
    for (const int32_t item : asked_.similar_to) {
      if (!corpus_->searchable[item]) continue;
      const float* const vector = vectors.read(item, query_.data());
      for (int i = 0; i < vectors.dim; ++i) sums[i] += vector[i];
      ++count;
    }
    if (count == 0) bad_input("this version has a vector for no item in 'similar_to'");
    std::ranges::transform(sums, query_.begin(), [&](double sum) { return sum / count; });
  }
  for (float& element : query_) element *= stages_->factor;
  if (!can_be_searched(query_)) {
    throw RequestError(ErrorKind::kNonFiniteOutput,
                       "the query vector is too large to search with: look for extreme values");
  }
  if (stages_->finish == Stages::kSoftmax || stages_->finish == Stages::kLogSoftmax) {
    log_total_ = dynamic_cast<const TableVectors&>(vectors).log_sum_exp(query_.data());
  }
  end_step("query", std::ssize(asked_.similar_to), 0);
}

void Recommendation::apply_filter() {
  allowed_ = asked_.filter ? asked_.filter->passing(catalog_) : catalog_.live();
  if (asked_.filter) allowed_.keep(catalog_.live());
  int64_t count = asked_.filter ? allowed_.count() : catalog_.count();
  for (const auto* barred : {&asked_.excluded, &asked_.similar_to}) {
    for (const int32_t item : *barred) {
      count -= allowed_[item];
      allowed_.set(item, false);
    }
  }
  const auto count_left_out = [&] {
    const int64_t dropped = count - allowed_.count();
    count -= dropped;
    left_out_ += dropped;
    return dropped;
  };
  for (size_t input = 0; input < asked_.in_context.size(); ++input) {
    if (asked_.in_context[input] || !allowed_.remove(corpus_->unfit[input])) continue;
    const InputSpec& spec = stages_->ranker->inputs[input];
    if (const int64_t dropped = count_left_out(); dropped && spec.table >= 0) {
      // No more of them than `top_k` could have been returned, however many the catalog holds.
      stages_->ranker->stats->add_unknown_ids(spec.table, std::min(dropped, asked_.top_k),
                                              spec.name);
    }
  }
  if (needs_query()) {
    // The ranker can score an included item that has no vector.
    std::vector<int32_t> spared;
    for (const int32_t item : asked_.included) {
      if (stages_->ranker && allowed_[item]) spared.push_back(item);
    }
    if (allowed_.keep(corpus_->searchable)) {
      for (const int32_t item : spared) allowed_.set(item);
      count_left_out();
    }
  }
  end_step("filter", catalog_.count(), count);
}

void Recommendation::plan_searches() {
  searches_.clear();
  if (to_retrieve_ == 0) return;
  if (stages_->query) {
    searches_.push_back({query_, allowed_, to_retrieve_, asked_.exact});
    if (!asked_.included.empty()) searches_.back().allowed.keep(corpus_->searchable);
    return;
  }
  unranked_ = std::exchange(allowed_, {}).items();
}

void Recommendation::add_candidate(Found found) {
  if (!allowed_[found.item]) return;
  allowed_.set(found.item, false);
  if (stages_->ranker) return unranked_.push_back(found.item);
  const double score = sum_of_terms(found.item, finished(found.score), {}, 0);
  const bool is_plain = asked_.score.size() == 1 && asked_.score[0].of == Question::Term::kSearch;
  const float product = is_plain && asked_.score[0].weight > 0 ? found.score : 0;
  std::isfinite(score) ? candidates_.push_back({found.item, 0, score, product}) : leave_out();
}

int64_t Recommendation::collect() {
  int64_t searched = 0, found = 0;
  if (!asked_.included.empty() && !searches_.empty()) {
    for (const Found own : searches_[0].found) only_included_.set(own.item, false);
  }
  for (const Search& search : searches_) {
    searched += search.searched;
    found += std::ssize(search.found);
    for (const Found own : search.found) add_candidate(own);
    if (search.searched == 0) continue;
    context_->record.with(
        [&](Context::Record& own) { count_kernel(own.trace.own_kernels, search.kernel, 1); });
  }
  searched_ += searched;
  if (!searches_.empty()) end_step("search", searched, found);
  return std::ssize(unranked_);
}

std::unique_ptr<Call> Recommendation::call_for(std::span<const int32_t> items) const {
  if (context_->abandoned || monotonic_now() >= deadline) throw timed_out();
  return std::make_unique<Call>(stages_->ranker, context_of_a_part(),
                                read_context(asked_.context, *stages_->ranker, catalog_, items));
}

std::unique_ptr<Call> Recommendation::rank_call(int64_t begin, int64_t end) {
  auto call = call_for(std::span(unranked_).subspan(begin, end - begin));
  end_step("join", end - begin, end - begin);
  return call;
}

std::vector<int32_t> Recommendation::sample_items() const {
  Bitmap fit = catalog_.live();
  for (size_t input = 0; input < asked_.in_context.size(); ++input) {
    if (!asked_.in_context[input]) fit.remove(corpus_->unfit[input]);
  }
  std::vector<int32_t> sample;
  std::ranges::sample(fit.items(), std::back_inserter(sample), kSampledItems, std::mt19937());
  return sample;
}

double Recommendation::finished(float product) const {
  switch (stages_->finish) {
    case Stages::kSigmoid:
      return 1 / (1 + std::exp(-double{product}));
    case Stages::kSoftmax:
      return std::exp(product - log_total_);
    case Stages::kLogSoftmax:
      return product - log_total_;
    default:
      return product;
  }
}

double Recommendation::sum_of_terms(int32_t item, double searched,
                                    std::span<const std::vector<double>> outputs,
                                    int64_t row) const {
  double sum = 0;
  for (const auto [of, index, weight] : asked_.score) {
    if (of != Question::Term::kColumn) {
      sum += weight * (of == Question::Term::kSearch ? searched : outputs[index][row]);
    } else if (const CatalogColumn& column = catalog_.columns[index]; column.present()[item]) {
      sum += weight * column.number(column.codes()[item]);
    }
  }
  return sum;
}

std::vector<double> Recommendation::scores_of(std::span<const int32_t> items,
                                              std::vector<OwnedTensor>& outputs) const {
  const Schema& ranker = *stages_->ranker;
  std::vector<std::vector<double>> values(outputs.size());
  std::vector<int> used = asked_.outputs.value_or(std::vector<int>());
  if (ranker.score_output >= 0) used.push_back(ranker.score_output);
  for (size_t i = 0; i < outputs.size(); ++i) {
    const auto ranks_by = [&](auto term) {
      return term.of == term.kOutput && term.index == int(i);
    };
    if (std::ranges::any_of(asked_.score, ranks_by)) values[i] = as_doubles(outputs[i]);
    const bool is_logged = context_->log_entry && outputs[i].shape.without_rows().count() == 1;
    if (!is_logged && std::ranges::count(used, i) == 0)
      outputs[i] = OwnedTensor(outputs[i].dtype, Shape{0});
  }
  const bool may_be_masked = std::ranges::any_of(ranker.outputs, &OutputSpec::masked);
  std::vector<double> scores(items.size());
  for (int64_t row = 0; row < std::ssize(items); ++row) {
    const double score = sum_of_terms(items[row], 0, values, row);
    const auto is_valid = [&](int i) {
      return is_usable(outputs[i], row, ranker.outputs[i].masked);
    };
    const bool counts = std::isfinite(score) || (may_be_masked && score < 0);
    scores[row] = counts && std::ranges::all_of(used, is_valid) ? score : NAN;
  }
  return scores;
}

bool Recommendation::has_score(Call& call, int32_t item) const {
  std::vector<OwnedTensor> outputs = call.take_outputs();
  return !std::isnan(scores_of({&item, 1}, outputs)[0]);
}

int64_t Recommendation::take_ranks(Call& call, int64_t begin) {
  context_->take_over(*call.context());
  std::vector<OwnedTensor> outputs = call.take_outputs();
  const auto items = std::span(unranked_).subspan(begin, call.rows());
  const std::vector<double> scores = scores_of(items, outputs);
  const int64_t before = std::ssize(candidates_);
  for (int32_t row = 0; row < call.rows(); ++row) {
    std::isnan(scores[row]) ? leave_out()
                            : candidates_.push_back({items[row], places_ + row, scores[row], 0});
  }
  ranked_.push_back({std::exchange(places_, places_ + call.rows()), std::move(outputs)});
  const int64_t scored = std::ssize(candidates_) - before;
  end_step("rank", call.rows(), scored);
  return scored;
}

Selection Recommendation::select_retrieved() const {
  std::vector<Candidate> retrieved = candidates_;
  std::erase_if(retrieved, [&](const Candidate& own) { return only_included_[own.item]; });
  return select_best(retrieved, asked_, catalog_);
}

bool Recommendation::select() {
  unranked_.clear();
  Selection selection = select_best(candidates_, asked_, catalog_);
  chosen_ = selection.chosen;
  const auto is_full = [&] { return std::ssize(selection.chosen) == asked_.top_k; };
  // An included item must not fill a place that a further search would find a better item for.
  if (is_full() && only_included_.count() > 0) selection = select_retrieved();
  bool is_done = is_full() || to_retrieve_ == 0 || !stages_->query;
  if (!is_done) {
    to_retrieve_ *= 2;
    plan_searches();
    searches_[0].allowed.remove(selection.crowded_out);
    // A search that stays empty, as when the shards find nothing, must not be repeated for ever.
    is_done = searches_[0].allowed.count() == 0 || to_retrieve_ > 4 * (catalog_.size() + 1);
  }
  end_step("select", std::ssize(candidates_), std::ssize(chosen_));
  return is_done;
}

}  // namespace embserve
