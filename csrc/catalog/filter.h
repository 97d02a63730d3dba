#pragma once

#include "catalog/catalog.h"

namespace embserve {

// A condition on a catalog's items. `wire/filter_reader.h` reads one from JSON.
struct Filter {
  enum Kind { kAll, kAny, kNot, kExists, kHoldsCode, kHoldsText };

  // The texts on one side of a bound, in the order of their code points.
  struct Texts {
    std::string bound;
    bool below;
    bool inclusive;
  };

  // Returns the items that pass. The result may hold removed items.
  Bitmap passing(const Catalog& catalog) const;

  Kind kind = kAll;
  std::vector<Filter> parts = {};
  int column = 0;
  std::vector<CodeRange> ranges = {};  // For kHoldsCode. They are sorted, and don't overlap.
  Texts texts = {};                    // For kHoldsText.
};

}  // namespace embserve
