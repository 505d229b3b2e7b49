"""Seeded random .tflite graphs, run as native code between guard pages and compared with the evaluator and LiteRT.

For a longer run: PYTHONPATH=tests python -m support.tflite_graphs --first 0 --count 20000
"""

import argparse
import copy
import ctypes
import mmap
import multiprocessing
import sys
import traceback
from dataclasses import dataclass

import numpy as np

from support.compiling import compile_module
from support.tflite import (
    Graph,
    Spec,
    create_reference_interpreter,
    generate_input,
    get_type_code,
    lower_first_subgraph,
    run_evaluator,
    run_interpreter,
)
from tensorkiln.dialects import func
from tensorkiln.engine import Engine
from tensorkiln.errors import ModelError
from tensorkiln.formats.tflite.reader import read_model
from tensorkiln.loader import abi
from tensorkiln.loader.executable import slice_to_extents
from tensorkiln.loader.memory import get_address

EXTENTS = (1, 1, 2, 3, 3, 4, 5, 7, 8, 9, 13, 16, 17, 24, 31, 33, 65)
KINDS = ("float32", "float32", "float32", "int8", "int8", "uint8", "int16", "int32")
FLOAT_EDGE_CASES = (0.0, -0.0, 1.0, -1.0, 0.5, -1.5, 2.5, 6.0, 1e-20)
MAX_ELEMENTS, MAX_FLOAT, TOLERANCE = 30_000, 1e3, 1e-4
OP_GENERATORS = []


@dataclass
class Node:
    """A tensor. Unless `is_exact`, it may have rounding error, so it is never an operand of a discontinuous op."""

    index: int
    array: np.ndarray
    spec: Spec
    is_exact: bool = True

    @property
    def shape(self):
        return self.array.shape

    @property
    def rank(self):
        return self.array.ndim


def register_generator(rank=None, is_exact=True, is_discontinuous=False, kinds=KINDS):
    """Registers a function from (`RandomGraph`, operand) to (op name, inputs, result Spec, options).

    A result Spec of None means the operand's Spec.
    """

    def register_function(generator):
        OP_GENERATORS.append((generator, rank, is_exact, is_discontinuous, kinds))
        return generator

    return register_function


