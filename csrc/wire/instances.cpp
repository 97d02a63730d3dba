#include "wire/instances.h"

#include <algorithm>

#include "base/error.h"
#include "base/suggest.h"
#include "wire/cells.h"
#include "wire/join.h"

namespace embserve {
namespace {

class InstancesReader {
 public:
  InstancesReader(std::string_view body, const Schema& schema, const Catalog* catalog)
      : json_(body, schema.limits.json_depth),
        schema_(schema),
        catalog_(catalog),
        ids_left_(schema.limits.ids),
        // A body has fewer numbers than bytes, so only defaults and a catalog can reach this limit.
        numbers_left_(schema.limits.ids + body.size()),
        groups_(schema.label_group() + 1) {}

  Message read() && {
    std::optional<JsonReader> instances;
    json_.object([&](std::string_view key) {
      if (json_.literal("null")) return;
      if (key == "context") {
        read_context();
      } else if (key == "instances") {
        if (std::exchange(has_instances_, true)) bad_input("'instances' appears twice");
        // A context that comes later may hold the key, which the rows need as they are read.
        if (!catalog_ || !is_ahead("\"context\"")) return read_rows();
        instances = json_;
        json_.skip();
      } else {
        read_option(key);
      }
    });
    json_.finish();
    if (instances) {
      json_ = *instances;
      read_rows();
    }
    if (!has_instances_)
      bad_input("the request has no 'instances': a list of rows, each an object");
    for (int index = 0; index <= schema_.label_group(); ++index) finish(index);
    if (catalog_ && !schema_.tensor_names.contains(catalog_->keys().form.name)) keep_keys();
    message_.rows = rows_;
    message_.options.as_predictions = true;
    if (unknown_keys_) schema_.stats->items.unknown_keys += unknown_keys_;
    return std::move(message_);
  }

  Message read_stage(std::span<const int32_t> items) && {
    json_.object([&](std::string_view name) {
      const int input =
          catalog_ ? input_in_context(schema_, name, *catalog_) : input_in_context(schema_, name);
      input < 0 ? json_.skip() : read_value(find_key(name), /*shared=*/true);
    });
    for (int index = 0; index < schema_.sent_inputs; ++index) {
      const InputSpec& spec = schema_.inputs[index];
      if (groups_[index].values) {
        finish(index);
      } else if (column_for(spec, catalog_)) {
        join_input(spec, *catalog_, items, message_, spec.holds_ids ? ids_left_ : numbers_left_);
      } else if (!spec.optional && spec.default_json.empty()) {
        bad_input("feature ", quote(spec.name), " is missing, and has no default: send it in ",
                  catalog_ ? "'context', or, if it describes an item, add it to the catalog"
                           : "'context'");
      }
    }
    message_.rows = catalog_ ? std::ssize(items) : 1;
    message_.checks_rows_itself = catalog_;
    return std::move(message_);
  }

 private:
  // The columns of one input, or of the labels.
  struct Group {
    std::optional<Column> values;
    std::optional<Column> weights;
    bool shared = false;
  };

  struct ItemKey {
    std::optional<JsonReader> json;
    std::optional<int32_t> item;
  };

  struct Key {
    std::string_view name;
    int group;  // -1 for the catalog's key, if that is no input of the model.
    Part part;
    bool names_item;
  };

  bool is_ahead(std::string_view text) const {
    return std::string_view(json_.position(), json_.remaining()).find(text) != text.npos;
  }

  void read_option(std::string_view key) {
    RequestOptions& options = message_.options;
    if (key == "parameters") return read_parameters(json_, options);
    if (key == "signature_name" || key == "id") return json_.skip();
    if (key == "outputs") {
      return json_.array([&] {
        if (options.outputs.size() > schema_.outputs.size())
          bad_input("'outputs' has too many names");
        options.outputs.push_back({json_.string(), false});
      });
    }
    if (read_parameter(json_, key, options)) return;
    constexpr std::string_view kKeys[] = {"instances", "context", "top_k", "top_k_by",
                                          "outputs",   "timeout", "trace", "explain"};
    bad_input("unknown key ", quote(key), "; ", suggest(key, kKeys));
  }

  void read_context() {
    if (json_.peek() != '{') bad_input("'context' must be an object of features");
    json_.object([&](std::string_view name) { read_value(find_key(name), /*shared=*/true); });
  }

