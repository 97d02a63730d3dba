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

  explicit Routes(Explain explain) : explain(std::move(explain)) {}

  // Once this returns, a version that it has replaced counts all the requests that it will get.
  void set(const std::string& model, Versions versions) {
    models_.with([&](auto& models) {
      models[model].swap(versions);
      if (models[model].empty()) models.erase(model);
    });
  }

  // Returns the version, which has counted the request as open, or else null.
  std::shared_ptr<Version> open(std::string_view model, std::string_view number) {
    return models_.with([&](auto& models) -> std::shared_ptr<Version> {
      const auto versions = models.find(model);
      if (versions == models.end()) return nullptr;
      const auto version = versions->second.find(number);
      if (version == versions->second.end()) return nullptr;
      version->second->count_open();
      return version->second;
    });
  }

  const Explain explain;
  // Counts the requests that reach no version.
  const std::shared_ptr<ModelStats> unrouted =
      std::make_shared<ModelStats>("", "", std::vector<std::string>());

 private:
  Synchronized<std::map<std::string, Versions, std::less<>>> models_;
};

}  // namespace embserve
