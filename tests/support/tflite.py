"""Building small .tflite files with LiteRT's schema classes, and comparing results with LiteRT's reference kernels.

graph = Graph()
x = graph.input((1, 8), np.int8, scale=0.1, zero_point=3)
y = graph.op("FULLY_CONNECTED", [x, graph.constant(weights, scale=0.01), None], Spec(np.int8, 0.2, -5),
             fused_activation_function="RELU")
check_against_litert(graph.build([y]))
"""

from dataclasses import dataclass

import flatbuffers
import ml_dtypes
import numpy as np

from support.arrays import assert_outputs_equal, generate_sample
from support.oracles import litert_interpreter as interpreter
from support.oracles import litert_schema as litert
from tensorkiln import evaluate, lite
from tensorkiln.compiler.lowering import find_value_inputs, lower_module
from tensorkiln.dialects import func
from tensorkiln.formats.tflite import schema
from tensorkiln.formats.tflite.reader import read_model
from tensorkiln.ir import verify
from tensorkiln.ir.types import get_scalar_type

ENUM_CLASSES = {
    "padding": "Padding",
    "fused_activation_function": "ActivationFunctionType",
    "mode": "MirrorPadMode",
    "kernel_type": "LSTMKernelType",
    "combiner": "CombinerType",
    "reduce_function": "ReduceWindowFunction",
    "weights_format": "FullyConnectedOptionsWeightsFormat",
}


@dataclass
class Spec:
    """The type of a tensor to create. LiteRT infers most shapes, so `shape` may be omitted."""

    dtype: object = np.float32
    scale: object = None
    zero_point: object = 0
    shape: tuple = ()
    axis: int = 0


def get_type_code(dtype):
    if dtype == "resource":
        return litert.TensorType.RESOURCE
    return schema.ELEMENTS.index(get_scalar_type(dtype))


def create_table(table_class, **fields):
    """Returns an instance of a LiteRT schema class. The names in `fields` are in snake case."""
    table = table_class()
    for name, value in fields.items():
        first_word, *remaining_words = name.split("_")
        camel_case_name = first_word + "".join(word.title() for word in remaining_words)
        assert hasattr(table, camel_case_name), f"{table_class.__name__} has no {camel_case_name}"
        setattr(table, camel_case_name, value)
    return table


def pack_bytes(array):
    if array.dtype in (ml_dtypes.int4, ml_dtypes.int2):
        bit_offsets = np.arange(0, 8, bits := ml_dtypes.iinfo(array.dtype).bits)
        fields = np.pad(array.astype(np.int8).ravel(), (0, -array.size % len(bit_offsets))) & (1 << bits) - 1
        return (fields.reshape(-1, len(bit_offsets)) << bit_offsets).sum(1).astype(np.uint8)
    return np.frombuffer(array.tobytes(), np.uint8)


