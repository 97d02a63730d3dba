#include "serving/version.h"

#include "wire/unit.h"

namespace embserve {
namespace {

// The timeout of a body that is larger than this starts to be watched only once a worker has parsed
// it.
constexpr size_t kLargestBodyReadAhead = 256 << 10;

// Tells a queue, however the block ends, that the work taken from it no longer reads the tables.
template <class AnyQueue>
struct Done {
  explicit Done(AnyQueue& queue) : queue(queue) {}
  ~Done() { queue.done(); }

  AnyQueue& queue;
};

// Starts the timeout of a request that has to wait before it is decoded.
void read_timeout_ahead(Exchange& exchange, const Version::Means& means) {
  const Nanos opened = exchange.guard.context()->opened;
  exchange.expire_at(deadline_in(exchange.whole_body(), *means.schema, opened));
}

bool bind_natively(const Version::Means& means, Call& call) {
  try {
    return means.ids_program && means.ids_program->bind(call);
  } catch (const ops::BadIndex&) {
    return false;  // The helper meets the same index, and words the refusal.
  }
}

std::shared_ptr<Exchange> waiter_of(const Piece& piece) {
  return std::static_pointer_cast<Exchange>(piece.request->waiter.lock());
}

}  // namespace

Version::Version(std::shared_ptr<Commons> commons, std::shared_ptr<ModelStats> stats,
                 std::shared_ptr<Queue> queue, const Settings& settings)
    : stats(std::move(stats)),
      commons_(std::move(commons)),
      settings_(settings),
      backlog_(settings.workers, settings.longest_wait),
      queue_(std::move(queue)),
      decoding_{[this](int) { return decode_next(); }, INT32_MAX},
      batching_{[this](int threads) { return run_batch(queue_->take(), threads), nullptr; },
                settings.workers},
      recommending_{[this](int) { return run_jobs(), nullptr; }, settings.workers} {}

void Version::use(std::shared_ptr<const Means> means) {
  means_.with([&](auto& own) { own.swap(means); });  // The old ones are freed outside the lock.
}

RequestError Version::too_much_work() const {
  return overloaded(text("model ", quote(stats->model), " has too much work waiting"));
}

bool Version::has_room() const {
  return open_ <= settings_.most_open && backlog_.has_room(monotonic_now());
}

std::optional<std::string> Version::read_unit(Exchange& exchange, std::string_view input) const {
  const auto schema = means_.with([](const auto& own) { return own->schema; });
  const Body body = exchange.whole_body();
  if (body.format == Body::kPredict) return unit_in(body.bytes, *schema, input);
  return unit_in(exchange.message.emplace(read_tensors(body, *schema)), *schema, input);
}

void Version::begin_log_entry(Exchange& exchange) const {
  constexpr std::string_view kRoutes[] = {"infer", "predict", "recommend", "grpc"};
  Context& context = *exchange.guard.context();
  const bool recommends = exchange.head.operation == Operation::kRecommend;
  context.log_entry = commons_->log->begin(
      recommends ? settings_.recommendation_form : settings_.inference_form, context,
      kRoutes[static_cast<int>(exchange.head.operation)], exchange.split.get(), exchange.unit);
}

void Version::submit(const std::shared_ptr<Exchange>& exchange, bool on_worker, Replies& replies) {
  const Nanos now = monotonic_now();
  Context& context = *exchange->guard.context();
  context.is_served = true;
  if (!context.arrived) context.arrived = now;
  if (commons_->log) begin_log_entry(*exchange);
  exchange->place = backlog_.enter(exchange, exchange->body.size(), now);
  const std::shared_ptr<const Means> means = means_.copy();
  const size_t size = exchange->body.size();
  if (exchange->head.operation != Operation::kRecommend &&
      (on_worker || size * means->growth <= kLargestBodyOnPort)) {
    return decode(exchange, on_worker, replies);
  }
  if (size <= kLargestBodyReadAhead) read_timeout_ahead(*exchange, *means);
  decode_later(exchange);
}

void Version::start_work() {
  if (undecoded_.size() > 0) offer(decoding_);
  if (settings_.runs_on_port) {
    const Work brief = means_.with([](const auto& own) {
      return own && own->pipeline ? own->pipeline->brief_work() : Work();
    });
    run_batch(queue_->take_if_within(brief), /*threads=*/1);
  }
  if (queue_->has_work()) offer(batching_);
}

void Version::release(const Exchange& exchange) {
  if (exchange.is_inside_gate) gate_.leave();
  if (exchange.place) backlog_.leave(*exchange.place, exchange.was_answered, monotonic_now());
  --open_;
}

size_t Version::depth() const { return undecoded_.size() + queue_->depth() + jobs_.depth(); }

void Version::pause(bool before_decoding) {
  if (before_decoding) gate_.shut();
  queue_->pause();
  jobs_.pause();
}

void Version::resume() {
  jobs_.resume();
  queue_->resume();
  for (const auto& exchange : gate_.open()) decode_later(exchange);
  if (undecoded_.size() > 0) offer(decoding_);
  if (queue_->has_work()) offer(batching_);
  if (jobs_.has_work()) offer(recommending_);
}

// If this returns false, the gate has the request, and another thread may be using it already.
bool Version::pass_gate(const std::shared_ptr<Exchange>& exchange) {
  if (!exchange->is_inside_gate && !gate_.enter()) {
    read_timeout_ahead(*exchange, *means_.copy());
    if (!gate_.enter(exchange)) return false;
  }
  return exchange->is_inside_gate = true;
}

void Version::decode(const std::shared_ptr<Exchange>& exchange, bool on_worker, Replies& replies) {
  if (!pass_gate(exchange)) return;
  const std::shared_ptr<const Means> means = means_.copy();
  const std::shared_ptr<Context>& context = exchange->guard.context();
  std::shared_ptr<Call>& call = exchange->call;
  if (!call) {
    const auto call_from = [&](auto&& request) {
      return std::make_shared<Call>(means->schema, context, std::move(request),
                                    means->catalog.get());
    };
    call = exchange->message ? call_from(*exchange->message) : call_from(exchange->whole_body());
    exchange->expire_at(call->deadline());
  }
  if (!means->has_ids_stage) {
    call->bind({});
  } else if (!bind_natively(*means, *call)) {
    // This may need torch, and with a shared row, a small body can ask for millions of ids.
    if (!on_worker) return decode_later(exchange);
    means->helper->bind(call);
  }
  exchange->body = std::vector<char>();
  // A tiny request can ask for a large reply, so the reply's bytes are reserved up front.
  exchange->reservation.grow(call->expected_bytes());
  if (call->rows() == 0) return answer(exchange, replies);
  call->request()->waiter = exchange;
  const auto ticket = reinterpret_cast<int64_t>(call->request().get());
  if (!queue_->push(call->request(), ticket)) throw too_much_work();
}

void Version::decode_question(const std::shared_ptr<Exchange>& exchange) {
  if (!pass_gate(exchange)) return;
  Helper::DecodedQuestion question = means_.copy()->helper->decode_question(
      exchange->guard.context(), exchange->whole_body().bytes);
  exchange->reservation.grow(question.expected_bytes);
  exchange->expire_at(question.deadline);
  jobs_.push({exchange, std::move(question.job)});
}

Version::LanePointer Version::decode_next() {
  auto [exchange, has_more] = undecoded_.take();
  if (has_more) offer(decoding_);
  if (!exchange) return nullptr;
  const bool is_question = exchange->head.operation == Operation::kRecommend;
  Replies replies;
  try {
    is_question ? decode_question(exchange) : decode(exchange, /*on_worker=*/true, replies);
  } catch (...) {
    replies.send_error(std::move(exchange));
    return nullptr;
  }
  return shared(is_question ? recommending_ : batching_);
}

void Version::run_batch(std::vector<Piece> pieces, int threads) {
  if (pieces.empty()) return;
  Replies replies;
  std::vector<int64_t> ended;
  try {
    const Done done{*queue_};
    if (queue_->has_work()) offer(batching_);
    const std::shared_ptr<const Means> means = means_.copy();
    std::optional<std::vector<int64_t>> natively;
    try {
      Batch batch(pieces);
      if (means->pipeline) natively = means->pipeline->run(batch, threads);
    } catch (...) {
      // The helper runs the batch again, and finds the request that is at fault.
    }
    ended = natively ? std::move(*natively) : means->helper->run(Batch(pieces));
  } catch (...) {
    for (const Piece& piece : pieces) {
      if (auto exchange = waiter_of(piece)) replies.send_error(std::move(exchange));
    }
  }
  // The tickets are in the order of their pieces.
  for (auto next = ended.begin(); const Piece& piece : pieces) {
    if (next == ended.end() || piece.ticket != *next) continue;
    ++next;
    if (auto exchange = waiter_of(piece)) answer(std::move(exchange), replies);
  }
  shed_overdue(replies);
}

void Version::answer(std::shared_ptr<Exchange> exchange, Replies& replies) {
  try {
    const std::shared_ptr<Call>& call = exchange->call;
    try {
      auto [body, json_bytes] = call->reply();
      if (!call->request()->labels.empty()) means_.copy()->helper->count_labels(call);
      replies.send(std::move(exchange), commons_->answer(std::move(body), json_bytes));
    } catch (const RequestError& error) {
      if (error.kind == ErrorKind::kNonFiniteOutput) means_.copy()->helper->suspect();
      throw;
    }
  } catch (...) {
    if (exchange) replies.send_error(std::move(exchange));
  }
}

void Version::run_jobs() {
  std::vector<QueuedJob> taken = jobs_.take(settings_.workers, settings_.most_jobs);
  if (taken.empty()) return;
  const Done done{jobs_};
  if (jobs_.has_work()) offer(recommending_);
  std::vector<std::weak_ptr<Exchange>> waiters;
  std::vector<std::shared_ptr<void>> jobs;
  for (auto& [waiter, job] : std::exchange(taken, {})) {
    const std::shared_ptr<Exchange> exchange = waiter.lock();
    if (!exchange) continue;
    exchange->guard.context()->has_begun = true;
    waiters.push_back(exchange);
    jobs.push_back(std::move(job));
  }
  Replies replies;
  try {
    std::vector<Outcome> outcomes;
    if (!jobs.empty()) outcomes = means_.copy()->helper->recommend(std::move(jobs));
    for (size_t i = 0; i < outcomes.size(); ++i) {
      if (auto own = waiters[i].lock()) replies.send(std::move(own), std::move(outcomes[i]));
    }
  } catch (...) {
    for (const auto& waiter : waiters) {
      if (auto exchange = waiter.lock()) replies.send_error(std::move(exchange));
    }
  }
  shed_overdue(replies);
}

void Version::shed_overdue(Replies& replies) {
  for (const auto& waiter : backlog_.take_overdue()) {
    std::shared_ptr<Exchange> exchange = waiter.lock();
    if (exchange && !exchange->guard.context()->has_begun) {
      replies.send(std::move(exchange), commons_->refusal(too_much_work()));
    }
  }
}

}  // namespace embserve
