#include <atomic>

#include "lookup_case.h"
#include "tables/cpu/lookup.h"

namespace embserve::testing {

TEST(kernel_lookup_matches_the_reference_on_every_isa) {
  for (Isa isa : supported_isas()) {
    check_lookup([&](const LookupCall& call) { return lookup_on_cpu(call, isa, /*threads=*/1); });
  }
}

TEST(threads_split_a_large_lookup) {
  for (unsigned seed = 0; seed < 4; ++seed) {
    LookupCase lookup(seed, /*batch=*/900, /*unpooled=*/seed == 3);
    CHECK(lookup_on_cpu(lookup.call(), default_isa(), /*threads=*/4) == LookupStatus::kOk);
    lookup.check_answer();
    lookup.ids.back() = -1;
    CHECK(lookup_on_cpu(lookup.call(), default_isa(), /*threads=*/4) == LookupStatus::kBadId);
  }
}

TEST(threads_share_one_table_and_no_faults) {
  LookupCase lookup(/*seed=*/1, /*batch=*/300, /*unpooled=*/false);
  const LookupCall shared = lookup.call();
  std::atomic<int> wrong = 0;
  on_threads(16, [&](int thread) {
    std::vector<int64_t> ids = lookup.ids;
    std::vector<float> out(shared.batch * shared.out_stride);
    if (thread % 2) ids.back() = LookupCase::kRows;
    LookupCall own = shared;
    own.ids = {ids.data(), /*wide=*/true};
    own.out = out.data();
    for (int round = 0; round < 3; ++round) {
      const LookupStatus status = lookup_on_cpu(own, default_isa(), /*threads=*/3);
      wrong += status != (thread % 2 ? LookupStatus::kBadId : LookupStatus::kOk);
    }
  });
  CHECK(wrong == 0);
}

}  // namespace embserve::testing
