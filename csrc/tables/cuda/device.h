// Selects a GPU without creating CUDA contexts on other GPUs. A context takes hundreds of MB, and
// `cudaSetDevice` creates one even when it only switches back to the previous device.
#pragma once

#include <cuda_runtime_api.h>

#include <future>
#include <stdexcept>
#include <string>

namespace embserve::cuda {

inline void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // Clears the error, so that the next CUDA call doesn't report it again.
  throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(error));
}

// Makes `device` the current device for as long as it lives.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : device_(device) {
    check(cudaGetDevice(&previous_));
    if (previous_ != device_) check(cudaSetDevice(device_));
  }
  ~DeviceGuard() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }
  DeviceGuard(const DeviceGuard&) = delete;

 private:
  int device_;
  int previous_;
};

// Runs `task` with `device` as the current device. If that needs a switch, the task runs on a new
// thread: the current device is set per thread, so the caller's thread never has to switch back.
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
