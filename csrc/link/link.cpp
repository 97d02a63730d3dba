#include "link/link.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

#include <system_error>

namespace embserve {
namespace {

// A record is this, then the texts, and then the piece of the payload.
struct PieceHead {
  FrameHead frame;
  uint64_t offset;
  uint64_t total;
  std::array<uint16_t, kFrameTexts> text_sizes;
};

static_assert(sizeof(PieceHead) + kFrameTexts * Link::kLongestText + Link::kLargestPiece <=
              ByteRing::kLargestRecord);

int checked(int result, const char* call) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), call);
  return result;
}

int duplicate(int file) { return checked(fcntl(file, F_DUPFD_CLOEXEC, 0), "fcntl"); }

void* map_shared(int file, size_t size) {
  void* const address = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  checked(address == MAP_FAILED ? -1 : 0, "mmap");
  return address;
}

}  // namespace

// A memfd has no name that a killed server could leave behind, and takes no room in /dev/shm.
LinkFiles LinkFiles::create() {
  const auto bell = [] { return checked(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd"); };
  const int memory = checked(memfd_create("embserve-link", MFD_CLOEXEC), "memfd_create");
  checked(ftruncate(memory, sizeof(Link::Memory)), "ftruncate");
  munmap(new (map_shared(memory, sizeof(Link::Memory))) Link::Memory, sizeof(Link::Memory));
  return {memory, {bell(), bell()}};
}

Link::Link(const LinkFiles& files, Side side)
    : side_(side),
      bells_{duplicate(files.bells[0]), duplicate(files.bells[1])},
      memory_(static_cast<Memory*>(map_shared(files.memory, sizeof(Memory))),
              [](Memory* own) { munmap(own, sizeof(Memory)); }) {}

Link::Link(const Link& other, Side side)
    : side_(side),
      bells_{duplicate(other.bells_[0]), duplicate(other.bells_[1])},
      memory_(other.memory_) {}

Link::~Link() {
  for (int bell : bells_) close(bell);
}

void Link::ring(int bell) { eventfd_write(bell, 1); }

void Link::silence_bell() const {
  eventfd_t rings;
  eventfd_read(bell(), &rings);
}

void Link::wait_for_bell() const {
  pollfd ringing{bell(), POLLIN, 0};
  poll(&ringing, 1, /*timeout=*/-1);
  silence_bell();
}

bool Link::write(Outbox& outbox, Frame& frame, size_t total) {
  do {
    const std::string_view piece = frame.payload.substr(0, kLargestPiece);
    PieceHead head{frame, total - frame.payload.size(), total, {}};
    size_t size = sizeof head + piece.size();
    for (size_t i = 0; i < kFrameTexts; ++i) {
      size += head.text_sizes[i] = std::min(frame.texts[i].size(), kLongestText);
    }
    const bool fits = outgoing_.ring.push(size, [&](char* out) {
      memcpy(out, &head, sizeof head);
      out += sizeof head;
      for (size_t i = 0; i < kFrameTexts; ++i) out += frame.texts[i].copy(out, kLongestText);
      piece.copy(out, piece.size());
    });
    if (!fits) return false;
    outbox.has_written = true;
    frame.payload.remove_prefix(piece.size());
  } while (!frame.payload.empty());
  return true;
}

bool Link::write_unsent(Outbox& outbox) {
  for (; !outbox.unsent.empty(); outbox.unsent.pop_front()) {
    Unsent& next = outbox.unsent.front();
    Frame frame{next.head, {}, next.rest};
    std::ranges::copy(next.texts, frame.texts.begin());
    const bool is_done = write(outbox, frame, next.total);
    next.rest = frame.payload;
    if (!is_done) return false;
  }
  return true;
}

void Link::send(Frame frame, std::shared_ptr<const void> owner) {
  const size_t total = frame.payload.size();
  outbox_.with([&](Outbox& outbox) {
    if (outbox.unsent.empty() && write(outbox, frame, total)) return;
    if (!owner) {
      const auto copy = std::make_shared<const std::string>(frame.payload);
      frame.payload = *copy;
      owner = copy;
    }
    Unsent& unsent = outbox.unsent.emplace_back(Unsent{frame, {}, owner, frame.payload, total});
    for (size_t i = 0; i < kFrameTexts; ++i)
      unsent.texts[i] = frame.texts[i].substr(0, kLongestText);
  });
}

// Each side sets a flag and then looks at the ring, or changes the ring and then clears the flag.
// Both do so by an exchange, so one of the two always sees what the other has done.
void Link::flush() {
  const bool has_written = outbox_.with([&](Outbox& outbox) {
    if (!write_unsent(outbox)) {
      outgoing_.writer_waits.exchange(true);
      write_unsent(outbox);
    }
    return std::exchange(outbox.has_written, false);
  });
  if (has_written && outgoing_.reader_waits.exchange(false)) ring(bells_[!side_]);
}

void Link::receive(const std::function<bool(const Piece&)>& use) {
  incoming_.ring.drain([&](std::string_view record) {
    const auto head = read_unaligned<PieceHead>(record.data());
    record.remove_prefix(sizeof head);
    Piece piece{{head.frame}, head.offset, head.total};
    for (size_t i = 0; i < kFrameTexts; ++i) {
      piece.frame.texts[i] = record.substr(0, head.text_sizes[i]);
      record.remove_prefix(head.text_sizes[i]);
    }
    piece.frame.payload = record;
    return use(piece);
  });
  if (incoming_.writer_waits.exchange(false)) ring(bells_[!side_]);
}

bool Link::await_frames() {
  incoming_.reader_waits.exchange(true);
  return incoming_.ring.empty();
}

void Link::stop_awaiting() { incoming_.reader_waits.exchange(false); }

}  // namespace embserve
