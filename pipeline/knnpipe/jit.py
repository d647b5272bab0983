"""How kernels are compiled, and how their machine code is kept between runs.

Numba's own disk cache will not do: it misses edits to imported files, raises where nothing is
writable or a file is damaged, and can be poisoned by two processes saving at once. Here each
entry is one checksummed file, named after everything it depends on and renamed into place.
"""

import contextlib
import functools
import hashlib
import inspect
import logging
import os
import pickle
import sys
import uuid
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar, cast

import llvmlite
import numba
from numba.core import serialize
from numba.core.caching import NullCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler, CompileResult
from numba.core.registry import cpu_target
from numba.core.types.containers import BaseNamedTuple, NamedTuple
from numba.core.types.misc import unliteral
from numba.extending import models, overload_method, register_model, typeof_impl

Function = TypeVar("Function", bound=Callable[..., Any])
Class = TypeVar("Class", bound=type)

log = logging.getLogger(__name__)

# No fastmath: exactness rests on the order of operations. No runtime: kernels allocate nothing,
# and so pay for no reference counts.
_FLAGS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_DIGEST_BYTES = hashlib.sha256().digest_size


class _Aligned(JITCodeLibrary):
    """Code whose stack starts on a cache line. A vector spilled across two pages is slow."""

    def add_ir_module(self, module: Any) -> None:
        for function in module.functions:
            function.attributes.add("nounwind")  # llvmlite writes no alignment on its own
            function.attributes.alignstack = 64 * bool(function.blocks)
        super().add_ir_module(module)


class _LinkedOnly(_Aligned):
    """Code that is optimised and assembled only within a kernel, not at each level of calls."""

    codegen = SimpleNamespace(set_env=lambda *_: None)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        return 0


class _ForPython(Compiler):
    def __init__(self, typing: Any, target: Any, _: Any, *rest: Any) -> None:
        library = _Aligned(target.codegen(), "kernel")
        library.enable_object_caching()
        super().__init__(typing, target, library, *rest)


class _ForKernels(Compiler):
    def __init__(self, typing: Any, target: Any, _: Any, *rest: Any) -> None:
        super().__init__(typing, target, _LinkedOnly(target.codegen(), "routine"), *rest)


_INNER_FLAGS = {**_FLAGS, "no_cpython_wrapper": True, "pipeline_class": _ForKernels}


def kernel(function: Function) -> Function:
    """Compile a function that Python calls. It runs on one thread, without the GIL."""
    dispatcher = numba.njit(**_FLAGS, pipeline_class=_ForPython)(function)
    dispatcher._cache = _DiskCache(function)
    return cast(Function, dispatcher)


def routine(function: Function, *, is_inlined: bool = False) -> Function:
    """Compile a function that only kernels call."""
    # Left unsaid, inlining would be inherited from whichever caller is compiled first.
    dispatcher = numba.njit(**_INNER_FLAGS, forceinline=is_inlined)(function)
    template = dispatcher.get_call_template
    # Numba would compile it again for each constant that it is called with.
    dispatcher.get_call_template = lambda args, kws: template(tuple(map(unliteral, args)), kws)
    return cast(Function, dispatcher)


def step(function: Function) -> Function:
    """Compile a small function into the kernels that call it."""
    return routine(function, is_inlined=True)


def compile_methods(base: Class) -> Class:
    """Let kernels call the methods of a named tuple's class, as its subclasses override them.

    Numba finds them by name alone, so none may share a name with any named tuple's field.
    """

    def register(name: str, function: Callable[..., Any]) -> None:
        @functools.wraps(function)
        def choose(self: Any, *_: Any) -> Any:
            is_ours = issubclass(self.instance_class, base)
            return getattr(self.instance_class, name) if is_ours else None

        options = {**_INNER_FLAGS, "forceinline": True}
        overload_method(BaseNamedTuple, name, jit_options=options)(choose)

    for name, member in vars(base).items():
        if inspect.isfunction(member) and not hasattr(base.__base__, name):
            register(name, member)
    return base


class _Whole(NamedTuple):
    """The Numba type of a named tuple that is a single argument."""


@register_model(_Whole)
class _WholeModel(models.TupleModel):
    def get_argument_type(self) -> Any:
        return self.get_value_type()

    def as_argument(self, builder: Any, value: Any) -> Any:
        return value

    def from_argument(self, builder: Any, value: Any) -> Any:
        return value


def passed_whole(record: Class) -> Class:
    """Spare Numba taking a large named tuple apart at each call, which is slow to compile."""
    typeof_impl.register(record)(lambda value, _: _Whole(list(map(numba.typeof, value)), record))
    return record


def cpu_has(feature: str) -> bool:
    """Tell whether the CPU that Numba compiles for has a feature, by LLVM's name for it."""
    return f"+{feature}" in _target()[-1].split(",")


@functools.cache
def _target() -> tuple[str, str, str]:
    """Return the platform, the CPU's name and its features."""
    return cast(tuple[str, str, str], cpu_target.target_context.codegen().magic_tuple())


@functools.cache
def _cache_folder(package: Path) -> Path:
    """Return the folder for a package's kernels, which may call nothing outside the package."""
    build = hashlib.sha256(
        repr((sys.version, numba.__version__, llvmlite.__version__, _target())).encode()
    )
    for file in [Path(__file__), *sorted(package.glob("*.py"))]:
        build.update(file.read_bytes())
    home = (
        os.environ.get("NUMBA_CACHE_DIR")
        or os.environ.get("XDG_CACHE_HOME")
        or os.path.expanduser("~/.cache")
    )
    return Path(home, "knnpipe", build.hexdigest()[:16])


@functools.cache
def _announce(message: str) -> None:
    """Log a message the first time it comes up."""
    log.info(message)


class _DiskCache(NullCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        self._name, self._package = function.__name__, Path(function.__code__.co_filename).parent

    def _file(self, signature: Any) -> Path:
        digest = hashlib.sha256(repr(tuple(signature)).encode()).hexdigest()
        return _cache_folder(self._package) / f"{self._name}-{digest[:16]}"

    def load_overload(self, sig: Any, target_context: Any) -> CompileResult | None:
        with contextlib.suppress(OSError):
            entry = self._file(sig).read_bytes()
            checksum, payload = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
            if hashlib.sha256(payload).digest() == checksum:
                return CompileResult._rebuild(target_context, *pickle.loads(payload))
        _announce("Compiling kernels for this CPU. It takes a few seconds; later runs reuse them.")
        return None

    def save_overload(self, sig: Any, cres: CompileResult) -> None:
        file, payload = self._file(sig), serialize.dumps(cres._reduce())
        draft = file.with_suffix(f".{uuid.uuid4().hex}")
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(hashlib.sha256(payload).digest() + payload)
            draft.replace(file)
        except OSError as error:
            _announce(
                f"Cannot keep compiled code in {file.parent.parent} ({error.strerror}), so each "
                "run compiles again. Set NUMBA_CACHE_DIR to a writable folder."
            )
