#include "wire/filter_reader.h"

#include <algorithm>

#include "wire/cells.h"

namespace embserve {
namespace {

// Each condition costs a pass over a column, so these limits bound a filter's time.
constexpr int kMostConditions = 256;
constexpr int kMostNesting = 12;

Filter negation_of(Filter part) { return {Filter::kNot, {std::move(part)}}; }

class FilterReader {
 public:
  FilterReader(JsonReader& json, const Catalog& catalog) : json_(json), catalog_(catalog) {}

  // Reads an object of columns and of the operators that join filters.
  Filter read(int depth) {
    if (json_.peek() != '{') bad_input("a filter must be an object, such as {\"in_stock\": true}");
    return all_members(depth, [&](std::string_view name) {
      if (name == "$not") return negation_of(read(depth + 1));
      if (name == "$and") return read_list(Filter::kAll, "'$and'", depth + 1);
      if (name == "$or") return read_list(Filter::kAny, "'$or'", depth + 1);
      if (name.starts_with('$') && !catalog_.find_column(name)) {
        bad_input("the filter has ", quote(name), " where a column, $and, $or or $not belongs");
      }
      const int column = catalog_.column_index(name, "the filter");
      return json_.peek() == '{' ? read_tests(column, depth) : read_any_of(column, false);
    });
  }

 private:
  template <class Read>
  Filter all_members(int depth, Read read_member) {
    if (depth > kMostNesting) {
      bad_input("the filter is nested deeper than the limit of ", kMostNesting, " levels");
    }
    Filter all;
    json_.object([&](std::string_view name) { all.parts.push_back(read_member(name)); });
    if (all.parts.empty()) count_condition();
    return all.parts.size() == 1 ? std::move(all.parts[0]) : std::move(all);
  }

  void count_condition() {
    if (++conditions_ <= kMostConditions) return;
    too_large("the filter has more than the limit of ", kMostConditions,
              " conditions: list a column's values in one '$in'");
  }

  Filter read_list(Filter::Kind kind, std::string_view name, int depth) {
    Filter joined{kind};
    if (json_.peek() == '[') json_.array([&] { joined.parts.push_back(read(depth)); });
    if (joined.parts.empty()) bad_input(name, " must be a list of one filter or more");
    return joined;
  }

  Filter read_tests(int column, int depth) {
    const std::string& name = catalog_.columns[column].form.name;
    bool has_test = false;
    Filter tests = all_members(depth, [&](std::string_view test) {
      has_test = true;
      if (test == "$eq" || test == "$in") return read_any_of(column, test == "$in");
      if (test == "$ne" || test == "$nin") return negation_of(read_any_of(column, test == "$nin"));
      if (test == "$gt" || test == "$gte" || test == "$lt" || test == "$lte") {
        return read_bound(column, test[1] == 'l', test.ends_with('e'));
      }
      if (test == "$exists") return read_exists(column);
      if (test == "$not") {
        if (json_.peek() == '{') return negation_of(read_tests(column, depth + 1));
        bad_input("'$not' of column ", quote(name), " takes tests, such as {\"$gt\": 0}");
      }
      // The nearest name may mean the opposite, so this lists them all.
      bad_input("the filter has no test ", quote(test),
                "; the tests are $eq, $ne, $in, $nin, $gt, $gte, $lt, $lte, $exists and $not, and "
                "on a list column each one looks at the elements");
    });
    if (!has_test) bad_input("the filter gives column ", quote(name), " no test");
    return tests;
  }

  Filter read_exists(int column) {
    count_condition();
    const Filter exists{Filter::kExists, {}, column};
    if (json_.literal("true")) return exists;
    if (!json_.literal("false")) bad_input("'$exists' takes true or false");
    return negation_of(exists);
  }

  Filter read_any_of(int index, bool is_list) {
    count_condition();
    const CatalogColumn& column = catalog_.columns[index];
    Filter filter{Filter::kHoldsCode, {}, index};
    const auto read_value = [&] {
      if (++values_ > kMostKeys) {
        too_large("the filter has more than the limit of ", kMostKeys, " values");
      }
      if (json_.peek() == 'n' || json_.peek() == '[') {
        bad_input("the filter compares column ", quote(column.form.name), " with ",
                  json_.peek() == 'n' ? "null: use {\"$exists\": false}" : "a list: use '$in'");
      }
      if (column.form.kind != ValueKind::kText) {
        const auto [at_most, at_least] = read_neighbours(json_, column);
        return add_range(filter, at_least, at_most);
      }
      const int32_t code = column.dictionary.find(read_text_for(json_, column));
      if (code != kAbsent) add_range(filter, code, code);
    };
    if (is_list && json_.peek() != '[') bad_input("'$in' and '$nin' take a list of values");
    is_list ? json_.array(read_value) : read_value();
    std::ranges::sort(filter.ranges);
    filter.ranges.erase(std::ranges::unique(filter.ranges).begin(), filter.ranges.end());
    return filter;
  }

  Filter read_bound(int index, bool below, bool inclusive) {
    count_condition();
    const CatalogColumn& column = catalog_.columns[index];
    if (column.form.kind == ValueKind::kText) {
      return {Filter::kHoldsText, {}, index, {}, {read_text_for(json_, column), below, inclusive}};
    }
    Filter filter{Filter::kHoldsCode, {}, index};
    const auto [at_most, at_least] = read_neighbours(json_, column);
    below ? add_range(filter, INT64_MIN, inclusive ? at_most : at_least - 1)
          : add_range(filter, inclusive ? at_least : at_most + 1, INT64_MAX);
    return filter;
  }

  void add_range(Filter& filter, __int128 low, __int128 high) const {
    const CodeRange valid = comparable_codes(catalog_.columns[filter.column]);
    low = std::max<__int128>(low, valid.low);
    high = std::min<__int128>(high, valid.high);
    if (low > high) return;
    filter.ranges.push_back({static_cast<int64_t>(low), static_cast<int64_t>(high)});
  }

  JsonReader& json_;
  const Catalog& catalog_;
  int conditions_ = 0;
  int64_t values_ = 0;
};

}  // namespace

Filter read_filter(JsonReader& json, const Catalog& catalog) {
  return FilterReader(json, catalog).read(0);
}

}  // namespace embserve
