// Just enough of a test harness, so that the tests cross-compile with nothing but a compiler.
#pragma once

#include <functional>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

namespace embserve::testing {

inline std::vector<std::pair<const char*, void (*)()>>& all_tests() {
  static std::vector<std::pair<const char*, void (*)()>> tests;
  return tests;
}

struct Failure {
  std::string what;
};

inline void on_threads(int count, const std::function<void(int)>& work) {
  std::vector<std::jthread> threads;
  for (int index = 0; index < count; ++index) threads.emplace_back(work, index);
}

template <class Error, class Action>
bool throws(Action&& action) {
  try {
    action();
  } catch (const Error&) {
    return true;
  }
  return false;
}

}  // namespace embserve::testing

#define TEST(name)                                                                           \
  static void name();                                                                        \
  static const auto name##_entry = embserve::testing::all_tests().emplace_back(#name, name); \
  static void name()

#define CHECK(...)                                                               \
  do {                                                                           \
    if (!(__VA_ARGS__)) {                                                        \
      throw embserve::testing::Failure{__FILE__ ":" + std::to_string(__LINE__) + \
                                       ": " #__VA_ARGS__};                       \
    }                                                                            \
  } while (false)
