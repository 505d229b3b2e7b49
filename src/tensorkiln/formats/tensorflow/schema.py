"""The subset of TensorFlow's protocol buffer schema that the importer reads."""

import functools
import re
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from tensorkiln.errors import ModelError

Message = Any  # the classes are generated at run time

# A field is `name=number:type`. After the type, * repeats it, {} maps strings to it, and ? puts it in the oneof.
MESSAGES = {
    "SavedModel": "meta_graphs=2:MetaGraphDef*",
    "MetaGraphDef": "meta_info_def=1:MetaInfoDef graph_def=2:GraphDef saver_def=3:SaverDef"
    " collection_def=4:CollectionDef{} signature_def=5:SignatureDef{}",
    "MetaInfoDef": "tags=4:string*",
    "SaverDef": "restore_op_name=3:string",
    "CollectionDef": "node_list=1:NodeList",
    "NodeList": "value=1:string*",
    "SignatureDef": "inputs=1:TensorInfo{} outputs=2:TensorInfo{}",
    "TensorInfo": "name=1:string dtype=2:DataType tensor_shape=3:TensorShapeProto",
    "GraphDef": "node=1:NodeDef* library=2:FunctionDefLibrary versions=4:VersionDef",
    "VersionDef": "producer=1:int32",
    "NodeDef": "name=1:string op=2:string input=3:string* attr=5:AttrValue{}",
    "AttrValue": "list=1:ListValue? s=2:bytes? i=3:int64? f=4:float? b=5:bool? type=6:DataType?"
    " shape=7:TensorShapeProto? tensor=8:TensorProto? func=10:NameAttrList?",
    "ListValue": "s=2:bytes* i=3:int64* f=4:float* b=5:bool* type=6:DataType* shape=7:TensorShapeProto*"
    " tensor=8:TensorProto* func=9:NameAttrList*",
    "NameAttrList": "name=1:string",
    "TensorProto": "dtype=1:DataType tensor_shape=2:TensorShapeProto tensor_content=4:bytes float_val=5:float*"
    " double_val=6:double* int_val=7:int32* string_val=8:bytes* scomplex_val=9:float* int64_val=10:int64*"
    " bool_val=11:bool* dcomplex_val=12:double* half_val=13:int32* uint32_val=16:uint32* uint64_val=17:uint64*",
    "TensorShapeProto": "dim=2:Dim* unknown_rank=3:bool",
    "Dim": "size=1:int64",
    "FunctionDefLibrary": "function=1:FunctionDef*",
    "FunctionDef": "signature=1:OpDef node_def=3:NodeDef* ret=4:string{} control_ret=6:string{}",
    "OpDef": "name=1:string input_arg=2:ArgDef* output_arg=3:ArgDef*",
    "ArgDef": "name=1:string type=3:DataType",
    "BundleHeaderProto": "num_shards=1:int32 endianness=2:int32",
    "BundleEntryProto": "dtype=1:DataType shape=2:TensorShapeProto shard_id=3:int32 offset=4:int64 size=5:int64"
    " crc32c=6:fixed32 slices=7:TensorSliceProto*",
    "TensorSliceProto": "extent=1:Extent*",
    "Extent": "start=1:int64 length=2:int64?",
}

# Indexed by enum value. The corresponding reference (variable) type has that value plus REFERENCE_OFFSET.
DATA_TYPES = (
    "INVALID", "FLOAT", "DOUBLE", "INT32", "UINT8", "INT16", "INT8", "STRING", "COMPLEX64", "INT64", "BOOL", "QINT8",
    "QUINT8", "QINT32", "BFLOAT16", "QINT16", "QUINT16", "UINT16", "COMPLEX128", "HALF", "RESOURCE", "VARIANT",
    "UINT32", "UINT64",
)  # fmt: skip
REFERENCE_OFFSET = 100

_FIELD = re.compile(r"(\w+)=(\d+):(\w+)(\S*)")
_Field = descriptor_pb2.FieldDescriptorProto


def _add_field(owner: Message, name: str, number: int, type: str, modifier: str = "") -> None:
    field = owner.field.add(name=name, number=number)
    field.label = _Field.LABEL_REPEATED if modifier in ("*", "{}") else _Field.LABEL_OPTIONAL
    if modifier == "{}":
        entry = owner.nested_type.add(name=name.title().replace("_", "") + "Entry", options={"map_entry": True})
        _add_field(entry, "key", 1, "string")
        _add_field(entry, "value", 2, type)
        type = entry.name
    if type.islower():
        field.type = getattr(_Field, f"TYPE_{type.upper()}")
    else:
        field.type, field.type_name = _Field.TYPE_ENUM if type == "DataType" else _Field.TYPE_MESSAGE, type
    if modifier == "?":
        field.oneof_index = 0


@functools.cache
def _build_descriptor_pool() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="tensorflow.proto", syntax="proto3")
    values = file.enum_type.add(name="DataType").value
    for number, name in enumerate(DATA_TYPES):
        values.add(name=f"DT_{name}", number=number)
        values.add(name=f"DT_{name}_REF", number=number + REFERENCE_OFFSET)
    for name, fields in MESSAGES.items():
        owner = file.message_type.add(name=name, oneof_decl=[{"name": "value"}] if "?" in fields else [])
        for field, number, type, modifier in _FIELD.findall(fields):
            _add_field(owner, field, int(number), type, modifier)
    pool: Any = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


def get_message_class(name: str) -> Any:
    return message_factory.GetMessageClass(_build_descriptor_pool().FindMessageTypeByName(name))


def parse_binary(name: str, data: bytes) -> Message:
    try:
        return get_message_class(name).FromString(data)
    except message.DecodeError, UnicodeDecodeError:
        raise ModelError(f"the {name} is corrupt: it is not a valid protocol buffer") from None


def parse_text(name: str, data: bytes) -> Message:
    from google.protobuf import text_format

    try:
        return text_format.Parse(data.decode(), get_message_class(name)(), allow_unknown_field=True)
    except (text_format.Error, ValueError, TypeError, RecursionError) as error:
        raise ModelError(f"the text of the {name} is corrupt: {str(error)[:200]}") from None
