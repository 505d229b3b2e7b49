"""Every pass, by pipeline, in execution order.

A pipeline's parameters are the options of its passes. Each builder imports its passes lazily, so that a compilation
loads only the ones that it runs.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING

from tensorkiln.compiler.pass_manager import Pass, Pipeline, run_pipeline
from tensorkiln.dialects.func import inlining
from tensorkiln.errors import InputError
from tensorkiln.evaluate import folding_rules
from tensorkiln.transforms.decompose import check
from tensorkiln.transforms.decompose import passes as stages

if TYPE_CHECKING:
    from tensorkiln.backends.cpu.targets import CpuTarget
    from tensorkiln.codegen.backend import Backend
    from tensorkiln.partition.description import Device
    from tensorkiln.quantization.options import QuantizationOptions

# fmt: off
INLINE = Pass("inline", inlining.inline_calls, "Replace calls and composites by their bodies")
FOLD = Pass("fold", folding_rules.fold_constants, "Evaluate the ops whose operands are constants")
FLATTEN_TUPLES = Pass("stablehlo-flatten-tuples", stages.flatten_tuples, "Replace tuples by their elements")

# For a StableHLO source model: to non-quantized tensor types and static shapes.
NORMALIZE_STABLEHLO: Pipeline = (
    INLINE,
    FLATTEN_TUPLES,
    Pass("stablehlo-expand-quantized", stages.expand_quantized_ops, "Compute on quantized types in float"),
    Pass("stablehlo-expand-rare", stages.expand_rare_ops,
         "Refine dynamic shapes, and decompose batch norms and other rare ops"),
)

# To the ops and types that kernel generators support.
DECOMPOSE_STABLEHLO: Pipeline = (
    *NORMALIZE_STABLEHLO,
    Pass("chlo-expand", stages.expand_chlo_ops, "Decompose CHLO's ops on real numbers"),
    Pass("stablehlo-expand-fft", stages.expand_fft, "Decompose Fourier transforms into small matrix products"),
    Pass("stablehlo-split-complex", stages.split_complex_tensors, "Replace complex tensors by pairs of real ones"),
    Pass("stablehlo-widen", stages.widen_narrow_types, "Compute on 16-bit floats and sub-byte integers in wider types"),
    Pass("stablehlo-check-expanded", check.check_legality, "Reject the ops that no kernel generator supports"),
)


def build_flex_pipeline() -> Pipeline:
    from tensorkiln.transforms.tf import flex

    return (Pass("tfl-lift-flex-ops", flex.lift_flex_ops, "Replace Flex ops by the tf ops that they hold"),)


def build_tf_import_pipeline() -> Pipeline:
    """From TensorFlow's graphs to functions. It needs no shapes, and ends with the error for all unsupported ops."""
    from tensorkiln.transforms.tf import canonicalize, executor, functional, support, tpu

    return (
        Pass("tf-executor-graph-pruning", executor.prune_graphs, "Erase the nodes that no fetched tensor depends on"),
        Pass("tf-executor-to-functional-conversion", executor.convert_to_functional,
             "Sort a graph's ops, and turn its frames and switches into loops and branches"),
        Pass("tf-functional-control-flow-to-regions", functional.convert_to_regions,
             "Convert While, If and Case to regions"),
        INLINE,
        Pass("tf-tpu-cluster-formation", tpu.form_clusters, "Check TPU replication, and form its clusters"),
        Pass("tf-replicate-to-copies", tpu.unroll_replicas, "Replace replicated regions by a copy per replica"),
        Pass("canonicalize", canonicalize.canonicalize, "Fold constants, erase identities and simplify control flow"),
        Pass("tf-check-support", support.check_support,
             "Reject a model with one error that lists all its unsupported ops"),
    )


def build_tf_normalization_pipeline() -> Pipeline:
    """From TensorFlow's graphs to dense tensors and structured control flow."""
    from tensorkiln.transforms.tf import batch_norm, decompose, functional, shape_inference, variables

    return (
        *(import_pipeline := build_tf_import_pipeline()),
        Pass("tf-freeze-variables", variables.freeze_variables,
             "Turn read-only variables into constants, and others into state"),
        Pass("tf-shape-inference", shape_inference.infer_shapes, "Refine types, through control flow too"),
        Pass("tf-tensor-list-ops-decomposition", decompose.decompose_variants,
             "Decompose lists, stacks and maps into tensors"),
        get_pass("canonicalize", import_pipeline),
        Pass("tf-fold-batch-norms", batch_norm.fold_batch_norms, "Fold batch normalization into the preceding weights"),
        Pass("tf-control-flow-to-tfl", functional.convert_to_tfl, "Rewrite loops and branches as tfl.while and tfl.if"),
    )


