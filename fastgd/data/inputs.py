"""The row-aligned arguments of a call, and their conversion to a `Block`."""

import numbers
from collections.abc import Container, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from fastgd.data import targets
from fastgd.data.block import NO_OFFSET, NO_WEIGHT, Block
from fastgd.data.dataset import count_outputs
from fastgd.data.input_spec import InputSpec, get_column_labels, select_columns
from fastgd.data.loss_check import check_loss_derivatives
from fastgd.data.schema import Schema, convert_to_features
from fastgd.data.series import get_library_name, make_missing_value_error
from fastgd.data.sources.device import DeviceStorage
from fastgd.data.tables import Table, convert_to_table, is_table
from fastgd.data.validation import (
    MAX_MAGNITUDE,
    convert_to_array,
    convert_to_matrix,
    convert_to_offsets,
    convert_to_weights,
    count_rows,
    is_dask,
    is_sparse,
    make_formula_error,
    reject_string_input,
)
from fastgd.device.matrix import DeviceMatrix
from fastgd.device.transfer import copy_to_host
from fastgd.losses import Loss

CHANGED_CHUNKS_MESSAGE = "the chunks changed between passes; each pass must yield the same rows"
_MAX_SMALL_CHUNK_ROWS = 256
_SMALL_CHUNK_ROW_INDICES = np.arange(_MAX_SMALL_CHUNK_ROWS, dtype=np.uint32)
_KERNEL_FLOAT_DTYPES = (np.dtype(np.float64), np.dtype(np.float32))
# An argument of one of these types has no column names and no pandas index.
_UNLABELED_TYPES = frozenset({np.ndarray, type(None)})


class ColumnNames(tuple[str, ...]):
    """The columns of X that supply another argument, and are removed from the features."""


class FeatureColumnNames(ColumnNames):
    """The columns of X that supply another argument, and also remain features."""


