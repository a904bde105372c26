"""Protobuf messages from a table, where the few fields that we read are not worth generated code."""

from collections.abc import Collection, Mapping
from typing import Any

from google.protobuf import message_factory
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto

Field = FieldDescriptorProto
# Each message maps its fields to a number, and to a type or the name of a message.
Schema = Mapping[str, Mapping[str, tuple[int, Any]]]


def message_class(package: str, schema: Schema, repeated: Collection[str]) -> Any:
    """Build the class of the schema's first message."""
    file = FileDescriptorProto(name=f"{package}.proto", package=package)
    for message_name, fields in schema.items():
        message = file.message_type.add(name=message_name)
        for name, (number, kind) in fields.items():
            label = Field.LABEL_REPEATED if name in repeated else Field.LABEL_OPTIONAL
            field = message.field.add(name=name, number=number, label=label)
            if isinstance(kind, str):
                field.type, field.type_name = Field.TYPE_MESSAGE, f".{package}.{kind}"
            else:
                field.type = kind
    return message_factory.GetMessages([file])[f"{package}.{next(iter(schema))}"]
