#include "schema/vocabulary.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "base/error.h"
#include "base/hash.h"
#include "base/whole_number.h"

namespace embserve {
namespace {

constexpr size_t kMissesInFlight = 64;
constexpr size_t kLikelySlots = 8;          // A search seldom probes more slots than this.
constexpr size_t kLeastBytesCompared = 32;  // memcmp loads a whole vector.
constexpr int kPlaceBits = 48;

// An entry's record is this header, followed by the entry's text.
struct [[gnu::packed]] RecordHead {
  uint32_t id;
  uint16_t length;
};

std::string_view text_in(const char* record) {
  return {record + sizeof(RecordHead), read_unaligned<RecordHead>(record).length};
}

void check_entries(std::string_view all, std::span<const int32_t> lengths,
                   std::span<const int64_t> ids) {
  const auto up_to = [](int64_t most) { return [=](int64_t n) { return 0 <= n && n <= most; }; };
  if (lengths.size() != ids.size() || !std::ranges::all_of(lengths, up_to(UINT16_MAX)) ||
      !std::ranges::all_of(ids, up_to(UINT32_MAX)) ||
      std::accumulate(lengths.begin(), lengths.end(), size_t{0}) != all.size()) {
    throw std::invalid_argument("its lengths and ids don't fit its text");
  }
}

}  // namespace

Vocabulary::Vocabulary(std::string_view all, std::span<const int32_t> lengths,
                       std::span<const int64_t> ids)
    : slot_count_(ids.size() * 3 / 2 + 1) {
  check_entries(all, lengths, ids);
  size_t end = slot_count_ * sizeof(uint64_t);
  bytes_ = end + ids.size() * sizeof(RecordHead) + all.size();
  memory_.reserve(bytes_);
  slots_ = memory_.data<uint64_t>();

  for (size_t first = 0; first < ids.size(); first += kMissesInFlight) {
    const size_t count = std::min(kMissesInFlight, ids.size() - first);
    uint64_t hashes[kMissesInFlight];
    size_t place = end;
    for (size_t i = 0; i < count; ++i) {
      const RecordHead head{static_cast<uint32_t>(ids[first + i]),
                            static_cast<uint16_t>(lengths[first + i])};
      memcpy(memory_.data<char>() + end, &head, sizeof head);
      end += sizeof head + all.copy(memory_.data<char>() + end + sizeof head, head.length);
      hashes[i] = xxh64(all.substr(0, head.length), 0);
      all.remove_prefix(head.length);
      __builtin_prefetch(slots_ + home_of(hashes[i]));
    }
    for (size_t i = 0; i < count; ++i) {
      const std::string_view entry = text_in(memory_.data<char>() + place);
      uint64_t& slot = slots_[probe(home_of(hashes[i]), hashes[i], entry)];
      if (slot) throw std::invalid_argument(text("entry ", first + i, " repeats an earlier one"));
      slot = hashes[i] << kPlaceBits | place;
      place += sizeof(RecordHead) + entry.size();
    }
  }
}

std::shared_ptr<Vocabulary> Vocabulary::of_keys(std::span<const int64_t> keys) {
  std::string all;
  std::vector<int32_t> lengths;
  std::vector<int64_t> ids;
  for (int64_t id = 0; id < std::ssize(keys); ++id) {
    if (keys[id] == kNoKey) continue;
    WholeNumber::Digits room;
    const std::string_view digits = WholeNumber::of(keys[id]).write(room);
    all += digits;
    lengths.push_back(static_cast<int32_t>(digits.size()));
    ids.push_back(id);
  }
  return std::make_shared<Vocabulary>(all, lengths, ids);
}

size_t Vocabulary::home_of(uint64_t hash) const {
  return static_cast<size_t>(static_cast<__uint128_t>(hash) * slot_count_ >> 64);
}

const char* Vocabulary::record_in(size_t slot) const {
  return memory_.data<char>() + (slots_[slot] & ((uint64_t{1} << kPlaceBits) - 1));
}

// Returns the first slot from `slot` on that is empty or has the hash's bits. Some slot is empty.
size_t Vocabulary::next_match(size_t slot, uint64_t hash) const {
  while (slots_[slot] && slots_[slot] >> kPlaceBits != static_cast<uint16_t>(hash)) {
    if (++slot == slot_count_) slot = 0;
  }
  return slot;
}

// Returns the slot that holds the value, or else the empty slot where the value would go.
size_t Vocabulary::probe(size_t slot, uint64_t hash, std::string_view value) const {
  for (;; slot = (slot + 1) % slot_count_) {
    slot = next_match(slot, hash);
    if (!slots_[slot] || text_in(record_in(slot)) == value) return slot;
  }
}

void Vocabulary::find(std::span<const std::string_view> values, int64_t* ids) const {
  for (size_t first = 0; first < values.size(); first += kMissesInFlight) {
    const size_t count = std::min(kMissesInFlight, values.size() - first);
    uint64_t hashes[kMissesInFlight];
    size_t slots[kMissesInFlight];
    for (size_t i = 0; i < count; ++i) {
      hashes[i] = xxh64(values[first + i], 0);
      __builtin_prefetch(slots_ + home_of(hashes[i]));
      __builtin_prefetch(slots_ + home_of(hashes[i]) + kLikelySlots - 1);
    }
    for (size_t i = 0; i < count; ++i) {
      slots[i] = next_match(home_of(hashes[i]), hashes[i]);
      __builtin_prefetch(record_in(slots[i]));
      const size_t compared = std::max(values[first + i].size(), kLeastBytesCompared);
      __builtin_prefetch(record_in(slots[i]) + sizeof(RecordHead) + compared - 1);
    }
    for (size_t i = 0; i < count; ++i) {
      const size_t slot = probe(slots[i], hashes[i], values[first + i]);
      ids[first + i] = slots_[slot] ? read_unaligned<RecordHead>(record_in(slot)).id : kAbsent;
    }
  }
  for (size_t i = 0; has_added_ && i < values.size(); ++i) {
    if (ids[i] != kAbsent) continue;
    added_.with([&](const auto& added) {
      if (const auto entry = added.find(values[i]); entry != added.end()) ids[i] = entry->second;
    });
  }
}

void Vocabulary::add(std::string_view value, int64_t id) {
  added_.with([&](auto& added) { added.insert_or_assign(std::string(value), id); });
  has_added_ = true;
}

void Vocabulary::for_each(const std::function<void(std::string_view, int64_t)>& visit) const {
  for (size_t place = slot_count_ * sizeof(uint64_t); place < bytes_;) {
    const char* const record = memory_.data<char>() + place;
    visit(text_in(record), read_unaligned<RecordHead>(record).id);
    place += sizeof(RecordHead) + text_in(record).size();
  }
  for (const auto& [value, id] : added_.copy()) visit(value, id);
}

}  // namespace embserve