class RandomGraph:
    """Adds random ops, and retains those that LiteRT can run."""

    def __init__(self, seed):
        self.rng, self.graph, self.inputs, self.nodes, self.names = np.random.default_rng(seed), Graph(), [], [], []
        self.kind = self.choose_one(KINDS)
        self.is_quantized = self.kind in ("int8", "uint8", "int16")
        self.used = set()
        shape = self.sample_shape(self.choose_one((1, 2, 2, 3, 4, 4, 4, 4, 5)))
        self.nodes.append(self.add_input(shape))
        op_count = self.sample_integer(1, 7)
        for _ in range(8 * op_count):
            if len(self.names) < op_count:
                self.try_op()
        self.outputs = [node for node in self.nodes if node.index not in self.used or self.rng.random() < 0.15]
        self.content = self.graph.build([node.index for node in self.outputs])

    def choose_one(self, choices):
        return choices[self.rng.integers(len(choices))]

    def sample_integer(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def sample_shape(self, rank):
        while np.prod(shape := [self.choose_one(EXTENTS) for _ in range(rank)]) > MAX_ELEMENTS // 4:
            pass
        return tuple(shape)

    def sample_spec(self, range_width=4.0):
        if not self.is_quantized:
            return Spec(self.kind)
        limits = np.iinfo(self.kind)
        zero_point = (
            0 if self.kind == "int16" else self.choose_one((limits.min, self.sample_integer(limits.min, limits.max)))
        )
        return Spec(self.kind, range_width * self.rng.uniform(1, 3) / 2**limits.bits, zero_point)

    def sample_data(self, shape, dtype):
        array = generate_input(shape, dtype, self.rng)
        is_narrow = array.dtype.itemsize < 4
        edge_cases = (np.iinfo(dtype).min, np.iinfo(dtype).max, 0) if is_narrow else FLOAT_EDGE_CASES
        return np.where(self.rng.random(shape) < 0.1, self.rng.choice(edge_cases, shape), array).astype(dtype)

    def add_input(self, shape, spec=None, array=None):
        spec = spec or self.sample_spec()
        index = self.graph.input(shape, spec.dtype, scale=spec.scale, zero_point=spec.zero_point)
        self.inputs.append(self.sample_data(shape, spec.dtype) if array is None else array)
        return Node(index, self.inputs[-1], spec)

    def sample_operand(self, shape, spec=None):
        """Returns an existing tensor, a constant or a new input of `shape`."""
        candidates = [
            x for x in self.nodes if x.shape == tuple(shape) and x.spec.dtype == self.kind and spec in (None, x.spec)
        ]
        if candidates and self.rng.random() < 0.6:
            return self.choose_one(candidates)
        spec = spec or self.sample_spec()
        if self.rng.random() < 0.5:
            return self.add_input(shape, spec)
        array = self.sample_data(shape, spec.dtype)
        return Node(self.graph.constant(array, scale=spec.scale, zero_point=spec.zero_point), array, spec)

    def add_weights(self, x, shape, axis):
        """Returns a filter, its bias and the Spec of the result."""
        units, reduction_size = shape[axis], np.prod(shape) / shape[axis]
        if not self.is_quantized:
            filter = self.sample_data(shape, "float32") / np.float32(np.sqrt(4 * reduction_size))
            return (
                self.graph.constant(filter),
                self.graph.constant(self.sample_data((units,), "float32")),
                self.sample_spec(),
            )
        is_unsigned = self.kind == "uint8"
        scales = self.rng.uniform(0.5, 1, 1 if is_unsigned else self.choose_one((1, units))) / (
            64 * np.sqrt(reduction_size)
        )
        filter = self.sample_data(shape, "uint8") if is_unsigned else np.maximum(self.sample_data(shape, "int8"), -127)
        bias = self.rng.integers(-2000, 2000, units).astype(np.int64 if self.kind == "int16" else np.int32)
        return (
            self.graph.constant(
                filter, scale=scales, zero_point=self.sample_integer(100, 150) * is_unsigned, axis=axis
            ),
            self.graph.constant(bias, scale=np.float32(scales) * np.float32(x.spec.scale)),
            self.sample_spec(12),
        )

    def sample_activation(self):
        return {"fused_activation_function": self.choose_one(("NONE", "NONE", "RELU", "RELU6", "RELU_N1_TO_1"))}

    def sample_window(self):
        strides = {f"stride_{axis}": self.choose_one((1, 1, 2, 3)) for axis in "hw"}
        return {"padding": self.choose_one(("SAME", "VALID")), **strides, **self.sample_activation()}

    def try_op(self):
        generator, rank, is_exact, is_discontinuous, kinds = self.choose_one(OP_GENERATORS)
        x = self.nodes[-1] if self.rng.random() < 0.7 else self.choose_one(self.nodes)
        if self.kind not in kinds or x.spec.dtype != self.kind or not x.rank or rank not in (None, x.rank):
            return
        saved = {key: copy.copy(value) for key, value in vars(self.graph.graph).items()}, len(self.inputs)
        name, operands, spec, options = generator(self, x)
        nodes = [operand for operand in operands if isinstance(operand, Node)]
        indices = [operand.index if isinstance(operand, Node) else operand for operand in operands]
        spec, has_exact_inputs = spec or x.spec, all(node.is_exact for node in nodes)
        result = self.graph.op(name, indices, spec, **options)
        if (has_exact_inputs or not is_discontinuous) and (array := self.compute_value(result)) is not None:
            self.nodes.append(Node(result, array, spec, array.dtype.kind != "f" or (is_exact and has_exact_inputs)))
            self.used.update(indices)
            self.names.append(name)
        else:
            vars(self.graph.graph).update(saved[0])
            del self.inputs[saved[1] :]

    def compute_value(self, tensor):
        try:
            ((array,),) = run_interpreter(create_reference_interpreter(self.graph.build([tensor])), [self.inputs])
        except RuntimeError, ValueError:
            return None
        is_bounded = array.dtype.itemsize < 4 or np.abs(array).max(initial=0) <= MAX_FLOAT
        return array if 0 < array.size <= MAX_ELEMENTS and is_bounded else None


FLOAT, SCALED = ("float32",), ("float32", "int8", "uint8", "int16")


@register_generator(is_exact=False, kinds=SCALED)
def generate_activation(g, x):
    name = g.choose_one(("RELU", "RELU6", "LOGISTIC", "TANH", "HARD_SWISH", "LEAKY_RELU", "SOFTMAX"))
    options = {"LEAKY_RELU": {"alpha": 0.2}, "SOFTMAX": {"beta": 1.0}}.get(name, {})
    if not g.is_quantized or name not in ("LOGISTIC", "TANH", "SOFTMAX"):
        return name, [x], g.sample_spec(), options
    min_value, is_signed = np.iinfo(g.kind).min, name == "TANH"
    spec = (
        Spec("int16", 2**-15) if g.kind == "int16" else Spec(g.kind, 2 ** (is_signed - 8), min_value + 128 * is_signed)
    )
    return name, [x], spec, options


@register_generator(is_exact=False, kinds=FLOAT)
def generate_unary(g, x):
    return g.choose_one(("SIN", "COS", "ELU", "GELU", "SQUARE", "LOG_SOFTMAX", "ABS", "NEG")), [x], None, {}


@register_generator(is_discontinuous=True, kinds=FLOAT)
def generate_rounding(g, x):
    return g.choose_one(("FLOOR", "CEIL", "ROUND", "SIGN")), [x], None, {}


def sample_broadcastable_shape(g, x):
    return (
        x.shape if g.sample_integer(0, 1) else [g.choose_one((1, n, n)) for n in x.shape[g.sample_integer(0, x.rank) :]]
    )


@register_generator(is_exact=False)
@register_generator(is_exact=False)
def generate_arithmetic(g, x):
    operands = [x, g.sample_operand(sample_broadcastable_shape(g, x))][:: g.choose_one((1, -1))]
    return g.choose_one(("ADD", "SUB", "MUL")), operands, g.sample_spec(16), g.sample_activation()


@register_generator()
def generate_min_max(g, x):
    return (
        g.choose_one(("MAXIMUM", "MINIMUM")),
        [x, g.sample_operand(sample_broadcastable_shape(g, x), x.spec)],
        None,
        {},
    )


@register_generator(is_discontinuous=True, kinds=("float32", "int32", "int8"))
def generate_comparison(g, x):
    return (
        g.choose_one(("LESS", "EQUAL", "GREATER_EQUAL")),
        [x, g.sample_operand(sample_broadcastable_shape(g, x), x.spec)],
        Spec("bool"),
        {},
    )


@register_generator(is_discontinuous=True, kinds=("float32", "int32", "int8", "uint8"))
def generate_arg_min_max(g, x):
    axis = g.graph.constant(g.sample_integer(-x.rank, x.rank - 1))
    return g.choose_one(("ARG_MAX", "ARG_MIN")), [x, axis], Spec("int64"), {"output_type": get_type_code("int64")}


@register_generator(is_exact=False)
def generate_reduction(g, x):
    name, axes = (
        g.choose_one(("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN")),
        g.rng.permutation(x.rank)[: g.sample_integer(1, x.rank)],
    )
    spec = g.sample_spec(8) if name in ("MEAN", "SUM") else None
    return name, [x, g.graph.constant(axes, np.int32)], spec, {"keep_dims": g.choose_one((False, True))}


@register_generator(is_exact=False, kinds=("float32", "int32"))
def generate_cumsum(g, x):
    options = {"exclusive": g.choose_one((False, True)), "reverse": g.choose_one((False, True))}
    return "CUMSUM", [x, g.graph.constant(g.sample_integer(0, x.rank - 1))], None, options


@register_generator()
def generate_reshape(g, x):
    extents = [*g.rng.permutation(x.shape), 1, 1, 1]
    shape = g.choose_one((extents[:4], [-1, x.shape[-1]], [1, -1, *extents[:2]], extents[: x.rank]))
    return "RESHAPE", [x, g.graph.constant(shape, np.int32)], None, {}


@register_generator()
def generate_transpose(g, x):
    return "TRANSPOSE", [x, g.graph.constant(g.rng.permutation(x.rank), np.int32)], None, {}


@register_generator()
def generate_strided_slice(g, x):
    bounds = [[g.sample_integer(-n, n - 1) for n in x.shape] for _ in range(2)]
    strides = [g.choose_one((1, 1, 1, 2, 3, -1, -2)) for _ in x.shape]
    masks = {name: g.sample_integer(0, 31) | g.sample_integer(0, 31) for name in ("begin_mask", "end_mask")}
    return "STRIDED_SLICE", [x, *map(g.graph.constant, (*bounds, strides))], None, masks


@register_generator()
def generate_dynamic_slice(g, x):
    sizes = [g.choose_one((n, g.sample_integer(1, n))) for n in x.shape]
    starts = np.int32([g.sample_integer(0, n - size) for n, size in zip(x.shape, sizes, strict=True)])
    return "SLICE", [x, g.add_input(starts.shape, Spec("int32"), starts), g.graph.constant(sizes)], None, {}


@register_generator()
def generate_pad(g, x):
    paddings = g.graph.constant([[min(g.choose_one((0, 0, 1, 2)), n - 1) for _ in range(2)] for n in x.shape])
    name, options = g.choose_one(
        (("PAD", {}), ("PAD", {}), ("MIRROR_PAD", {"mode": g.choose_one(("REFLECT", "SYMMETRIC"))}))
    )
    return name, [x, paddings], None, options


@register_generator()
def generate_concatenation(g, x):
    axis = g.sample_integer(0, x.rank - 1)
    shape = [g.choose_one((n, 1, 3, 8)) if dimension == axis else n for dimension, n in enumerate(x.shape)]
    return "CONCATENATION", [x, g.sample_operand(shape, x.spec)][:: g.choose_one((1, -1))], None, {"axis": axis}


@register_generator()
def generate_tile(g, x):
    return "TILE", [x, g.graph.constant([g.choose_one((1, 1, 2, 3)) for _ in x.shape])], None, {}


@register_generator()
def generate_gather(g, x):
    axis = g.sample_integer(0, x.rank - 1)
    index_values = g.rng.integers(0, x.shape[axis], [g.sample_integer(1, 9)] * (x.rank < 5), np.int32)
    indices = (
        g.add_input(np.shape(index_values), Spec("int32"), np.asarray(index_values))
        if g.sample_integer(0, 1)
        else g.graph.constant(index_values)
    )
    return "GATHER", [x, indices], None, {"axis": axis}


@register_generator(rank=4, is_exact=False, kinds=SCALED)
def generate_resize(g, x):
    name, size = (
        g.choose_one(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")),
        [g.choose_one((2 * n, g.sample_integer(1, 9))) for n in x.shape[1:3]],
    )
    return (
        name,
        [x, g.graph.constant(size)],
        None,
        g.choose_one(({}, {"align_corners": True}, {"half_pixel_centers": True})),
    )


@register_generator(rank=4, is_exact=False, kinds=SCALED)
def generate_pool(g, x):
    sizes = {
        "filter_height": g.sample_integer(1, min(4, x.shape[1])),
        "filter_width": g.sample_integer(1, min(4, x.shape[2])),
    }
    return g.choose_one(("MAX_POOL_2D", "AVERAGE_POOL_2D")), [x], None, sizes | g.sample_window()


@register_generator(rank=4, is_exact=False, kinds=SCALED)
@register_generator(rank=4, is_exact=False, kinds=SCALED)
@register_generator(rank=4, is_exact=False, kinds=SCALED)
def generate_convolution(g, x):
    sizes = g.choose_one(((1, 1), (3, 3), (g.sample_integer(1, 5), g.sample_integer(1, 5))))
    options = g.sample_window() | {f"dilation_{axis}_factor": g.choose_one((1, 1, 1, 2)) for axis in "hw"}
    if g.sample_integer(0, 1):
        filter, bias, spec = g.add_weights(x, (g.choose_one(EXTENTS), *sizes, x.shape[3]), 0)
        return "CONV_2D", [x, filter, bias], spec, options
    multiplier = g.choose_one((1, 1, 1, 2, 3))
    filter, bias, spec = g.add_weights(x, (1, *sizes, x.shape[3] * multiplier), 3)
    return "DEPTHWISE_CONV_2D", [x, filter, bias], spec, options | {"depth_multiplier": multiplier}


@register_generator(rank=4, is_exact=False, kinds=SCALED)
def generate_transposed_convolution(g, x):
    units, options = g.choose_one(EXTENTS), g.sample_window() | {"padding": "SAME"}
    filter, bias, spec = g.add_weights(x, (units, g.sample_integer(1, 4), g.sample_integer(1, 4), x.shape[3]), 0)
    shape = [x.shape[0], x.shape[1] * options["stride_h"], x.shape[2] * options["stride_w"], units]
    return "TRANSPOSE_CONV", [g.graph.constant(shape), filter, x, bias], spec, options


@register_generator(is_exact=False, kinds=SCALED)
def generate_fully_connected(g, x):
    filter, bias, spec = g.add_weights(x, (g.choose_one(EXTENTS), x.shape[-1]), 0)
    return (
        "FULLY_CONNECTED",
        [x, filter, bias],
        spec,
        {"keep_num_dims": g.choose_one((False, True)), **g.sample_activation()},
    )


@register_generator(is_exact=False, kinds=("float32", "int8"))
def generate_batch_matmul(g, x):
    is_transposed = g.choose_one((False, True))
    matrix = (x.shape[-1], g.choose_one(EXTENTS))[:: -1 if is_transposed else 1]
    return (
        "BATCH_MATMUL",
        [x, g.sample_operand((*g.choose_one(((), x.shape[:-2])), *matrix))],
        g.sample_spec(40),
        {"adj_y": is_transposed},
    )


def allocate_guarded(size, at_end, alignment=1):
    """Returns `size` bytes that are followed by a guard page if `at_end`, and otherwise preceded by one."""
    page = mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, (size // page + 3) * page), np.uint8)
    for start in (0, memory.size - page):
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(get_address(memory) + start), ctypes.c_size_t(page), 0)
    start = (memory.size - page - size) // alignment * alignment if at_end else page
    return memory[start : start + size]


def run_guarded(executable, arrays, at_end):
    call = executable.create_call()
    templates = (*call.inputs, *call.outputs)
    buffers = [
        allocate_guarded(template.nbytes, at_end).view(template.dtype).reshape(template.shape) for template in templates
    ]
    for buffer, array in zip(buffers, arrays, strict=False):
        buffer[...] = array
    arena, weights = (
        allocate_guarded(size, at_end, 64) for size in (executable.metadata["arena_bytes"], executable.weights.size)
    )
    arena[:], weights[:] = 0xFF, executable.weights
    call.frame[abi.FRAME_WORDS :] = [get_address(buffer) for buffer in buffers]
    call.frame[abi.ARENA], call.frame[abi.WEIGHTS] = get_address(arena), get_address(weights)
    call.run()
    for buffer, array in zip(buffers, arrays, strict=False):
        assert buffer.tobytes() == array.tobytes(), "an input was overwritten"
    return buffers[len(arrays) :]


def run_with_lengths(graph):
    """Runs with one input axis as a run-time length and random bytes in its padding. Returns None if unsupported."""
    inputs, rng = graph.inputs, graph.rng
    axis = graph.choose_one([axis for axis, n in enumerate(inputs[0].shape) if n > 1] or [0])
    lengths = tuple((index, axis) for index, x in enumerate(inputs) if x.shape[axis:][:1] == inputs[0].shape[axis:][:1])
    padded_shapes = [x.shape for x in inputs]
    for index, _ in lengths:
        padded_shapes[index] = (
            *padded_shapes[index][:axis],
            padded_shapes[index][axis] + graph.choose_one((0, 5, 12, 12, 12, 40)),
            *padded_shapes[index][axis + 1 :],
        )
    engine = Engine(read_model(graph.content), 1)
    if inputs[0].shape[axis] == 1 or set(engine.get_value_inputs("main")) & {index for index, _ in lengths}:
        return None
    try:
        executable = engine.specialize(engine.create_request("main", padded_shapes, inputs)._replace(lengths=lengths))
    except ModelError:
        return None
    call = executable.create_call()
    for buffer in (*call.inputs, *call.outputs):
        buffer.reshape(-1).view(np.uint8)[:] = rng.integers(0, 2 if buffer.dtype == bool else 256, buffer.nbytes)
    call.infer_extents([x.shape for x in inputs])
    inferred_shapes = [result.shape for result in call.get_results()]
    call.copy_inputs(inputs)
    padded_outputs = run_guarded(executable, call.inputs, graph.sample_integer(0, 1))
    results = slice_to_extents(padded_outputs, executable.extents)
    assert inferred_shapes == [result.shape for result in results]
    return results


def check_graph(seed):
    graph = RandomGraph(seed)
    content, inputs = graph.content, graph.inputs
    (expected,) = run_interpreter(create_reference_interpreter(content), [inputs])
    tolerance = TOLERANCE * max(1, *(np.abs(node.array.astype(float)).max() for node in graph.nodes))
    try:
        executable = compile_module(func.get_module(lower_first_subgraph(content, inputs)), threads=1 + seed % 2)
        results = {"the evaluator": run_evaluator(content, [inputs])[0]}
        results |= {f"native code, guard {end}": run_guarded(executable, inputs, end) for end in (0, 1)}
        if with_lengths := run_with_lengths(graph):
            results["native code with run-time lengths"] = with_lengths
        for engine, actual in results.items():
            for actual_output, expected_output, node in zip(actual, expected, graph.outputs, strict=True):
                assert (actual_output.dtype, actual_output.shape) == (expected_output.dtype, expected_output.shape), (
                    engine
                )
                max_error = np.abs(actual_output.astype(float) - expected_output).max()
                assert max_error <= (0 if node.is_exact else tolerance), (
                    f"{engine}: tensor {node.index} has an error of {max_error}"
                )
    except Exception as error:
        error.add_note(f"seed {seed}: {graph.kind}{inputs[0].shape} {' '.join(graph.names)}")
        raise


def _check_seeds(progress, failures, end):
    while (seed := progress.value) < end:
        try:
            check_graph(seed)
        except Exception as error:
            failures.value += 1
            print(*reversed(traceback.format_exception_only(error)), sep="  ", end="", flush=True)
        progress.value += 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="seed")
    parser.add_argument("--count", type=int, default=1000)
    options = parser.parse_args()
    progress, failures = multiprocessing.Value("q", options.first), multiprocessing.Value("q", 0)
    while progress.value < (end := options.first + options.count):  # a crash terminates only the child
        child = multiprocessing.Process(target=_check_seeds, args=(progress, failures, min(end, progress.value + 500)))
        child.start()
        child.join()
        if child.exitcode:
            print(f"seed {progress.value}: the process exited with code {child.exitcode}", flush=True)
            progress.value, failures.value = progress.value + 1, failures.value + 1
        print(f"{failures.value} of {progress.value - options.first} graphs failed", flush=True)
    sys.exit(bool(failures.value))


if __name__ == "__main__":
    main()
