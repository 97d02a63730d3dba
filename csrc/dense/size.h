#pragma once

#include <cstdint>
#include <new>
#include <vector>

namespace embserve {

// The value of each symbol of a program: the lengths that a batch chose, then the masks' windows.
using Symbols = std::vector<int64_t>;

// A size, an offset or a stride, as a polynomial in a program's symbols.
struct Size {
  struct Term {
    int64_t factor;
    std::vector<int> symbols;
  };

  Size(int64_t constant = 0) : constant(constant) {}

  // Throws bad_alloc if the size is larger than any memory, so that sums of sizes can't overflow.
  int64_t operator()(const Symbols& values) const {
    int64_t total = constant;
    for (const Term& term : terms) {
      int64_t product = term.factor;
      for (int symbol : term.symbols) {
        if (__builtin_mul_overflow(product, values[symbol], &product)) throw std::bad_alloc();
      }
      if (product > kLargest || product < -kLargest) throw std::bad_alloc();
      total += product;
    }
    return total;
  }

  static constexpr int64_t kLargest = int64_t{1} << 40;

  int64_t constant;
  std::vector<Term> terms;
};

}  // namespace embserve
