#include "experiments/observer.h"

#include <numeric>

#include "base/error.h"
#include "experiments/explanation.h"
#include "experiments/input_counting.h"

namespace embserve {
namespace {

// Calls `use(inputs, index, name)` for each input. Where both stages have an input of one name, the
// query model's is named as its tables are.
template <class Use>
void for_each_input(const Inputs* main, const Inputs* query, Use&& use) {
  for (const Inputs* stage : {query, main}) {
    for (int i = 0; stage && i < stage->schema().sent_inputs; ++i) {
      const std::string& name = stage->schema().inputs[i].name;
      const bool is_taken = stage == query && main && main->schema().tensor_names.contains(name);
      use(*stage, i, is_taken ? "query/" + name : name);
    }
  }
}

template <class T>
std::vector<T> in_reply_order(std::span<const T> values, int64_t rows,
                              std::span<const int64_t> order) {
  std::vector<T> picked(values.empty() ? 0 : rows);
  for (size_t row = 0; row < picked.size(); ++row) {
    picked[row] = values[values.size() == 1 ? 0 : order.empty() ? row : order[row]];
  }
  return picked;
}

}  // namespace

void Observer::see_inputs(const Inputs* main, const Inputs* query, bool explains) {
  if (explains) {
    JsonWriter json(explanation_);
    json.object([&] {
      for_each_input(main, query, [&](const Inputs& inputs, int input, const std::string& name) {
        if (inputs[input].values) explain_input(json.key(name), inputs, input);
      });
    });
  }
  if (LogEntry* const entry = context_.log_entry.get()) {
    std::span<const int> of_query;
    if (query) entry->add_inputs(*query, of_query = entry->form->query_inputs, {});
    if (main) entry->add_inputs(*main, entry->form->main_inputs, of_query);
  }
  if (!main && !query) return;
  (main ? main : query)->schema().stats->sample_inputs([&] {
    for_each_input(main, query, [&](const Inputs& inputs, int input, const std::string& name) {
      try {
        count_input(inputs, input, name);
      } catch (const RequestError&) {
        // Nothing has checked the type of an input that the model never reads.
      }
    });
  });
}

void Observer::see_keys(std::span<const std::optional<std::string_view>> keys, int input) {
  key_digests_.reserve(keys.size());
  for (const auto& key : keys) key_digests_.push_back(key ? Shown::digest(*key) : 0);
  LogEntry* const entry = context_.log_entry.get();
  if (!entry || keys.empty()) return;
  const int field = input < 0 ? LogForm::kNone : entry->form->main_inputs[input];
  if (field != LogForm::kNone && entry->form->fields[field].dtype == DType::kBytes) {
    entry->field_of_keys = field;
    return;
  }
  std::vector<std::string_view> texts;
  std::vector<Origin> origins;
  for (const auto& key : keys) {
    texts.push_back(key.value_or(""));
    origins.push_back(key ? Origin::kRequest : Origin::kDefault);
  }
  const TensorView values{"",
                          DType::kBytes,
                          DType::kBytes,
                          {std::ssize(keys)},
                          reinterpret_cast<const std::byte*>(texts.data())};
  entry->add(LogForm::kItem, {values, std::ssize(keys), {}, origins},
             /*follows_request=*/true);
}

void Observer::see_output(int output, const OwnedTensor& values, bool is_returned) {
  LogEntry* const entry = context_.log_entry.get();
  if (!entry) return;
  const int field = entry->form->first_output + output;
  if (is_returned || entry->form->fields[field].depth == 0) {
    entry->add(field, values.dtype, values.shape, values.data.data());
  }
}

void Observer::see_scores(std::span<const float> scores) {
  LogEntry* const entry = context_.log_entry.get();
  if (entry && entry->form->score != LogForm::kNone) entry->add(entry->form->score, scores);
}

void Observer::see_reply(int64_t rows, std::vector<int64_t> order, std::vector<float> probabilities,
                         SentLabels labels) {
  Shown shown{
      rows, std::move(probabilities), in_reply_order<uint64_t>(key_digests_, rows, order), {}};
  if (!labels.values.empty()) {
    Labels own{in_reply_order(labels.values, rows, order),
               in_reply_order(labels.weights, rows, order), monotonic_now()};
    own.weights.resize(rows, 1);
    shown.labels = std::make_shared<const Labels>(std::move(own));
  }
  if (LogEntry* const entry = context_.log_entry.get()) {
    entry->add(LogForm::kProbability, shown.scores);
    thread_local std::vector<int32_t> positions;
    positions.resize(rows);
    std::iota(positions.begin(), positions.end(), 0);
    entry->add(LogForm::kPosition, DType::kInt32, {rows}, positions.data());
    entry->labels = shown.labels;
    entry->rows = rows;
    entry->order = std::move(order);
  }
  context_.record.with([&](Context::Record& record) { record.shown = std::move(shown); });
}

size_t Observer::bytes() const {
  return 2 * explanation_.size() + (context_.log_entry ? context_.log_entry->bytes() : 0);
}

}  // namespace embserve
