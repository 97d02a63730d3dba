#pragma once

#include "base/isa.h"
#include "tables/lookup.h"

namespace embserve {

// A place in a call's bags, taken feature by feature.
struct BagPosition {
  int32_t feature;
  int64_t bag;
};

// Pools the bags from `begin` up to `end`, and stops at the first fault.
EMBSERVE_DECLARE_PER_ISA(LookupStatus pool_bags(const LookupCall& call, BagPosition begin,
                                                BagPosition end))

}  // namespace embserve
