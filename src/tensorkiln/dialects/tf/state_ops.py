"""TensorFlow's ops for control flow and for handles: resources, which are mutable, and variants.

`transforms.tf` removes them all. A variable's `shared_name` names the `tk.state` that has its initial value.
"""

from collections.abc import Callable
from typing import Any

from tensorkiln.dialects import tf
from tensorkiln.ir import REQUIRED, Trait, make_declarer
from tensorkiln.ir.types import I32, Opaque, Type

STRING, RESOURCE, VARIANT = (Opaque(f"!tf_type.{name}") for name in ("string", "resource", "variant"))
HANDLES = {"resource": RESOURCE, "variant": VARIANT}  # by their names in the column of results
EFFECT = Trait.EFFECT
DECLARED: set[str] = set()

# Ops that have one result for each type in a list, with the attribute that holds the list.
TYPE_LISTS = {
    **dict.fromkeys(("tf.While", "tf.StatelessWhile"), "T"),
    **dict.fromkeys(("tf.If", "tf.StatelessIf", "tf.Case", "tf.StatelessCase"), "Tout"),
    **dict.fromkeys(("tf.PartitionedCall", "tf.StatefulPartitionedCall", "tf.XlaCallModule"), "Tout"),
    **dict.fromkeys(("tf.OptionalGetValue", "tf.IteratorGetNext"), "output_types"),
}


def is_handle(element: Type) -> bool:
    return isinstance(element, Opaque) and element.name in (RESOURCE.name, VARIANT.name)


def _wrap_declarer(declare: Callable[..., None]) -> Callable[..., None]:
    def declare_and_record(names: str, /, *columns: Any, **attributes: Any) -> None:
        declare(names, *columns, **attributes)
        DECLARED.update(f"tf.{name}" for name in names.split())

    return declare_and_record


op, declare_untyped = _wrap_declarer(tf.op), _wrap_declarer(make_declarer("tf", tf.ATTRIBUTE_KINDS))

# fmt: off
# Functional control flow.
declare_untyped("PartitionedCall StatefulPartitionedCall LegacyCall", "arguments*", None, EFFECT, f=REQUIRED)
declare_untyped("If StatelessIf", "condition arguments*", None, EFFECT, then_branch=REQUIRED, else_branch=REQUIRED)
declare_untyped("Case StatelessCase", "index arguments*", None, EFFECT, branches=REQUIRED)
declare_untyped("While StatelessWhile", "carried*", None, EFFECT, cond=REQUIRED, body=REQUIRED)
op("DeviceIndex", "", "index:i32", device_names=())
op("FakeParam", "", "output:dtype", shape=None)  # a placeholder for a result that only the other branch computes

# Control flow with regions, which may capture values.
declare_untyped("IfRegion", "condition", regions=2)
declare_untyped("CaseRegion", "index", regions=None)  # an out-of-range index selects the last region
declare_untyped("WhileRegion", "carried*", regions=2)  # the condition, then the body
declare_untyped("Yield", "values*", None, Trait.TERMINATOR)

# Resource variables.
op("VarHandleOp", "", "resource:resource", shared_name="")
op("ReadVariableOp", "resource", "value:dtype", EFFECT)
op("ResourceGather ResourceGatherNd", "resource indices", "output:dtype", EFFECT, batch_dims=0)
op("VariableShape", "resource", "output:out_type", EFFECT, out_type=I32)
op("VarIsInitializedOp IsVariableInitialized", "resource", "is_initialized:i1")
op("DisableCopyOnRead", "resource", "")
op("AssignVariableOp AssignAddVariableOp AssignSubVariableOp", "resource value", "", EFFECT)
op("ResourceStridedSliceAssign", "resource begin end strides value", "", EFFECT, **tf.MASKS)

