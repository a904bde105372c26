"""The part of TensorBoard's Event that trainmon reads and writes. A test holds it to TensorBoard's own."""

from trainmon.sources.schema import Field, Schema, message_class

_TENSOR_VALUES = {
    "float_val": (5, Field.TYPE_FLOAT),
    "double_val": (6, Field.TYPE_DOUBLE),
    "int_val": (7, Field.TYPE_INT32),
    "string_val": (8, Field.TYPE_BYTES),
    "int64_val": (10, Field.TYPE_INT64),
    "bool_val": (11, Field.TYPE_BOOL),
    "half_val": (13, Field.TYPE_INT32),
    "uint32_val": (16, Field.TYPE_UINT32),
    "uint64_val": (17, Field.TYPE_UINT64),
}
_HISTOGRAM_FIELDS = ("min", "max", "num", "sum", "sum_squares", "bucket_limit", "bucket")
_KINDS = {
    "simple_value": (2, Field.TYPE_FLOAT),
    "image": (4, "Image"),
    "histo": (5, "Histogram"),
    "tensor": (8, "Tensor"),
}
SCHEMA: Schema = {
    "Event": {
        "wall_time": (1, Field.TYPE_DOUBLE),
        "step": (2, Field.TYPE_INT64),
        "file_version": (3, Field.TYPE_STRING),
        "summary": (5, "Summary"),
    },
    "Summary": {"value": (1, "Value")},
    "Value": {
        "tag": (1, Field.TYPE_STRING),
        "node_name": (7, Field.TYPE_STRING),
        "metadata": (9, "Metadata"),
        **_KINDS,
    },
    "Metadata": {"plugin_data": (1, "PluginData")},
    "PluginData": {"plugin_name": (1, Field.TYPE_STRING), "content": (2, Field.TYPE_BYTES)},
    "Image": {"encoded_image_string": (4, Field.TYPE_BYTES)},
    "Histogram": {name: (number, Field.TYPE_DOUBLE) for number, name in enumerate(_HISTOGRAM_FIELDS, 1)},
    "Tensor": {
        "dtype": (1, Field.TYPE_INT32),
        "tensor_shape": (2, "Shape"),
        "tensor_content": (4, Field.TYPE_BYTES),
        **_TENSOR_VALUES,
    },
    "Shape": {"dim": (2, "Dimension")},
    "Dimension": {"size": (1, Field.TYPE_INT64)},
}
REPEATED = ("value", "dim", "bucket_limit", "bucket", *_TENSOR_VALUES)
Event = message_class("trainmon.tensorboard", SCHEMA, REPEATED, one_of=_KINDS.keys(), syntax="proto3")

# This is the content of the hparams plugin. A map is a list of pairs on the wire.
HPARAMS: Schema = {
    "Data": {"session_start_info": (3, "Start")},
    "Start": {"hparams": (1, "Pair")},
    "Pair": {"key": (1, Field.TYPE_STRING), "value": (2, "Value")},
    "Value": {"number": (2, Field.TYPE_DOUBLE), "text": (3, Field.TYPE_STRING), "flag": (4, Field.TYPE_BOOL)},
}
HParams = message_class("trainmon.hparams", HPARAMS, ["hparams"])
