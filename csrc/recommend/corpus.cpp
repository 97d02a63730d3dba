#include "recommend/corpus.h"

#include "wire/join.h"

namespace embserve {

void Corpus::note_vectors(std::span<const int32_t> items) {
  for (const int32_t item : items)
    searchable.set(item, index ? index->held()[item] : vectors->has(item));
}

void Corpus::check_inputs(const Schema& ranker, std::span<const int32_t> items) {
  unfit.resize(ranker.sent_inputs);
  for (int input = 0; input < ranker.sent_inputs; ++input) {
    for (const int32_t item : items) unfit[input].set(item, false);
    for (const int32_t item : items_unfit_for(ranker, input, *catalog, items))
      unfit[input].set(item);
  }
}

}  // namespace embserve
