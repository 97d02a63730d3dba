// Python bindings for items' vectors and their index.
#include "base/whole_number.h"
#include "bindings/bindings.h"
#include "retrieval/index.h"

namespace embserve::bindings {
namespace {

using Items = Given<int32_t>;

template <class T>
std::vector<T> copy_of(const Given<T>& array) {
  return {array.data(), array.data() + array.size()};
}

auto words_of(const Bitmap& bitmap) {
  return to_array(std::vector(bitmap.words().begin(), bitmap.words().end()));
}

const float* rows_of(const Given<float>& array, size_t count, int dim) {
  if (array.size() != count * dim) throw std::invalid_argument("the vectors have another shape");
  return array.data();
}

// Returns the row of each item's key. Without a mapping, a key is the number of a row.
auto rows_of_keys(const Catalog& catalog, const Items& items, const IdMapping* mapping) {
  std::optional<nb::gil_scoped_release> released(std::in_place);
  std::vector<int64_t> rows;
  for (const int32_t item : span_of(items)) {
    const std::string key = catalog.key_of(item);
    const std::string_view text = key;
    const std::optional<WholeNumber> number = WholeNumber::parse(key);
    int64_t& row = rows.emplace_back(kAbsent);
    if (!mapping) {
      if (number && number->fits_int64()) row = number->bits();
      continue;
    }
    try {
      const auto* const data = reinterpret_cast<const std::byte*>(&text);
      mapping->apply({"key", DType::kBytes, DType::kBytes, {1}, data}, &row);
    } catch (const RequestError&) {  // A modulus takes only numbers, so this key has no row.
    }
  }
  released.reset();
  return to_array(std::move(rows));
}

void bind_vectors(nb::module_& module) {
  nb::class_<TableRows>(module, "TableRows")
      .def("__init__", [](TableRows* self, Address data, int64_t count, int dim, Text type) {
        new (self) TableRows{at<std::byte>(data), count, dim, row_type_named(type)};
      });
  module.def("rows_of_keys", rows_of_keys, nb::arg(), nb::arg(), nb::arg().none());

  nb::class_<ItemVectors>(module, "ItemVectors")
      .def_ro("dim", &ItemVectors::dim)
      .def_ro("biased", &ItemVectors::biased)
      .def("having",
           [](const ItemVectors& vectors, const Items& items) {
             std::vector<int32_t> kept = copy_of(items);
             std::erase_if(kept, [&](int32_t item) { return !vectors.has(item); });
             return to_array(std::move(kept));
           })
      // Returns each item's vector and then its bias, in one flat array. Other items get NaN.
      .def("read", [](const ItemVectors& vectors, const Items& items) {
        std::vector<float> all(items.size() * (vectors.dim + 1), NAN);
        for (float* next = all.data(); const int32_t item : span_of(items)) {
          if (vectors.has(item)) {
            memmove(next, vectors.read(item, next), vectors.dim * sizeof(float));
            next[vectors.dim] = vectors.bias(item);
          }
          next += vectors.dim + 1;
        }
        return to_array(std::move(all));
      });

  nb::class_<TableVectors, ItemVectors>(module, "TableVectors")
      .def(nb::new_(
          [](int dim, bool biased) { return std::make_shared<TableVectors>(dim, biased); }))
      .def("use", [](TableVectors& vectors, TableRows table,
                     const Given<float>& biases) { vectors.use(table, copy_of(biases)); })
      .def("assign",
           [](TableVectors& vectors, const Items& items, const Given<int64_t>& rows) {
             for (size_t i = 0; i < std::min(items.size(), rows.size()); ++i) {
               vectors.assign(items.data()[i], rows.data()[i]);
             }
           })
      .def(
          "rows_of",
          [](const TableVectors& vectors, const Items& items) {
            return to_array(convert_all(span_of(items), [&](auto i) { return vectors.row_of(i); }));
          })
      // Returns one bit for each row of the table.
      .def("rows_allowed",
           [](const TableVectors& vectors, const Search& search) {
             return words_of(vectors.rows_of(search.allowed));
           })
      .def("items_at", [](const TableVectors& vectors, const Given<int64_t>& rows) {
        return to_array(vectors.items_at(span_of(rows)));
      });

  nb::class_<ColumnVectors, ItemVectors>(module, "ColumnVectors")
      .def(nb::new_([](const Catalog& catalog, int column, int dim) {
        return std::make_shared<ColumnVectors>(catalog.shared_from_this(),
                                               catalog.columns.at(column), dim);
      }));

  nb::class_<StoredVectors, ItemVectors>(module, "StoredVectors")
      .def(nb::new_([](int dim) { return std::make_shared<StoredVectors>(dim); }))
      .def(
          "set",
          [](StoredVectors& vectors, const Items& items, const Given<float>& values) {
            const float* next = rows_of(values, items.size(), vectors.dim);
            for (const int32_t item : span_of(items)) {
              vectors.set(item, std::exchange(next, next + vectors.dim));
            }
          },
          WithoutGil())
      // Returns the places in `items` at which `set` would change something.
      .def("differing",
           [](const StoredVectors& vectors, const Items& items, const Given<float>& values) {
             const float* const first = rows_of(values, items.size(), vectors.dim);
             std::vector<int64_t> places;
             for (size_t i = 0; i < items.size(); ++i) {
               if (!vectors.holds(items.data()[i], first + i * vectors.dim)) places.push_back(i);
             }
             return to_array(std::move(places));
           });
}

void bind_search(nb::module_& module) {
  nb::class_<Search>(module, "Search")
      .def(
          "__init__",
          [](Search* self, const Given<float>& query, const Given<uint64_t>& allowed, int64_t count,
             bool exact) {
            new (self) Search{copy_of(query), Bitmap(span_of(allowed)), count, exact};
          },
          nb::arg("query"), nb::arg("allowed"), nb::arg("count"), nb::arg("exact") = false)
      .def_ro("count", &Search::count)
      .def_ro("searched", &Search::searched)
      .def_prop_ro(
          "query", [](const Search& search) { return to_array(search.query); }, nb::rv_policy::move)
      .def("allowed_items", [](const Search& search) { return to_array(search.allowed.items()); })
      .def("allows",
           [](const Search& search, const Items& items) {
             return to_array(
                 convert_all(span_of(items), [&](auto i) -> uint8_t { return search.allowed[i]; }));
           })
      .def("found",
           [](const Search& search) {
             return std::pair(to_array(convert_all(search.found, [](Found f) { return f.item; })),
                              to_array(convert_all(search.found, [](Found f) { return f.score; })));
           })
      // Takes the result of a search that ran elsewhere.
      .def("answer", [](Search& search, const Items& items, const Given<float>& scores,
                        int64_t searched, const DescribedKernels::value_type& kernel) {
        for (size_t i = 0; i < std::min(items.size(), scores.size()); ++i) {
          search.found.push_back({items.data()[i], scores.data()[i]});
        }
        search.searched = searched;
        search.kernel = std::make_from_tuple<Kernel>(kernel);
      });

  nb::class_<Index>(module, "Index")
      .def(nb::new_([](const ItemVectors& vectors, bool cosine, const Given<float>& centers,
                       const Items& items, int threads) {
        const nb::gil_scoped_release released;
        return std::make_shared<Index>(vectors.shared_from_this(), cosine, copy_of(centers),
                                       span_of(items), threads);
      }))
      .def(
          "put",
          [](Index& index, const Items& items, int threads) { index.put(span_of(items), threads); },
          WithoutGil())
      .def("erase", [](Index& index, const Items& items) { index.erase(span_of(items)); })
      .def(
          "search",
          [](const Index& index, const std::vector<Search*>& searches, int threads) {
            index.search(searches, threads);
          },
          WithoutGil())
      .def("best_and_centers",
           [](const Index& index, const Given<float>& query, int64_t depth) {
             std::optional<nb::gil_scoped_release> released(std::in_place);
             auto [best, centers] = index.best_and_centers(copy_of(query), depth);
             released.reset();
             return std::pair(to_array(std::move(best)), to_array(std::move(centers)));
           })
      .def("set_gaps",
           [](Index& index, const std::map<double, double>& by_depth) {
             index.partitions.reaches = convert_all(
                 by_depth, [](auto own) { return Partitions::Reach{own.first, own.second}; });
           })
      // Returns one bit for each item.
      .def("held", [](const Index& index) { return words_of(index.held()); })
      .def_prop_ro("partitions", [](const Index& index) { return index.partitions.count(); })
      .def_prop_ro("size", &Index::size)
      .def_prop_ro("strays", &Index::strays)
      .def_prop_ro("bytes", &Index::bytes);
}

}  // namespace

void bind_retrieval(nb::module_& module) {
  module.attr("LARGEST_ELEMENT") = kLargestElement;
  bind_vectors(module);
  bind_search(module);
}

}  // namespace embserve::bindings
