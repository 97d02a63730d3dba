#include "catalog/codes.h"

#include <chrono>
#include <cstdio>

namespace embserve {
namespace {

// Consumes a text from its start. A number that isn't there sets `failed`.
struct TimeCursor {
  bool skips(std::string_view any_of) {
    if (rest.empty() || any_of.find(rest[0]) == any_of.npos) return false;
    rest.remove_prefix(1);
    return true;
  }

  bool at_digit() const { return !rest.empty() && rest[0] >= '0' && rest[0] <= '9'; }

  int number(int digits, int most) {
    int value = 0;
    for (; digits > 0 && at_digit(); --digits, rest.remove_prefix(1)) {
      value = 10 * value + rest[0] - '0';
    }
    failed |= digits > 0 || value > most;
    return value;
  }

  int number_after(std::string_view mark, int most) {
    failed |= !skips(mark);
    return number(2, most);
  }

  std::string_view rest;
  bool failed = false;
};

}  // namespace

std::optional<int64_t> parse_timestamp(std::string_view text) {
  using namespace std::chrono;
  TimeCursor at{text};
  const year_month_day date{year(at.number(4, 9999)), month(at.number_after("-", 12)),
                            day(at.number_after("-", 31))};
  microseconds time{};
  if (at.skips("Tt ")) {
    time += hours(at.number(2, 23));
    time += minutes(at.number_after(":", 59));
    if (at.skips(":")) time += seconds(at.number(2, 59));
    if (at.skips(".")) {
      for (int unit = 100'000; at.at_digit(); unit /= 10) {
        time += microseconds(unit * at.number(1, 9));
      }
    }
    if (const int sign = at.skips("+") ? 1 : at.skips("-") ? -1 : 0) {
      time -= sign * hours(at.number(2, 23));
      if (at.skips(":") || at.at_digit()) time -= sign * minutes(at.number(2, 59));
    } else {
      at.skips("Zz");
    }
  }
  if (at.failed || !at.rest.empty() || !date.ok()) return std::nullopt;
  return (sys_days(date).time_since_epoch() + time).count();
}

std::string timestamp_text(int64_t count) {
  using namespace std::chrono;
  const sys_time<microseconds> time{microseconds(count)};
  const year_month_day date{floor<days>(time)};
  const hh_mm_ss clock{time - floor<days>(time)};
  char out[64];
  const int length = snprintf(
      out, sizeof out, "%04d-%02u-%02uT%02d:%02d:%02d.%06d", static_cast<int>(date.year()),
      static_cast<unsigned>(date.month()), static_cast<unsigned>(date.day()),
      static_cast<int>(clock.hours().count()), static_cast<int>(clock.minutes().count()),
      static_cast<int>(clock.seconds().count()), static_cast<int>(clock.subseconds().count()));
  constexpr int kFraction = 7;
  return std::string(out, clock.subseconds().count() ? length : length - kFraction) + 'Z';
}

}  // namespace embserve
