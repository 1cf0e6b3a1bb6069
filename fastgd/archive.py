"""The file format of saved results and trainers. docs/file-format.md specifies it.

Reading runs no code from the file, and imports no module that the file names. The field names of
`Result` and of losses, optimizers and schedules are keys in the file, so they cannot be renamed.
"""

import dataclasses
import datetime
import decimal
import errno
import hashlib
import json
import math
import os
import re
import secrets
import shutil
import struct
import sys
import uuid
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
lazy import pandas

from fastgd.data.normalization import LabeledArray
from fastgd.data.schema import Schema
from fastgd.jit import Formula
from fastgd.schedules import Schedule
from fastgd.stopping import Criterion

VERSION = 4
MAGIC = b"\x89fastgd\n"
PREFIX = struct.Struct("<8sIQ")  # The magic number, the format version and the header's length.
DIGEST_SIZE = hashlib.sha256().digest_size

type PathLike = str | os.PathLike[str]
# Maps the name of a model's class to a function that constructs the model from its fields.
type ModelBuilders = Mapping[str, Callable[[dict[str, Any]], Any]]


class _TextCodec(NamedTuple):
    """The conversion between text and a type that JSON lacks."""

    value_type: type
    encode: Callable[[Any], str]
    decode: Callable[[str], Any]


# Maps a tag to its codec. `datetime` is a subclass of `date`, so it must precede `date`.
_TEXT_CODECS = {
    "float": _TextCodec(float, str, float),
    "bytes": _TextCodec(bytes, bytes.hex, bytes.fromhex),
    "decimal": _TextCodec(decimal.Decimal, str, decimal.Decimal),
    "datetime": _TextCodec(datetime.datetime, str, datetime.datetime.fromisoformat),
    "date": _TextCodec(datetime.date, str, datetime.date.fromisoformat),
    "time": _TextCodec(datetime.time, str, datetime.time.fromisoformat),
    "uuid": _TextCodec(uuid.UUID, str, uuid.UUID),
}
# Maps the name of a pandas scalar class to a function that returns its constructor's arguments.
_PANDAS_ARGUMENT_GETTERS: dict[str, Callable[[Any], list[Any]]] = {
    "Interval": lambda value: [value.left, value.right, value.closed],
    "Period": lambda value: [value.start_time.isoformat(), value.freqstr],
}
_MODEL_CLASS_NAMES = frozenset({"Result", "Trainer", "Minimum"})
_SUPPORTED_DTYPE = re.compile(r"[<|][biufSU][1-9]\d*|<[mM]8(\[\w+\])?")
# The exceptions that a malformed header can cause.
_DECODING_ERRORS = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    ArithmeticError,
    RecursionError,
)


def save(path: PathLike, model: Any) -> None:
    """Write `model`, a result or a trainer, to `path`. An existing file is replaced atomically."""
    encoder = _Encoder()
    content = encoder.encode(model)
    array_specs = [{"dtype": array.dtype.str, "shape": array.shape} for array in encoder.arrays]
    header = json.dumps({"arrays": array_specs, "content": content}, allow_nan=False).encode()
    buffers: list[Any] = [PREFIX.pack(MAGIC, VERSION, len(header)), header]
    buffers += [array.reshape(-1).view(np.uint8) for array in encoder.arrays]
    checksum = hashlib.sha256()
    for buffer in buffers:
        checksum.update(buffer)
    _write_atomically(Path(path).resolve(), [*buffers, checksum.digest()])


def load(path: PathLike, builders: ModelBuilders) -> Any:
    """Return the content of the file at `path`, with its models constructed by `builders`."""
    header_bytes, payload = _read_verified_sections(path)
    try:
        header = json.loads(bytes(header_bytes))
        arrays = list(_read_arrays(header["arrays"], payload))
        return _Decoder(arrays, builders).decode(header["content"])
    except _DECODING_ERRORS as error:
        raise ValueError(
            f"{path} contains no valid model: {type(error).__name__}: {error}"
        ) from error


def can_store(value: Any) -> bool:
    """Return whether a file can contain `value`."""
    try:
        _Encoder().encode(value)
    except TypeError:
        return False
    return True


