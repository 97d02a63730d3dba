#include "recommend/question.h"

#include <algorithm>
#include <cmath>

#include "base/suggest.h"
#include "wire/cells.h"
#include "wire/filter_reader.h"
#include "wire/instances.h"

namespace embserve {
namespace {

constexpr std::string_view kSearchScore = "score";

bool can_rank_by(const CatalogColumn& column) {
  return !column.form.is_list && (column.is_number() || column.form.kind == ValueKind::kBoolean);
}

class QuestionReader {
 public:
  QuestionReader(std::string_view body, const Stages& stages, const Catalog& catalog)
      : json_(body, stages.last().limits.json_depth), stages_(stages), catalog_(catalog) {
    if (stages.ranker) asked_.in_context.resize(stages.ranker->sent_inputs);
  }

  Question read() && {
    uint32_t seen = 0;
    json_.object([&](std::string_view key) {
      const auto known = std::ranges::find(kKeys, key);
      if (known == std::end(kKeys)) refuse_key(key);
      const uint32_t bit = 1 << (known - kKeys);
      if (std::exchange(seen, seen | bit) & bit) bad_input(quote(key), " appears twice");
      if (!json_.literal("null")) read_value(key);
    });
    json_.finish();
    if (asked_.score.empty()) add_term(stages_.ranker ? stages_.rank_by : kSearchScore, 1, false);
    if (asked_.retrieve.value_or(0) > 0 && *asked_.retrieve < asked_.top_k) {
      bad_input("'retrieve' must be at least 'top_k', which is ", asked_.top_k, ", or else 0");
    }
    return std::move(asked_);
  }

 private:
  static constexpr std::string_view kKeys[] = {
      "context",   "top_k",  "filter",  "exclude", "include", "retrieve", "similar_to", "rank_by",
      "limit_per", "fields", "outputs", "exact",   "timeout", "trace",    "id",         "explain"};

  [[noreturn]] void refuse_key(std::string_view key) const {
    for (const Schema* stage : {stages_.query.get(), stages_.ranker.get()}) {
      if (!stage || input_in_context(*stage, key) < 0) continue;
      bad_input(quote(key), " is a feature: send it in 'context'");
    }
    bad_input("unknown key ", quote(key), "; ", suggest(key == "limit" ? "top_k" : key, kKeys));
  }

  void read_value(std::string_view key) {
    if (key == "context") return read_context();
    if (key == "filter") return void(asked_.filter = read_filter(json_, catalog_));
    if (key == "top_k") return void(asked_.top_k = read_size(key, 1));
    if (key == "retrieve") return void(asked_.retrieve = read_size(key, 0));
    if (key == "exclude") return void(read_items("'exclude'", asked_.excluded));
    if (key == "include") return void(read_items("'include'", asked_.included));
    if (key == "similar_to") return read_similar();
    if (key == "rank_by") return read_score();
    if (key == "limit_per") return read_limits();
    if (key == "exact") return void(asked_.exact = read_flag(json_, key));
    if (key == "fields") {
      return read_names(key, asked_.fields,
                        [&](auto name) { return catalog_.column_index(name, "'fields'"); });
    }
    if (key == "outputs") {
      return read_names(key, asked_.outputs, [&](auto name) { return output_index(name); });
    }
    if (!read_parameter(json_, key, asked_.options)) json_.skip();
  }

  int64_t read_size(std::string_view key, int64_t lowest) {
    const int64_t size = read_count(json_, key, lowest), most = stages_.last().limits.rows;
    if (size > most) too_large(quote(key), " is over the limit of ", most);
    return size;
  }

  void read_context() {
    if (json_.peek() != '{') bad_input("'context' must be an object of features");
    const char* const start = json_.position();
    json_.object([&](std::string_view name) {
      const int input = stages_.ranker ? input_in_context(*stages_.ranker, name, catalog_) : -1;
      if (input < 0 && !(stages_.query && input_in_context(*stages_.query, name) >= 0)) {
        refuse_feature(name);
      }
      if (input >= 0 && json_.peek() != 'n') asked_.in_context[input] = true;
      json_.skip();
    });
    asked_.context = json_.since(start);
  }

  [[noreturn]] void refuse_feature(std::string_view name) const {
    if (name == catalog_.keys().form.name) {
      bad_input(quote(name), " comes from the catalog: name items in 'include' or 'similar_to'");
    }
    std::vector<std::string_view> names;
    for (const Schema* stage : {stages_.query.get(), stages_.ranker.get()}) {
      for (int i = 0; stage && i < stage->sent_inputs; ++i) {
        const std::string_view own = stage->inputs[i].name;
        if (std::ranges::count(names, own) == 0) names.push_back(own);
      }
    }
    bad_input("the model has no feature ", quote(name), "; ", suggest(name, names));
  }

