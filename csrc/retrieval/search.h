#pragma once

#include <vector>

#include "catalog/bitmap.h"
#include "telemetry/trace.h"

namespace embserve {

struct Found {
  int32_t item;
  float score;
};

// One query for the best `count` items among those allowed, and its result.
struct Search {
  std::vector<float> query;
  Bitmap allowed;  // Holds only items that have a vector.
  int64_t count;
  bool exact = false;

  std::vector<Found> found = {};  // The best first. Among equal scores, the lowest item first.
  int64_t searched = 0;           // How many items' codes or vectors were read.
  Kernel kernel = {};
};

}  // namespace embserve
