#pragma once

#include "base/isa.h"
#include "tables/lookup.h"

namespace embserve {

// Runs a call on up to `threads` threads; a small one stays on the caller's. Calls share no state.
// After a fault the output is unspecified.
LookupStatus lookup_on_cpu(const LookupCall& call, Isa isa, int threads);

}  // namespace embserve
