#include "catalog/filter.h"

namespace embserve {
namespace {

std::vector<CodeRange> codes_among(const Filter::Texts& texts, const Dictionary& dictionary) {
  std::vector<CodeRange> ranges;
  for (int64_t code = 0; code < dictionary.size(); ++code) {
    const int order = dictionary[code].compare(texts.bound);
    if (order == 0 ? !texts.inclusive : (order < 0) != texts.below) continue;
    if (ranges.empty() || ranges.back().high + 1 < code) ranges.push_back({code, code});
    ranges.back().high = code;
  }
  return ranges;
}

}  // namespace

Bitmap Filter::passing(const Catalog& catalog) const {
  const CatalogColumn& tested = catalog.columns[column];
  if (kind == kExists) return tested.present();
  if (kind == kHoldsCode) return tested.holders(ranges);
  if (kind == kHoldsText) return tested.holders(codes_among(texts, tested.dictionary));
  Bitmap found = kind == kAny ? Bitmap() : catalog.live();
  for (const Filter& part : parts) {
    const Bitmap own = part.passing(catalog);
    kind == kAny ? found.add(own) : void(kind == kAll ? found.keep(own) : found.remove(own));
  }
  return found;
}

}  // namespace embserve
