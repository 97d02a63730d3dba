#pragma once

#include <functional>

#include "tables/lookup.h"
#include "telemetry/trace.h"

namespace embserve {

// Looks up the tables that other processes hold. Any number of threads may use it at once.
class RemoteLookup {
 public:
  virtual ~RemoteLookup() = default;

  // Writes the results of the features whose `rows` are null, and runs `meanwhile` while it waits.
  // The call's ids and offsets must be valid. If a result is missing, throws a RequestError:
  // kTimeout after the deadline, and otherwise kShardUnavailable.
  virtual void look_up(const LookupCall& call, Nanos deadline, BatchRecord& record,
                       const std::function<void()>& meanwhile) const = 0;
};

}  // namespace embserve
