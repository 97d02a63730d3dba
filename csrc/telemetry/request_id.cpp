#include "telemetry/request_id.h"

#include <sys/random.h>

#include <charconv>
#include <system_error>

#include "base/hash.h"

namespace embserve {
namespace {

constexpr Nanos kMillisecond = 1'000'000;

// Each thread fetches 256 bytes at a time, the most that `getrandom` always returns in full.
uint64_t secure_random_word() {
  thread_local std::array<uint64_t, 32> words;
  thread_local size_t left = 0;
  if (left == 0) {
    if (getrandom(words.data(), sizeof words, 0) != sizeof words) {
      throw std::system_error(errno, std::generic_category(), "getrandom");
    }
    left = words.size();
  }
  return words[--left];
}

uint64_t time_mask(uint64_t random) {
  static const uint64_t secret = secure_random_word();
  const uint64_t key[] = {secret, random};
  return xxh64({reinterpret_cast<const char*>(key), sizeof key}, 0);
}

}  // namespace

RequestId RequestId::next() {
  const uint64_t random = secure_random_word();
  return {static_cast<uint64_t>(monotonic_now() / kMillisecond) ^ time_mask(random), random};
}

std::optional<Nanos> RequestId::made_at() const {
  // Another process's id unmasks to a random number, which is almost never a time in the past.
  const uint64_t milliseconds = masked_time ^ time_mask(random);
  if (milliseconds > static_cast<uint64_t>(monotonic_now() / kMillisecond)) return std::nullopt;
  return static_cast<Nanos>(milliseconds) * kMillisecond;
}

std::optional<RequestId> RequestId::parse(std::string_view hex) {
  RequestId id{};
  const auto half = [&](size_t start, uint64_t& word) {
    return std::from_chars(&hex[start], &hex[start] + 16, word, 16).ptr == &hex[start] + 16;
  };
  if (hex.size() != 32 || !half(0, id.masked_time) || !half(16, id.random)) return std::nullopt;
  return id;
}

std::array<char, 32> RequestId::hex() const {
  std::array<char, 32> digits;
  for (int i = 0; i < 32; ++i) {
    digits[i] = "0123456789abcdef"[(i < 16 ? masked_time : random) >> (60 - i % 16 * 4) & 15];
  }
  return digits;
}

}  // namespace embserve
