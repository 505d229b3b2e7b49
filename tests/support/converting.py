"""Small float models to convert, and helpers that run the converted models in LiteRT."""

import numpy as np

from support.modules import build_module
from support.oracles import litert_interpreter as interpreter
from support.oracles import litert_schema as litert
from tensorkiln.dialects import tfl
from tensorkiln.dialects.tfl import lite
from tensorkiln.formats.tflite.writer import write_model
from tensorkiln.ir import build_region, create_op
from tensorkiln.ir.types import F32


def serialize_model(body, *shapes, element=F32):
    """Returns `body` serialized as a .tflite file, without running any pass."""
    return write_model(build_module(body, *shapes, element=element))


def sample_normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def create_weights(*shape, seed=0):
    return lite.constant(sample_normal(*shape, seed=seed) / np.float32(np.prod(shape[1:]) ** 0.5))


def build_conv(x, channels=4, size=3, padding="SAME", groups=1, **options):
    filter = create_weights(channels, size, size, x.partial_shape[-1] // groups)
    return lite.build_op("conv_2d", x, filter, create_weights(channels), padding=padding, **options)


def build_depthwise(x, multiplier=1, padding="SAME", **options):
    channels = x.partial_shape[-1] * multiplier
    parameters = create_weights(1, 3, 3, channels), create_weights(channels)
    return lite.build_op("depthwise_conv_2d", x, *parameters, padding=padding, depth_multiplier=multiplier, **options)


def build_dense(x, units=4, **options):
    filter = create_weights(units, x.partial_shape[-1])
    return lite.build_op("fully_connected", x, filter, tfl.no_value(), keep_num_dims=x.rank != 2, **options)


def build_loop(count, carried, step):
    """Builds a `tfl.while` of `count` iterations. `step` receives the induction variable and the carried values."""
    initial = [lite.index(0), *carried]
    types = [value.type for value in initial]
    regions = [
        build_region(types, lambda i, *_: lite.less(i, lite.index(count)), "tfl.yield"),
        build_region(types, lambda i, *values: [lite.add(i, 1), *step(i, *values)], "tfl.yield"),
    ]
    return create_op("tfl.while", initial, types, {}, regions).results[1:]


def parse_litert_model(content):
    return litert.ModelT.InitFromPackedBuf(content, 0)


def get_builtin_names(content):
    model = parse_litert_model(content)
    codes = [model.operatorCodes[op.opcodeIndex] for graph in model.subgraphs for op in graph.operators or ()]
    op_names = {code: name for name, code in vars(litert.BuiltinOperator).items() if name.isupper()}
    return [op_names[code.builtinCode] for code in codes]


def create_litert_runner(content, kernels="AUTO"):
    """Returns the default signature as a function from arrays to a list of arrays."""
    resolver = getattr(interpreter.OpResolverType, kernels)
    runner = interpreter.Interpreter(model_content=content, experimental_op_resolver_type=resolver)
    signature, definition = runner.get_signature_runner("serving_default"), parse_litert_model(content).signatureDefs[0]

    def run_signature(*arrays):
        results = signature(**{item.name.decode(): x for item, x in zip(definition.inputs, arrays, strict=True)})
        return [results[item.name.decode()] for item in definition.outputs]

    return run_signature


def compute_rms_error(actual, expected):
    return float(np.linalg.norm(np.subtract(actual, expected)) / np.linalg.norm(expected))
