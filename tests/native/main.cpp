// Runs every test, or those whose names start with one of the arguments.
#include <algorithm>
#include <cstdio>
#include <string_view>

#include "base/isa.h"
#include "check.h"

int main(int argc, char** argv) {
  using namespace embserve;
  for (Isa isa : supported_isas()) printf("isa %s\n", name_of(isa));
  int failures = 0;
  for (const auto& [name, test] : testing::all_tests()) {
    const auto named = [&](const char* prefix) {
      return std::string_view(name).starts_with(prefix);
    };
    if (argc > 1 && std::none_of(argv + 1, argv + argc, named)) continue;
    try {
      test();
      printf("passed %s\n", name);
    } catch (const testing::Failure& failure) {
      printf("FAILED %s: %s\n", name, failure.what.c_str());
      ++failures;
    }
    fflush(stdout);
  }
  return failures > 0;
}
