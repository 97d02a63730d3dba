// Builds a Schema from the specs of `runtime/decode/native_schema.py`, and binds IdMapping.
#include "schema/schema.h"

#include "bindings/bindings.h"

namespace embserve::bindings {
namespace {

using Integers = std::vector<int64_t>;

std::optional<Shape> row_shape_of(nb::handle spec) {
  const auto sizes = field<std::optional<Integers>>(spec, "row_shape");
  return sizes ? std::optional(shape_from(*sizes)) : std::nullopt;
}

Source source_of(nb::handle feature, const char* name) {
  const auto [kind, index] = field<std::pair<Text, int>>(feature, name);
  return {choice<Source::Kind>(kind, {"nothing", "input", "input_weights", "computed"}), index};
}

UnknownIds policy_of(nb::handle spec) {
  return choice<UnknownIds>(field<Text>(spec, "unknown"), {"error", "skip", "default"});
}

InputSpec input_of(nb::handle in) {
  InputSpec spec{.name = field<Text>(in, "name"),
                 .bag = field<bool>(in, "bag"),
                 .dtype = dtype_from(field<Text>(in, "datatype")),
                 .row_shape = row_shape_of(in),
                 .weighted = field<bool>(in, "weighted"),
                 .optional = field<bool>(in, "optional"),
                 .holds_ids = field<bool>(in, "holds_ids"),
                 .feeds_dense = field<bool>(in, "feeds_dense"),
                 .mapping = field<std::optional<IdMapping>>(in, "mapping"),
                 .unknown = policy_of(in),
                 .default_id = field<int64_t>(in, "default_id"),
                 .table = field<int>(in, "table"),
                 .default_json = field<Text>(in, "default_json"),
                 .longer_by = field<int64_t>(in, "longer_by")};
  if (const nb::object length = in.attr("length"); !length.is_none()) {
    const auto padding_id = field<std::optional<int64_t>>(length, "padding_id");
    spec.length = {field<int64_t>(length, "most"), field<Text>(length, "keep") == "last",
                   padding_id.has_value(), field<Text>(length, "padding_side") == "left",
                   padding_id.value_or(0)};
  }
  using Bounds = std::pair<int64_t, int64_t>;
  spec.ids_per_row = field<std::optional<Bounds>>(in, "ids_per_row");
  spec.as_long_as = field<int>(in, "as_long_as");
  if (const auto view = field<std::optional<std::pair<int, Text>>>(in, "view")) {
    spec.view = {view->first, choice<BagView::Of>(view->second, {"ids", "weights", "lengths"})};
  }
  for (nb::handle column : in.attr("scaling")) {
    using Bound = std::optional<double>;
    spec.scaling.push_back(
        {field<Bound>(column, "fill"), field<Bound>(column, "min").value_or(-INFINITY),
         field<Bound>(column, "max").value_or(INFINITY), field<bool>(column, "log1p"),
         field<double>(column, "mean"), field<double>(column, "std")});
  }
  return spec;
}

std::optional<IdRecipe> recipe_of(nb::handle given) {
  if (given.is_none()) return std::nullopt;
  IdRecipe recipe{.columns = field<Integers>(given, "columns"),
                  .row_shape = shape_from(field<Integers>(given, "row_shape")),
                  .steps = {},
                  .field_starts = field<Integers>(given, "field_starts"),
                  .field_sizes = field<Integers>(given, "field_sizes")};
  for (auto& [name, constants] : field<std::vector<std::pair<Text, Integers>>>(given, "steps")) {
    recipe.steps.push_back({choice<IdRecipe::Step::Operation>(name, {"add", "mul", "remainder"}),
                            std::move(constants)});
  }
  return recipe;
}

FeatureSpec feature_of(nb::handle f) {
  return {.name = field<Text>(f, "name"),
          .table = field<int>(f, "table"),
          .table_rows = field<int64_t>(f, "table_rows"),
          .dim = field<int64_t>(f, "dim"),
          .pooling = pooling_named(field<Text>(f, "pooling")),
          .ids = source_of(f, "ids"),
          .weights = source_of(f, "weights"),
          .bag_input = field<int>(f, "bag_input"),
          .unknown = policy_of(f),
          .default_id = field<int64_t>(f, "default_id"),
          .padding_id = field<int64_t>(f, "padding_id"),
          .recipe = recipe_of(f.attr("recipe"))};
}

OutputSpec output_of(nb::handle out) {
  return {field<Text>(out, "name"), dtype_from(field<Text>(out, "datatype")), row_shape_of(out),
          field<bool>(out, "masked")};
}

std::shared_ptr<Schema> make_schema(const nb::sequence& inputs, const nb::sequence& features,
                                    const nb::sequence& outputs, int score, bool score_is_logit,
                                    nb::handle limits, ModelStats& stats) {
  return std::make_shared<Schema>(
      convert_all(inputs, input_of), convert_all(features, feature_of),
      convert_all(outputs, output_of), score, score_is_logit,
      Limits{field<int64_t>(limits, "max_rows"), field<int64_t>(limits, "max_ids"),
             field<int64_t>(limits, "max_lookup_bytes"), field<int>(limits, "max_json_depth")},
      stats.shared_from_this());
}

Vocabulary& vocabulary_of(const IdMapping& mapping) {
  if (!mapping.vocabulary) throw std::invalid_argument("the mapping is no vocabulary");
  return *mapping.vocabulary;
}

// Returns the arrays of a vocabulary's file: the text, the lengths and the ids.
auto entries_of(const IdMapping& mapping) {
  std::vector<uint8_t> all;
  std::vector<int32_t> lengths;
  Integers ids;
  vocabulary_of(mapping).for_each([&](std::string_view value, int64_t id) {
    all.insert(all.end(), value.begin(), value.end());
    lengths.push_back(static_cast<int32_t>(value.size()));
    ids.push_back(id);
  });
  return std::tuple(to_array(std::move(all)), to_array(std::move(lengths)),
                    to_array(std::move(ids)));
}

}  // namespace

void bind_schema(nb::module_& module) {
  nb::class_<Schema>(module, "Schema").def(nb::new_(&make_schema));

  nb::class_<IdMapping>(module, "IdMapping")
      .def("add",
           [](const IdMapping& mapping, const std::map<Text, int64_t>& entries) {
             for (const auto& [value, id] : entries) vocabulary_of(mapping).add(value, id);
           })
      .def("entries", entries_of)
      .def_static("range", [](int64_t size) { return IdMapping{.size = size}; })
      .def_static("modulus",
                  [](int64_t first_id, int64_t size, bool hex) {
                    return IdMapping{hex ? IdMapping::kHexModulus : IdMapping::kModulus, first_id,
                                     size};
                  })
      .def_static("hash",
                  [](int64_t first_id, int64_t size, std::string_view function, uint32_t seed) {
                    const auto hash = choice<IdMapping::Hash>(
                        function, {"xxh64", "murmur3_32", "sklearn", "spark", "farmhash64"});
                    return IdMapping{IdMapping::kHash, first_id, size, hash, seed};
                  })
      .def_static("buckets",
                  [](int64_t first_id, std::vector<double> boundaries, bool right) {
                    return IdMapping{.kind = IdMapping::kBuckets,
                                     .first_id = first_id,
                                     .boundaries = std::move(boundaries),
                                     .right = right};
                  })
      .def_static(
          "vocabulary",
          [](Address text, size_t bytes, Address lengths, Address ids, size_t count, bool whole) {
            auto entries = std::make_shared<Vocabulary>(std::string_view(at<char>(text), bytes),
                                                        std::span(at<int32_t>(lengths), count),
                                                        std::span(at<int64_t>(ids), count));
            return IdMapping{.kind = IdMapping::kVocabulary,
                             .vocabulary = std::move(entries),
                             .whole_entries = whole};
          },
          WithoutGil())
      .def_static(
          "of_keys",
          [](Address keys, size_t count, Integers defaults, uint64_t default_span) {
            return IdMapping{.kind = IdMapping::kVocabulary,
                             .vocabulary = Vocabulary::of_keys({at<int64_t>(keys), count}),
                             .whole_entries = true,
                             .defaults = std::move(defaults),
                             .default_span = default_span};
          },
          WithoutGil());
}

}  // namespace embserve::bindings
