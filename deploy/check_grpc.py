"""check_grpc.py HOST:PORT MODEL

Exits with 0 if the server is ready over gRPC, and MODEL, which must be a copy of the demo, scores
three items. check-image.sh runs this script inside the image.
"""

import sys

import grpc

from embserve.grpc.messages import HEALTH, INFERENCE, Method

TIMEOUT_SECONDS = 30
SERVING = 1


def call(channel: grpc.Channel, service: str, name: str, **fields):
    method = Method(service, name)
    request = method.request(**fields).SerializeToString()
    reply = channel.unary_unary(f"/{service}/{name}")(request, timeout=TIMEOUT_SECONDS)
    return method.response.FromString(reply)


def keys(name: str, *values: bytes) -> dict:
    contents = {"bytes_contents": values}
    return {"name": name, "datatype": "BYTES", "shape": [len(values)], "contents": contents}


def main(address: str, model: str) -> None:
    inputs = [keys("user", b"u17"), keys("item", b"m3", b"m14", b"m15")]
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        if call(channel, HEALTH, "Check").status != SERVING:
            sys.exit("the server is not ready")
        reply = call(channel, INFERENCE, "ModelInfer", model_name=model, inputs=inputs)
    if (shape := list(reply.outputs[0].shape)) != [3, 1]:
        sys.exit(f"the scores have the shape {shape}")


if __name__ == "__main__":
    main(*sys.argv[1:])
