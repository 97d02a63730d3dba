#pragma once

#include "recommend/corpus.h"
#include "recommend/selection.h"
#include "wire/call.h"

namespace embserve {

// Takes one `:recommend` request from its body to its reply. One thread uses it at a time, in this
// order, and the corpus must not change between `start` and `finish`:
//
//   query_call, to bind and run    unless it is null
//   start
//   repeat:
//     searches, to run
//     collect
//     rank_call, to bind and run, and take_ranks    for each range of the unranked items
//   until select
//   finish
//
// A second round is needed only if `limit_per` or the ranker has left too few items. Any step may
// throw a RequestError.
class Recommendation {
 public:
  Recommendation(std::shared_ptr<const Stages> stages, std::shared_ptr<const Corpus> corpus,
                 std::shared_ptr<Context> context, std::string_view body);
  Recommendation(const Recommendation&) = delete;

  Call* query_call() const { return query_call_.get(); }
  void start();

  std::span<Search> searches() { return searches_; }
  // Returns the number of items that wait for the ranker.
  int64_t collect();
  // Counts the time since the last step as waiting, since other requests have had their turn.
  void resume();
  std::unique_ptr<Call> rank_call(int64_t begin, int64_t end);
  // Returns how many of the call's items got a score. The others are left out.
  int64_t take_ranks(Call& call, int64_t begin);
  // These tell a bad context from bad candidates, by ranking items from all over the catalog.
  std::vector<int32_t> sample_items() const;
  std::unique_ptr<Call> call_for(std::span<const int32_t> items) const;
  bool has_score(Call& call, int32_t item) const;
  // Gives up on an unranked item that the ranker refuses.
  void leave_out() { ++left_out_; }
  // Returns whether the answer is complete. If it isn't, there are new searches.
  bool select();
  std::string finish();
  // For a caller in this process, which needs no JSON if it has asked only for keys and scores.
  // Returns each item with the score that its JSON would give, or else does nothing.
  std::optional<std::vector<std::pair<int32_t, double>>> finish_plainly();

  const Corpus& corpus() const { return *corpus_; }
  const std::shared_ptr<Context>& context() const { return context_; }
  // Estimates the memory that the candidates and the reply will take.
  int64_t expected_bytes() const;

  Nanos deadline = INT64_MAX;

 private:
  struct Ranked {
    int32_t first_place;
    std::vector<OwnedTensor> outputs;
  };

  bool needs_query() const;
  void make_query();
  void apply_filter();
  void plan_searches();
  void add_candidate(Found found);
  double finished(float product) const;
  double sum_of_terms(int32_t item, double searched, std::span<const std::vector<double>> outputs,
                      int64_t row) const;
  // Returns each item's score, or NaN if it has none, and frees the outputs that no one will read.
  std::vector<double> scores_of(std::span<const int32_t> items,
                                std::vector<OwnedTensor>& outputs) const;
  Selection select_retrieved() const;
  std::pair<const Ranked&, int64_t> outputs_of(const Candidate& candidate) const;
  void count_and_prefetch() const;
  bool scores_are_float32() const;
  void write_item(JsonWriter& json, const Candidate& candidate) const;
  std::vector<float> probabilities() const;
  void observe_inputs(Observer& observer) const;
  void observe_reply(Observer& observer) const;
  // Adds the time since the previous step ended to the trace.
  void end_step(const char* name, int64_t items_in, int64_t items_out);

  const std::shared_ptr<const Stages> stages_;
  const std::shared_ptr<const Corpus> corpus_;
  const Catalog& catalog_;
  const std::shared_ptr<Context> context_;
  Stopwatch stopwatch_;
  const Question asked_;
  std::unique_ptr<Call> query_call_;

  std::vector<float> query_;
  double log_total_ = 0;  // The logarithm of a softmax's denominator.
  Bitmap allowed_;        // The items that may be returned, and that aren't candidates yet.
  Bitmap only_included_;  // The candidates that `include` names, and that no search has found.
  int64_t to_retrieve_ = 0;
  std::vector<Search> searches_;
  std::vector<int32_t> unranked_;
  std::vector<Candidate> candidates_, chosen_;
  std::vector<Ranked> ranked_;  // Kept only if the reply, feedback or the log needs the outputs.
  int32_t places_ = 0;
  int64_t searched_ = 0, left_out_ = 0;
};

}  // namespace embserve
