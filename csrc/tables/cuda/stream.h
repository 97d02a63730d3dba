// Streams, copies and CUDA graphs, for a caller that doesn't include CUDA's headers. Failures of
// the CUDA runtime are thrown as std::runtime_error. One thread uses a stream at a time.
#pragma once

#include <cstddef>

namespace embserve::cuda {

struct Stream {
  int device;
  void* handle;
};

// Creates a stream that doesn't synchronize with the default stream.
Stream create_stream(int device);

// Queues a copy between the device and pinned host memory, in either direction.
void enqueue_copy(Stream stream, void* to, const void* from, size_t bytes);

void synchronize(Stream stream);

// Work that was recorded from a stream, and that one call queues again.
class Graph {
 public:
  // Until `end_capture`, the stream records its work and doesn't run it. Other streams go on.
  static void begin_capture(Stream stream);
  // Ends the capture, even if it throws. It throws if the work can't be recorded.
  static Graph end_capture(Stream stream);

  Graph(Graph&& other) noexcept;
  ~Graph();

  void enqueue(Stream stream) const;

 private:
  Graph() = default;

  void* handle_ = nullptr;
};

}  // namespace embserve::cuda
