#include <atomic>
#include <numeric>
#include <random>

#include "base/error.h"
#include "check.h"
#include "retrieval/index.h"
#include "wire/filter_reader.h"
#include "wire/item_changes.h"

namespace embserve::testing {
namespace {

// Returns each instruction set's kernels, both with and without VNNI.
std::vector<SearchKernels> every_search_kernel() {
  std::vector<SearchKernels> all;
  for (const Isa isa : supported_isas()) {
    all.push_back(EMBSERVE_FOR_ISA(isa, kSearchKernels));
    all.push_back(search_kernels_for(isa));
  }
  return all;
}

// Vectors of small whole numbers, whose scores are exact in any order of summing, and often tie.
struct Stock {
  Stock(int count, int dim, int partitions) : vectors(std::make_shared<StoredVectors>(dim)) {
    std::vector<int32_t> items(count);
    std::iota(items.begin(), items.end(), 0);
    for (const int32_t item : items) vectors->set(item, draw(dim).data());
    index.emplace(vectors, false, draw(partitions * (dim + 1)), items, /*threads=*/3);
  }

  std::vector<float> draw(int count) {
    std::vector<float> values(count);
    for (float& value : values) value = static_cast<float>(random() % 41) - 20;
    return values;
  }

  bool is_right(const Search& search, const Bitmap& allowed) const {
    std::vector<std::pair<float, int32_t>> all;
    for (const int32_t item : allowed.items()) {
      const float* const vector = vectors->read(item, nullptr);
      all.emplace_back(-std::inner_product(search.query.begin(), search.query.end(), vector, 0.f),
                       item);
    }
    const size_t count = std::min<size_t>(all.size(), search.count);
    std::partial_sort(all.begin(), all.begin() + count, all.end());
    return std::ranges::equal(search.found, std::span(all).first(count), [](Found a, auto b) {
      return a.score == -b.first && a.item == b.second;
    });
  }

