#pragma once

#include <span>
#include <string>
#include <string_view>

namespace embserve {

// Returns a hint for an error about an unknown name: the closest known name, or else the choices.
std::string suggest(std::string_view name, std::span<const std::string_view> known);

}  // namespace embserve