  // Returns the number of keys, known or not.
  int64_t read_items(std::string_view about, std::vector<int32_t>& items) {
    int64_t count = 0;
    read_keys(json_, about, [&](std::string_view key) {
      const int32_t item = catalog_.find(key);
      item == kAbsent ? void(++asked_.unknown_keys) : items.push_back(item);
      ++count;
    });
    return count;
  }

  void read_similar() {
    if (!stages_.query) {
      bad_input(
          "'similar_to' needs item vectors, and this model only ranks: use `embserve compose`");
    }
    if (!read_items("'similar_to'", asked_.similar_to)) bad_input("'similar_to' needs a key");
    if (asked_.similar_to.empty()) bad_input("no key in 'similar_to' is in the catalog");
  }

  template <class Find>
  void read_names(std::string_view key, std::optional<std::vector<int>>& indices, Find find) {
    if (json_.peek() != '[') bad_input(quote(key), " must be a list of names");
    indices.emplace();
    json_.array([&] {
      if (json_.peek() != '"') bad_input(quote(key), " must be a list of names");
      const int index = find(json_.string());
      if (std::ranges::count(*indices, index) == 0) indices->push_back(index);
    });
  }

  std::vector<std::string_view> output_names() const {
    std::vector<std::string_view> names;
    for (size_t i = 0; stages_.ranker && i < stages_.ranker->outputs.size(); ++i) {
      names.push_back(stages_.ranker->outputs[i].name);
    }
    return names;
  }

  int output_index(std::string_view name) const {
    if (!stages_.ranker) bad_input("'outputs' names those of a ranker, and this model has none");
    const std::vector<std::string_view> names = output_names();
    const auto found = std::ranges::find(names, name);
    if (found != names.end()) return static_cast<int>(found - names.begin());
    bad_input("the ranker has no output ", quote(name), "; ", suggest(name, names));
  }

  void read_score() {
    if (json_.peek() == '"') return add_term(json_.string(), 1, true);
    if (json_.peek() == '{') {
      json_.object([&](std::string_view name) {
        const double weight = json_.at_number() ? json_.number().to_float<double>() : NAN;
        if (!std::isfinite(weight)) bad_input("in 'rank_by', ", quote(name), " needs a number");
        add_term(name, weight, true);
      });
    }
    if (asked_.score.empty())
      bad_input("'rank_by' must be a name, or an object of weights by name");
  }

  void add_term(std::string_view name, double weight, bool is_asked) {
    std::vector<std::string_view> names = output_names();
    const CatalogColumn* const column = is_asked ? catalog_.find_column(name) : nullptr;
    Question::Term term{Question::Term::kSearch, 0, weight};
    if (std::ranges::count(names, name)) {
      term = {Question::Term::kOutput, output_index(name), weight};
      const std::optional<Shape>& shape = stages_.ranker->outputs[term.index].row_shape;
      if (!shape || std::ranges::any_of(*shape, [](int64_t size) { return size != 1; })) {
        bad_input("output ", quote(name), " has no single value to rank by: name one in 'rank_by'");
      }
    } else if (column && (stages_.ranker || name != kSearchScore)) {
      if (!can_rank_by(*column)) {
        bad_input("'rank_by' names column ", quote(name), ", which doesn't hold single numbers");
      }
      term = {Question::Term::kColumn, catalog_.column_index(name, ""), weight};
    } else if (stages_.ranker || name != kSearchScore) {
      if (!stages_.ranker) names.push_back(kSearchScore);
      for (const CatalogColumn& own : catalog_.columns) {
        if (can_rank_by(own)) names.push_back(own.form.name);
      }
      bad_input("'rank_by' names ", quote(name), ", which is no output or column; ",
                suggest(name, names));
    }
    const auto is_same = [&](auto own) { return own.of == term.of && own.index == term.index; };
    if (std::ranges::any_of(asked_.score, is_same)) bad_input(quote(name), " appears twice");
    asked_.score.push_back(term);
  }

  void read_limits() {
    if (json_.peek() != '{') bad_input("'limit_per' must be an object, such as {\"brand\": 2}");
    json_.object([&](std::string_view name) {
      const int column = catalog_.column_index(name, "'limit_per'");
      if (std::ranges::count(asked_.limits, column, &Question::Limit::column)) {
        bad_input(quote(name), " appears twice");
      }
      asked_.limits.push_back({column, read_count(json_, name, 1)});
    });
  }

  JsonReader json_;
  const Stages& stages_;
  const Catalog& catalog_;
  Question asked_;
};

}  // namespace

Question read_question(std::string_view body, const Stages& stages, const Catalog& catalog) {
  return QuestionReader(body, stages, catalog).read();
}

}  // namespace embserve
