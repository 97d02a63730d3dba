#pragma once

#include <exception>

#include "telemetry/log.h"

namespace embserve {

// Keeps a thread that all requests need alive if even refusing one of them fails, as when there is
// no memory left for the refusal.
template <class Work>
void survive(Work&& work) {
  try {
    work();
  } catch (const std::exception&) {
    log::write(log::Level::kError, "embserve.serving", "a request could not be answered at all");
  }
}

}  // namespace embserve
