// The entry point of the CPU lookup kernel, which has one build for each instruction set.
#pragma once

#include "base/isa.h"
#include "tables/lookup.h"

namespace embserve {

// Identifies one bag of a call. Bags are ordered by feature, and then by their index.
struct BagPosition {
  int32_t feature;
  int64_t bag;
};

// Pools the bags from `begin` up to but excluding `end`. Stops at the first bad id or offset.
EMBSERVE_DECLARE_PER_ISA(LookupStatus pool_bags(const LookupCall& call, BagPosition begin,
                                                BagPosition end))

}  // namespace embserve