class Inputs(NamedTuple):
    """Unvalidated arguments. Each one after X may also be a scalar, or name columns of X."""

    X: Any
    y: Any = None
    sample_weight: Any = None
    offset: Any = None
    cluster: Any = None  # Labels for cluster-robust standard errors.
    spec: Any = None  # A model's `InputSpec`, which `resolve_columns` applies to every chunk.

    def get_arguments_except_X(self) -> dict[str, Any]:
        """Return the arguments after X that are not None, by name."""
        arguments = zip(self._fields[1:], self[1:], strict=True)
        return {name: value for name, value in arguments if value is not None}

    def get_shared_arguments(self) -> dict[str, Any]:
        """Return the arguments that apply to every chunk of X: column names, scalars and `spec`."""
        shared_arguments: dict[str, Any] = {}
        for name, argument in zip(self._fields[1:], self[1:], strict=True):
            if type(argument) in _UNLABELED_TYPES:
                continue
            if isinstance(argument, str):
                shared_arguments[name] = ColumnNames([argument])
            elif isinstance(argument, ColumnNames) or name == "spec":
                shared_arguments[name] = argument
            elif name == "y":
                if self._is_y_a_column_list():
                    shared_arguments[name] = ColumnNames(argument)
            elif isinstance(argument, numbers.Real):
                shared_arguments[name] = argument
        return shared_arguments

    @property
    def offset_name(self) -> tuple[str, ...]:
        """The columns of X that `offset` names, or an empty tuple."""
        if isinstance(self.offset, str):
            return (self.offset,)
        return tuple(self.offset) if isinstance(self.offset, ColumnNames) else ()

    def infer_spec(self) -> InputSpec:
        """Return the spec of a model that is fitted to these inputs."""
        offset = self.offset
        has_offset = offset is not None and not (isinstance(offset, numbers.Real) and offset == 0)
        sample_weight = self.sample_weight
        weight_name = sample_weight[0] if isinstance(sample_weight, ColumnNames) else sample_weight
        weight_name = str(weight_name) if isinstance(weight_name, str) else None
        return InputSpec(has_offset, self._get_target_names(), weight_name)

    def fill_omitted_names(self, column_names: Container[str], schema: Schema | None) -> Inputs:
        """Return the inputs with `y` and `sample_weight` defaulting to the columns in `spec`.

        A default applies only if the argument is None and its columns are in `column_names`.
        """
        if self.spec is None or schema is None:
            return self
        target_names = self.spec.target_names
        weight_name = self.spec.weight_name
        default_arguments = {}
        # The labels of a data frame y, such as 0 and 1, may also be those of features.
        is_target_column = (
            name in column_names and name not in schema.column_names for name in target_names
        )
        if self.y is None and target_names and all(is_target_column):
            default_arguments["y"] = ColumnNames(target_names)
        if self.sample_weight is None and weight_name is not None and weight_name in column_names:
            default_arguments["sample_weight"] = ColumnNames([weight_name])
        return self._replace(**default_arguments) if default_arguments else self

    def match_targets(self) -> Inputs:
        """Return the inputs with the named columns of y and offset in the model's output order."""
        model_target_names = self.spec.target_names if self.spec else ()
        if len(model_target_names) == 1:
            return self
        actual_names = self._get_target_names()
        expected_names = model_target_names or actual_names
        if len(expected_names) < 2:
            return self
        if actual_names and not set(actual_names).issuperset(expected_names):
            raise ValueError(
                f"y has the columns {list(actual_names)}, but the model's targets are "
                f"{list(expected_names)}. Rename them, or pass an array to match them by position"
            )
        if "y" in self.get_shared_arguments():
            y = ColumnNames(expected_names)
        else:
            y = select_columns(self.y, expected_names)
        return self._replace(y=y, offset=select_columns(self.offset, expected_names))

    def check_alignment(self) -> None:
        """Apply `check_row_alignment` to the arguments."""
        # The last field, `spec`, is not row-aligned.
        arguments = {
            name: value
            for name, value in zip(self._fields[:-1], self[:-1], strict=True)
            if not (type(value) in _UNLABELED_TYPES or isinstance(value, str | ColumnNames))
        }
        check_row_alignment(arguments)

    def resolve_columns(self, schema: Schema | None = None) -> Inputs:
        """Return in-memory inputs in which column names are replaced by the columns' values.

        Those columns are dropped from X, and `spec` is applied and cleared. The model's `schema`
        supplies the name of the offset column if `offset` is None.
        """
        X, y, sample_weight, offset, cluster, spec = self
        should_use_schema_offset = offset is None and schema is not None and schema.offset
        argument_types = type(X), type(y), type(sample_weight), type(offset), type(cluster)
        if _UNLABELED_TYPES.issuperset(argument_types) and not should_use_schema_offset:
            if spec is None:
                return self
            spec.check_offset(offset)
            return Inputs(X, y, sample_weight, offset, cluster)
        reject_string_input(X[0] if isinstance(X, list) and X else X)
        has_table = is_table(X)
        if has_table:
            X = convert_to_table(X)
        if schema and should_use_schema_offset:
            if not has_table or X.find_absent_columns(schema.offset):
                raise ValueError(
                    f"the model reads its offset from the column {schema.offset[0]!r}, which X "
                    "lacks: add it, or pass offset= (0 for none)"
                )
            offset = ColumnNames(schema.offset)
        inputs = Inputs(X, y, sample_weight, offset, cluster, spec)
        inputs.check_alignment()
        inputs = inputs.match_targets()
        if spec is not None:
            spec.check_offset(inputs.offset)
            if has_table:
                inputs = inputs.fill_omitted_names(X, schema)
            inputs = Inputs(*inputs[:-1])  # Reset `spec` to None.
        return inputs._extract_named_columns(schema)

    def copy_row_arguments_to_host(self) -> Inputs:
        """Return the inputs with each array after X as a NumPy array, if it is a foreign array."""
        if _UNLABELED_TYPES.issuperset(map(type, self[1:-1])):
            return self
        return Inputs(self.X, *map(copy_to_host, self[1:]))

    def validate_weights(self) -> np.ndarray:
        """Return `sample_weight` as a validated float64 vector, or `NO_WEIGHT` if it is None."""
        if self.sample_weight is None:
            return NO_WEIGHT
        return convert_to_weights(self.sample_weight, count_rows(self.X))

    def check_target(self) -> None:
        """Raise ValueError if y is None."""
        if self.y is None:
            hint = ': name its column, as in fit(table, "price")' if is_table(self.X) else ""
            raise ValueError(f"fitting requires y to be passed, but the target y is None{hint}")

    def _extract_named_columns(self, schema: Schema | None) -> Inputs:
        """Replace column-name arguments by their values, and drop non-feature columns of `X`."""
        values_by_argument = {}
        dropped_names: set[str] = set()
        for argument_name, column_names in self.get_shared_arguments().items():
            if isinstance(column_names, ColumnNames):
                values_by_argument[argument_name] = _read_columns(
                    self.X, argument_name, column_names
                )
                if not isinstance(column_names, FeatureColumnNames):
                    dropped_names.update(column_names)
        if not values_by_argument:
            return self
        X = self.X.drop_columns(dropped_names.difference(schema.column_names if schema else ()))
        return self._replace(X=X, **values_by_argument)

    def _is_y_a_column_list(self) -> bool:
        """Return whether `y` is a list of column names of `X`.

        A list with one element per row of `X` is interpreted as class labels.
        """
        X = self.X
        y = self.y
        if not (isinstance(y, list | tuple) and y and isinstance(y[0], str) and is_table(X)):
            return False
        if is_dask(X):
            return y[0] in X.columns
        table = convert_to_table(X)
        return y[0] in table and len(y) != len(table)

    def _get_target_names(self) -> tuple[str, ...]:
        """Return the columns of X that y names, or the column names of a data frame y."""
        y = self.y
        if type(y) in _UNLABELED_TYPES:
            return ()
        if isinstance(y, str):
            return (str(y),)
        if isinstance(y, list | tuple):
            return tuple(y) if isinstance(y, ColumnNames) or self._is_y_a_column_list() else ()
        return tuple(get_column_labels(y))


