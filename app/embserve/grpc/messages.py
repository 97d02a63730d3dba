"""The message classes of the two `.proto` files, from the descriptors that `make protos` writes.

They are in a pool of their own. Triton's and KServe's clients define the same names in protobuf's
default pool, and generated modules would also tie the package to one release of protobuf.
"""

from importlib.resources import files
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory
from google.protobuf.message import DecodeError

from embserve.errors import ErrorKind, RequestError

INFERENCE = "inference.GRPCInferenceService"
HEALTH = "grpc.health.v1.Health"

_pool = descriptor_pool.DescriptorPool()
_descriptors = (files("embserve.grpc") / "descriptors.binpb").read_bytes()
for _file in descriptor_pb2.FileDescriptorSet.FromString(_descriptors).file:
    _pool.Add(_file)


class Method:
    def __init__(self, service: str, name: str) -> None:
        described = _pool.FindServiceByName(service).methods_by_name[name]
        self.request = message_factory.GetMessageClass(described.input_type)
        self.response = message_factory.GetMessageClass(described.output_type)

    def read(self, request: bytes) -> Any:
        try:
            return self.request.FromString(request)
        except DecodeError as error:
            message = f"the message is not a valid {self.request.DESCRIPTOR.name}"
            raise RequestError(message, ErrorKind.MALFORMED) from error

    def write(self, fields: dict[str, Any]) -> bytes:
        """Leaves out the keys that the response has no field for."""
        response = json_format.ParseDict(fields, self.response(), ignore_unknown_fields=True)
        return bytes(response.SerializeToString())