  void read_rows() {
    if (json_.peek() != '[') bad_input("'instances' must be a list of rows, each an object");
    json_.array([&] {
      if (rows_ == schema_.limits.rows) {
        too_large("'instances' has more than the limit of ", rows_, " rows: split the request");
      }
      read_row();
      ++rows_;
    });
  }

  void read_row() {
    if (json_.peek() != '{') {
      if (schema_.sent_inputs > 1) {
        json_.skip();  // Reports a syntax error first, since that message helps more.
        bad_input("instance ", rows_, " must be an object of features");
      }
      return read_value(find_key(schema_.inputs[0].name), /*shared=*/false);
    }
    size_t place = 0;
    json_.object([&](std::string_view name) {
      // Caches the key at each position, since rows nearly always list their keys in one order.
      if (place == usual_keys_.size()) usual_keys_.push_back(find_key(name));
      if (usual_keys_[place].name != name) usual_keys_[place] = find_key(name);
      const Key key = usual_keys_[place];
      place = std::min(place + 1, schema_.tensor_names.size());
      read_value(key, /*shared=*/false);
    });
  }

  bool takes(int group, Part part) const {
    if (group == schema_.keyed_group() || (part != kValues && part != kWeights)) return false;
    if (group == schema_.label_group()) return true;
    return part == kValues || schema_.inputs[group].weighted;
  }

  Key find_key(std::string_view name) const {
    const bool names_item = catalog_ && name == catalog_->keys().form.name;
    const auto known = schema_.tensor_names.find(name);
    if (known != schema_.tensor_names.end() && takes(known->second.first, known->second.second)) {
      return {known->first, known->second.first, known->second.second, names_item};
    }
    if (names_item) return {catalog_->keys().form.name, -1, kValues, true};
    std::vector<std::string_view> names;
    for (const auto& [own, place] : schema_.tensor_names) {
      if (takes(place.first, place.second)) names.push_back(own);
    }
    bad_input("the model has no feature ", quote(name), "; ", suggest(name, names));
  }

  Column& values_of(int index) {
    std::optional<Column>& values = groups_[index].values;
    if (values) return *values;
    if (index == schema_.label_group()) {
      return values.emplace("label", nullptr, message_, numbers_left_);
    }
    const InputSpec& spec = schema_.inputs[index];
    return values.emplace(spec.name, &spec, message_, spec.holds_ids ? ids_left_ : numbers_left_);
  }

  // Notes where the row's key is. Its item is looked up only if the row turns out to need it.
  void note_key(bool shared) {
    if (!shared) keys_.resize(rows_ + 1);
    (shared ? shared_key_ : keys_.back()) = {json_, std::nullopt};
  }

  int32_t item_of(int64_t row) {
    ItemKey& key = row < std::ssize(keys_) && keys_[row].json ? keys_[row] : shared_key_;
    if (key.item || !key.json) return key.item.value_or(kAbsent);
    JsonReader json = *key.json;
    std::string memory;
    int count = 0;
    const auto find = [&] {
      const int32_t item = catalog_->find(read_key(json, memory, "an instance"));
      key.item = count++ ? kAbsent : item;
    };
    json.peek() == '[' ? json.array(find) : find();
    unknown_keys_ += key.item.value_or(kAbsent) == kAbsent;
    return key.item.value_or(kAbsent);
  }

  // Returns nothing for a value that isn't one key. That is an error only if a row needs its item.
  std::optional<std::string_view> text_of(const ItemKey& key) {
    if (!key.json) return std::nullopt;
    JsonReader json = *key.json;
    const bool is_list = json.literal("[");
    if (is_list && json.peek() == ']') return std::nullopt;
    std::optional<std::string_view> text;
    if (json.peek() == '"') {
      text = message_.read_text(json);
    } else if (const std::optional<WholeNumber> number = json.whole_number()) {
      WholeNumber::Digits digits;
      text = message_.keep_text(number->write(digits));
    }
    return is_list && json.peek() != ']' ? std::nullopt : text;
  }

