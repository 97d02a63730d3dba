// Usage: native_tests [--isas=portable,avx2] [PREFIX...]
//
// Runs every test, or the tests whose names start with one of the prefixes. A prefix that matches
// no test fails the run. With --isas, the run also fails unless the kernels are tested on exactly
// the listed instruction sets.
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <string_view>

#include "base/isa.h"
#include "check.h"

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size);

// Runs the decoder's fuzz target on each of its seeds, which needs neither Clang nor libFuzzer.
// The target throws or aborts on a finding.
TEST(fuzzed_decoder_passes_on_its_seeds) {
  CHECK(!std::filesystem::is_empty(DECODER_SEEDS));
  for (const auto& seed : std::filesystem::directory_iterator(DECODER_SEEDS)) {
    std::ifstream file(seed.path(), std::ios::binary);
    CHECK(file.is_open());
    const std::string input(std::istreambuf_iterator<char>(file), {});
    LLVMFuzzerTestOneInput(input.data(), input.size());
  }
}

int main(int argc, char** argv) {
  using namespace embserve;
  std::vector<std::string_view> prefixes(argv + 1, argv + argc);

  std::string isas;
  for (Isa isa : supported_isas()) isas += (isas.empty() ? "" : ",") + std::string(name_of(isa));
  printf("instruction sets: %s\n", isas.c_str());
  if (!prefixes.empty() && prefixes.front().starts_with("--isas=")) {
    if (prefixes.front() != "--isas=" + isas) {
      printf("FAILED: the instruction sets differ from %s\n", prefixes.front().data());
      return 1;
    }
    prefixes.erase(prefixes.begin());
  }

  if (prefixes.empty()) prefixes.push_back("");
  int failures = 0;
  for (std::string_view prefix : prefixes) {
    bool matched = false;
    for (const auto& [name, test] : testing::all_tests()) {
      if (!std::string_view(name).starts_with(prefix)) continue;
      matched = true;
      try {
        test();
        printf("passed %s\n", name);
      } catch (const testing::Failure& failure) {
        printf("FAILED %s: %s\n", name, failure.what.c_str());
        ++failures;
      }
      fflush(stdout);
    }
    if (!matched) {
      printf("FAILED: no test's name starts with '%s'\n", prefix.data());
      ++failures;
    }
  }
  return failures > 0;
}
