#pragma once

#include "base/isa.h"
#include "tables/lookup.h"

namespace embserve {

// Runs a lookup on up to `threads` threads, or only on the calling thread if it is small. Calls
// share no state. Unless the status is kOk, the contents of the output are unspecified.
LookupStatus lookup_on_cpu(const LookupCall& call, Isa isa, int threads);

}  // namespace embserve