def is_equal(left_value: Any, right_value: Any) -> bool:
    """Return whether `left_value` and `right_value` are identical, or equal once they are saved."""
    if not (can_store(left_value) and can_store(right_value)):
        return left_value is right_value
    left_encoder = _Encoder()
    right_encoder = _Encoder()
    return left_encoder.encode(left_value) == right_encoder.encode(right_value) and all(
        left_array.dtype == right_array.dtype
        and left_array.shape == right_array.shape
        and left_array.tobytes() == right_array.tobytes()
        for left_array, right_array in zip(left_encoder.arrays, right_encoder.arrays, strict=True)
    )


def prepare_checkpoint_path(path: PathLike) -> None:
    """Delete the temporary files that killed saves to `path` left. `path` itself is unchanged.

    Raises:
        OSError: `path` is a directory, or its directory is missing or not writable.
    """
    resolved_path = Path(path).resolve()
    try:
        if resolved_path.is_dir():
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        _make_temporary_path(resolved_path, "probe").touch()
        for temporary_path in resolved_path.parent.glob(
            _make_temporary_path(resolved_path, "*").name
        ):
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(resolved_path)) from error


def _make_temporary_path(path: Path, suffix: str) -> Path:
    """Return a sibling of `path` whose name contains `suffix` and a hash of `path.name`."""
    return path.with_name(f".fastgd-{zlib.crc32(os.fsencode(path.name)):08x}-{suffix}.tmp")


def _write_atomically(path: Path, buffers: list[Any]) -> None:
    """Write `buffers` to a temporary file with the permissions of `path`, and rename it."""
    temporary_path = _make_temporary_path(path, secrets.token_hex(8))
    try:
        with temporary_path.open("xb") as file:
            if path.exists():
                shutil.copymode(path, temporary_path)
            file.writelines(buffers)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary_path, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        temporary_path.unlink(missing_ok=True)


def _read_verified_sections(path: PathLike) -> tuple[memoryview, memoryview]:
    """Return the header and array data of the file `path`, after checking version and checksum."""
    with open(path, "rb", buffering=0) as file:
        prefix = file.read(PREFIX.size)
        if len(prefix) < PREFIX.size or not prefix.startswith(MAGIC):
            raise ValueError(f"{path} is not a fastgd file, or its prefix is damaged")
        bytes_after_prefix = memoryview(file.read())
    _, version, header_length = PREFIX.unpack(prefix)
    body = bytes_after_prefix[:-DIGEST_SIZE]
    checksum = hashlib.sha256(prefix)
    checksum.update(body)
    is_checksum_valid = checksum.digest() == bytes_after_prefix[-DIGEST_SIZE:]
    if version > VERSION:
        raise ValueError(
            f"{path} has the newer format version {version}, and this fastgd reads up to "
            f"{VERSION}: upgrade fastgd"
            + ("" if is_checksum_valid else ", unless the file is damaged")
        )
    if not is_checksum_valid:
        raise ValueError(f"{path} is damaged or truncated: its checksum does not match")
    return body[:header_length], body[header_length:]


def _read_arrays(array_specs: list[dict[str, Any]], payload: memoryview) -> Iterator[np.ndarray]:
    """Yield a copy of each array in `payload`, with the dtype and shape in `array_specs`.

    A shape that needs more bytes than `payload` contains raises ValueError before any allocation.
    """
    byte_offset = 0
    for array_spec in array_specs:
        if (
            not _SUPPORTED_DTYPE.fullmatch(array_spec["dtype"])
            or min(array_spec["shape"], default=0) < 0
        ):
            raise ValueError(
                f"an array has an unsupported dtype or a negative dimension: {array_spec}"
            )
        element_count = math.prod(map(int, array_spec["shape"]))
        flat_array = np.frombuffer(payload, array_spec["dtype"], element_count, byte_offset)
        byte_offset += flat_array.nbytes
        yield flat_array.reshape(array_spec["shape"]).copy()