  void keep_keys() {
    // Rows that share a key with others would each repeat it, so a huge one counts as none.
    constexpr size_t kLongestRepeated = 256;
    std::optional<std::string_view> shared = text_of(shared_key_);
    if (keys_.empty()) return message_.keys.assign(shared.has_value(), shared);
    if (shared && shared->size() > kLongestRepeated) shared.reset();
    message_.keys.resize(rows_, shared);
    for (size_t row = 0; row < keys_.size(); ++row) {
      if (keys_[row].json) message_.keys[row] = text_of(keys_[row]);
    }
  }

  bool joins(int index) const {
    const bool has_keys = !keys_.empty() || shared_key_.json;
    return has_keys && index < schema_.keyed_group() && column_for(schema_.inputs[index], catalog_);
  }

  // Gives the rows before `end` that left an input out their item's cell, or else the default.
  void fill(int index, int64_t end) {
    Column& values = values_of(index);
    if (values.rows() >= end) return;
    const CatalogColumn* cells =
        joins(index) ? column_for(schema_.inputs[index], catalog_) : nullptr;
    while (values.rows() < end) {
      cells ? values.read_cell(*catalog_, *cells, item_of(values.rows())) : values.read_default();
    }
  }

  void read_value(const Key& key, bool shared) {
    if (json_.peek() == 'n' && json_.literal("null")) return;  // A null counts as a missing key.
    if (key.names_item) note_key(shared);
    if (key.group < 0) return json_.skip();
    Group& group = groups_[key.group];
    if ((group.values || group.weights) && group.shared != shared) {
      bad_input(quote(key.name), " belongs either in 'context' or in the instances, not in both");
    }
    group.shared = shared;
    const int64_t row = shared ? 0 : rows_;
    Column& values = values_of(key.group);
    fill(key.group, row);
    if (key.part == kWeights) {
      if (!group.weights) group.weights.emplace(key.name, nullptr, message_, numbers_left_);
      group.weights->fill_with_ones(values, row);
    }
    Column& column = key.part == kWeights ? *group.weights : values;
    if (column.rows() > row) bad_input(quote(key.name), " appears twice in one object");
    column.read_row(json_);
  }

  void finish(int index) {
    Group& group = groups_[index];
    if (!group.values && joins(index)) {
      group.shared = keys_.empty();
    } else if (!group.values) {
      const InputSpec* spec = index < schema_.keyed_group() ? &schema_.inputs[index] : nullptr;
      // If no row has the input, `add_defaults` adds its default later, as a shared row.
      if (!spec || spec->optional || spec->view || !spec->default_json.empty()) return;
    }
    Column& values = values_of(index);
    const int64_t rows = group.shared ? 1 : rows_;
    fill(index, rows);
    if (group.weights) {
      group.weights->fill_with_ones(values, rows);
      if (group.weights->lengths() != values.lengths()) {
        bad_input(quote(group.weights->name()), " needs one weight for each value, in every row");
      }
      std::move(*group.weights).finish();
    }
    std::move(values).finish();
  }

  JsonReader json_;
  const Schema& schema_;
  const Catalog* const catalog_;
  Message message_;
  int64_t ids_left_;
  int64_t numbers_left_;
  std::vector<Group> groups_;
  std::vector<Key> usual_keys_;
  std::vector<ItemKey> keys_;  // By row, up to the last row that has a key.
  ItemKey shared_key_;
  int64_t unknown_keys_ = 0;
  int64_t rows_ = 0;
  bool has_instances_ = false;
};

}  // namespace

Message read_instances(std::string_view body, const Schema& schema, const Catalog* catalog) {
  return InstancesReader(body, schema, catalog).read();
}

Message read_context(std::string_view context, const Schema& schema) {
  return InstancesReader(context, schema, nullptr).read_stage({});
}

Message read_context(std::string_view context, const Schema& schema, const Catalog& catalog,
                     std::span<const int32_t> items) {
  return InstancesReader(context, schema, &catalog).read_stage(items);
}

int input_in_context(const Schema& schema, std::string_view name) {
  const auto known = schema.tensor_names.find(name);
  if (known == schema.tensor_names.end() || known->second.first >= schema.sent_inputs) return -1;
  const auto [input, part] = known->second;
  return part == kValues || (part == kWeights && schema.inputs[input].weighted) ? input : -1;
}

int input_in_context(const Schema& schema, std::string_view name, const Catalog& catalog) {
  const int input = input_in_context(schema, name);
  return input >= 0 && schema.inputs[input].name == catalog.keys().form.name ? -1 : input;
}

}  // namespace embserve
