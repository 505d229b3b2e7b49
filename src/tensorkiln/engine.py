"""A model's specializations. Each is loaded from memory, from the cache, or else compiled by one request.

Only a miss imports the compiler.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from tensorkiln.errors import InputError, ModelError
from tensorkiln.loader import host
from tensorkiln.loader.abi import MAX_THREADS
from tensorkiln.loader.executable import Executable
from tensorkiln.loader.lengths import Plan, choices
from tensorkiln.loader.library import LINKS_NATIVELY
from tensorkiln.loader.memory import Array
from tensorkiln.loader.model_cache import ModelCache
from tensorkiln.loader.requests import CompiledLibrary, CompileRequest, Description
from tensorkiln.loader.shared import SharedResources
from tensorkiln.loader.signature import Shape, Signature, TensorInfo
from tensorkiln.loader.source import Source

if TYPE_CHECKING:
    from tensorkiln.backends.cpu.targets import CpuTarget
    from tensorkiln.compiler.model_compiler import ModelCompiler
    from tensorkiln.ir import Operation

MAX_SPECIALIZATIONS = 256  # kept in memory; older ones are loaded again when needed


def validate_thread_count(threads: int | None) -> int:
    if threads is None:
        return host.get_default_thread_count()
    if not hasattr(threads, "__index__") or threads < 1:
        raise InputError(f"threads must be a positive integer, not {threads!r}")
    return min(operator.index(threads), MAX_THREADS)


class Engine:
    """An in-memory module has no identity, so it is never cached.

    `edit` changes the module before it is lowered, and `variant` names that edit for the cache. A `target` other than
    the host is for modules in memory, and must run on the host.
    """

    def __init__(
        self,
        source: Source | Operation,
        threads: int | None = None,
        variant: str = "",
        edit: Callable[[Operation], None] | None = None,
        target: CpuTarget | None = None,
    ) -> None:
        self.shared = SharedResources(validate_thread_count(threads))
        self.source = source if isinstance(source, Source) else Source(b"")
        self.cache = ModelCache(source if isinstance(source, Source) else None, variant)
        self._compiler_arguments = source, edit, target
        self._descriptions: dict[str | None, Description] = {}
        self._executables: dict[CompileRequest, Executable] = {}
        self._plans: dict[object, Plan] = {}
        self._oversized_requests: set[CompileRequest] = set()

    @functools.cached_property
    def compiler(self) -> ModelCompiler:
        from tensorkiln.compiler.model_compiler import ModelCompiler

        return ModelCompiler(*self._compiler_arguments)

    def _normalize_key(self, key: str | None) -> str | None:
        """A default signature that the user did not name is None, since a GraphDef's key is not in its file."""
        if self.source.signature is not None:
            return self.source.signature if key is None else key
        return None if key is None or key == self.get_description()["key"] else key

    def get_description(self, key: str | None = None) -> Description:
        """`key` is one of the default description's `keys`."""
        if key not in self._descriptions:
            signature = self._normalize_key(key)
            with self.source.annotate_errors():
                description = self._descriptions.get(signature) or self.cache.get_metadata(
                    ("description", signature), lambda: self.compiler.describe_signature(signature)
                )
            self._descriptions[key] = self._descriptions[signature] = description
        return self._descriptions[key]

    def get_signature(self, key: str) -> Signature:
        return Signature.from_metadata(self.get_description(key)["signature"])

    def get_value_inputs(self, key: str) -> list[int]:
        return self.get_description(key)["value_inputs"]

    def create_request(
        self, key: str, shapes: Sequence[Shape], arrays: Sequence[Array] | None = None
    ) -> CompileRequest:
        """`arrays` are all the inputs, and are needed only if the signature has value inputs."""
        selected = [] if arrays is None else [(index, arrays[index]) for index in self.get_value_inputs(key)]
        values = [(index, np.asarray(x, x.dtype.newbyteorder("=")).tobytes()) for index, x in selected]
        static_shapes = tuple([tuple(map(int, shape)) for shape in shapes])
        return CompileRequest(self._normalize_key(key), static_shapes, tuple(values))

    def get_executable(
        self,
        key: str,
        declared: Sequence[TensorInfo],
        shapes: Sequence[Shape],
        arrays: Sequence[Array] | None = None,
        profile: bool = False,
    ) -> Executable:
        """Like `specialize`, but a recurrent model's dynamic length is a run-time argument."""
        request = self.create_request(key, shapes, arrays)._replace(profile=profile)
        if (plan := self._get_length_plan(key, declared, request)).lengths:
            padded = request._replace(shapes=tuple(plan.capacities(declared, request.shapes)), lengths=plan.lengths)
            if padded not in self._oversized_requests:
                try:
                    return self.specialize(padded)
                except ModelError:  # the padded shapes may exceed a limit that the actual shapes do not
                    self._oversized_requests.add(padded)
        return self.specialize(request)

    def _get_length_plan(self, key: str, declared: Sequence[TensorInfo], request: CompileRequest) -> Plan:
        """Of the dimensions that differ from the `declared` ones, finds those that can be run-time arguments."""
        value_inputs = self.get_value_inputs(key)
        candidates = choices([None if i in value_inputs else info for i, info in enumerate(declared)], request.shapes)
        if not candidates:
            return Plan()
        if (plan_key := ("lengths", key, *candidates)) not in self._plans:
            with self.shared.compile_lock, self.source.annotate_errors():
                lengths, capacity = self.cache.get_metadata(
                    plan_key, lambda: self.compiler.plan_lengths(request, declared, candidates)
                )
            self._plans[plan_key] = Plan(tuple((index, axis) for index, axis in lengths), capacity)
        return self._plans[plan_key]

    def specialize(self, request: CompileRequest) -> Executable:
        if (executable := self._executables.get(request)) is not None:
            return executable
        with self.shared.compile_lock, self.source.annotate_errors():
            if (executable := self._executables.get(request)) is None:
                executable = self._load_executable(
                    self.cache, request, lambda request: self.compiler.compile_request(request)
                )
                if len(self._executables) >= MAX_SPECIALIZATIONS:
                    del self._executables[next(iter(self._executables))]
                self._executables[request] = executable
        return executable

    def build_executable(self, module: Operation) -> Executable:
        """Compiles a lowered module with one public function, uncached. It shares the engine's threads and state."""
        return self._load_executable(
            ModelCache(None),
            CompileRequest(None, ()),
            lambda request: self.compiler.compile_module(module.clone({}), suffix=request.suffix),
        )

    def _load_executable(
        self, cache: ModelCache, request: CompileRequest, compile: Callable[[CompileRequest], CompiledLibrary]
    ) -> Executable:
        """LLVM's JIT is the fallback: it maps each section separately, and aborts if two are over 2 GiB apart."""
        for suffix in (".so", ".o") if LINKS_NATIVELY else (".o",):
            request = request._replace(suffix=suffix)
            library, compiled = cache.get_library(request, functools.partial(compile, request))
            if library:
                break
        assert library
        return Executable(library, compiled.metadata, compiled.weights, compiled.state, self.shared)
