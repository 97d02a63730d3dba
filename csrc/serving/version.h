// Takes one loaded version's requests from their bodies to their replies.
//
//   admit ─► backlog ─► gate ─► decode ─► queue of batches, or of jobs ─► run ─► encode ─► reply
//
// A port's thread decodes a small inference itself, and on one CPU it runs brief batches too.
// Workers do the rest.
#pragma once

#include "batch/queue.h"
#include "runtime/ids_program.h"
#include "runtime/pipeline.h"
#include "serving/exchange.h"
#include "serving/gate.h"
#include "serving/helper.h"
#include "serving/job_queue.h"
#include "serving/waiting_line.h"

namespace embserve {

// Any thread may call any method. A version must be made by `make_shared`.
class Version : public std::enable_shared_from_this<Version> {
 public:
  // A larger body goes to a worker, so that a port is always quick to refuse or to pass on the
  // next.
  static constexpr size_t kLargestBodyOnPort = 16 << 10;

  struct Settings {
    int workers;  // How many of its batches may run at once.
    int most_open;
    Nanos longest_wait;
    size_t most_jobs;   // How many recommendations may run together.
    bool runs_on_port;  // Whether a port's thread runs brief batches itself.
    // If the server logs predictions, the forms of the version's inferences and recommendations.
    std::shared_ptr<const LogForm> inference_form = {}, recommendation_form = {};
  };

  // What an update may replace.
  struct Means {
    std::shared_ptr<const Schema> schema;
    std::shared_ptr<const Catalog> catalog;
    double growth = 1;  // About how many times larger the catalog's cells can make a body.
    bool has_ids_stage = false;
    std::optional<IdsProgram> ids_program = {};
    std::shared_ptr<const Pipeline> pipeline;  // If it is null, the helper runs every batch.
    std::shared_ptr<Helper> helper;
  };

  Version(std::shared_ptr<Commons> commons, std::shared_ptr<ModelStats> stats,
          std::shared_ptr<Queue> queue, const Settings& settings);

  // Call it before the first request, and later only during a pause. Null frees the means.
  void use(std::shared_ptr<const Means> means);

  // Returns whether the version can take a request that it has counted as open.
  bool has_room() const;
  RequestError too_much_work() const;
  // Returns the request's value of an input. It may leave the parsed body in the exchange.
  std::optional<std::string> read_unit(Exchange& exchange, std::string_view input) const;
  // Takes a request whose body is whole, or throws. Call `start_work` after the last of those that
  // have arrived together, so that they can share a batch.
  void submit(const std::shared_ptr<Exchange>& exchange, bool on_worker, Replies& replies);
  void start_work();

  // Waits for the requests that are running, and holds back the rest. With `before_decoding`, it
  // first lets every decoded request end. One thread may pause at a time, and must then `resume`.
  void pause(bool before_decoding);
  void resume();

  // A request counts as open from when it is routed here until its exchange is destroyed.
  void count_open(int change = 1) { open_ += change; }
  void release(const Exchange& exchange);
  int open() const { return open_; }
  size_t depth() const;

  const std::shared_ptr<ModelStats> stats;

 private:
  using LanePointer = std::shared_ptr<Lane>;

  LanePointer shared(Lane& lane) { return {shared_from_this(), &lane}; }
  void offer(Lane& lane) { commons_->workers.offer(shared(lane)); }

  void begin_log_entry(Exchange& exchange) const;
  bool pass_gate(const std::shared_ptr<Exchange>& exchange);
  void decode_later(const std::weak_ptr<Exchange>& exchange) { undecoded_.push(exchange); }
  void decode(const std::shared_ptr<Exchange>& exchange, bool on_worker, Replies& replies);
  void decode_question(const std::shared_ptr<Exchange>& exchange);
  LanePointer decode_next();

  void run_batch(std::vector<Piece> pieces, int threads);
  void run_jobs();
  void answer(std::shared_ptr<Exchange> exchange, Replies& replies);
  void shed_overdue(Replies& replies);

  const std::shared_ptr<Commons> commons_;
  const Settings settings_;
  Synchronized<std::shared_ptr<const Means>> means_;
  std::atomic<int> open_ = 0;
  Backlog backlog_;
  Gate gate_;
  WaitingLine undecoded_;
  const std::shared_ptr<Queue> queue_;
  JobQueue jobs_;
  Lane decoding_, batching_, recommending_;
};

}  // namespace embserve
