"""Our table of Event's fields, against TensorBoard's own classes."""

from tensorboard.compat.proto import event_pb2

from trainmon.sources.logs.event_schema import REPEATED, Event


def fields(ours, theirs):
    for field in ours.fields:
        other = theirs.fields_by_name[field.name]
        yield field, other
        if field.message_type:
            yield from fields(field.message_type, other.message_type)


def test_every_field_has_tensorboards_number_type_and_oneof():
    pairs = list(fields(Event.DESCRIPTOR, event_pb2.Event.DESCRIPTOR))
    assert len(pairs) > 30
    for ours, theirs in pairs:
        on_the_wire = theirs.TYPE_INT32 if theirs.enum_type else theirs.type
        assert (ours.number, ours.type, ours.name in REPEATED) == (
            theirs.number,
            on_the_wire,
            theirs.is_repeated,
        ), ours.name
        if ours.containing_type.name == "Value":
            assert bool(ours.containing_oneof) == bool(theirs.containing_oneof), ours.name
