// Turns a DenseGraph into the steps of a DenseProgram, and separates shared from per-row work.
#include <algorithm>
#include <stdexcept>

#include "dense/program.h"

namespace embserve {

class DenseProgram::Planner {
 public:
  Planner(DenseProgram& program, const std::vector<bool>& shared)
      : program_(program), shared_inputs_(shared) {}

  void plan() {
    for (const DenseGraph::Node& node : program_.graph_.nodes()) {
      std::vector<Spans> operands;
      for (const Spans& operand : node.operands) operands.push_back(find(operand));
      places_.push_back(
          std::visit([&](const auto& operation) { return lower(operation, operands, node.width); },
                     node.operation));
    }
    for (const Spans& output : program_.graph_.outputs()) program_.outputs_.push_back(find(output));
  }

 private:
  using Operands = std::vector<Spans>;

  static void append(Spans& spans, Columns next) {
    if (!spans.empty() && spans.back().value == next.value &&
        spans.back().first + spans.back().count == next.first) {
      spans.back().count += next.count;
    } else {
      spans.push_back(next);
    }
  }

  bool is_shared(Columns columns) const { return program_.values_[columns.value].shared; }

  // Translates columns of the graph's values into columns of the program's values.
  Spans find(const Spans& spans) const {
    Spans found;
    for (const auto [value, first, count] : spans) {
      for (Columns piece : cut_spans(places_[value], first, count)) append(found, piece);
    }
    return found;
  }

  Columns add_value(Value value, int64_t width) {
    program_.values_.push_back(value);
    return {static_cast<int>(program_.values_.size()) - 1, 0, width};
  }

  Columns add_step(Operation operation, Spans operands, int64_t width, int64_t multiplies) {
    Phase& phase = program_.all_shared(operands) ? program_.once_ : program_.per_row_;
    // An extra cache line absorbs what kernels write past a row's end, and keeps a tile's rows in
    // different cache sets.
    const int64_t panel = program_.graph_.kernels().panel_width;
    const int64_t stride = round_up(width, std::max<int64_t>(panel, 16)) + 16;
    const Columns result = add_value({phase.shared}, width);
    phase.steps.push_back({std::move(operation), std::move(operands), result.value, width, stride});
    phase.scratch_per_row += stride;
    phase.multiplies_per_row += multiplies;
    return result;
  }

  // Makes each operand contiguous, for steps that need that. Only these joins copy a shared row.
  Spans join_each(const Operands& operands) {
    Spans joined;
    for (const Spans& spans : operands)
      joined.push_back(spans.size() == 1 ? spans[0] : join(spans));
    return joined;
  }

  Columns join(const Spans& spans) {
    const auto known = std::ranges::find(joins_, spans, &std::pair<Spans, Columns>::first);
    if (known != joins_.end()) return known->second;
    return joins_.emplace_back(spans, add_step(Concat{}, spans, width_of(spans), 0)).second;
  }

  Spans lower(DenseGraph::Input, const Operands&, int64_t width) {
    const Columns input = add_value({shared_inputs_[program_.inputs_.size()]}, width);
    program_.inputs_.push_back(input.value);
    return {input};
  }

  Spans lower(const DenseGraph::Constant& constant, const Operands&, int64_t width) {
    return {add_value({.shared = true, .constant = {constant.row.data(), 0}}, width)};
  }

  Spans lower(DenseGraph::Sum sum, const Operands& operands, int64_t width) {
    return {add_step(sum, join_each(operands), width, width * sum.terms)};
  }

  Spans lower(Arithmetic arithmetic, const Operands& operands, int64_t width) {
    return {add_step(arithmetic, join_each(operands), width, width)};
  }

  // Sums the shared inputs once. Every row then starts from that sum instead of from the bias.
  Spans lower(DenseGraph::Linear linear, const Operands& operands, int64_t width) {
    Columns result{-1, 0, 0};
    for (const bool shared : {true, false}) {
      Spans taken;
      std::vector<int64_t> firsts;
      int64_t first = 0;
      for (Columns span : operands[0]) {
        if (is_shared(span) == shared) {
          taken.push_back(span);
          firsts.push_back(first);
        }
        first += span.count;
      }
      if (taken.empty()) continue;
      const bool last = !shared || taken.size() == operands[0].size();
      const Layer* layer = &program_.graph_.layer(linear.layer);
      result = add_step(Linear{layer, std::move(firsts), result.value, linear.relu && last}, taken,
                        width, width_of(taken) * width);
    }
    return {result};
  }

  // Puts the shared vectors first, so the top rows of the Gram matrix can be computed only once.
  Spans lower(const DenseGraph::Interaction& interaction, const Operands& operands, int64_t) {
    const Spans given = join_each(operands);
    const int shared_count = static_cast<int>(
        std::ranges::count_if(given, [&](Columns vector) { return is_shared(vector); }));
    Spans vectors(given.size());
    std::vector<int> position;
    for (int next_shared = 0, next_other = shared_count; Columns vector : given) {
      position.push_back(is_shared(vector) ? next_shared++ : next_other++);
      vectors[position.back()] = vector;
    }

    Spans products(interaction.pairs.size());
    const auto add_gram_rows = [&](int first, int end) {
      const int side = end + kGramColumns, result = static_cast<int>(program_.values_.size());
      std::vector<int> picks;
      for (size_t i = 0; i < products.size(); ++i) {
        const auto [a, b] = interaction.pairs[i];
        const auto [low, high] = std::minmax(position[a], position[b]);
        if (high < first || high >= end) continue;
        products[i] = {result, std::ssize(picks), 1};
        picks.push_back(high * side + low);
      }
      if (const int64_t width = std::ssize(picks)) {
        add_step(Interaction{first, side, std::move(picks)},
                 Spans(vectors.begin(), vectors.begin() + end), width, width * vectors[0].count);
      }
    };
    add_gram_rows(0, shared_count);
    add_gram_rows(shared_count, static_cast<int>(vectors.size()));
    Spans runs;
    for (Columns product : products) append(runs, product);
    return runs;
  }

  DenseProgram& program_;
  const std::vector<bool>& shared_inputs_;
  std::vector<Spans> places_;  // For each graph value, the program's columns that hold it.
  std::vector<std::pair<Spans, Columns>> joins_;
};

DenseProgram::DenseProgram(const DenseGraph& graph, const std::vector<bool>& shared)
    : graph_(graph) {
  if (shared.size() != graph.input_widths().size()) {
    throw std::invalid_argument("the graph has another number of inputs");
  }
  Planner(*this, shared).plan();
}

bool DenseProgram::all_shared(const Spans& spans) const {
  return std::ranges::all_of(spans, [&](Columns span) { return values_[span.value].shared; });
}

}  // namespace embserve
