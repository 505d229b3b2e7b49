"""Running a function of standard StableHLO ops on one of jax's devices."""

import contextlib
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

from tensorkiln.dialects import func
from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.errors import InputError, UnsupportedError
from tensorkiln.formats.mlir.printer import print_op
from tensorkiln.ir import Operation, Value, compact_array, insert_before
from tensorkiln.ir.types import Array, get_tensor_type

MAX_INLINE_ELEMENTS = 16  # larger constants become device-resident arguments instead of inline text
_OPTIONS = {
    "xla_cpu_experimental_ynn_fusion_type": "",  # in jaxlib 0.10, some fusions of a pooling and a pad are wrong
    "xla_allow_excess_precision": False,
    "xla_cpu_enable_fast_min_max": False,
    "xla_gpu_enable_fast_min_max": False,
}


def find_devices(platform: str | None) -> list[Any]:
    """Returns the local devices of `platform`, or of jax's default platform if it is None."""
    try:
        import jax
    except ImportError:
        raise UnsupportedError('the xla device needs jax: pip install ".[xla]"') from None
    try:
        return list(jax.local_devices(backend=platform))
    except RuntimeError:
        raise InputError(f"jax finds no {platform or 'usable'} device on this machine") from None


def _compile_text(text: str, device: Any, options: Mapping[str, object]) -> Any:
    from jax.extend.backend import get_compile_options

    settings = get_compile_options(1, 1, device_assignment=[[device.id]], env_options_overrides=dict(options))
    return device.client.compile_and_load(text, [device], settings)


@functools.cache
def _get_supported_options(device: Any) -> dict[str, object]:
    """Returns the `_OPTIONS` that `device` accepts. They vary by XLA version, and an unknown one is an error."""
    import jax

    supported = {}
    for name, value in _OPTIONS.items():
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            _compile_text("func.func @main() { return }", device, {name: value})
            supported[name] = value
    return supported


class XlaFunction:
    def __init__(self, function: Operation, device: Any) -> None:
        import jax

        self.device, self._process = device, os.getpid()
        text, weights = _extract_weights(function)
        self._weights = [self.to_device(array) for array in weights]
        try:
            self._executable = _compile_text(text, device, _get_supported_options(device))
        except jax.errors.JaxRuntimeError as error:
            raise UnsupportedError(f"XLA cannot compile the model: {str(error).splitlines()[0]}") from None

    def to_device(self, array: Array) -> Any:
        import jax

        if os.getpid() != self._process:
            raise UnsupportedError("XLA is not fork-safe; start the process with `spawn`")
        with jax.enable_x64(True):  # or jax narrows 64-bit arrays
            return jax.device_put(array, self.device)

    def __call__(self, arguments: Sequence[Any]) -> Sequence[Any]:
        """`arguments` and the results are device arrays. Execution is asynchronous."""
        results: Sequence[Any] = self._executable.execute([*arguments, *self._weights])
        return results


def _extract_weights(function: Operation) -> tuple[str, list[Array]]:
    module, weights = func.create_module(), []
    main = module.body.insert(function.clone({}))
    main.attributes = {"sym_name": "main"}
    for op in main.body.walk():
        op.attributes = {name: value for name, value in op.attributes.items() if not name.startswith(("tac.", "tk."))}
        if op.name == "stablehlo.constant" and (compacted := compact_array(op["value"])).size > 1:
            with insert_before(op):
                if compacted.size > MAX_INLINE_ELEMENTS:
                    weights.append(compacted)
                    main.body.arguments.append(source := Value(get_tensor_type(compacted)))
                else:
                    source = hlo.constant(compacted)
                op.replace([hlo.broadcast_to(source, op.result.shape)])
    func.update_type(main)
    return print_op(module), weights
