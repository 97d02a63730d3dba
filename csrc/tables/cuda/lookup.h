// Failures of the CUDA runtime are thrown as std::runtime_error.
#pragma once

#include <string>

#include "tables/lookup.h"

namespace embserve::cuda {

// Returns why the driver offers no device, or an empty string if it offers one. Makes no context.
std::string why_no_device();

// Returns why `device` can't run these kernels, or an empty string if it can. Makes a context on
// that device only.
std::string why_unusable(int device);

struct Stream {
  int device;
  void* handle;
};

// One that doesn't wait for the default stream.
Stream create_stream(int device);

// Queues one launch. The call's pointers are the device's, and `host_features` is the host's copy
// of its features. `status` is device memory or null; it is cleared first, so it tells of this call
// alone. Can be captured in a graph.
void enqueue_lookup(const LookupCall& call, const Feature* host_features, LookupStatus* status,
                    Stream stream);

// The same, but waits for the stream and returns the status.
LookupStatus run_lookup(const LookupCall& call, const Feature* host_features, Stream stream);

}  // namespace embserve::cuda