class Graph:
    """A subgraph builder. Tensors are represented by their indices. `model` may be modified before `build`."""

    def __init__(self, model=None):
        empty = {"operator_codes": [], "subgraphs": [], "buffers": [litert.BufferT()], "signature_defs": []}
        self.model = model or create_table(litert.ModelT, version=3, **empty)
        self.index = len(self.model.subgraphs)
        self.graph = create_table(litert.SubGraphT, tensors=[], inputs=[], outputs=[], operators=[])
        self.model.subgraphs.append(self.graph)

    def add_subgraph(self):
        return Graph(self.model)

    def tensor(self, spec, **fields):
        name = f"t{self.index}_{len(self.graph.tensors)}"
        shape = [1 if extent is None else extent for extent in spec.shape]
        tensor = create_table(litert.TensorT, name=name, shape=shape, type=get_type_code(spec.dtype), **fields)
        if None in spec.shape:
            tensor.shapeSignature = [-1 if extent is None else extent for extent in spec.shape]
        if spec.scale is not None:
            scales = np.atleast_1d(np.float32(spec.scale))
            zero_points = np.broadcast_to(np.int64(spec.zero_point), scales.shape).copy()
            tensor.quantization = create_table(
                litert.QuantizationParametersT, scale=scales, zero_point=zero_points, quantized_dimension=spec.axis
            )
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def input(self, shape, dtype=np.float32, **quantization):
        self.graph.inputs.append(self.tensor(Spec(dtype, shape=tuple(shape), **quantization)))
        return self.graph.inputs[-1]

    def variable(self, shape, dtype=np.float32, **quantization):
        return self.tensor(Spec(dtype, shape=tuple(shape), **quantization), is_variable=True)

    def constant(self, value, dtype=None, **quantization):
        """Python's numbers become int32 and float32."""
        array = np.asarray(value, dtype)
        if dtype is None and not isinstance(value, np.ndarray | np.generic):
            array = array.astype({"i": np.int32, "f": np.float32}.get(array.dtype.kind, array.dtype))
        self.model.buffers.append(create_table(litert.BufferT, data=pack_bytes(array)))
        return self.tensor(Spec(array.dtype, shape=array.shape, **quantization), buffer=len(self.model.buffers) - 1)

    def op(self, name, inputs, outputs=None, /, intermediates=(), custom_options=None, version=1, **options):
        """`outputs` is a Spec or a list of them, and the result matches. A non-builtin `name` is a custom op."""
        code = getattr(litert.BuiltinOperator, name, litert.BuiltinOperator.CUSTOM)
        custom = name if code == litert.BuiltinOperator.CUSTOM else None
        fields = {"builtin_code": code, "deprecated_builtin_code": min(code, 127), "version": version}
        self.model.operatorCodes.append(create_table(litert.OperatorCodeT, custom_code=custom, **fields))
        results = [self.tensor(spec) for spec in (outputs if isinstance(outputs, list) else [outputs or Spec()])]
        operator = create_table(
            litert.OperatorT,
            opcode_index=len(self.model.operatorCodes) - 1,
            inputs=[-1 if index is None else index for index in inputs],
            outputs=results,
            intermediates=[self.tensor(spec) for spec in intermediates] or None,
            custom_options=None if custom_options is None else list(custom_options),
        )
        if table := schema.BUILTINS[code].options:
            for key, enum in ENUM_CLASSES.items():
                if isinstance(options.get(key), str):
                    options[key] = getattr(getattr(litert, enum), options[key])
            options_table = create_table(getattr(litert, f"{table}OptionsT"), **options)
            if hasattr(litert.BuiltinOptions, f"{table}Options"):
                operator.builtinOptions, operator.builtinOptionsType = (
                    options_table,
                    getattr(litert.BuiltinOptions, f"{table}Options"),
                )
            else:
                operator.builtinOptions2, operator.builtinOptions2Type = (
                    options_table,
                    getattr(litert.BuiltinOptions2, f"{table}Options"),
                )
        self.graph.operators.append(operator)
        return results if isinstance(outputs, list) else results[0]

    def set_outputs(self, outputs):
        """Sets this subgraph's outputs, and returns its index."""
        self.graph.outputs = list(outputs)
        return self.index

    def add_signature(self, key, inputs, outputs):
        def create_tensor_maps(tensors):
            return [create_table(litert.TensorMapT, name=name, tensor_index=index) for name, index in tensors.items()]

        fields = {
            "signature_key": key,
            "subgraph_index": self.index,
            "inputs": create_tensor_maps(inputs),
            "outputs": create_tensor_maps(outputs),
        }
        self.model.signatureDefs.append(create_table(litert.SignatureDefT, **fields))

    def build(self, outputs):
        self.set_outputs(outputs)
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())


def generate_input(shape, dtype, rng):
    """Wide integers are small, so that arithmetic in LiteRT's kernels does not overflow."""
    return generate_sample(rng, shape, dtype, deviation=2, wide_integer_limit=50)


def create_reference_interpreter(content, **options):
    resolver = interpreter.OpResolverType.BUILTIN_REF
    return interpreter.Interpreter(model_content=content, experimental_op_resolver_type=resolver, **options)


def run_interpreter(runner, calls):
    """Returns each call's outputs from `runner`, which is LiteRT's Interpreter or tensorkiln's."""
    inputs = runner.get_input_details()
    for tensor, array in zip(inputs, calls[0], strict=True):
        if tuple(tensor["shape"]) != array.shape:
            runner.resize_tensor_input(tensor["index"], array.shape)
    runner.allocate_tensors()
    results = []
    for arrays in calls:
        for tensor, array in zip(inputs, arrays, strict=True):
            runner.set_tensor(tensor["index"], array)
        runner.invoke()
        results.append([_get_output(runner, tensor) for tensor in runner.get_output_details()])
    return results


