#pragma once

#include "retrieval/index.h"
#include "schema/schema.h"

namespace embserve {

// A catalog, with all that one version has derived from it. Python keeps the parts in step, and
// changes them only while no request is being decoded or run.
struct Corpus : std::enable_shared_from_this<Corpus> {
  // Recomputes `searchable` for items whose vectors have changed.
  void note_vectors(std::span<const int32_t> items);
  // Recomputes `unfit` for items whose cells have changed.
  void check_inputs(const Schema& ranker, std::span<const int32_t> items);

  std::shared_ptr<const Catalog> catalog;
  std::shared_ptr<const ItemVectors> vectors;  // Null if the version ranks every item.
  std::shared_ptr<const Index> index;          // Null also if a GPU or the shards search.
  Bitmap searchable;
  std::vector<Bitmap> unfit;  // For each input of the ranker, the items that it would refuse.
};

}  // namespace embserve
