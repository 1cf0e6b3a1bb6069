"""A disk cache of machine code, in which a stale or corrupt entry only causes a recompilation.

Numba's cache keeps stale code when a callee's file changes, and two processes that save
concurrently can swap entries. Here each combination of source, compiler, machine and argument
types has a separate checksummed file.
"""

import contextlib
import copy
import functools
import hashlib
import pickle
import zlib
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core import caching, serialize

from fastgd.jit.simd import LANES

_DIGEST_LENGTH = 16  # The number of hexadecimal digits of each hash in a file name.


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_DIGEST_LENGTH]


def _compute_source_digest() -> str:
    """Return a hash of every source file in the package."""
    source_files = sorted(filter(Path.is_file, Path(__file__).parent.parent.rglob("*.py")))
    return _compute_digest(b"".join(source_file.read_bytes() for source_file in source_files))


# Computed at import: an upgrade may replace the files while this process still runs the old code.
_SOURCE_DIGEST = _compute_source_digest()


def attach_cache(dispatcher: Any, signature: tuple[Any, ...]) -> bool:
    """Cache the code of `dispatcher` for `signature`, and return whether an entry exists.

    An entry in the preferred directory is used even if that directory is read-only, as it often is
    in a container image. A new entry goes to the first writable directory, if there is one.
    """
    machine_description = dispatcher.targetctx.codegen().magic_tuple()
    # `LANES` depends on the host CPU, even if NUMBA_CPU_NAME selects a generic CPU.
    cache_key = (
        numba.__version__,
        np.__version__,
        _get_numba_settings(),
        machine_description,
        LANES,
        signature,
    )
    key_digest = _compute_digest(repr(cache_key).encode())
    dispatcher.py_func.__qualname__ += f"_{_SOURCE_DIGEST}_{key_digest}"
    for cache_class in _PreferredDirectoryCache, _FaultTolerantCache:
        with contextlib.suppress(RuntimeError):  # Numba found no directory.
            dispatcher._cache = cache_class(dispatcher.py_func)
            if dispatcher._cache.has_entry():
                return True
    return False


def _get_numba_settings() -> list[tuple[str, Any]]:
    """Return Numba's settings, except thread and cache settings, which do not affect code."""
    return [
        (setting_name, setting_value)
        for setting_name, setting_value in sorted(vars(numba.config).items())
        if setting_name.isupper() and "THREAD" not in setting_name and "CACHE" not in setting_name
    ]


class _ChecksummedSerializer(caching.CompileResultCacheImpl):
    """Stores each compile result with its CRC-32. The method names are Numba's."""

    def reduce(self, compile_result: Any) -> tuple[int, bytes]:
        # The file name identifies the argument types, which may contain a user's classes.
        descriptor = copy.copy(compile_result.fndesc)
        descriptor.argtypes = ()
        compile_result = compile_result._replace(
            fndesc=descriptor, signature=compile_result.signature.replace(args=())
        )
        payload = serialize.dumps(super().reduce(compile_result))
        return zlib.crc32(payload), payload

    def rebuild(self, context: Any, cache_entry: tuple[int, bytes]) -> Any:
        checksum, payload = cache_entry
        is_valid = zlib.crc32(payload) == checksum
        return super().rebuild(context, pickle.loads(payload)) if is_valid else None


class _FaultTolerantCache(caching.FunctionCache):
    """Treats any error in reading a file as a cache miss, and ignores write errors."""

    _impl_class: type = _ChecksummedSerializer

    def has_entry(self) -> bool:
        return Path(self._cache_file._index_path).exists()

    def _index_key(self, signature: Any, code_generator: Any) -> str:
        """Return the key of the only entry in this cache's file."""
        return ""

    def load_overload(self, signature: Any, context: Any) -> Any:
        # The base class would first import all of Numba's compiler, which loading does not need.
        with contextlib.suppress(Exception):
            return self._load_overload(signature, context)

    def save_overload(self, signature: Any, compile_result: Any) -> None:
        with contextlib.suppress(OSError):
            self.flush()  # Replaces a corrupt index file.
            super().save_overload(signature, compile_result)
            _prune_other_versions(self.cache_path)


class _ReadOnlyLocator:
    """A mixin for Numba's locators that accepts a directory without write access."""

    def ensure_cache_path(self) -> None:
        """Do nothing, instead of creating the directory and a temporary file in it."""


class _ProvidedLocator(_ReadOnlyLocator, caching.UserProvidedCacheLocator):
    """Locates `NUMBA_CACHE_DIR`, if that is set."""


class _InTreeLocator(_ReadOnlyLocator, caching.InTreeCacheLocator):
    """Locates the `__pycache__` directory beside a kernel's source."""


class _PreferredDirectorySerializer(_ChecksummedSerializer):
    _locator_classes = (_ProvidedLocator, _InTreeLocator)


class _PreferredDirectoryCache(_FaultTolerantCache):
    """The cache in `NUMBA_CACHE_DIR` or else in `__pycache__`, whether or not it is writable."""

    _impl_class = _PreferredDirectorySerializer


@functools.cache
def _prune_other_versions(cache_directory: str) -> None:
    """Delete the entries of other source versions. Installations never share `cache_directory`."""
    for cache_file in Path(cache_directory).glob("*.nb[ic]"):
        if _SOURCE_DIGEST not in cache_file.name:
            cache_file.unlink(missing_ok=True)
