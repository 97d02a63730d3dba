// Divides a model's traffic among its versions. Running experiments depend on the exact arm that
// each unit gets, in every process and in every later release.
#pragma once

#include <cmath>
#include <random>
#include <string>
#include <vector>

#include "base/hash.h"

namespace embserve {

// A split never changes, and any thread may use it.
struct Split {
  struct Arm {
    // `salt` names the experiment and the version, so that other experiments draw other units.
    Arm(std::string_view salt, double share) : seed(xxh64(salt, 0)), share(share) {}

    uint64_t seed;
    double share;
  };

  // Weighted rendezvous hashing: each arm has a waiting time, and the shortest wins. However many
  // arms there are, raising one's share at the others' cost therefore moves no unit out of it.
  size_t arm_for(std::string_view unit) const {
    size_t winner = 0;
    double shortest = INFINITY;
    for (size_t arm = 0; arm < arms.size(); ++arm) {
      const double uniform = ((xxh64(unit, arms[arm].seed) >> 12) + 0.5) * 0x1p-52;
      const double wait = -std::log(uniform) / arms[arm].share;
      if (wait < shortest) winner = arm, shortest = wait;
    }
    return winner;
  }

  size_t random_arm() const {
    thread_local std::minstd_rand generator(std::random_device{}());
    double left = 100.0 * generator() / (generator.max() + 1.0);
    size_t arm = 0;
    while (arm + 1 < arms.size() && (left -= arms[arm].share) >= 0) ++arm;
    return arm;
  }

  std::vector<Arm> arms;  // Their shares are positive, and sum to 100.
  std::string by;         // The input whose value is the unit. If empty, each request is drawn.
  std::string text;       // How the prediction log names the split.
};

}  // namespace embserve
