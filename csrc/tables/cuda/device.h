// Choosing a device. A context takes hundreds of megabytes of its GPU, and `cudaSetDevice` makes
// one even when it only switches back to the device that was current.
#pragma once

#include <cuda_runtime_api.h>

#include <future>
#include <stdexcept>
#include <string>

namespace embserve::cuda {

inline void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // So that the next call isn't blamed for it.
  throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(error));
}

// Runs `task` with `device` current, and makes no context on any other device. The current device
// belongs to a thread, so a new thread has nothing to switch back to.
template <class Task>
auto on_device(int device, Task task) {
  int current;
  check(cudaGetDevice(&current));
  if (current == device) return task();
  const auto switched = [&] {
    check(cudaSetDevice(device));
    return task();
  };
  return std::async(std::launch::async, switched).get();
}

// Returns why `device` can't run `kernel`, or an empty string if it can.
inline std::string why_not_runnable(const void* kernel, int device) {
  try {
    cudaFuncAttributes attributes;
    on_device(device, [&] { check(cudaFuncGetAttributes(&attributes, kernel)); });
    return "";
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

}  // namespace embserve::cuda