def _get_output(runner, tensor):
    """LiteRT's `get_tensor` fails on a tensor that has always been empty."""
    return np.zeros(tensor["shape"], tensor["dtype"]) if 0 in tensor["shape"] else runner.get_tensor(tensor["index"])


def lower_first_subgraph(content, arrays):
    """Returns the first subgraph's function, lowered to StableHLO and specialized for `arrays`."""
    module = read_model(content)
    key, function = next(pair for pair in func.get_entry_points(module).items() if pair[1]["tfl.subgraph"] == 0)
    arrays_by_name = dict(zip(func.get_input_names(function), arrays, strict=True))
    values = {name: arrays_by_name[name] for name in find_value_inputs(module, key)}
    lower_module(module, [key], {name: array.shape for name, array in arrays_by_name.items()}, values)
    verify(module)
    return function


def run_evaluator(content, calls):
    """Returns each call's outputs from the lowered function, run in the evaluator."""
    function, state, results = lower_first_subgraph(content, calls[0]), {}, []
    for arrays in calls:
        outputs = evaluate.call_function(function, arrays, state)
        for index, axis, extent in function.attributes.get("tk.extents", ()):
            outputs[index] = outputs[index].take(range(int(outputs[extent])), axis)
        results.append(outputs[: len(func.get_output_names(function))])
    return results


def check_against_litert(content, inputs=None, calls=1, tolerance=1e-5, seed=0, runners=(run_evaluator,)):
    """Compares each of `runners` with LiteRT's reference kernels, on `inputs` or on seeded random inputs."""
    rng, reference = np.random.default_rng(seed), create_reference_interpreter(content)
    details = reference.get_input_details()
    batches = [inputs or [generate_input(t["shape"], t["dtype"], rng) for t in details] for _ in range(calls)]
    expected_calls = run_interpreter(reference, batches)
    for run in runners:
        for actual, expected in zip(run(content, batches), expected_calls, strict=True):
            assert_outputs_equal(actual, expected, tolerance)


def run_native(content, calls):
    """Returns each call's outputs from the generated code."""
    return run_interpreter(lite.Interpreter(model_content=content), calls)


def check_native(content, *arguments, **options):
    """Like `check_against_litert`, but also checks the generated code."""
    check_against_litert(content, *arguments, **options, runners=(run_evaluator, run_native))


def check_lengths(content, axis, lengths, tolerance=1e-5, compilations=1):
    """Resizes `axis` of all inputs to each of `lengths`, compares with LiteRT, and counts the compilations."""
    rng, candidate, reference = (
        np.random.default_rng(0),
        lite.Interpreter(model_content=content),
        create_reference_interpreter(content),
    )
    compiled = set()
    for length in lengths:
        inputs = [
            generate_input([*t["shape"][:axis], length, *t["shape"][axis + 1 :]], t["dtype"], rng)
            for t in reference.get_input_details()
        ]
        expected_calls = run_interpreter(reference, [inputs] * 2)
        for tensor, array in zip(candidate.get_input_details(), inputs, strict=True):
            candidate.resize_tensor_input(tensor["index"], array.shape)
        candidate.allocate_tensors()
        assert [tuple(t["shape"]) for t in candidate.get_output_details()] == [y.shape for y in expected_calls[0]]
        for actual, expected in zip(run_interpreter(candidate, [inputs] * 2), expected_calls, strict=True):
            assert_outputs_equal(actual, expected, tolerance)
        compiled.add(candidate._main._executable)
    assert len(compiled) == compilations


def add_counted_loop(graph, limit, carried, step):
    """Adds a loop of `limit` iterations. `carried` maps tensors to shapes; `step(body, index, *values)` is its body."""
    condition, body, int32_spec = graph.add_subgraph(), graph.add_subgraph(), Spec(np.int32)
    (counter, condition_limit, *_), (index, carried_limit, *values) = (
        [subgraph.input((), np.int32), subgraph.input((), np.int32), *map(subgraph.input, carried.values())]
        for subgraph in (condition, body)
    )
    next_index = body.op("ADD", [index, body.constant(1)], int32_spec)
    return graph.op(
        "WHILE",
        [graph.constant(0), limit, *carried],
        [int32_spec, int32_spec, *[Spec()] * len(carried)],
        cond_subgraph_index=condition.set_outputs([condition.op("LESS", [counter, condition_limit], Spec(bool))]),
        body_subgraph_index=body.set_outputs([next_index, carried_limit, *step(body, index, *values)]),
    )[2:]
