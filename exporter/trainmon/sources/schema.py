"""Protobuf messages from a table. Generated code would tie us, and so the trainer, to one protobuf release."""

from collections.abc import Collection, Mapping
from typing import Any

from google.protobuf import message_factory
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto

Field = FieldDescriptorProto
# Each message maps its fields to a number, and to a type or the name of a message.
Schema = Mapping[str, Mapping[str, tuple[int, Any]]]


def message_class(
    package: str,
    schema: Schema,
    repeated: Collection[str],
    one_of: Collection[str] = (),
    syntax: str = "proto2",
) -> Any:
    """Build the class of the schema's first message. The fields in `one_of` form the oneof `value`."""
    file = FileDescriptorProto(name=f"{package}.proto", package=package, syntax=syntax)
    for message_name, fields in schema.items():
        message = file.message_type.add(name=message_name)
        if fields.keys() & one_of:
            message.oneof_decl.add(name="value")
        for name, (number, kind) in fields.items():
            label = Field.LABEL_REPEATED if name in repeated else Field.LABEL_OPTIONAL
            field = message.field.add(name=name, number=number, label=label)
            if name in one_of:
                field.oneof_index = 0
            if isinstance(kind, str):
                field.type, field.type_name = Field.TYPE_MESSAGE, f".{package}.{kind}"
            else:
                field.type = kind
    return message_factory.GetMessages([file])[f"{package}.{next(iter(schema))}"]
