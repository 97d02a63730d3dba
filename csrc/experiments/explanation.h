#pragma once

#include "base/json_writer.h"
#include "request/inputs.h"

namespace embserve {

// Writes the object that says what the model made of one input. docs/http-api.md has its keys.
void explain_input(JsonWriter& json, const Inputs& inputs, int input);

}  // namespace embserve
