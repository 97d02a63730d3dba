#pragma once

#include <deque>
#include <memory>

#include "base/synchronized.h"

namespace embserve {

struct Exchange;

// Requests that wait for a worker, and that may end meanwhile. Any thread may call any method.
class WaitingLine {
 public:
  struct Next {
    std::shared_ptr<Exchange> exchange;  // Null if every request that waited has ended.
    bool has_more;
  };

  void push(const std::weak_ptr<Exchange>& exchange) {
    waiting_.with([&](auto& waiting) { waiting.push_back(exchange); });
  }

  Next take() {
    return waiting_.with([](auto& waiting) {
      std::shared_ptr<Exchange> exchange;
      for (; !exchange && !waiting.empty(); waiting.pop_front()) exchange = waiting.front().lock();
      return Next{std::move(exchange), !waiting.empty()};
    });
  }

  size_t size() const {
    return waiting_.with([](const auto& waiting) { return waiting.size(); });
  }

 private:
  Synchronized<std::deque<std::weak_ptr<Exchange>>> waiting_;
};

}  // namespace embserve
