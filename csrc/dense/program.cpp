#include "dense/program.h"

namespace embserve {

std::optional<Symbols> DenseProgram::bind(std::span<const Feed> feeds) const {
  if (feeds.size() != inputs.size()) throw std::invalid_argument("the program has other inputs");
  Symbols symbols(symbol_count);
  for (size_t i = 0; i < feeds.size(); ++i) {
    const Shape& given = feeds[i].row_shape;
    const std::vector<Size>& wanted = inputs[i].row_shape;
    if (feeds[i].shared != inputs[i].shared || given.rank() != std::ssize(wanted)) return {};
    for (int axis = 0; axis < given.rank(); ++axis) {
      // An input's size is a number or a bare symbol, and no symbol stands for 0.
      if (!wanted[axis].terms.empty()) {
        int64_t& symbol = symbols[wanted[axis].terms[0].symbols[0]];
        if (symbol == 0) symbol = std::max<int64_t>(given[axis], 1);
      }
      if (wanted[axis](symbols) != given[axis]) return {};
    }
  }
  if (std::ranges::any_of(guards, [&](const Size& guard) { return guard(symbols) < 0; })) return {};
  return symbols;
}

}  // namespace embserve
