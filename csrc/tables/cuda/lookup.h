// The embedding lookup on a GPU. Failures of the CUDA runtime are thrown as std::runtime_error.
#pragma once

#include <string>

#include "tables/cuda/stream.h"
#include "tables/lookup.h"

namespace embserve::cuda {

// Returns why the driver offers no device, or an empty string if it offers one. Makes no context.
std::string why_no_device();

// Returns why `device` can't run these kernels, or an empty string if it can. Makes a context on
// that device only.
std::string why_unusable(int device);

// Queues a lookup on the stream, which a CUDA graph can capture. The pointers in `call` are device
// pointers, and `host_features` is the host's copy of `call.features`. `status` is device memory or
// null. It is cleared first, so it reports on this call only.
void enqueue_lookup(const LookupCall& call, const Feature* host_features, LookupStatus* status,
                    Stream stream);

// Like `enqueue_lookup`, but waits for the stream and returns the status.
LookupStatus run_lookup(const LookupCall& call, const Feature* host_features, Stream stream);

}  // namespace embserve::cuda
