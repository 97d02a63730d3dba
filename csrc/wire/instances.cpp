#include "wire/instances.h"

#include <algorithm>

#include "base/error.h"
#include "base/suggest.h"
#include "wire/columns.h"

namespace embserve {
namespace {

class InstancesReader {
 public:
  InstancesReader(std::string_view body, const Schema& schema)
      : json_(body, schema.limits.json_depth),
        schema_(schema),
        ids_left_(schema.limits.ids),
        // A body has fewer numbers than bytes, so only defaults can reach this limit.
        numbers_left_(schema.limits.ids + body.size()),
        groups_(schema.label_group() + 1) {}

  Message read() && {
    json_.object([&](std::string_view key) {
      if (json_.literal("null")) return;
      if (key == "context") {
        read_context();
      } else if (key == "instances") {
        if (std::exchange(has_instances_, true)) bad_input("'instances' appears twice");
        read_rows();
      } else {
        read_option(key);
      }
    });
    json_.finish();
    if (!has_instances_)
      bad_input("the request has no 'instances': a list of rows, each an object");
    for (int index = 0; index <= schema_.label_group(); ++index) finish(index);
    message_.rows = rows_;
    message_.options.as_predictions = true;
    return std::move(message_);
  }

 private:
  // The columns of one input, or of the labels.
  struct Group {
    std::optional<Column> values;
    std::optional<Column> weights;
    bool shared = false;
  };

  struct Key {
    std::string_view name;
    int group;
    Part part;
  };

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
                                          "outputs",   "timeout", "trace"};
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
    const auto known = schema_.tensor_names.find(name);
    if (known != schema_.tensor_names.end() && takes(known->second.first, known->second.second)) {
      return {known->first, known->second.first, known->second.second};
    }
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

  void read_value(const Key& key, bool shared) {
    if (json_.peek() == 'n' && json_.literal("null")) return;  // A null counts as a missing key.
    Group& group = groups_[key.group];
    if ((group.values || group.weights) && group.shared != shared) {
      bad_input(quote(key.name), " belongs either in 'context' or in the instances, not in both");
    }
    group.shared = shared;
    const int64_t row = shared ? 0 : rows_;
    Column& values = values_of(key.group);
    while (values.rows() < row) values.read_default();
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
    if (!group.values) {
      const InputSpec* spec = index < schema_.keyed_group() ? &schema_.inputs[index] : nullptr;
      // If no row has the input, `add_defaults` adds its default later, as a shared row.
      if (!spec || spec->optional || spec->view || !spec->default_json.empty()) return;
    }
    Column& values = values_of(index);
    const int64_t rows = group.shared ? 1 : rows_;
    while (values.rows() < rows) values.read_default();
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
  Message message_;
  int64_t ids_left_;
  int64_t numbers_left_;
  std::vector<Group> groups_;
  std::vector<Key> usual_keys_;
  int64_t rows_ = 0;
  bool has_instances_ = false;
};

}  // namespace

Message read_instances(std::string_view body, const Schema& schema) {
  return InstancesReader(body, schema).read();
}

}  // namespace embserve
