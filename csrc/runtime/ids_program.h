#pragma once

#include "dense/program.h"
#include "wire/call.h"

namespace embserve {

// A model's ids stage, for the models whose whole stage is one native program.
struct IdsProgram {
  // Computes the call's ids and binds them. Returns false, and does nothing, if the request shares
  // one of the inputs, or has lengths that the program isn't made for.
  bool bind(Call& call) const;

  std::shared_ptr<const DenseProgram> program;
  std::vector<int> inputs;  // The places of the program's inputs among the model's.
};

}  // namespace embserve
