// Carries frames in both directions between a transport and the engine, which may be two processes.
//
// Each direction is a ring in shared memory. A record is published by a release store and read
// after an acquire load, so a process that dies in the middle of a record leaves nothing half
// written. Each end has a bell, an eventfd. The other end rings it only if this end has said that
// it waits, for a frame or for room, so two busy ends make no system calls.
#pragma once

#include <array>
#include <deque>
#include <functional>
#include <string>

#include "base/byte_ring.h"
#include "base/synchronized.h"
#include "link/frame.h"

namespace embserve {

// The descriptors of a link. Whoever creates them closes them, after which the ends still work.
struct LinkFiles {
  int memory;
  std::array<int, 2> bells;  // By `Link::Side`.

  static LinkFiles create();
};

// One end of a link. Any thread may send, and one thread at a time may receive.
class Link {
 public:
  enum Side { kTransport, kEngine };

  // A long payload arrives in several pieces, with no other frame between them.
  struct Piece {
    Frame frame;
    size_t offset;
    size_t total;

    bool is_first() const { return offset == 0; }
    bool is_last() const { return offset + frame.payload.size() == total; }
  };

  static constexpr size_t kLongestText = 1000;  // A longer text is cut off.
  static constexpr size_t kLargestPiece = 60 << 10;

  Link(const LinkFiles& files, Side side);
  // Makes another end on the same mapping, so that ThreadSanitizer can see both ends' accesses.
  Link(const Link& other, Side side);
  Link(const Link&) = delete;
  ~Link();

  // Never waits. What doesn't fit in the ring is kept for `flush`. That part of the payload is
  // copied, unless `owner` keeps it alive.
  void send(Frame frame, std::shared_ptr<const void> owner = nullptr);
  // Call it after sending, and whenever this end's bell has rung. It wakes the other end.
  void flush();

  // Passes waiting pieces to `use`, until it returns false. A piece is valid only during that call.
  void receive(const std::function<bool(const Piece&)>& use);
  // Asks for the bell to ring at the next frame. Returns false if a frame is waiting already.
  bool await_frames();
  // Takes that request back, for a reader that is about to receive anyway.
  void stop_awaiting();

  int bell() const { return bells_[side_]; }
  void ring_own_bell() const { ring(bell()); }
  // After either of these, the bell is silent until it is rung again.
  void wait_for_bell() const;
  void silence_bell() const;

 private:
  struct Direction {
    ByteRing ring;
    alignas(64) std::atomic<bool> reader_waits{false};
    alignas(64) std::atomic<bool> writer_waits{false};
  };
  struct Unsent {
    FrameHead head;
    std::array<std::string, kFrameTexts> texts;
    std::shared_ptr<const void> owner;
    std::string_view rest;
    size_t total;
  };
  struct Outbox {
    std::deque<Unsent> unsent;
    bool has_written = false;  // Since the last flush.
  };
  friend LinkFiles;
  using Memory = std::array<Direction, 2>;  // By the side that reads.

  static void ring(int bell);
  // Writes pieces for as long as they fit, and removes them from the frame's payload, which is the
  // end of one of `total` bytes. Returns whether the last piece was written.
  bool write(Outbox& outbox, Frame& frame, size_t total);
  bool write_unsent(Outbox& outbox);

  const Side side_;
  const std::array<int, 2> bells_;
  const std::shared_ptr<Memory> memory_;
  Direction& incoming_ = (*memory_)[side_];
  Direction& outgoing_ = (*memory_)[!side_];
  Synchronized<Outbox> outbox_;  // Its lock also makes the senders one writer.
};

}  // namespace embserve
