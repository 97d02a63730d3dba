// One run of a dense program on a batch. One thread makes it, calls `hoist` and then `run`.
#pragma once

#include "dense/program.h"

namespace embserve {

class Execution {
 public:
  // `symbols` is the result of `program.bind(feeds)`. `request_ends` has the row at which each
  // request ends. The program and that list must outlive the execution.
  Execution(const DenseProgram& program, Symbols symbols, std::span<const Feed> feeds,
            std::span<const int64_t> request_ends);

  // Does the work that is the same for all rows of a request, and leaves its results in `hoisted`.
  void hoist(Buffer<std::byte>& hoisted, int threads);

  Shape output_shape(int output) const;

  // Does each row's own work. `hoisted` may come from another execution of the same program on the
  // same requests. Each output gets its rows one after another.
  void run(const Buffer<std::byte>& hoisted, std::span<std::byte* const> outputs, int threads);

 private:
  class Worker;

  // Where a value's first instance is: at an address, or at an offset into a worker's memory.
  struct Place {
    std::byte* address = nullptr;
    int64_t offset = 0;
    int64_t pitch = 0;
  };

  int64_t instances(DenseProgram::Scope scope) const;
  int64_t bytes_per_instance(const DenseProgram::Slots& slots) const;
  int64_t lay_out(const DenseProgram::Slots& slots, int64_t instances, int64_t start);
  int64_t lay_out_hoisted(std::byte* memory);
  void run_phase(DenseProgram::Scope scope, int threads);

  const DenseProgram& program_;
  const Symbols symbols_;
  const std::span<const int64_t> request_ends_;
  std::vector<Place> places_;
};

// Runs one request on this thread. Returns nothing if the program isn't made for the feeds.
std::optional<std::vector<OwnedTensor>> run_alone(const DenseProgram& program,
                                                  std::span<const Feed> feeds, int64_t rows);

}  // namespace embserve
