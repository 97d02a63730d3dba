// Requests from their bodies to their replies, through the queue and the stores.
#include <atomic>
#include <random>

#include "base/thread_pool.h"
#include "serving_fixture.h"

namespace embserve::testing {

TEST(threads_serve_and_abandon_requests_and_leave_no_context) {
  constexpr int kCallers = 8, kEach = 150;
  Fixture fixture;
  Queue queue({2, 100}, {1000, 1000});  // Each request runs in two pieces.
  std::vector<std::atomic<bool>> ended(kCallers * kEach);
  std::atomic<int> wrong = 0;
  std::jthread workers([&](std::stop_token stop) {
    on_threads(3, [&](int) {
      for (; !stop.stop_requested() || queue.depth(); std::this_thread::yield()) {
        std::vector<Piece> pieces = queue.take();
        if (pieces.empty()) continue;
        for (int64_t ticket : fixture.run(std::move(pieces))) ended[ticket] = true;
      }
    });
  });
  on_threads(kCallers, [&](int caller) {
    for (int i = 0; i < kEach; ++i) {
      ContextGuard guard(fixture.stores, fixture.stats, "");
      const std::unique_ptr<Call> call = fixture.ask(guard, i % 4);
      wrong += !queue.push(call->request(), caller * kEach + i);
      wrong += !fixture.stores->trace(guard.context()->id);
      if (i % 3 == 0) continue;
      while (!ended[caller * kEach + i]) std::this_thread::yield();
      wrong += call->reply().body.find(text("[0.", i % 4 + 1, ",0.1,0.1]")) == std::string::npos;
      guard.close(200, "");
      if (i % 25 == 1) fixture.stores->recent_slow_and_failed_traces(2);
    }
  });
  workers = {};
  CHECK(wrong == 0 && fixture.stores->open_contexts() == 0 && queue.depth() == 0);
  CHECK(fixture.stats->totals().requests_by_status ==
        std::map<int, uint64_t>{{200, 800}, {500, 400}});
  CHECK(fixture.stores->prediction_bytes() <= 1 << 14);
}

TEST(a_late_worker_brings_no_entry_back) {
  Fixture fixture;
  Queue queue({10, 100}, {10, 100});
  ContextGuard guard(fixture.stores, fixture.stats, "");
  queue.push(fixture.ask(guard, 1)->request(), 0);
  std::vector<Piece> running = queue.take();
  CHECK(fixture.stores->open_contexts() == 1);
  guard.close(499, "disconnected");
  const std::optional<std::string> trace = fixture.stores->trace(guard.context()->id);
  fixture.run(std::move(running));
  CHECK(fixture.stores->open_contexts() == 0 && fixture.stores->prediction_bytes() == 0);
  CHECK(trace && fixture.stores->trace(guard.context()->id) == trace);
}

TEST(expired_and_abandoned_requests_never_run_and_free_their_room) {
  Fixture fixture;
  Queue queue({10, 100}, {6, 100});
  ContextGuard left(fixture.stores, fixture.stats, ""), late(fixture.stores, fixture.stats, "");
  ContextGuard wanted(fixture.stores, fixture.stats, "");
  CHECK(queue.push(fixture.ask(left, 1)->request(), 1));
  CHECK(queue.push(fixture.ask(late, 1, R"({"timeout":1})")->request(), 2));
  CHECK(!queue.push(fixture.ask(wanted, 1)->request(), 3));
  left.close(499, "disconnected");
  CHECK(queue.push(fixture.ask(wanted, 1)->request(), 3));
  CHECK(fixture.run(queue.take()) == std::vector<int64_t>{3});
}

TEST(a_request_in_pieces_sees_all_of_an_update_or_none) {
  Fixture fixture;
  Queue queue({1, 100}, {1000, 1000});  // Each request runs in three pieces, all on row 0.
  std::vector<std::unique_ptr<ContextGuard>> guards;
  std::vector<std::unique_ptr<Call>> calls;
  for (int i = 0; i < 200; ++i) {
    guards.push_back(std::make_unique<ContextGuard>(fixture.stores, fixture.stats, ""));
    calls.push_back(fixture.ask(*guards.back(), 0));
    CHECK(queue.push(calls.back()->request(), i));
  }
  on_threads(4, [&](int thread) {
    for (; thread && queue.depth() > 0; std::this_thread::yield()) {
      std::vector<Piece> pieces = queue.take();
      if (pieces.empty()) continue;
      fixture.run(std::move(pieces));
      queue.done();
    }
    for (; !thread && queue.depth() > 0;
         std::this_thread::sleep_for(std::chrono::microseconds(50))) {
      queue.pause();
      fixture.rows[0] += 1;
      queue.resume();
    }
  });
  for (const auto& call : calls) {
    const std::vector<OwnedTensor> outputs = call->take_outputs();
    const auto* seen = reinterpret_cast<const float*>(outputs[0].data.data());
    CHECK(seen[0] == seen[1] && seen[1] == seen[2]);
  }
}

TEST(threads_let_a_writer_in_after_a_begun_request_and_before_the_next) {
  Fixture fixture;
  Queue queue({1, 100}, {1000, 1000});
  const ContextGuard guard(fixture.stores, fixture.stats, "");
  const auto run = [&](std::vector<Piece> pieces) {
    const std::vector<int64_t> ended = fixture.run(std::move(pieces));
    queue.done();
    return ended;
  };
  queue.push(fixture.ask(guard, 1)->request(), 1);
  queue.push(fixture.ask(guard, 1)->request(), 2);
  run(queue.take());
  run(queue.take());
  std::vector<Piece> last_of_first = queue.take();
  std::atomic<bool> is_writing = false;
  std::jthread writer([&] { queue.pause(), is_writing = true; });
  while (queue.has_work()) std::this_thread::yield();
  CHECK(queue.take().empty() && !is_writing);
  CHECK(run(std::move(last_of_first)) == std::vector<int64_t>{1});
  writer.join();
  CHECK(queue.take().empty());
  queue.resume();
  CHECK(queue.take().at(0).ticket == 2);
}

TEST(a_ring_is_bounded_in_cost_and_age) {
  ExpiringRing<int> ring(/*budget=*/10, /*max_age=*/100);
  for (int i = 0; i < 5; ++i)
    ring.add({0, static_cast<uint64_t>(i)}, i, /*cost=*/3, /*now=*/i * 10);
  ring.add({0, 9}, 9, /*cost=*/11, /*now=*/40);
  CHECK(!ring.find({0, 1}, 40) && *ring.find({0, 2}, 40) == 2 && !ring.find({0, 9}, 40));
  CHECK(!ring.find({0, 2}, 121) && ring.spent(121) == 6 && ring.spent(141) == 0);
}

TEST(threads_see_a_synchronized_value_one_at_a_time) {
  Synchronized<std::vector<int>> values;
  on_threads(8, [&](int) {
    parallel_for(1000, 3, [&](int i) { values.with([&](auto& held) { held.push_back(i); }); });
  });
  CHECK(values.copy().size() == 8000);
  CHECK(throws<int>([] { parallel_for(9, 3, [](int i) { i == 5 ? throw i : void(); }); }));
}

TEST(fuzzed_bodies_are_answered_or_refused) {
  using namespace std::string_literals;
  const std::string seeds[] = {
      R"({"id":"é\ud83d\ude00","inputs":[{"data":[[1,2.0],[3e0,0]],"name":"f","datatype":"INT64","shape":[2,2]}],"outputs":[{"name":"f","parameters":{"binary_data":true}}],"parameters":{"top_k":1,"trace":true}})",
      R"({"inputs":[{"name":"sparse.values","datatype":"UINT8","shape":[3],"data":[1,2,3]},{"name":"sparse.offsets","datatype":"INT32","shape":[3],"data":[0,1,3]},{"name":"sparse.weights","datatype":"FP64","shape":[3],"data":[1e-400,-0.5,2]},{"name":"label","datatype":"BOOL","shape":[2],"data":[true,false]}]})",
      R"({"inputs":[{"name":"f","datatype":"INT16","shape":[2],"parameters":{"binary_data_size":4}},{"name":"f.lengths","datatype":"INT64","shape":[3],"data":[0,2,0]}]}|)"
      "\1\0\2\0"s};
  const std::string_view tokens[] = {
      "0",    "1",   "-1", "[",    "]",    "{",     "}",          "\"",
      "\\",   ",",   ":",  "null", "NaN",  "1e999", "4294967296", "9223372036854775807",
      "\xff", "\\u", "[]", ",0",   "BYTES"};
  Fixture fixture;
  std::mt19937 random(1);
  int answered = 0;
  for (int round = 0; round < 30'000; ++round) {
    std::string mutated = seeds[round % std::size(seeds)];
    for (int edits = round < 3 ? 0 : 1 + random() % 3; edits > 0; --edits) {
      const size_t at =
          mutated.find_first_of(random() % 2 ? "0123456789" : "{[\",:f", random() % mutated.size());
      if (at != mutated.npos)
        mutated.replace(at, random() % 3, tokens[random() % std::size(tokens)]);
    }
    if (round % 17 == 16) mutated.resize(random() % mutated.size());
    const size_t json_bytes = std::min(mutated.find('|'), mutated.size());
    mutated.erase(json_bytes, 1);
    const std::vector<char> body(mutated.begin(),
                                 mutated.end());  // With nothing readable after it.
    try {
      const ContextGuard guard(fixture.stores, fixture.stats, "");
      const auto call = fixture.decode(guard, {body.data(), body.size()}, json_bytes);
      if (call->rows()) fixture.run({{call->request(), 0, 0, call->rows()}});
      answered += !call->reply().body.empty();
    } catch (const RequestError& error) {
      CHECK(round >= 3 && error.is_callers_fault());
    }
  }
  CHECK(answered > 300 && fixture.stores->open_contexts() == 0);
}

}  // namespace embserve::testing
