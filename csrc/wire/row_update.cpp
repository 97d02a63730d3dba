#include "wire/row_update.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "wire/cells.h"
#include "wire/message.h"

namespace embserve {
namespace {

RowUpdate update_in_tensors(std::string_view body, size_t json_bytes, int max_depth) {
  const Message message = read_message(body, json_bytes, {max_depth, 16, INT64_MAX});
  const auto is_first = [](const TensorView& own) {
    return own.name == "ids" || own.name == "keys";
  };
  const auto ids = std::ranges::find_if(message.tensors, is_first);
  const auto rows = std::ranges::find(message.tensors, "rows", &TensorView::name);
  if (message.tensors.size() != 2 || ids == message.tensors.end() ||
      rows == message.tensors.end()) {
    bad_input("the inputs must be 'ids' and 'rows', or 'keys' and 'rows'");
  }
  const bool has_texts = ids->name == "keys" && ids->dtype == DType::kBytes;
  if (!(is_integer(ids->sent_as) || has_texts) || !is_float(rows->sent_as) ||
      ids->shape.rank() != 1 || rows->shape.rank() != 2 || ids->shape[0] != rows->shape[0]) {
    bad_input(
        "'ids' must be N integers or 'keys' N strings, and 'rows' floats of shape [N, width]");
  }
  RowUpdate update{std::vector<int64_t>(ids->count()), std::vector<float>(rows->count())};
  if (update.values.empty()) return update;
  update.width = rows->shape[1];
  convert(*rows, DType::kFp32, update.values.data());
  if (has_texts) {
    update.keys.emplace(ids->strings().begin(), ids->strings().end());
    return update;
  }
  convert(*ids, DType::kInt64, update.ids.data());
  if (ids->name == "keys") {
    update.keys.emplace();
    for (const int64_t key : update.ids) update.keys->push_back(text(key));
  }
  return update;
}

void read_update_ids(JsonReader& json, RowUpdate& update) {
  if (json.peek() != '[') bad_input("'ids' must be an array of whole numbers");
  json.array([&] {
    if (!json.at_number()) bad_input("element ", update.ids.size(), " of 'ids' is not a number");
    JsonNumber number = json.number();
    if (!number.make_whole() || number.magnitude > INT64_MAX) {
      bad_input("'ids' holds ", truncated(number.token, 40), ", which is not an id");
    }
    const auto magnitude = static_cast<int64_t>(number.magnitude);
    update.ids.push_back(number.negative ? -magnitude : magnitude);
  });
}

// Returns the number of rows that it read.
size_t read_update_rows(JsonReader& json, RowUpdate& update) {
  const auto require_array = [&] {
    if (json.peek() != '[') bad_input("'rows' must be an array of rows, each an array of numbers");
  };
  size_t count = 0;
  require_array();
  json.array([&] {
    const size_t start = update.values.size();
    require_array();
    json.array([&] {
      if (!json.at_number()) bad_input("row ", count, " holds something that is not a number");
      update.values.push_back(json.number().to_float<float>());
    });
    const size_t width = update.values.size() - start;
    if (count > 0 && width != update.width) {
      bad_input("row ", count, " has width ", width, ", but row 0 has width ", update.width);
    }
    update.width = width;
    ++count;
  });
  return count;
}

}  // namespace

RowUpdate read_row_update(std::string_view body, size_t json_bytes, int max_depth) {
  if (json_bytes != body.size()) return update_in_tensors(body, json_bytes, max_depth);
  RowUpdate update;
  size_t row_count = 0;
  bool has_ids = false, has_rows = false, has_tensors = false;
  JsonReader json(body, max_depth);
  json.object([&](std::string_view key) {
    if (key == "ids" && !std::exchange(has_ids, true)) {
      read_update_ids(json, update);
    } else if (key == "keys" && !std::exchange(has_ids, true)) {
      update.keys.emplace();
      read_keys(json, "'keys'", [&](std::string_view own) { update.keys->emplace_back(own); });
    } else if (key == "rows" && !std::exchange(has_rows, true)) {
      row_count = read_update_rows(json, update);
    } else if (key == "ids" || key == "keys" || key == "rows") {
      bad_input(quote(key),
                key == "rows" ? " appears twice" : " appears twice, or beside the other");
    } else {
      has_tensors |= key == "inputs";
      json.skip();
    }
  });
  json.finish();
  if (has_tensors && !has_ids && !has_rows) return update_in_tensors(body, json_bytes, max_depth);
  if (!has_ids || !has_rows) bad_input("the body needs 'ids' and 'rows', or 'keys' and 'rows'");
  if (row_count != update.count()) {
    bad_input("there are ", update.count(), update.keys ? " keys" : " ids", ", but ", row_count,
              " rows");
  }
  return update;
}

}  // namespace embserve