def check_row_alignment(arguments: Mapping[str, Any]) -> None:
    """Raise ValueError if the pandas indexes of two `arguments` differ only in order.

    Rows are paired by integer index, so permuted pandas indexes would pair different labels.

    Args:
        arguments: The arguments by name. The columns of a dict count as arguments. Values without
            a pandas index, such as arrays and None, are ignored.
    """
    distinct_indexes: dict[str, Any] = {}
    for name, index in _iterate_indexes(arguments):
        if any(map(index.equals, distinct_indexes.values())):
            continue
        for other_name, other_index in distinct_indexes.items():
            if _have_same_labels(index, other_index):
                raise ValueError(
                    f"{other_name} and {name} have the same pandas index in another order. Pass "
                    f"{name}.loc[{other_name}.index] to pair rows by label, or {name}.to_numpy() "
                    "to pair them by position"
                )
        distinct_indexes[name] = index


def _iterate_indexes(arguments: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield `(name, pandas_index)` for each pandas object or dict column in `arguments`."""
    for name, argument in arguments.items():
        if type(argument) in _UNLABELED_TYPES:
            continue
        native_argument = argument.native if isinstance(argument, Table) else argument
        if type(native_argument) is dict:
            for label, column in native_argument.items():
                if _has_pandas_index(column):
                    yield f"{name}[{label!r}]", column.index
        # A mismatch requires at least two arguments.
        elif len(arguments) > 1 and _has_pandas_index(native_argument):
            yield name, native_argument.index


def _has_pandas_index(argument: Any) -> bool:
    return hasattr(argument.__class__, "iloc") and get_library_name(argument.__class__) == "pandas"


def _have_same_labels(left_index: Any, right_index: Any) -> bool:
    """Return whether `left_index` and `right_index` have equal lengths and sets of labels."""
    if len(left_index) != len(right_index) or left_index.nlevels != right_index.nlevels:
        return False
    return left_index.isin(right_index).all() and right_index.isin(left_index).all()


def _read_columns(X: Any, argument_name: str, column_names: ColumnNames) -> Any:
    """Return the columns `column_names` of `X`, as the value of the argument `argument_name`."""
    for name in column_names:
        if isinstance(X, Table) and name in X:
            continue
        if "~" in name:
            raise make_formula_error(name)
        if not isinstance(X, Table):
            raise TypeError(
                f"{argument_name} is the name {name!r}, but X is not a table with named columns: "
                "pass the values" + (", and a loss as loss=" if argument_name == "y" else "")
            )
        raise ValueError(f"{argument_name} names the column {name!r}, but X has only {X.columns}")
    columns = [X[name] for name in column_names]
    for column in columns:
        if (is_missing := column.find_missing()).any():
            raise make_missing_value_error(column.display_name, is_missing.argmax())
    if len(columns) == 1:
        return columns[0].native
    return np.column_stack([convert_to_array(column.native, argument_name) for column in columns])


def make_block(
    inputs: Inputs,
    loss: Loss,
    classes: np.ndarray | None,
    class_weight: targets.ClassWeight,
    schema: Schema | None = None,
    allow_zero_weight: bool = False,
) -> tuple[Block, np.ndarray | None]:
    """Validate and encode `inputs`, and return their block and classes.

    The values of a dense X are validated later, by `compute_moments`.

    Args:
        inputs: The result of `resolve_columns`.
        loss: Determines whether y contains labels or regression targets.
        classes: The model's classes, or None to find them in y.
        class_weight: The `class_weight` setting.
        schema: Encodes X if it is a table.
        allow_zero_weight: Whether all row weights may be 0.
    """
    inputs.check_target()
    X = convert_to_features(inputs.X, schema)
    row_count = X.shape[0]
    if not row_count:
        raise ValueError("X has no rows")
    row_weights = inputs.validate_weights()
    if len(row_weights) and not (allow_zero_weight or row_weights.any()):
        raise ValueError("sample_weight is zero for every row")
    if loss.classifies:
        labels = targets.convert_to_labels(inputs.y, row_count)
        if classes is None:
            declared_order = targets.get_declared_order(inputs.y)
            classes = targets.find_classes(labels, loss, row_weights, declared_order)
            targets.check_classes(classes, loss)
        y, row_weights = targets.encode_classes(labels, row_weights, classes, class_weight, loss)
    elif class_weight is not None:
        raise ValueError(f"class_weight needs a classification loss, not {loss}")
    else:
        y = targets.convert_to_regression_targets(inputs.y, row_count, loss)
        loss.check_targets(y)
    check_loss_derivatives(loss, y)
    output_count = count_outputs(classes, y.shape[1])
    offset = NO_OFFSET if inputs.offset is None else convert_to_offsets(inputs.offset, row_count)
    if offset.shape[1] not in (1, output_count):
        raise ValueError(
            f"offset has {offset.shape[1]} columns, but the model has {output_count} outputs"
        )
    block_class = DeviceStorage if isinstance(X, DeviceMatrix) else Block
    return block_class.from_arrays(X, y, row_weights, offset), classes


class SmallChunkEncoder:
    """A fast path that encodes a small, valid chunk of arrays with one target per row.

    It bypasses `make_block`, whose validation takes longer than a small chunk's parameter update.
    """

    def __init__(self, loss: Loss, classes: np.ndarray | None, column_count: int) -> None:
        self.loss = loss
        self.column_count = column_count
        self.encode_label = None
        if classes is not None:
            encoded_classes = targets.encode_class_indices(np.arange(len(classes)), len(classes))
            targets_by_label = dict(
                zip(classes.tolist(), encoded_classes[:, 0].tolist(), strict=True)
            )
            self.encode_label = targets_by_label.__getitem__

    def encode_chunk(self, X: Any, y: Any) -> Block | None:
        """Return the block of `X` and `y`, or None if they need validation by `make_block`."""
        if not (type(y) is np.ndarray and y.ndim == 1 and 0 < len(y) <= _MAX_SMALL_CHUNK_ROWS):
            return None
        is_dense = type(X) is np.ndarray
        if not (is_dense or is_sparse(X)) or X.shape != (len(y), self.column_count):
            return None
        if not is_dense:
            X = convert_to_matrix(X)
        elif not _is_valid_kernel_array(X):
            return None
        if self.encode_label:
            try:
                y = np.fromiter(map(self.encode_label, y.tolist()), float, len(y))
            except KeyError, TypeError:
                return None
        elif _is_valid_kernel_array(y):
            y = np.ascontiguousarray(y, float)
            self.loss.check_targets(y[:, None])
        else:
            return None
        return Block(X, y[:, None], NO_WEIGHT, NO_OFFSET, _SMALL_CHUNK_ROW_INDICES[: len(y)])


def _is_valid_kernel_array(array: np.ndarray) -> bool:
    """Return whether `array` is a valid kernel input without conversion.

    It must be aligned, and contain native integers or floats whose sum of squares is below
    `MAX_MAGNITUDE`.
    """
    if array.dtype in _KERNEL_FLOAT_DTYPES:
        return array.flags.aligned and float(np.vdot(array, array)) < MAX_MAGNITUDE
    return array.dtype.kind in "iu" and array.dtype.isnative and array.flags.aligned
