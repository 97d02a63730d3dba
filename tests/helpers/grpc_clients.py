"""Two gRPC clients: a bare one, and Triton's, which must run in a process without KServe's."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import grpc
from google.protobuf.json_format import ParseDict

from embserve.grpc.messages import HEALTH, INFERENCE, Method

_ANY_SIZE = [("grpc.max_receive_message_length", -1), ("grpc.use_local_subchannel_pool", 1)]


class GrpcClient:
    """Each client has a connection of its own."""

    def __init__(self, address, trust=None):
        self.channel = (
            grpc.secure_channel(address, grpc.ssl_channel_credentials(trust), _ANY_SIZE)
            if trust
            else grpc.insecure_channel(address, _ANY_SIZE)
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.channel.close()

    def stub(self, name):
        """Returns the method, which takes a message, its fields or its bytes."""
        service = HEALTH if name in ("Check", "Watch") else INFERENCE
        method = Method(service, name)

        def serialize(request):
            if isinstance(request, dict):
                request = ParseDict(request, method.request())
            return request if isinstance(request, bytes) else request.SerializeToString()

        make = self.channel.unary_stream if name == "Watch" else self.channel.unary_unary
        return make(f"/{service}/{name}", serialize, method.response.FromString)

    def call(self, name, request=b"", token=None, **options):
        """Returns the response, or the error."""
        metadata = [("authorization", f"Bearer {token}")] if token else []
        try:
            return self.stub(name)(request, **{"metadata": metadata, "timeout": 60} | options)
        except grpc.RpcError as error:
            return error

    def health(self, service=""):
        return self.call("Check", {"service": service}).status


def infer_request(model, arrays, **parameters):
    """Returns a ModelInferRequest with raw contents."""
    request = Method(INFERENCE, "ModelInfer").request(model_name=model)
    for name, array in arrays.items():
        datatype = {"i": "INT", "f": "FP"}[array.dtype.kind] + str(8 * array.itemsize)
        request.inputs.add(name=name, datatype=datatype, shape=array.shape)
        request.raw_input_contents.append(array.tobytes())
    for name, value in parameters.items():
        kind = {bool: "bool", int: "int64", str: "string"}[type(value)]
        setattr(request.parameters[name], f"{kind}_param", value)
    return request


def triton_process():
    """The two stock clients define the same messages, so one process can't import both."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def triton_call(address, method, *arguments, **options):
    import tritonclient.grpc as triton
    from tritonclient.utils import InferenceServerException, np_to_triton_dtype

    if method == "infer":
        model, arrays = arguments
        inputs = [
            triton.InferInput(name, a.shape, np_to_triton_dtype(a.dtype)).set_data_from_numpy(a)
            for name, a in arrays.items()
        ]
        arguments = model, inputs
        options["outputs"] = list(map(triton.InferRequestedOutput, options.get("outputs", ())))
    with triton.InferenceServerClient(address) as client:
        try:
            result = getattr(client, method)(*arguments, **options)
        except InferenceServerException as error:
            return error.status(), error.message()
    if method != "infer":
        return result
    response = result.get_response()
    return response.id, {out.name: result.as_numpy(out.name) for out in response.outputs}
