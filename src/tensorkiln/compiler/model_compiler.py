"""The compiler's implementation of `loader.requests`."""

import os
from collections.abc import Callable, Sequence

import numpy as np

from tensorkiln.backends.cpu.targets import CpuTarget
from tensorkiln.compiler import lengths, sources
from tensorkiln.compiler.garbage_collection import raise_gc_threshold
from tensorkiln.compiler.lowering import lower_module
from tensorkiln.compiler.progress import show_progress
from tensorkiln.compiler.signatures import describe_model
from tensorkiln.dialects import func
from tensorkiln.ir import Operation
from tensorkiln.loader.lengths import Lengths, Plan
from tensorkiln.loader.requests import CompiledLibrary, CompileRequest, Description
from tensorkiln.loader.signature import TensorInfo
from tensorkiln.loader.source import Source


class ModelCompiler:
    """Reads a model once, and compiles any number of requests from it. `edit` is applied before lowering."""

    def __init__(
        self,
        source: Source | Operation,
        edit: Callable[[Operation], None] | None = None,
        target: CpuTarget | None = None,
    ) -> None:
        self._source, self._edit, self._target = source if isinstance(source, Source) else Source(b""), edit, target
        self._modules: dict[str | None, tuple[Operation, list[str]]] = {}  # by requested signature, with all keys
        if isinstance(source, Operation):
            self._modules[None] = source, list(func.get_entry_points(source))
        self._trial: dict[object, Operation] = {}  # the last module that `plan_lengths` lowered

    def read_module(self, signature: str | None = None) -> tuple[Operation, list[str]]:
        """Returns a copy of a module that defines `signature`, and the keys of all the model's signatures."""
        if signature not in self._modules:
            # A SavedModel's module defines one signature, and any other format's defines all supported ones.
            loaded = list(self._modules.values())  # another thread may add one
            defining = (entry for entry in loaded if signature in func.get_entry_points(entry[0]))
            self._modules[signature] = next(defining, None) or sources.read_signatures(self._source, signature)
        module, keys = self._modules[signature]
        module = module.clone({})
        if self._edit:
            self._edit(module)
        return module, keys

    def describe_signature(self, signature: str | None) -> Description:
        return describe_model(*self.read_module(signature), signature)

    def lower_request(self, request: CompileRequest) -> Operation:
        if (module := self._trial.pop(request[:4], None)) is not None:
            return module
        module, _ = self.read_module(request.signature)
        key = sources.get_default_signature(module) if request.signature is None else request.signature
        function = func.get_entry_points(module)[key]
        names, arguments = func.get_input_names(function), function.body.arguments
        values = {
            names[index]: np.frombuffer(content, arguments[index].scalar.dtype).reshape(request.shapes[index])
            for index, content in request.values
        }
        lower_module(module, [key], dict(zip(names, request.shapes, strict=True)), values, request.lengths)
        return module

    def plan_lengths(self, request: CompileRequest, declared: Sequence[TensorInfo], choices: Sequence[Lengths]) -> Plan:
        def lower_with_lengths(candidate: Lengths) -> Operation:
            shapes = tuple(Plan(candidate).capacities(declared, request.shapes))
            trial = request._replace(shapes=shapes, lengths=candidate)
            self._trial = {trial[:4]: self.lower_request(trial)}
            return self._trial[trial[:4]]

        module, _ = self.read_module(request.signature)
        return lengths.choose(choices, lower_with_lengths) if lengths.may_loop(module) else Plan()

    def compile_request(self, request: CompileRequest) -> CompiledLibrary:
        with show_progress(f"compiling {os.path.basename(self._source.name) or 'the model'}"), raise_gc_threshold():
            module, self._trial = self.lower_request(request), {}
            return self.compile_module(module, request.profile, request.suffix)

    def compile_module(self, module: Operation, profile: bool = False, suffix: str = ".o") -> CompiledLibrary:
        from tensorkiln.compiler.python_library import build_library  # describing a model needs no code generator

        with raise_gc_threshold():
            return build_library(module, self._target, profile, suffix)