# Reference variables, which any op accepts as a tensor operand. Each update returns the variable.
op("Variable VariableV2", "", "ref:dtype", shared_name="")
op("Assign AssignAdd AssignSub", "ref value", "output_ref", EFFECT)
op("StridedSliceAssign", "ref begin end strides value", "output_ref", EFFECT, **tf.MASKS)

SCATTERS = ("Update", "Add", "Sub", "Min", "Max")
for kind in SCATTERS:
    op(f"ResourceScatter{kind} ResourceScatterNd{kind}", "resource indices updates", "", EFFECT)
    op(f"Scatter{kind} ScatterNd{kind}", "ref indices updates", "output_ref", EFFECT)

# Immutable tables. The reader stores their contents in `keys` and `values`.
op("HashTableV2", "", "table_handle:resource", keys=None, values=None)
op("LookupTableFindV2", "table keys default", "values:2")
op("LookupTableSizeV2", "table", "size:i64")

# Lists. An element shape may be -1 for an unknown rank, or contain -1 for a dynamic dimension.
LIST = "handle:variant"
op("EmptyTensorList", "element_shape max_num_elements", LIST)
op("TensorListReserve", "element_shape num_elements", LIST)
op("TensorListFromTensor", "tensor element_shape", LIST)
op("TensorListSplit", "tensor element_shape lengths", LIST)
op("TensorListScatter TensorListScatterV2", "tensor indices element_shape num_elements?", LIST)
op("TensorListScatterIntoExistingList", "list tensor indices", LIST)
op("TensorListSetItem", "list index item", LIST, resize_if_index_out_of_bounds=False)
op("TensorListPushBack", "list item", LIST)
op("TensorListResize", "list size", LIST)
op("TensorListPopBack", "list element_shape", "output_handle:variant tensor:element_dtype")
op("TensorListGetItem TensorListGather", "list index element_shape", "item:element_dtype")
op("TensorListStack", "list element_shape", "tensor:element_dtype", num_elements=-1)
op("TensorListConcat TensorListConcatV2", "list element_shape? leading_dims?", "tensor:element_dtype lengths:i64")
op("TensorListLength", "list", "length:i32")
op("TensorListElementShape", "list", "element_shape:shape_type")

# Lists as resources. The flow is a number that serves only to order the ops of a graph.
op("TensorArrayV3", "size", "handle:resource flow:f32", element_shape=None, dynamic_size=False)
op("TensorArrayWriteV3 TensorArrayScatterV3", "handle index value flow", "flow_out:f32", EFFECT)
op("TensorArraySplitV3", "handle value lengths flow", "flow_out:f32", EFFECT)
op("TensorArrayReadV3 TensorArrayGatherV3", "handle index flow", "value:dtype", EFFECT)
op("TensorArrayConcatV3", "handle flow", "value:dtype lengths:i64", EFFECT)
op("TensorArraySizeV3", "handle flow", "size:i32", EFFECT)
op("TensorArrayGradV3", "handle flow", "grad_handle:resource flow_out:f32", source="")
op("StackV2", "max_size", "handle:resource")
op("StackPushV2", "handle item", "output:1", EFFECT)
op("StackPopV2", "handle", "elem:elem_type", EFFECT)
op("TensorArrayCloseV3 StackCloseV2", "handle", "")

# Maps.
op("EmptyTensorMap", "", LIST)
op("TensorMapInsert", "map key value", LIST)
op("TensorMapErase", "map key", LIST)
op("TensorMapLookup", "map key", "value:value_dtype")
op("TensorMapHasKey", "map key", "has_key:i1")
op("TensorMapSize", "map", "size:i32")
op("TensorMapStackKeys", "map", "keys:key_dtype")

# Optionals, which pass a branch's intermediate values to its gradient.
op("OptionalFromValue OptionalNone", "components*", "optional:variant")
op("OptionalHasValue", "optional", "has_value:i1")
declare_untyped("OptionalGetValue", "optional")

# Printing is a no-op.
op("PrintV2", "text", "")
# fmt: on