  std::mt19937 random{1};
  std::shared_ptr<StoredVectors> vectors;
  std::optional<Index> index;
};

}  // namespace

TEST(kernel_scans_give_the_sums_of_a_scalar_loop) {
  constexpr int kBlocks = 3, kItems = kBlocks * kBlockItems;
  std::mt19937 random(0);
  for (const int groups : {2, 16, 50}) {
    // The first rounds hold only the extreme codes, whose pairs would saturate 16 bits.
    for (const int extreme : {127, -127, 0}) {
      const auto code = [&] {
        return static_cast<int8_t>(extreme ? extreme : random() % 255 - 127);
      };
      std::vector<int8_t> query(groups * kGroupDims), blocks(kBlocks * (groups + 1) * kGroupBytes);
      std::ranges::generate(query, code);
      std::vector<float> expected(kItems);
      for (int item = 0; item < kItems; ++item) {
        int8_t* lane = &blocks[item / kBlockItems * (groups + 1) * kGroupBytes +
                               item % kBlockItems * kGroupDims];
        int sum = 0;
        for (size_t i = 0; i < query.size(); ++i) {
          sum += query[i] * (lane[i / kGroupDims * kGroupBytes + i % kGroupDims] =
                                 item % 2 ? code() : -code());
        }
        const float one = 1;
        memcpy(lane + groups * kGroupBytes, &one, sizeof one);
        expected[item] = static_cast<float>(sum);
      }
      for (const SearchKernels& kernels : every_search_kernel()) {
        std::vector<int32_t> lanes(kItems);
        std::vector<float> bounds(kItems);
        ScanCall call{reinterpret_cast<std::byte*>(blocks.data()),
                      kBlocks,
                      groups,
                      false,
                      query.data(),
                      std::accumulate(query.begin(), query.end(), 0),
                      1,
                      0,
                      -INFINITY,
                      lanes.data(),
                      bounds.data()};
        CHECK(kernels.scan(call) == kItems && bounds == expected);
        call.threshold = expected[5];
        const int count = kernels.scan(call);
        CHECK(count ==
              std::ranges::count_if(expected, [&](float x) { return x >= call.threshold; }));
        for (int i = 0; i < count; ++i)
          CHECK(bounds[i] == expected[lanes[i]] && bounds[i] >= expected[5]);
      }
    }
  }
}

TEST(kernel_ranges_mark_what_a_scalar_loop_marks) {
  for (const int64_t largest :
       {int64_t{100}, int64_t{30'000}, int64_t{1} << 30, int64_t{1} << 62}) {
    std::mt19937_64 random(0);
    PackedInts values;
    for (int i = 0; i < 192; ++i)
      values.push_back(static_cast<int64_t>(random() % (2 * uint64_t(largest))) - largest);
    const auto [low, high] = std::minmax({values[0], values[1]});
    for (const Isa isa : supported_isas()) {
      Bitmap marked(values.size());
      EMBSERVE_FOR_ISA(isa, kColumnKernels)
          .mark_range(values.address(0), values.width(), low, high, marked.words().data(), 3);
      for (int i = 0; i < 192; ++i) CHECK(marked[i] == (low <= values[i] && values[i] <= high));
    }
  }
}

TEST(kernel_floors_and_sorts_agree_with_the_standard_library) {
  std::mt19937 random(0);
  for (const SearchKernels& kernels : every_search_kernel()) {
    for (const int size : {1, 7, 64, kMostSortedByRank}) {
      std::vector<int64_t> keys(size);
      std::iota(keys.begin(), keys.end(), -size / 2);
      const std::vector<int64_t> sorted = keys;
      std::ranges::shuffle(keys, random);
      const std::vector<float> values(keys.begin(), keys.end());
      for (const int count : {1, 5, 50}) {
        const float floor = kernels.floor_of_best(values.data(), size, count);
        const int64_t reaching = std::ranges::count_if(values, [=](float x) { return x >= floor; });
        CHECK(std::min(count, size) <= reaching && reaching <= count + count / 16);
      }
      kernels.sort_few(keys.data(), size);
      CHECK(keys == sorted);
    }
  }
}

TEST(kernel_searches_stay_exact_through_changes_alone_and_in_a_shared_pass) {
  for (const int partitions : {1, 7}) {
    Stock stock(1500, 19, partitions);
    for (int round = 0; round < 4; ++round) {
      std::vector<int32_t> changed, removed;
      for (int32_t item = round; item < 1500 + 100 * round; item += 11) {
        stock.vectors->set(changed.emplace_back(item), stock.draw(19).data());
        removed.push_back(item + 5);
      }
      stock.index->put(changed, 1);
      stock.index->erase(removed);
      std::vector<Search> searches;
      for (const int step : {1, 1, 2, 50, 5000}) {
        Bitmap allowed;
        for (int item = round; item < 2000; item += step)
          allowed.set(item, stock.index->held()[item]);
        searches.push_back({stock.draw(19), allowed, 1 + 20 * round, /*exact=*/true});
      }
      std::vector<Search> alone = searches;
      std::vector<Search*> together;
      for (Search& own : searches) together.push_back(&own);
      stock.index->search(together, 1);
      for (size_t i = 0; i < searches.size(); ++i) {
        const Bitmap allowed = alone[i].allowed;
        stock.index->search(std::array{&alone[i]}, 1);
        CHECK(stock.is_right(searches[i], allowed) && stock.is_right(alone[i], allowed));
      }
    }
  }
}

TEST(threads_split_and_share_a_large_search) {
  Stock stock(70'000, 4, 3);
  const std::vector<float> queries[] = {stock.draw(4), stock.draw(4), stock.draw(4)};
  std::atomic<int> wrong = 0;
  on_threads(3, [&](int thread) {
    Search first{queries[thread], stock.index->held(), 50, true}, second = first;
    second.query = queries[(thread + 1) % 3];
    stock.index->search(std::array{&first, &second}, /*threads=*/2);
    wrong +=
        !stock.is_right(first, stock.index->held()) || !stock.is_right(second, stock.index->held());
  });
  CHECK(wrong == 0);
}

TEST(fuzzed_filters_and_item_updates_are_applied_or_refused) {
  using Kind = ValueKind;
  const auto catalog =
      std::make_shared<Catalog>(std::vector<CatalogColumn::Form>{{"item", Kind::kText, false},
                                                                 {"n", Kind::kWhole, false},
                                                                 {"f", Kind::kFloat32, true},
                                                                 {"g", Kind::kText, true},
                                                                 {"t", Kind::kTimestamp, false},
                                                                 {"b", Kind::kBoolean, false}},
                                0);
  const std::string seeds[] = {
      R"({"items":[{"item":"a1","n":12,"f":[1.5,2],"g":["x1","y"],"t":"2024-01-31T10:20:30.5+01:00","b":true},{"n":null,"item":3}],"remove":["a0",9]})",
      R"({"$or":[{"n":{"$gte":1.5,"$nin":[1,2]}},{"f":{"$not":{"$lt":3}},"g":{"$gt":"x1"}}],"t":{"$lte":"2024-02-01"},"$not":{"b":true,"item":{"$in":["a1"]}}})"};
  const std::string_view tokens[] = {"0",
                                     "7",
                                     "-1",
                                     "[",
                                     "]",
                                     "{",
                                     "}",
                                     "\"",
                                     ",",
                                     "null",
                                     "NaN",
                                     "1e999",
                                     "9223372036854775807",
                                     "-9223372036854775808",
                                     "[]",
                                     ",0",
                                     "true"};
  std::mt19937 random(1);
  int64_t passed = 0;
  for (int round = 0; round < 6000; ++round) {
    std::string mutated = seeds[round % 2];
    for (int edits = round < 2 ? 0 : 1 + random() % 2; edits > 0; --edits) {
      const size_t at =
          mutated.find_first_of(random() % 3 ? "0123456789" : "{[\",:", random() % mutated.size());
      if (at != mutated.npos)
        mutated.replace(at, random() % 2, tokens[random() % std::size(tokens)]);
    }
    const std::vector<char> body(mutated.begin(), mutated.end());
    try {
      JsonReader json({body.data(), body.size()}, 32);
      round % 2 ? void(passed += read_filter(json, *catalog).passing(*catalog).count())
                : void(read_item_changes({body.data(), body.size()}, *catalog).apply_to(*catalog));
    } catch (const RequestError& error) {
      CHECK(error.is_callers_fault());
    }
  }
  const auto text_of = [](const Catalog& own) {
    std::string all;
    JsonWriter json(all);
    for (const int32_t item : own.live().items()) own.write(item, json);
    return all;
  };
  CHECK(passed > 1000 && text_of(*catalog) == text_of(*catalog->compacted()));
}

}  // namespace embserve::testing
