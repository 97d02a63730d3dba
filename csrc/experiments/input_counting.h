#pragma once

#include "request/inputs.h"

namespace embserve {

// Adds one input's values to its version's statistics, under `name`.
void count_input(const Inputs& inputs, int input, std::string_view name);

}  // namespace embserve