class _Encoder:
    """Converts values to JSON objects whose only key is a type tag, and collects NumPy arrays."""

    def __init__(self) -> None:
        self.arrays: list[np.ndarray] = []

    def encode(self, value: Any) -> Any:
        """Return the JSON form of `value`, and append its arrays to `self.arrays`."""
        if isinstance(value, np.generic) and value.dtype.kind not in "mM":
            value = value.item()
        is_finite_float = isinstance(value, float) and math.isfinite(value)
        if is_finite_float or isinstance(value, str | int | None):
            return value
        if isinstance(value, tuple | list):
            return [self.encode(item) for item in value]
        if isinstance(value, Mapping):
            return {"dict": self.encode(list(value.items()))}
        if isinstance(value, LabeledArray):
            return {"labeled": self.encode([value.labels, value.values])}
        if isinstance(value, Schema):
            return {"schema": value.to_json()}
        if isinstance(value, Formula | Schedule | Criterion) and dataclasses.is_dataclass(value):
            field_names = [field.name for field in dataclasses.fields(value) if field.init]
            fields = self._encode_fields({name: getattr(value, name) for name in field_names})
            return {"part": [_get_qualified_name(type(value)), fields]}
        for base_class in type(value).__mro__:
            if base_class.__name__ in _MODEL_CLASS_NAMES:
                return {"model": [base_class.__name__, self._encode_fields(value.__getstate__())]}
        if hasattr(value, "__array__"):
            return self._encode_array(np.asarray(value))
        if get_arguments := _PANDAS_ARGUMENT_GETTERS.get(type(value).__name__):
            return {"pandas": [type(value).__name__, self.encode(get_arguments(value))]}
        for tag, codec in _TEXT_CODECS.items():
            if isinstance(value, codec.value_type):
                return {tag: codec.encode(value)}
        raise TypeError(
            f"a fastgd file contains no code, so it cannot store {value!r}. "
            + ("Use a schedule from fastgd.schedules, or " if callable(value) else "Instead, ")
            + "use pickle or joblib"
        )

    def _encode_fields(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self.encode(value) for name, value in fields.items()}

    def _encode_array(self, array: np.ndarray) -> dict[str, Any]:
        if array.dtype.kind in "OT":
            return {"objects": self.encode(array.tolist())}
        array = array.astype(array.dtype.newbyteorder("<"), order="C", copy=False)
        if not _SUPPORTED_DTYPE.fullmatch(array.dtype.str):
            raise TypeError(f"a fastgd file cannot store values of the dtype {array.dtype}")
        self.arrays.append(array)
        return {"array": len(self.arrays) - 1}


@dataclasses.dataclass
class _Decoder:
    """The inverse of `_Encoder`."""

    arrays: list[np.ndarray]
    builders: ModelBuilders

    def decode(self, value: Any) -> Any:
        """Return the object whose JSON form is `value`. Lists become tuples."""
        if isinstance(value, list):
            return tuple(map(self.decode, value))
        if not isinstance(value, dict):
            return value
        ((tag, content),) = value.items()
        match tag:
            case "array":
                array = self.arrays[content]
                return array if array.ndim else array[()]
            case "objects":
                return np.fromiter(self.decode(content), object, len(content))
            case "dict":
                return dict(self.decode(content))
            case "labeled":
                labels, values = self.decode(content)
                if values.shape != (len(labels),):
                    raise ValueError("a labeled array must have one value for each label")
                return LabeledArray(tuple(labels), values)
            case "pandas" if content[0] in _PANDAS_ARGUMENT_GETTERS:
                return _build_pandas_scalar(content[0], *self.decode(content[1]))
            case "schema":
                return Schema.from_json(content)
            case "part":
                return _find_component_class(content[0])(**self._decode_fields(content[1]))
            case "model":
                return self.builders[content[0]](self._decode_fields(content[1]))
        return _TEXT_CODECS[tag].decode(content)

    def _decode_fields(self, fields: dict[str, Any]) -> dict[str, Any]:
        return {name: self.decode(value) for name, value in fields.items()}


def _build_pandas_scalar(class_name: str, *arguments: Any) -> Any:
    converted_arguments = [
        pandas.Timestamp(argument) if isinstance(argument, datetime.datetime) else argument
        for argument in arguments
    ]
    return getattr(pandas, class_name)(*converted_arguments)


def _get_qualified_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _find_component_class(qualified_name: str) -> type:
    """Return the loss, optimizer, schedule or criterion class `qualified_name`, without imports.

    Names can be ambiguous, because cloudpickle creates copies of classes and notebooks redefine
    classes. The class that its module currently binds to `qualified_name` is preferred. The
    fallback is the most recently defined class.
    """
    subclasses: list[type] = [Formula, Schedule, Criterion]
    for subclass in subclasses:
        subclasses += subclass.__subclasses__()
    candidates = [cls for cls in subclasses if _get_qualified_name(cls) == qualified_name]
    if not candidates:
        raise ValueError(f"unknown class {qualified_name}: define or import that before loading")
    bound_class: Any = sys.modules.get(candidates[0].__module__)
    for attribute in candidates[0].__qualname__.split("."):
        bound_class = getattr(bound_class, attribute, None)
    return bound_class if bound_class in candidates else candidates[-1]
