"""Protobuf messages from a table. Generated code would tie us, and so the trainer, to one protobuf release."""

from collections.abc import Collection, Mapping
from typing import Any, cast

from trainmon.model.lazy import Lazy


class Field:
    """These are descriptor.proto's numbers, so that a table can be written before protobuf is loaded."""

    TYPE_DOUBLE, TYPE_FLOAT, TYPE_INT64, TYPE_UINT64, TYPE_INT32 = 1, 2, 3, 4, 5
    TYPE_BOOL, TYPE_STRING, TYPE_BYTES, TYPE_UINT32, TYPE_SINT64 = 8, 9, 12, 13, 18


# Each message maps its fields to a number, and to a type or the name of a message.
Schema = Mapping[str, Mapping[str, tuple[int, Any]]]


def message_class(
    package: str,
    schema: Schema,
    repeated: Collection[str],
    one_of: Collection[str] = (),
    syntax: str = "proto2",
) -> Any:
    """Return the class of the schema's first message. The fields in `one_of` form the oneof `value`."""
    return Lazy(lambda: _build(package, schema, repeated, one_of, syntax))


def _build(
    package: str, schema: Schema, repeated: Collection[str], one_of: Collection[str], syntax: str
) -> Any:
    from google.protobuf import message_factory
    from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto

    file = FileDescriptorProto(name=f"{package}.proto", package=package, syntax=syntax)
    for message_name, fields in schema.items():
        message = file.message_type.add(name=message_name)
        if fields.keys() & one_of:
            message.oneof_decl.add(name="value")
        for name, (number, kind) in fields.items():
            label = (
                FieldDescriptorProto.LABEL_REPEATED
                if name in repeated
                else FieldDescriptorProto.LABEL_OPTIONAL
            )
            field = message.field.add(name=name, number=number, label=label)
            if name in one_of:
                field.oneof_index = 0
            if isinstance(kind, str):
                field.type, field.type_name = FieldDescriptorProto.TYPE_MESSAGE, f".{package}.{kind}"
            else:
                field.type = cast(Any, kind)
    return message_factory.GetMessages([file])[f"{package}.{next(iter(schema))}"]