def build_tf_lowering_pipeline() -> Pipeline:
    """From TensorFlow to `tfl`, for compiling."""
    from tensorkiln.lowering.tf_to_tfl import legalize

    return (
        *build_tf_normalization_pipeline(),
        Pass("tf-lower", legalize.lower_to_tfl, "Rewrite the tf ops that tfl expresses as efficiently as StableHLO"),
    )


def build_tf_to_tfl_pipeline() -> Pipeline:
    """From TensorFlow to `tfl`, for a .tflite file."""
    from tensorkiln.lowering.tf_to_tfl import legalize
    from tensorkiln.transforms.tfl import prepare

    to_builtins = Pass("tf-to-builtin-ops", legalize.legalize_to_tfl, "Rewrite tf tensor ops as LiteRT's builtin ops")
    return (
        *build_tf_normalization_pipeline(),
        Pass("tfl-prepare-tf", prepare.prepare_module, "Rewrite tf ops into the patterns that LiteRT has one op for"),
        Pass("tfl-legalize-tf", (_build_tf_normalization_pass(), to_builtins),
             "Rewrite tf ops as LiteRT's builtin ops"),
    )


def _build_tf_normalization_pass() -> Pass:
    from tensorkiln.lowering.tf_to_stablehlo import has_graph_ops

    return Pass("tf-normalize", build_tf_normalization_pipeline(),
                "Remove graphs, calls, variables and lists, if there are any", has_graph_ops)


def build_tfl_export_passes() -> Pipeline:
    """`convert` selects from these, by format."""
    from tensorkiln.transforms.tfl import kernel_legalization, optimize, variables

    return (
        Pass("tfl-optimize", optimize.optimize_module, "Fold, fuse and simplify tfl ops"),
        Pass("tfl-fit-kernels", kernel_legalization.legalize_for_kernels,
             "Legalize types and ranks for LiteRT's kernels, or reject"),
        Pass("tfl-state-to-variables", variables.lower_state, "Store state in LiteRT's resource variables"),
    )


def build_quantization_passes(options: QuantizationOptions) -> Pipeline:
    """`convert` selects from these, by quantization mode."""
    from tensorkiln.quantization import integer, prepare, storage

    return (
        Pass("tfl-prepare-quantize", prepare.prepare_module,
             "Turn fake-quant ops into quantized types, and prefer ops that have integer kernels"),
        Pass("tfl-quantize", partial(integer.quantize_module, options=options),
             "Compute in integers wherever all of an op's ranges are known"),
        Pass("tfl-quantize-dynamic-range", partial(storage.store_int8, options=options),
             "Store weights as int8, and compute in float"),
        Pass("tfl-quantize-float16", partial(storage.store_float16, options=options), "Store constants as float16"),
    )


def build_tfl_lowering_pipeline() -> Pipeline:
    """From `tfl` to StableHLO. Shapes are static from here on."""
    from tensorkiln.lowering.tfl_to_stablehlo import legalize

    normalize_stablehlo = partial(run_pipeline, pipeline=NORMALIZE_STABLEHLO)  # for the modules in XlaCallModule ops
    return (
        INLINE,
        Pass("tfl-legalize-to-stablehlo", partial(legalize.legalize_with_modules, normalize=normalize_stablehlo),
             "Lower tfl ops to StableHLO on unquantized types, inferring every shape from the arguments'"),
    )


def build_partition_pipeline(accelerator: Device) -> Pipeline:
    from tensorkiln.partition import subgraphs

    return (
        Pass("tac-target-annotation", partial(subgraphs.annotate_devices, accelerator=accelerator),
             "Mark each op with its preferred device"),
        Pass("tac-raise-target-subgraphs", subgraphs.raise_subgraphs, "Outline each device's ops into functions"),
        Pass("tac-fold-constants-to-subgraph", subgraphs.fold_constants, "Move constants into the subgraphs"),
        Pass("tac-get-alternative-subgraph", partial(subgraphs.add_alternatives, accelerator=accelerator),
             "Legalize a copy of each subgraph for each device"),
    )


def build_device_assignment_pipeline(accelerator: Device, host: Device) -> Pipeline:
    from tensorkiln.partition import assignment, costs

    return (
        Pass("tac-compute-cost", partial(costs.compute_costs, accelerator=accelerator, host=host),
             "Estimate each subgraph's time, in microseconds"),
        Pass("tac-pick-subgraphs", partial(assignment.pick_subgraphs, accelerator=accelerator),
             "Call the cheapest alternatives, including transfers"),
    )


