#pragma once

#include "catalog/catalog.h"

namespace embserve {

// One checked update of a catalog. It is valid until the catalog changes in some other way.
struct ItemChanges {
  struct Applied {
    std::vector<int32_t> changed;  // The catalog's number for each of `items`.
    std::vector<int32_t> removed;
  };

  Applied apply_to(Catalog& catalog) const {
    Applied applied;
    for (const std::string& key : removed) {
      const int32_t item = catalog.find(key);
      if (item != kAbsent) catalog.remove(applied.removed.emplace_back(item));
    }
    for (int64_t own = 0; own < items->size(); ++own) {
      const int32_t known = catalog.find(items->key_of(own));
      applied.changed.push_back(known == kAbsent ? catalog.add_copy(*items, own) : known);
      for (size_t i = 0; i < given.size() && known != kAbsent; ++i) {
        if (given[i]) catalog.columns[i].copy(known, items->columns[i], own);
      }
    }
    return applied;
  }

  // The new and the changed items, whole and as they will be. Their vectors can therefore be
  // computed while requests still read the catalog.
  std::shared_ptr<Catalog> items;
  std::vector<bool> given;  // For each column, whether the update sets any of its cells.
  std::vector<std::string> removed;
  bool adds_items = false;
};

}  // namespace embserve
