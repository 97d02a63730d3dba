#pragma once

#include <span>
#include <string>
#include <string_view>

namespace embserve {

// The end of a message about a name that isn't one of `known`: the nearest, or else the choices.
std::string suggest(std::string_view name, std::span<const std::string_view> known);

}  // namespace embserve
