#include "base/thread_pool.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <exception>
#include <memory>
#include <thread>

#include "base/synchronized.h"

namespace embserve {
namespace {

class Job {
 public:
  Job(int count, const std::function<void(int)>& task) : count_(count), task_(task) {}

  // A pool thread may get here after `parallel_for` has returned and `task_` is gone. It therefore
  // uses `task_` only after claiming an index, which the caller must still be waiting for.
  void work() {
    for (int index; (index = next_.fetch_add(1)) < count_;) {
      std::exception_ptr failure;
      try {
        task_(index);
      } catch (...) {
        failure = std::current_exception();
      }
      const bool last = progress_.with([&](Progress& progress) {
        if (failure) progress.failure = std::move(failure);
        return ++progress.finished == count_;
      });
      if (last) done_.notify_one();
    }
  }

  void wait() {
    const std::exception_ptr failure = progress_.when(
        done_, [&](const Progress& progress) { return progress.finished == count_; },
        [](Progress& progress) { return std::move(progress.failure); });
    if (failure) std::rethrow_exception(failure);
  }

 private:
  struct Progress {
    int finished = 0;
    std::exception_ptr failure;
  };

  const int count_;
  const std::function<void(int)>& task_;
  std::atomic<int> next_{0};
  Synchronized<Progress> progress_;
  std::condition_variable done_;
};

class Pool {
 public:
  void invite(const std::shared_ptr<Job>& job, int helpers) {
    state_.with([&](State& state) {
      for (; state.helpers < helpers; ++state.helpers) std::thread([this] { help(); }).detach();
      state.invitations.insert(state.invitations.end(), helpers, job);
    });
    for (int i = 0; i < helpers; ++i) invited_.notify_one();
  }

 private:
  struct State {
    std::deque<std::shared_ptr<Job>> invitations;
    int helpers = 0;
  };

  [[noreturn]] void help() {
    pthread_setname_np(pthread_self(), "embserve-pool");
    for (;;) {
      const std::shared_ptr<Job> job = state_.when(
          invited_, [](const State& state) { return !state.invitations.empty(); },
          [](State& state) {
            auto first = std::move(state.invitations.front());
            state.invitations.pop_front();
            return first;
          });
      job->work();
    }
  }

  Synchronized<State> state_;
  std::condition_variable invited_;
};

// The pool is never destroyed, because its threads outlive static destructors. A forked child
// inherits none of those threads, so it gets a new pool.
Pool& pool() {
  static Pool* current = [] {
    pthread_atfork(nullptr, nullptr, [] { current = new Pool; });
    return new Pool;
  }();
  return *current;
}

}  // namespace

void parallel_for(int count, int threads, const std::function<void(int)>& task) {
  const int helpers = std::min(count, threads) - 1;
  if (helpers <= 0) {
    for (int index = 0; index < count; ++index) task(index);
    return;
  }
  const auto job = std::make_shared<Job>(count, task);
  pool().invite(job, helpers);
  job->work();
  job->wait();
}

}  // namespace embserve
