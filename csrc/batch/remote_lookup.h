#pragma once

#include <functional>

#include "tables/lookup.h"
#include "telemetry/trace.h"

namespace embserve {

// The lookup for tables that other processes hold. Any number of threads may use it at once.
class RemoteLookup {
 public:
  virtual ~RemoteLookup() = default;

  // Fills in the features of a checked call that have no rows here, and runs `meanwhile` while it
  // waits. Throws a RequestError unless it gets them all: kTimeout after the deadline, and
  // otherwise kShardUnavailable.
  virtual void look_up(const LookupCall& call, Nanos deadline, BatchRecord& record,
                       const std::function<void()>& meanwhile) const = 0;
};

}  // namespace embserve
