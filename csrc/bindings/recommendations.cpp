// Python bindings for `:recommend`, whose steps `runtime/recommend/pipeline.py` calls in turn.
#include "bindings/bindings.h"
#include "recommend/recommendation.h"
#include "wire/instances.h"
#include "wire/join.h"

namespace embserve::bindings {
namespace {

std::shared_ptr<Stages> make_stages(const Schema* query, const Schema* ranker, nb::handle spec) {
  if (!query && !ranker) throw std::invalid_argument("a version needs a query model or a ranker");
  auto stages = std::make_shared<Stages>();
  stages->query = shared_or_null(query);
  stages->ranker = shared_or_null(ranker);
  stages->query_output = field<int>(spec, "query_output");
  stages->retrieve = field<int64_t>(spec, "retrieve");
  stages->rank_by = field<Text>(spec, "rank_by");
  stages->factor = field<float>(spec, "factor");
  stages->finish = choice<Stages::Finish>(field<Text>(spec, "finish"),
                                          {"", "sigmoid", "softmax", "log_softmax"});
  return stages;
}

void decode_question(Recommendation* self, const Stages& stages, const Corpus& corpus,
                     const ContextHandle* handle, const nb::bytes& body) {
  const std::string_view bytes = view(body);
  std::optional<nb::gil_scoped_release> released;
  if (bytes.size() >= kLeastBytesWithoutGil) released.emplace();
  new (self) Recommendation(stages.shared_from_this(), corpus.shared_from_this(),
                            handle ? handle->context : std::make_shared<Context>(), bytes);
}

nb::object plain_items(Recommendation& recommendation) {
  const auto chosen = recommendation.finish_plainly();
  if (!chosen) return nb::none();
  const CatalogColumn& keys = recommendation.corpus().catalog->keys();
  // The caller's own literals are interned too, so its lookups compare no text.
  const nb::object item_name = nb::steal(PyUnicode_InternFromString("item"));
  const nb::object score_name = nb::steal(PyUnicode_InternFromString("score"));
  nb::list items;
  for (const auto& [item, score] : *chosen) {
    const int64_t code = keys.codes()[item];
    nb::dict own;
    own[item_name] = keys.is_number() ? nb::cast(code) : nb::cast(keys.dictionary[code]);
    own[score_name] = score;
    items.append(own);
  }
  return items;
}

}  // namespace

void bind_recommendations(nb::module_& module) {
  nb::class_<Stages>(module, "Stages")
      .def(nb::new_(&make_stages), nb::arg().none(), nb::arg().none(), nb::arg());

  nb::class_<Corpus>(module, "Corpus")
      .def(nb::new_([](const Catalog& catalog, const ItemVectors* vectors, const Index* index) {
             auto corpus = std::make_shared<Corpus>();
             corpus->catalog = catalog.shared_from_this();
             corpus->vectors = shared_or_null(vectors);
             corpus->index = shared_or_null(index);
             return corpus;
           }),
           nb::arg(), nb::arg().none(), nb::arg().none())
      .def(
          "note_vectors",
          [](Corpus& corpus, const Given<int32_t>& items) { corpus.note_vectors(span_of(items)); },
          WithoutGil())
      .def(
          "check_inputs",
          [](Corpus& corpus, const Schema& ranker, const Given<int32_t>& items) {
            corpus.check_inputs(ranker, span_of(items));
          },
          WithoutGil())
      .def("without_vector",
           [](const Corpus& corpus) {
             Bitmap items = corpus.catalog->live();
             items.remove(corpus.searchable);
             return to_array(items.items());
           })
      .def("unfit", [](const Corpus& corpus) {
        Bitmap items;
        for (const Bitmap& own : corpus.unfit) items.add(own);
        items.keep(corpus.catalog->live());
        return to_array(items.items());
      });

  module.def("why_unfit", why_unfit);
  module.def("items_tolerated", items_tolerated);
  module.def("values_joined", values_joined);
  // Makes a call that runs a model on the items' columns alone, as an item tower is run.
  module.def(
      "call_for_items",
      [](const Schema& schema, const Catalog& catalog, const Given<int32_t>& items) {
        return std::make_unique<Call>(schema.shared_from_this(), std::make_shared<Context>(),
                                      read_context("{}", schema, catalog, span_of(items)));
      },
      WithoutGil());

  nb::class_<Recommendation>(module, "Recommendation")
      .def("__init__", decode_question, nb::arg(), nb::arg(), nb::arg().none(), nb::arg())
      .def_prop_ro("query_call", &Recommendation::query_call,
                   nb::for_getter(nb::sig("def query_call(self) -> Call | None")))
      .def("start", &Recommendation::start, WithoutGil())
      .def(
          "searches",
          [](Recommendation& own) {
            return convert_all(own.searches(), [](Search& search) { return &search; });
          },
          nb::rv_policy::reference)
      .def("collect", &Recommendation::collect)
      .def("resume", &Recommendation::resume)
      .def("rank_call", &Recommendation::rank_call, WithoutGil())
      .def("take_ranks", &Recommendation::take_ranks, WithoutGil())
      .def("sample_items", &Recommendation::sample_items, WithoutGil())
      .def("call_for", [](const Recommendation& own,
                          const std::vector<int32_t>& items) { return own.call_for(items); })
      .def("has_score", &Recommendation::has_score)
      .def("leave_out", &Recommendation::leave_out)
      .def("select", &Recommendation::select, WithoutGil())
      .def("finish",
           [](Recommendation& own) {
             std::optional<nb::gil_scoped_release> released(std::in_place);
             const std::string reply = own.finish();
             released.reset();
             return nb::bytes(reply.data(), reply.size());
           })
      .def("finish_plainly", plain_items,
           nb::sig("def finish_plainly(self) -> list[dict[str, object]] | None"))
      .def_prop_ro("expected_bytes", &Recommendation::expected_bytes)
      .def_ro("deadline_ns", &Recommendation::deadline);
}

}  // namespace embserve::bindings
