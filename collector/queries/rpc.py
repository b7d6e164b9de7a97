"""Finds the RPC that takes a request, so that a question need not name it."""

from dataclasses import dataclass
from typing import Any

from google.protobuf.descriptor_pb2 import MethodDescriptorProto
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass


@dataclass(frozen=True, slots=True)
class Rpc:
    service: str
    method: str
    request: type[Message]
    response: type[Message]
    streams: bool  # it answers with a stream of responses

    @property
    def path(self) -> str:
        return f"/{self.service}/{self.method}"


def rpc_of(request: type[Message]) -> Rpc:
    message: Any = request.DESCRIPTOR
    services = message.file.services_by_name.values()
    methods = [method for service in services for method in service.methods if method.input_type == message]
    if len(methods) != 1:
        raise LookupError(f"{message.file.name} must have one RPC that takes {message.name}; it has {len(methods)}")
    method = methods[0]
    definition = MethodDescriptorProto()
    method.CopyToProto(definition)
    return Rpc(
        service=method.containing_service.full_name,
        method=method.name,
        request=request,
        response=GetMessageClass(method.output_type),
        streams=definition.server_streaming,
    )
