#pragma once

#include "serving/version.h"

namespace embserve {

// Finds the version that a request names. Any thread may call any method.
class Routes {
 public:
  // A model's versions by number. The one under "" answers the requests that name none.
  using Versions = std::map<std::string, std::shared_ptr<Version>, std::less<>>;
  // Throws the reason why there is no such version.
  using Explain = std::function<void(std::string_view model, std::string_view version)>;

  struct Model {
    Versions versions;
    // If there is a split, it takes the requests that name no version, and each arm has a version.
    std::shared_ptr<const Split> split = nullptr;
    std::vector<std::shared_ptr<Version>> arms = {};
  };

  // A version that has counted a request as open, or null, and the split that chose it, or null.
  struct Opened {
    std::shared_ptr<Version> version;
    std::shared_ptr<const Split> split;
  };

  explicit Routes(Explain explain) : explain(std::move(explain)) {}

  // Once this returns, a version that it has replaced counts all the requests that it will get.
  void set(const std::string& name, Model model) {
    models_.with([&](auto& models) {
      std::swap(models[name], model);
      if (models[name].versions.empty()) models.erase(name);
    });
  }

  // A split chooses by `unit` if that is a value of its own input `by`, and otherwise at random.
  Opened open(std::string_view name, std::string_view number, std::string_view by = {},
              std::string_view unit = {}) {
    return models_.with([&](auto& models) -> Opened {
      const auto found = models.find(name);
      if (found == models.end()) return {};
      const auto& [versions, split, arms] = found->second;
      Opened opened;
      if (split && number.empty()) {
        const bool has_unit = !by.empty() && by == split->by;
        opened = {arms[has_unit ? split->arm_for(unit) : split->random_arm()], split};
      } else if (const auto version = versions.find(number); version != versions.end()) {
        opened.version = version->second;
      }
      if (opened.version) opened.version->count_open();
      return opened;
    });
  }

  std::vector<std::shared_ptr<Version>> arms_of(std::string_view name) const {
    return models_.with([&](const auto& models) {
      const auto found = models.find(name);
      return found == models.end() ? Model().arms : found->second.arms;
    });
  }

  const Explain explain;
  // Counts the requests that reach no version.
  const std::shared_ptr<ModelStats> unrouted =
      std::make_shared<ModelStats>("", "", std::vector<std::string>());

 private:
  Synchronized<std::map<std::string, Model, std::less<>>> models_;
};

}  // namespace embserve
