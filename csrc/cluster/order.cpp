#include "cluster/order.h"

#include <algorithm>

#include "base/bits.h"
#include "base/error.h"
#include "base/json_writer.h"

namespace embserve {

void Order::reserve(size_t ids, size_t bags) {
  ids_.reserve(ids);
  lengths_.reserve(bags);
  destinations_.reserve(bags);
}

size_t Order::sum_bytes() const {
  size_t bytes = 0;
  for (const Run& run : runs_) bytes += sizeof(float) * run.bags * run.dim;
  return bytes;
}

std::string Order::to_request(std::string head, Nanos timeout) const {
  std::vector<int32_t> tables, bags;
  for (const Run& run : runs_) {
    if (!run.bags) continue;
    tables.push_back(run.table);
    bags.push_back(run.bags);
  }

  std::string described;
  JsonWriter json(described);
  std::vector<std::string_view> tensors;
  size_t tensor_bytes = 0;
  const auto describe = [&](const char* name, const char* datatype, const auto& values) {
    const size_t bytes = values.size() * sizeof(values[0]);
    tensors.emplace_back(reinterpret_cast<const char*>(values.data()), bytes);
    tensor_bytes += bytes;
    json.object([&] {
      json.key("name").value(name);
      json.key("datatype").value(datatype);
      json.key("shape").array([&] { json.value(values.size()); });
      json.key("parameters").object([&] { json.key("binary_data_size").value(bytes); });
    });
  };
  json.object([&] {
    json.key("parameters").object([&] {
      json.key("timeout").value(std::max<Nanos>(timeout / 1000, 1));
    });
    json.key("inputs").array([&] {
      describe("tables", "INT32", tables);
      describe("bags", "INT32", bags);
      describe("lengths", "INT32", lengths_);
      describe("ids", "INT64", ids_);
      if (!weights_.empty()) describe("weights", "FP32", weights_);
    });
  });

  std::string request = std::move(head);
  request += text("inference-header-content-length: ", described.size(),
                  "\r\ncontent-length: ", described.size() + tensor_bytes, "\r\n\r\n", described);
  request.reserve(request.size() + tensor_bytes);
  for (std::string_view tensor : tensors) request += tensor;
  return request;
}

void Order::deliver(std::string_view sums) const {
  const char* sum = sums.data();
  auto destination = destinations_.begin();
  for (const auto [table, dim, whole, bags] : runs_) {
    for (int bag = 0; bag < bags; ++bag, sum += dim * sizeof(float)) {
      float* __restrict out = *destination++;
      if (whole) {
        memcpy(out, sum, dim * sizeof(float));
        continue;
      }
      for (int i = 0; i < dim; ++i) out[i] += read_unaligned<float>(sum + i * sizeof(float));
    }
  }
}

}  // namespace embserve
