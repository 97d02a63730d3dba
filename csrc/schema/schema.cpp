#include "schema/schema.h"

#include <stdexcept>

namespace embserve {

Schema::Schema(std::vector<InputSpec> all_inputs, std::vector<FeatureSpec> all_features,
               std::vector<OutputSpec> all_outputs, int score_output, bool score_is_logit,
               Limits limits, std::shared_ptr<ModelStats> stats)
    : inputs(std::move(all_inputs)),
      features(std::move(all_features)),
      outputs(std::move(all_outputs)),
      score_output(score_output),
      score_is_logit(score_is_logit),
      limits(limits),
      stats(std::move(stats)) {
  // The model's own input names are inserted first, so they win over names such as `label`.
  for (; sent_inputs < std::ssize(inputs) && !inputs[sent_inputs].view; ++sent_inputs) {
    tensor_names.insert({inputs[sent_inputs].name, {sent_inputs, kValues}});
  }
  for (int i = 0; i < sent_inputs; ++i) {
    if (!inputs[i].holds_ids) continue;
    tensor_names.insert({inputs[i].name + ".lengths", {i, kLengths}});
    tensor_names.insert({inputs[i].name + ".offsets", {i, kOffsets}});
    tensor_names.insert({inputs[i].name + ".weights", {i, kWeights}});
  }
  tensor_names.insert({{"sparse.values", {keyed_group(), kValues}},
                       {"sparse.lengths", {keyed_group(), kLengths}},
                       {"sparse.offsets", {keyed_group(), kOffsets}},
                       {"sparse.weights", {keyed_group(), kWeights}},
                       {"label", {label_group(), kValues}},
                       {"label.weights", {label_group(), kWeights}}});

  const auto exists = [&](Source source) {
    return source.kind == Source::kNothing ||
           (source.index >= 0 &&
            (source.kind == Source::kComputed ||
             (source.index < std::ssize(inputs) && !inputs[source.index].optional)));
  };
  for (const FeatureSpec& feature : features) {
    const bool pooled = feature.pooling != Pooling::kNone;
    const bool in_bags = feature.bag_input >= 0;
    if (feature.ids.kind == Source::kNothing || !exists(feature.ids) || !exists(feature.weights) ||
        feature.table < 0 || feature.table >= std::ssize(this->stats->tables) ||
        (in_bags &&
         (!exists({Source::kInput, feature.bag_input}) || !inputs[feature.bag_input].bag)) ||
        (!pooled && (in_bags || feature.unknown == UnknownIds::kSkip || feature.padding_id >= 0)) ||
        (feature.unknown == UnknownIds::kDefault &&
         (feature.default_id < 0 || feature.default_id >= feature.table_rows))) {
      throw std::invalid_argument("feature '" + feature.name + "' doesn't fit the model's inputs");
    }
    has_weights |= feature.weights.kind != Source::kNothing;
    if (feature.recipe) feature.recipe->check();
    folded_features += feature.recipe.has_value();
  }
  for (const InputSpec& input : inputs) {
    const auto& mapping = input.mapping;
    if (input.table >= std::ssize(this->stats->tables) || input.length.most < input.length.padded ||
        (input.length.padded && input.weighted) || (input.length.most && !input.holds_ids) ||
        (mapping && (mapping->size < 1 ||
                     (mapping->kind == IdMapping::kVocabulary && !mapping->vocabulary)))) {
      throw std::invalid_argument("input '" + input.name + "' can't be prepared as it asks");
    }
    has_defaults |= !input.default_json.empty();
  }
  for (const InputSpec& input : std::span(inputs).subspan(sent_inputs)) {
    const int bag = input.view ? input.view->bag : -1;
    if (bag < 0 || bag >= sent_inputs || !inputs[bag].bag || inputs[bag].optional ||
        input.holds_ids || !input.row_shape ||
        input.row_shape->rank() != (input.view->of != BagView::kLengths)) {
      throw std::invalid_argument("'" + input.name + "' is no view of a required bag");
    }
  }
  if (score_output >= std::ssize(outputs) ||
      (score_output >= 0 && (outputs[score_output].dtype != DType::kFp32 ||
                             outputs[score_output].row_shape.value_or(Shape{0}).count() != 1))) {
    throw std::invalid_argument("the score must be an output with one FP32 value in each row");
  }
}

}  // namespace embserve
