// A trace records how one request ran: its stages, batches and kernels. It holds no input values.
#pragma once

#include <array>
#include <memory>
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

// Describes a kernel that ran. Fields that don't apply to the kernel are empty.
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
// Writes the calls as the member "kernels" of the current JSON object.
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
  int replica;   // The replica that answered.
  int attempts;  // How many replicas were asked.
  int64_t ids;
  size_t bytes_sent;
  size_t bytes_received;
  Nanos time;
  KernelCalls kernels;
};

// How one batch ran. The traces of its requests share the record, which must not change after that.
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

// One stage of a recommendation. Its numbers add up over all the times that it has run.
struct Step {
  std::string_view name;  // A literal.
  int64_t items_in;
  int64_t items_out;
  Nanos time;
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
  KernelCalls own_kernels;  // Kernels that ran for this request alone, before the queue.
  int64_t pieces = 0;
  std::vector<std::shared_ptr<const BatchRecord>> batches;  // The batches of the first few pieces.
  KernelCalls later_kernels;                                // The kernels of the other pieces.
  StageTimes stages{};
  std::vector<Step> steps;

  bool failed() const { return !cause.empty(); }
  void ran_in(std::shared_ptr<const BatchRecord> batch);
  void add(const Step& step);
  // Adds the inputs, kernels and batches of a call that ran on this request's behalf.
  void add(const Trace& part);
  void write(JsonWriter& json) const;
  // Writes the trace for the reply that is being encoded.
  void write_so_far(JsonWriter& json, Nanos opened);
};

// Returns the standard fields of a valid W3C `traceparent` header, or an empty string if invalid.
std::string_view valid_traceparent(std::string_view header);

}  // namespace embserve