def build_cpu_optimization_pipeline(target: CpuTarget) -> Pipeline:
    """StableHLO to StableHLO, ending in the ops and operand types that the CPU's generators support."""
    from tensorkiln.backends.cpu.transforms import target_legalization, tile_and_fuse
    from tensorkiln.transforms.stablehlo import axes, hoisting, requantize, simplify, state, tabulate, transposes
    from tensorkiln.transforms.tiling import batch_tiling, prefixes

    simplification = Pass("stablehlo-simplify", simplify.simplify, "Fold, simplify and eliminate common subexpressions")
    return (
        Pass("tk-promote-state", state.promote_state, "Read state at a function's start and write it at its end"),
        Pass("stablehlo-order-axes", axes.order_axes, "Canonicalize the axis order of contractions"),
        simplification,
        Pass("stablehlo-sink-transposes", transposes.sink_transposes,
             "Move transposes past the ops that follow them, until they cancel"),
        Pass("stablehlo-hoist-projections", hoisting.hoist_projections, "Hoist a loop's input projections"),
        Pass("tk-loop-over-prefixes", prefixes.loop_over_prefixes, "Compute only the rows in use"),
        Pass("tk-tile-batch", partial(batch_tiling.tile_batch, cache_bytes=target.l2_bytes),
             "Tile a large batch to fit the cache"),
        Pass("tk-tabulate", tabulate.tabulate_chains, "Turn long functions of one 8-bit value into lookup tables"),
        Pass("tk-tile-and-fuse", partial(tile_and_fuse.tile_and_fuse, target=target),
             "Tile and fuse chains of image layers"),
        Pass("tk-legalize-for-target", partial(target_legalization.legalize_for_target, target=target),
             "Choose each contraction's operand types and algorithm"),
        simplification,
        Pass("tk-expand-requantize", requantize.lower_requantize, "Decompose requantization into its cheapest form"),
        simplification,
    )


def build_dispatch_pipeline(backend: Backend, profile: bool = False) -> Pipeline:
    """From StableHLO to the kernel dialect."""
    from tensorkiln.codegen import arena, bufferize, dispatch_formation, emit
    from tensorkiln.codegen.backend import assign_schedules
    from tensorkiln.transforms.stablehlo import rounding

    return (
        Pass("tk-mark-rounded-products", rounding.mark_rounded_products,
             "Keep products that become integers out of fused multiply-adds"),
        Pass("dispatch-form", partial(dispatch_formation.form_dispatches, backend=backend),
             "Fuse ops into dispatches, and assign layouts"),
        Pass("dispatch-assign-schedules", partial(assign_schedules, backend=backend),
             "Complete each dispatch's schedule from the backend's cost model"),
        Pass("dispatch-bufferize", bufferize.bufferize_in_place, "Update loop variables and state in place"),
        Pass("dispatch-assign-arena", arena.assign_arena, "Assign each temporary buffer an offset"),
        Pass("dispatch-to-kernels", partial(emit.emit_kernels, backend=backend, profile=profile),
             "Generate the kernels and the entry points"),
    )


def build_selection_pipeline(backend: Backend) -> Pipeline:
    """Runs on each partition of a program, including the runtime, just before LLVM emission."""
    return (Pass("k-select-instructions", backend.select_instructions, "Rewrite kernel ops into the target's"),)


def _build_compatibility_passes() -> Pipeline:
    """For `opt` alone, under TensorFlow's names."""
    *_, lower_tf = pipeline = build_tf_lowering_pipeline()
    decomposition = get_pass("tf-tensor-list-ops-decomposition", pipeline)
    kinds = "tensor-array", "tensor-map", "stack"
    return (
        *(decomposition._replace(name=f"tf-{kind}-ops-decomposition") for kind in kinds),
        Pass("xla-legalize-tf", (_build_tf_normalization_pass(), lower_tf, *build_tfl_lowering_pipeline()),
             "Rewrite tf ops as StableHLO"),
    )
# fmt: on


def iterate_passes() -> Iterator[Pass]:
    """Yields every pass with its default options, which are this machine's. A pass may appear more than once."""
    yield from (FOLD, *DECOMPOSE_STABLEHLO, *build_tfl_lowering_pipeline())

    from tensorkiln.backends.cpu import targets
    from tensorkiln.backends.cpu.backend import CpuBackend

    backend = CpuBackend(targets.detect_host_target())
    yield from (*build_cpu_optimization_pipeline(backend.target), *build_dispatch_pipeline(backend))
    yield from (*build_selection_pipeline(backend), *build_flex_pipeline(), *build_tf_lowering_pipeline())
    for entry in (*build_tf_to_tfl_pipeline(), *_build_compatibility_passes()):
        yield from (entry, *(() if callable(entry.body) else entry.body))

    from tensorkiln.partition.description import CPU, DEFAULT
    from tensorkiln.quantization.options import QuantizationOptions

    yield from (*build_tfl_export_passes(), *build_quantization_passes(QuantizationOptions()))
    yield from (*build_partition_pipeline(DEFAULT), *build_device_assignment_pipeline(DEFAULT, CPU))


def get_pass(name: str, passes: Iterable[Pass] | None = None) -> Pass:
    """Looks `name` up in `passes`, or else in the entire table."""
    for entry in iterate_passes() if passes is None else passes:
        if entry.name == name:
            return entry
    raise InputError(f"there is no pass {name!r}; `tensorkiln opt --list-passes` lists them")
