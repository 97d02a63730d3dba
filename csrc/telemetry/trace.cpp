#include "telemetry/trace.h"

#include <algorithm>

#include "telemetry/timestamp.h"

namespace embserve {
namespace {

constexpr size_t kMostBatchesKept = 8;

void write_if_any(JsonWriter& json, std::string_view key, const std::string& value) {
  if (!value.empty()) json.key(key).value(value);
}

void count_kernels(KernelCalls& counts, const KernelCalls& more) {
  for (const auto& [kernel, calls] : more) count_kernel(counts, kernel, calls);
}

void write_shards(JsonWriter& json, const Trace& trace) {
  for (const auto& batch : trace.batches) {
    for (const ShardRecord& call : batch->shards) {
      json.object([&] {
        json.key("shard").value(call.shard);
        json.key("replica").value(call.replica);
        json.key("attempts").value(call.attempts);
        json.key("ids").value(call.ids);
        json.key("bytes_sent").value(call.bytes_sent);
        json.key("bytes_received").value(call.bytes_received);
        json.key("us").value(static_cast<double>(call.time) / 1e3);
        write_kernels(json, call.kernels);
      });
    }
  }
}

void write_moves(JsonWriter& json, const Trace& trace) {
  for (const auto& batch : trace.batches) {
    for (const Move& move : batch->moves) {
      json.object([&] {
        json.key("what").value(move.what);
        json.key("from").value(move.from);
        json.key("to").value(move.to);
        json.key("bytes").value(move.bytes);
      });
    }
  }
}

void write_steps(JsonWriter& json, std::span<const Step> steps) {
  for (const Step& step : steps) {
    json.object([&] {
      json.key("stage").value(step.name);
      json.key("items_in").value(step.items_in);
      json.key("items_out").value(step.items_out);
      json.key("us").value(static_cast<double>(step.time) / 1e3);
    });
  }
}

void write_inputs(JsonWriter& json, const Trace& trace) {
  json.key("inputs").object([&] {
    for (const Arrival& input : trace.inputs) json.key(input.input).value(name_of(input.sent_as));
  });
  json.key("conversions").array([&] {
    for (const Arrival& input : trace.inputs) {
      if (input.sent_as == input.used_as) continue;
      json.object([&] {
        json.key("input").value(input.input);
        json.key("from").value(name_of(input.sent_as));
        json.key("to").value(name_of(input.used_as));
      });
    }
  });
}

}  // namespace

void count_kernel(KernelCalls& counts, const Kernel& kernel, int calls) {
  const auto known = std::ranges::find(counts, kernel, &KernelCalls::value_type::first);
  known == counts.end() ? void(counts.emplace_back(kernel, calls)) : void(known->second += calls);
}

void write_kernels(JsonWriter& json, const KernelCalls& kernels) {
  json.key("kernels").array([&] {
    for (const auto& counted : kernels) {
      json.object([&] {
        for (const auto& [key, field] : kKernelFields)
          write_if_any(json, key, counted.first.*field);
        json.key("calls").value(counted.second);
      });
    }
  });
}

void Trace::ran_in(std::shared_ptr<const BatchRecord> batch) {
  ++pieces;
  for (Stage stage : {kMerge, kLookup, kDense}) stages[stage] += batch->stages[stage];
  if (batches.size() < kMostBatchesKept) return batches.push_back(std::move(batch));
  count_kernels(later_kernels, batch->kernels);
}

void Trace::add(const Step& step) {
  const auto known = std::ranges::find(steps, step.name, &Step::name);
  if (known == steps.end()) return steps.push_back(step);
  *known = {step.name, known->items_in + step.items_in, known->items_out + step.items_out,
            known->time + step.time};
}

void Trace::add(const Trace& part) {
  for (const Arrival& input : part.inputs) {
    if (!std::ranges::count(inputs, input.input, &Arrival::input)) inputs.push_back(input);
  }
  count_kernels(own_kernels, part.own_kernels);
  count_kernels(later_kernels, part.later_kernels);
  pieces += part.pieces - std::ssize(part.batches);
  for (const auto& batch : part.batches) ran_in(batch);
}

void Trace::write_so_far(JsonWriter& json, Nanos opened) {
  status = 200;
  stages[kTotal] = monotonic_now() - opened;
  write(json);
}

void Trace::write(JsonWriter& json) const {
  json.object([&] {
    const std::array<char, 32> hex = id.hex();
    json.key("request_id").value(std::string_view(hex.data(), hex.size()));
    write_if_any(json, "id", caller_id);
    write_if_any(json, "traceparent", traceparent);
    json.key("time").value(timestamp(started));
    write_if_any(json, "model", model);
    write_if_any(json, "version", version);
    if (status) json.key("status").value(status);
    write_if_any(json, "cause", cause);
    json.key("rows").value(rows);
    write_inputs(json, *this);
    json.key("pieces").value(pieces);
    json.key("batches").array([&] {
      for (const auto& batch : batches) {
        json.object([&] {
          json.key("rows").value(batch->rows);
          json.key("requests").value(batch->requests);
        });
      }
    });
    KernelCalls kernels = own_kernels;
    for (const auto& batch : batches) count_kernels(kernels, batch->kernels);
    count_kernels(kernels, later_kernels);
    write_kernels(json, kernels);
    if (std::ranges::any_of(batches, [](const auto& batch) { return !batch->shards.empty(); })) {
      json.key("shards").array([&] { write_shards(json, *this); });
    }
    json.key("moves").array([&] { write_moves(json, *this); });
    if (!steps.empty()) json.key("stages").array([&] { write_steps(json, steps); });
    json.key("stages_us").object([&] {
      for (int stage = 0; stage < kStageCount; ++stage) {
        if (stages[stage])
          json.key(kStageNames[stage]).value(static_cast<double>(stages[stage]) / 1e3);
      }
    });
  });
}

std::string_view valid_traceparent(std::string_view header) {
  constexpr std::string_view kPattern = "xx-xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx-xxxxxxxxxxxxxxxx-xx";
  const std::string_view known = header.substr(0, kPattern.size());
  const bool shaped = std::ranges::equal(known, kPattern, [](char c, char wanted) {
    return wanted == '-' ? c == '-' : (c >= '0' && c <= '9') || (c >= 'a' && c <= 'f');
  });
  if (!shaped || known.starts_with("ff")) return {};
  // Versions after 00 may append more fields, after a dash.
  if (header.size() > known.size() && (known.starts_with("00") || header[known.size()] != '-')) {
    return {};
  }
  const auto zero = [](std::string_view id) { return id.find_first_not_of('0') == id.npos; };
  return zero(known.substr(3, 32)) || zero(known.substr(36, 16)) ? std::string_view() : known;
}

}  // namespace embserve
