#pragma once

#include "recommend/question.h"

namespace embserve {

struct Candidate {
  int32_t item;
  int32_t place;  // Where the request keeps the item's other results.
  double score;
  float product;  // The search's own score, which breaks the ties that a sigmoid's rounding makes.
};

struct Selection {
  std::vector<Candidate> chosen;  // The best first.
  Bitmap crowded_out;  // If too few were chosen, every item that a limit would now turn away.
};

// Takes candidates from the best on, and passes over each one that would break a limit. A null
// breaks no limit, and each element of a list counts. It reorders the candidates.
Selection select_best(std::span<Candidate> candidates, const Question& asked,
                      const Catalog& catalog);

}  // namespace embserve
