// What a transport and the engine say to each other. A ticket is the transport's number for a
// request.
//
//   Kind     From       Texts                        Payload
//   kAsk     transport  model, version, traceparent  the body, or its start
//   kMore    transport                               more of the body
//   kAbort   transport  cause
//   kRefuse  transport  cause, traceparent
//   kHold    transport  model
//   kGoOn    engine
//   kReply   engine     request id, cause, model,    the reply, or the error's message
//                       version
//
// The engine answers kAsk and kMore with kGoOn, until the body is whole. Each request gets exactly
// one kReply, which may come at any point, and after which the engine ignores the ticket.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace embserve {

enum class Operation : uint8_t { kInfer, kPredict, kRecommend, kGrpc };

struct FrameHead {
  enum Kind : uint8_t {
    kAsk,
    kMore,
    kAbort,   // Ends a request that has failed in the transport, or whose caller has left.
    kRefuse,  // Records a request that the transport has refused without asking.
    kHold,    // Adds `size` to the bytes of a model's replies that callers haven't read yet.
    kGoOn,
    kReply,
  };

  Kind kind;
  Operation operation = {};
  bool ends_body = false;
  int32_t status = 0;  // In kAbort and kRefuse.
  uint64_t ticket = 0;
  // In kAsk, the length of the whole body, if it is known. In kReply, the bytes that count against
  // the budget until the transport takes them back by kHold.
  int64_t size = 0;
  int64_t json_bytes = 0;  // The length of the JSON that binary tensors follow, or else 0.
};

constexpr size_t kFrameTexts = 4;

struct Frame : FrameHead {
  std::array<std::string_view, kFrameTexts> texts = {};
  std::string_view payload = {};
};

}  // namespace embserve
