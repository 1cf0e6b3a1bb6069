"""Conversion of the parameters and the checkpoint of a `Minimum` to and from a file's values."""

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np

from fastgd import archive
from fastgd.solvers.function.layout import Parameters
from fastgd.solvers.function.task import VECTOR_FIELDS, Checkpoint, RunRecord


def encode_parameters(parameters: Parameters) -> Any:
    """Return `parameters` with each container as a tagged tuple, since a file has only tuples."""
    if isinstance(parameters, Mapping):
        return "dict", {key: encode_parameters(child) for key, child in parameters.items()}
    if isinstance(parameters, np.generic):
        return np.asarray(parameters)  # Unlike a scalar, an array retains its dtype.
    if not isinstance(parameters, tuple | list):
        return parameters
    children = [encode_parameters(child) for child in parameters]
    if hasattr(parameters, "_fields"):
        return "named_tuple", children, type(parameters).__name__, parameters._fields
    return "list" if isinstance(parameters, list) else "tuple", children


def decode_parameters(encoded_parameters: Any) -> Parameters:
    """Invert `encode_parameters`. A named tuple gets a new class with the same field names."""
    match encoded_parameters:
        case "dict", children:
            return {key: decode_parameters(child) for key, child in children.items()}
        case "list", children:
            return list(map(decode_parameters, children))
        case "tuple", children:
            return tuple(map(decode_parameters, children))
        case "named_tuple", children, class_name, field_names:
            tuple_class = collections.namedtuple(class_name, field_names)  # type: ignore[misc]
            return tuple_class(*map(decode_parameters, children))
    return encoded_parameters


def encode_checkpoint(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the fields of `checkpoint`, without an optimizer that a file cannot store."""
    fields = checkpoint._asdict()
    fields["run"] = checkpoint.run and checkpoint.run._asdict()
    if not archive.can_store(checkpoint.optimizer_instance):
        fields["optimizer_instance"] = None
    return fields


def decode_checkpoint(fields: dict[str, Any], parameter_count: int) -> Checkpoint:
    """Invert `encode_checkpoint`, and validate the arrays, which kernels index without checks."""
    checkpoint = Checkpoint(**fields)._replace(run=fields["run"] and RunRecord(**fields["run"]))
    vectors = [getattr(checkpoint, name) for name in VECTOR_FIELDS]
    vectors += [*checkpoint.moments.values(), *(checkpoint.difference_steps or ())]
    if checkpoint.run:
        vectors.append(checkpoint.run.initial_x)
    for vector in vectors:
        if vector is not None and (vector.dtype, vector.shape) != (float, (parameter_count,)):
            raise ValueError(
                f"a checkpoint's vectors must have {parameter_count} float64 entries, not the "
                f"shape {vector.shape} and the dtype {vector.dtype}"
            )
    last_update = checkpoint.last_update
    if (
        last_update is not None
        and not 0 <= last_update.min() <= last_update.max() <= checkpoint.updates
    ):
        raise ValueError(f"last_update must be between 0 and updates={checkpoint.updates}")
    return checkpoint
