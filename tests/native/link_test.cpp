// Requests from transports, through rings, ports and workers, and the bound on their waiting.
#include <unistd.h>

#include "serving/port.h"
#include "serving_fixture.h"

namespace embserve::testing {
namespace {

constexpr Nanos kMillisecond = 1'000'000;

struct Files : LinkFiles {
  Files() : LinkFiles(create()) {}
  ~Files() {
    for (int file : {memory, bells[0], bells[1]}) close(file);
  }
};

// Sends frames until `is_done`, and sleeps only as a transport does, so a lost wake-up hangs it.
void talk(Link& link, const std::function<void(const Link::Piece&)>& hear,
          const std::function<bool()>& speak_or_stop) {
  for (;;) {
    link.receive([&](const Link::Piece& piece) { return hear(piece), true; });
    const bool is_done = speak_or_stop();
    link.flush();
    if (is_done) return;
    link.await_frames() ? link.wait_for_bell() : link.stop_awaiting();
  }
}

// A payload's size and bytes follow from its ticket. A few are larger than the ring.
std::string payload_for(uint64_t ticket) {
  const size_t size = ticket % 20'011 == 7 ? 700'000 : ticket % 101 ? ticket * 7919 % 300 : 9000;
  return std::string(size, static_cast<char>(ticket % 251));
}

}  // namespace

TEST(threads_pass_a_million_whole_frames_through_rings_that_wrap) {
  constexpr uint64_t kEach = 250'000, kMostOpen = 3000;
  std::atomic<int> wrong = 0;
  on_threads(4, [&](int) {
    Link transport(Files(), Link::kTransport), engine(transport, Link::kEngine);
    std::atomic<bool> has_all = false;
    std::jthread echo([&] {
      std::string payload;
      const auto hear = [&](const Link::Piece& piece) {
        payload.resize(piece.offset);
        payload += piece.frame.payload;
        if (piece.is_last()) engine.send({piece.frame, piece.frame.texts, payload});
      };
      talk(engine, hear, [&] { return has_all.load(); });
    });
    uint64_t sent = 0, heard = 0;
    const auto hear = [&](const Link::Piece& piece) {
      const Frame& frame = piece.frame;
      const std::string expected = payload_for(heard);
      wrong += frame.ticket != heard || frame.texts[1] != text(heard) ||
               piece.total != expected.size() ||
               frame.payload != std::string_view(expected).substr(0, frame.payload.size());
      heard += piece.is_last();
    };
    talk(transport, hear, [&] {
      for (; sent < std::min(kEach, heard + kMostOpen); ++sent) {
        transport.send(
            {{.kind = Frame::kAsk, .ticket = sent}, {"", text(sent)}, payload_for(sent)});
      }
      return heard == kEach;
    });
    has_all = true;
    engine.ring_own_bell();
  });
  CHECK(wrong == 0);
}

// Callers leave and time out while updates pause a version, a split comes and goes, the prediction
// log is drained, and one transport dies.
TEST(threads_of_ports_and_workers_answer_each_request_once_and_keep_nothing) {
  constexpr int kPorts = 3, kEach = 1500, kMostOpen = 40;
  Fixture fixture;
  const std::shared_ptr<Commons> commons(
      new Commons{fixture.stores,
                  std::make_shared<Budget>(1 << 30),
                  {200, std::vector<int>(std::size(kErrorKindNames), 400)},
                  nullptr,
                  Workers(2),
                  std::make_shared<LogQueue>(1 << 30, 1.0, LogForm::Names())});
  const auto form =
      std::make_shared<LogForm>(fixture.schema.get(), nullptr, false, LogForm::Names());
  const auto new_version = [&] {
    return std::make_shared<Version>(
        commons, fixture.stats, std::make_shared<Queue>(Work{8, 100}, Work{9999, 9999}),
        Version::Settings{2, 9999, kHour, 1, /*runs_on_port=*/true, form});
  };
  const auto version = new_version(), other = new_version();
  const auto split = std::make_shared<const Split>(Split{{{"a", 50}, {"b", 50}}, "f", ""});
  const auto means = std::make_shared<Version::Means>();
  means->schema = fixture.schema;
  means->pipeline = std::make_shared<Pipeline>(fixture.plan, default_isa(), nullptr);
  version->use(means);
  other->use(means);
  const auto routes = std::make_shared<Routes>(nullptr);
  routes->set("m", {{{"", version}}});

  std::jthread workers([&] {
    on_threads(commons->workers.thread_count() + 1,
               [&](int index) { index ? commons->workers.work() : commons->alarms.work(); });
  });
  std::jthread updates([&](std::stop_token stop) {
    for (int turn = 0; !stop.stop_requested(); ++turn) {
      routes->set("m", {{{"", version}}, turn % 5 ? split : nullptr, {version, other}});
      for (const auto& own : {version, other}) own->pause(/*before_decoding=*/turn % 2);
      fixture.rows[0] = 0.1f;
      for (const auto& own : {version, other}) own->resume();
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  });
  int64_t logged = 0;
  std::jthread logging([&] {
    while (!commons->log->has_ended()) {
      for (const auto& table : commons->log->take(monotonic_now() + 1'000'000))
        logged += table->requests;
    }
  });
  std::atomic<int> wrong = 0, answered = 0, asked = 0;
  on_threads(kPorts, [&](int index) {
    Port port(commons, routes, Files());
    Link link(port.link(), Link::kTransport);
    std::jthread serving([&] {
      port.serve();
      port.pump();
      port.abandon({499, "disconnected", ""});
    });
    std::vector<int> replies(kEach);
    int sent = 0, heard = 0;
    const auto hear = [&](const Link::Piece& piece) {
      const Frame& frame = piece.frame;
      const int ticket = static_cast<int>(frame.ticket);
      const bool is_right =
          frame.payload.find(text("[0.", ticket % 4 + 1, ",0.1,0.1]")) != SIZE_MAX;
      wrong += ++replies[ticket] != 1 || !(is_right || (ticket % 5 < 2 && !frame.texts[1].empty()));
      answered += is_right;
      ++heard;
    };
    talk(link, hear, [&] {
      for (; sent < std::min(kEach, heard + kMostOpen); ++sent, ++asked) {
        std::string body = Fixture::body_for(sent % 4, sent % 5 ? "{}" : R"({"timeout":300})");
        body.resize(sent % 7 ? body.size() : 70'000, ' ');
        const uint64_t ticket = sent;
        link.send({{.kind = Frame::kAsk, .ends_body = true, .ticket = ticket}, {"m"}, body});
        if (sent % 5 == 1) link.send({{.kind = Frame::kAbort, .ticket = ticket}, {"disconnected"}});
      }
      return heard == kEach || (index == 0 && heard > kEach / 2);
    });
    port.stop();
  });
  updates = {};
  while (version->open() || other->open()) std::this_thread::yield();
  commons->workers.close();
  commons->alarms.close();
  workers.join();
  commons->log->close();
  logging.join();
  CHECK(wrong == 0 && answered > kEach && asked > 2 * kEach);
  CHECK(logged == int64_t(fixture.stats->totals().requests_by_status[200]));
  CHECK(fixture.stores->open_contexts() == 0 && commons->budget->total() == 0);
}

TEST(splits_of_other_versions_draw_independent_users_and_a_ramp_moves_none_back) {
  const auto split = [](std::string_view versions, std::vector<double> shares) {
    Split made;
    for (size_t arm = 0; arm < shares.size(); ++arm) {
      made.arms.emplace_back(text("home ", versions, ": ", versions.substr(2 * arm, 1)),
                             shares[arm]);
    }
    return made;
  };
  const Split first = split("1 2", {50, 50}), second = split("1 3", {50, 50});
  const Split before = split("1 2 3", {80, 10, 10}), after = split("1 2 3", {70, 10, 20});
  int pairs[4] = {}, raised = 0, moved_back = 0;
  for (int number = 0; number < 100'000; ++number) {
    const std::string user = text("u", number);
    ++pairs[2 * first.arm_for(user) + second.arm_for(user)];
    raised += after.arm_for(user) == 2;
    moved_back += before.arm_for(user) == 2 && after.arm_for(user) != 2;
  }
  for (const int count : pairs) CHECK(std::abs(count - 25'000) <= 500);
  CHECK(std::abs(raised - 20'000) <= 500 && moved_back == 0);
}

TEST(at_three_times_capacity_a_backlog_stays_busy_and_within_its_bound) {
  for (const Nanos service : {kMillisecond / 10, 3 * kMillisecond, 100 * kMillisecond}) {
    Backlog backlog(/*workers=*/1, /*longest_wait=*/1000 * kMillisecond);
    std::deque<std::pair<Backlog::Place, Nanos>> waiting;
    Nanos longest = 0, free_at = 0, served = 0;
    for (Nanos now = 0; now < 10'000 * kMillisecond; now += service / 3 + 1) {
      if (!waiting.empty() && now >= free_at + service) {
        backlog.leave(waiting.front().first, /*was_answered=*/true, free_at += service);
        longest = std::max(longest, free_at - waiting.front().second);
        served += service;
        waiting.pop_front();
      }
      if (waiting.empty()) free_at = now;
      if (backlog.has_room(now)) waiting.emplace_back(backlog.enter({}, 100, now), now);
    }
    CHECK(longest < 1000 * kMillisecond && served > 9800 * kMillisecond);
    CHECK(backlog.take_overdue().empty());
  }
}

TEST(a_backlog_refuses_nothing_of_a_load_that_many_workers_carry_in_time) {
  Backlog backlog(/*workers=*/16, /*longest_wait=*/1000 * kMillisecond);
  std::deque<Backlog::Place> open;
  for (int i = 0; i < 64; ++i) open.push_back(backlog.enter({}, 100, 0));
  for (int answer = 0; answer < 320; ++answer) {
    const Nanos now = (answer / 16 + 1) * 100 * kMillisecond;
    backlog.leave(open.front(), /*was_answered=*/true, now);
    open.pop_front();
    CHECK(backlog.has_room(now));
    open.push_back(backlog.enter({}, 100, now));
  }
}

TEST(a_backlog_sheds_the_excess_of_a_burst_but_nothing_after_a_stall) {
  Backlog backlog(/*workers=*/1, /*longest_wait=*/1000 * kMillisecond);
  std::vector<Backlog::Place> burst;
  for (int i = 0; i < 30; ++i) burst.push_back(backlog.enter({}, 100, 0));
  CHECK(backlog.has_room(600 * kMillisecond) && !backlog.has_room(800 * kMillisecond));
  Nanos now = 10'000 * kMillisecond;
  size_t next = 0;
  for (; next < 8; now += 100 * kMillisecond) {
    backlog.leave(burst[next++], /*was_answered=*/true, now);
    CHECK(backlog.take_overdue().empty());
  }
  backlog.leave(burst[next++], /*was_answered=*/true, now);
  CHECK(backlog.take_overdue().size() == 21 && backlog.take_overdue().empty());
  while (next < burst.size()) backlog.leave(burst[next++], /*was_answered=*/false, now);

  // The slow spell is forgotten, so it gets no later burst refused.
  for (int i = 0; i < 1000; ++i) backlog.enter({}, 100, now);
  CHECK(backlog.has_room(now + 100 * kMillisecond));
}

}  // namespace embserve::testing
