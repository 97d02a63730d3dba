// What happened to one request, as written by the code that did it. It never holds a feature value.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/clock.h"
#include "base/json_writer.h"
#include "base/tensor.h"
#include "telemetry/request_id.h"

namespace embserve {

enum Stage { kReceive, kDecode, kQueue, kMerge, kLookup, kDense, kEncode, kTotal, kStageCount };
constexpr const char* kStageNames[kStageCount] = {"receive", "decode", "queue",  "merge",
                                                  "lookup",  "dense",  "encode", "total"};
using StageTimes = std::array<Nanos, kStageCount>;

// What doesn't apply to a kernel is left empty.
struct Kernel {
  std::string op;
  std::string device;
  std::string isa;
  std::string ids;
  std::string rows;
  std::string accumulator;
  std::string output;

  auto operator<=>(const Kernel&) const = default;
};

using KernelField = std::pair<std::string_view, std::string Kernel::*>;
inline constexpr KernelField kKernelFields[] = {
    {"op", &Kernel::op},        {"device", &Kernel::device}, {"isa", &Kernel::isa},
    {"ids", &Kernel::ids},      {"rows", &Kernel::rows},     {"accumulator", &Kernel::accumulator},
    {"output", &Kernel::output}};

inline Kernel cpu_lookup_kernel(const char* isa, const char* rows) {
  return {"lookup", "cpu", isa, "int64", rows, "fp32", "fp32"};
}

using KernelCalls = std::vector<std::pair<Kernel, int>>;  // In the order in which they first ran.
void count_kernel(KernelCalls& counts, const Kernel& kernel, int calls);
// As the member `kernels`.
void write_kernels(JsonWriter& json, const KernelCalls& kernels);

struct Move {
  std::string what;
  std::string from;
  std::string to;
  int64_t bytes;
};

// A batch's call to one shard.
struct ShardRecord {
  int shard;
  int replica;   // The one that answered.
  int attempts;  // How many were asked.
  int64_t ids;
  size_t bytes_sent;
  size_t bytes_received;
  Nanos time;
  KernelCalls kernels;
};

// Shared by the traces of all requests in the batch, and not changed once it is.
struct BatchRecord {
  int64_t rows = 0;
  int64_t requests = 0;
  KernelCalls kernels;
  std::vector<Move> moves;
  std::vector<ShardRecord> shards;
  StageTimes stages{};

  void ran(const Kernel& kernel) { count_kernel(kernels, kernel, 1); }
};

struct Arrival {
  std::string input;
  DType sent_as;
  DType used_as;
};

struct Trace {
  RequestId id{};
  Nanos started = 0;  // Wall time.
  std::string model;
  std::string version;
  std::string caller_id;
  std::string traceparent;
  int status = 0;     // The transport's own code for the outcome, or 0 while the request is open.
  std::string cause;  // The name of the error's kind. It is empty unless the request has failed.
  int64_t rows = 0;
  std::vector<Arrival> inputs;
  KernelCalls own_kernels;  // Those that ran for it alone, before the queue.
  int64_t pieces = 0;
  std::vector<std::shared_ptr<const BatchRecord>> batches;  // Of the first few pieces.
  KernelCalls later_kernels;                                // Of the others.
  StageTimes stages{};

  bool failed() const { return !cause.empty(); }
  void ran_in(std::shared_ptr<const BatchRecord> batch);
  void write(JsonWriter& json) const;
};

// The header itself if it follows the W3C's format, and otherwise nothing.
std::string_view valid_traceparent(std::string_view header);

}  // namespace embserve
