// Python bindings for a catalog and its changes. `app/embserve/catalog/columns.py` documents the
// arrays.
#include "bindings/bindings.h"
#include "wire/cells.h"
#include "wire/item_changes.h"

namespace embserve::bindings {
namespace {

constexpr std::string_view kKindNames[] = {"text",    "whole",   "float32",
                                           "float64", "boolean", "timestamp"};

std::shared_ptr<Catalog> make_catalog(const nb::sequence& columns, int key) {
  const auto form_of = [](nb::handle column) {
    return CatalogColumn::Form{field<Text>(column, "name"),
                               choice<ValueKind>(field<Text>(column, "kind"), kKindNames),
                               field<bool>(column, "is_list")};
  };
  return std::make_shared<Catalog>(convert_all(columns, form_of), key);
}

template <class Value>
void append_values(Catalog& catalog, int index, const Given<Value>& values) {
  CatalogColumn& column = catalog.columns.at(index);
  for (const Value value : span_of(values)) {
    if constexpr (std::is_integral_v<Value>) {
      column.append_code(value);
    } else {
      column.append_code(code_of_float(value));
    }
  }
}

void divide_values(Catalog& catalog, int index, const Given<bool>& present,
                   const Given<int32_t>& lengths, const Given<uint8_t>& texts,
                   const Given<int32_t>& text_lengths) {
  CatalogColumn& column = catalog.columns.at(index);
  std::string_view rest(reinterpret_cast<const char*>(texts.data()), texts.size());
  column.dictionary.reserve(text_lengths.size());
  for (int32_t code = 0; const size_t length : span_of(text_lengths)) {
    if (length > rest.size() || column.dictionary.add(rest.substr(0, length)) != code++) {
      throw std::invalid_argument("the texts of column '" + column.form.name +
                                  "' are not distinct");
    }
    rest.remove_prefix(length);
  }
  column.divide(span_of(present), span_of(lengths));
}

nb::tuple cells_of(const Catalog& catalog, int index) {
  const CatalogColumn& column = catalog.columns.at(index);
  std::vector<uint8_t> present, texts;
  std::vector<int32_t> lengths, text_lengths;
  const auto values_as = [&](auto decode) {
    std::vector<decltype(decode(0))> values;
    values.reserve(column.codes().size());
    for (int64_t item = 0; item < column.size(); ++item) {
      const auto [first, count] = column.cell(item);
      present.push_back(column.present()[item]);
      if (column.form.is_list) lengths.push_back(static_cast<int32_t>(count));
      for (int64_t at = first; at < first + (column.form.is_list ? count : 1); ++at) {
        values.push_back(decode(column.codes()[at]));
      }
    }
    return nb::cast(to_array(std::move(values)));
  };
  const ValueKind kind = column.form.kind;
  const nb::object values = kind == ValueKind::kFloat32   ? values_as(float_of_code<float>)
                            : kind == ValueKind::kFloat64 ? values_as(float_of_code<double>)
                                                          : values_as([](int64_t n) { return n; });
  for (int64_t code = 0; code < column.dictionary.size(); ++code) {
    const std::string_view own = column.dictionary[code];
    texts.insert(texts.end(), own.begin(), own.end());
    text_lengths.push_back(static_cast<int32_t>(own.size()));
  }
  return nb::make_tuple(to_array(std::move(present)), values, to_array(std::move(lengths)),
                        to_array(std::move(texts)), to_array(std::move(text_lengths)));
}

}  // namespace

void bind_catalog(nb::module_& module) {
  module.attr("MOST_KEYS") = kMostKeys;
  nb::class_<Catalog>(module, "Catalog")
      .def(nb::new_(&make_catalog))
      .def("append_values", append_values<int64_t>, WithoutGil())
      .def("append_values", append_values<float>, WithoutGil())
      .def("append_values", append_values<double>, WithoutGil())
      .def("divide_values", divide_values, WithoutGil())
      .def("index_keys", &Catalog::index_keys, WithoutGil())
      .def("cells", cells_of)
      .def("compacted", &Catalog::compacted, WithoutGil())
      .def_prop_ro("size", &Catalog::size)
      .def_prop_ro("count", [](const Catalog& catalog) { return catalog.count(); })
      .def_prop_ro("bytes", &Catalog::bytes)
      .def("live", [](const Catalog& catalog) { return to_array(catalog.live().items()); })
      .def("find", &Catalog::find)
      .def("lengths",
           [](const Catalog& catalog, int column) {
             return to_array(convert_all(catalog.live().items(), [&](int32_t item) {
               return catalog.columns.at(column).cell(item).count;
             }));
           })
      .def("json_of",
           [](const Catalog& catalog, int64_t item) {
             if (!catalog.live()[item]) throw std::out_of_range("there is no such item");
             std::string out;
             JsonWriter json(out);
             catalog.write(item, json);
             return nb::bytes(out.data(), out.size());
           })
      .def("read_changes", [](const Catalog& catalog, const nb::bytes& body) {
        const std::string_view text = view(body);
        const nb::gil_scoped_release released;
        return read_item_changes(text, catalog);
      });

  nb::class_<ItemChanges>(module, "ItemChanges")
      .def_prop_ro("items", [](const ItemChanges& changes) { return changes.items; })
      .def_ro("given", &ItemChanges::given)
      .def_ro("adds_items", &ItemChanges::adds_items)
      .def("apply_to", [](const ItemChanges& changes, Catalog& catalog) {
        std::optional<nb::gil_scoped_release> released(std::in_place);
        auto [changed, removed] = changes.apply_to(catalog);
        released.reset();
        return std::pair(to_array(std::move(changed)), to_array(std::move(removed)));
      });
}

}  // namespace embserve::bindings
