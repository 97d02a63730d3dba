"""A grpcio server that answers every inference with fixed bytes: `python -m ... UPSTREAM PORT`.

No server on grpcio's asyncio API can be quicker. It gets that reply, and the model's description,
from the real server at UPSTREAM.
"""

import sys

import grpc
import uvloop

SERVICE = "inference.GRPCInferenceService"


async def main(upstream: str, port: str) -> None:
    channel, replies = grpc.aio.insecure_channel(upstream), {"ServerMetadata": b""}

    def handler_of(method: str) -> grpc.RpcMethodHandler:
        async def answer(request: bytes, _: object) -> bytes:
            if method not in replies:
                replies[method] = await channel.unary_unary(f"/{SERVICE}/{method}")(request)
            return replies[method]

        return grpc.unary_unary_rpc_method_handler(answer)

    methods = "ServerMetadata", "ModelMetadata", "ModelConfig", "ModelInfer"
    service = grpc.method_handlers_generic_handler(SERVICE, {m: handler_of(m) for m in methods})
    server = grpc.aio.server(handlers=[service])
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
