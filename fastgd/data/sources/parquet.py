"""Read rows from Parquet files, one chunk at a time."""

import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, NamedTuple

lazy import pyarrow as pa
lazy import pyarrow.dataset
lazy import pyarrow.parquet

from fastgd.data.column_types import is_arrow_extension, is_arrow_number
from fastgd.data.inputs import ColumnNames, FeatureColumnNames, Inputs
from fastgd.data.schema import DEFAULT_ENCODING, Encoding, Schema, convert_to_names
from fastgd.data.series import find_value_kinds
from fastgd.data.sources.chunks import (
    TARGET_CHUNK_BYTES,
    Chunk,
    Chunks,
    Partition,
    count_chunk_rows,
    validate_shared_arguments,
)
from fastgd.data.sources.parquet_paths import find_fragments
from fastgd.data.sources.partition_keys import PartitionKey, parse_directories, read_partition_keys
from fastgd.data.terms import Categories
from fastgd.data.validation import convert_to_array

_READ_BUFFER_BYTES = 65_536  # Without a buffered stream, pyarrow loads an entire row group.
_READER_CHUNK_BYTES = 4 * TARGET_CHUNK_BYTES  # The chunks that one reader has in memory.
_READER_COLUMN_BYTES = 3_000_000  # A reader also buffers a dictionary and a page of each column.
_MAX_TOTAL_READER_BYTES = 500_000_000  # The memory budget of all concurrent readers.
_MIN_PARALLEL_BYTES = 500_000  # Less data does not amortize the dispatch to other threads.
_VALUE_BYTES = 8  # A float64.
_TEXT_TYPES = ("string", "large_string", "string_view")
# pyarrow names the directory of an interval or a period by a debug dump of its storage array.
_DEBUG_DUMP_KEY_PREFIXES = ("-- is_valid:", "[\n")


def from_parquet(
    path: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    target: str | Sequence[str] | None = None,
    columns: str | Iterable[str] | None = None,
    weight: str | None = None,
    offset: str | None = None,
) -> Parquet:
    """Open Parquet files as an X that is read in chunks, so that it need not fit in memory.

    This call reads only the files' metadata. It requires pyarrow, from the `parquet` extra.

    Args:
        path: A file, a list of files, a directory, or a glob pattern such as "sales/*.parquet",
            as local paths or as URIs such as "s3://bucket/sales". A list is read in its order,
            and other files in natural order ("part.2" before "part.10"). Each Hive-style
            subdirectory named `key=value` adds the column `key`.
        target: The name of the column of labels or targets, or a list of names for several
            targets. It may be omitted for prediction, or if the name is passed as `y`.
        columns: The names of the feature columns. By default they are all columns except
            `target`, `weight`, `offset` and a stored pandas index.
        weight: The name of the column of sample weights. By default every row has weight 1.
        offset: The name of the column that is added to each row's score, such as log exposure.

    Returns:
        An object to pass as X to `fit`, `predict` or `score`, or as `validation=`. Iterating over
        it yields `(X, y[, sample_weight[, offset]])` chunks for `Trainer.partial_fit`.

    Raises:
        ValueError: If `path` matches no Parquet file or is in a Delta Lake or Hudi table, if a
            named column does not exist, or if `columns` includes `target`.
        ImportError: If pyarrow is not installed.
    """
    location: str | list[str]
    if isinstance(path, str | os.PathLike):
        location = os.fspath(path)
    else:
        location = [os.fspath(file_path) for file_path in path]
    fragments, base_depth = find_fragments(location)
    pandas_metadata = fragments[0].physical_schema.pandas_metadata or {}
    pandas_columns = {column["name"]: column for column in pandas_metadata.get("columns", [])}
    partition_keys = read_partition_keys([fragment.path for fragment in fragments], pandas_columns)
    index_columns = [*pandas_metadata.get("index_columns", []), "__index_level_0__"]
    arguments = {"y": target, "sample_weight": weight, "offset": offset}
    names_by_argument = {argument: convert_to_names(names) for argument, names in arguments.items()}
    parquet = Parquet(
        path=str(location),
        files=list(map(_ParquetFile, fragments, partition_keys, strict=True)),
        data_columns=[
            name for name in _list_columns(fragments, base_depth) if name not in index_columns
        ],
        selected_columns=None if columns is None else convert_to_names(columns),
        roles={role: ColumnNames(names) for role, names in names_by_argument.items() if names},
        categorical_columns={
            name
            for name, column in pandas_columns.items()
            if column["pandas_type"] == "categorical"
        },
    )
    parquet.resolve_columns(parquet.roles)  # Report an invalid name now, not during the fit.
    return parquet


def _list_columns(
    fragments: list[pyarrow.dataset.ParquetFileFragment], base_depth: int
) -> list[str]:
    """Return the distinct column names of `fragments`, followed by their partition key names.

    Only the directories after the first `base_depth` path components define partition keys.
    """
    stored_names = [name for fragment in fragments for name in fragment.physical_schema.names]
    subdirectories = (PurePosixPath(fragment.path).parts[base_depth:-1] for fragment in fragments)
    key_names = [key for names in subdirectories for key in parse_directories(names)]
    return list(dict.fromkeys(stored_names + key_names))


class _ParquetFile(NamedTuple):
    """One file, with the constant columns that its directory names define."""

    fragment: Any  # A `ParquetFileFragment`. Annotating a field with it would import pyarrow.
    partition_keys: dict[str, PartitionKey]


@dataclass(repr=False)
class Parquet:
    """Parquet files and the roles of their columns. Create one with `from_parquet`."""

    path: str
    files: list[_ParquetFile]
    data_columns: list[str]  # Non-index columns. Columns not in `roles` are default features.
    selected_columns: list[str] | None  # The `columns` argument of `from_parquet`.
    roles: dict[str, Any]  # The `ColumnNames` of "y", "sample_weight" and "offset", if named.
    categorical_columns: set[str]  # The columns that pandas' metadata declares as categorical.

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        """Yield `(X, y)` chunks, followed by the sample weights and the offset if named."""
        tuple_length = 4 if "offset" in self.roles else 3 if "sample_weight" in self.roles else 2
        feature_names, _ = self.resolve_columns(self.roles)
        for chunk in self.open_chunks(Inputs(self), 1).iter_chunks(None):
            arguments = chunk.apply_task(Inputs.resolve_columns)[1:tuple_length]
            arrays = (
                None if values is None else convert_to_array(values, "y") for values in arguments
            )
            yield chunk.inputs.X.select(feature_names), *arrays

    def __repr__(self) -> str:
        feature_names, _ = self.resolve_columns(self.roles)
        return f"Parquet({len(self.files)} files, {len(feature_names)} columns)"

    def resolve_columns(
        self, roles: dict[str, Any], schema: Schema | None = None
    ) -> tuple[list[str], list[str]]:
        """Validate and return the names of the feature columns and of the columns in `roles`.

        If `schema` is not None, the feature columns are `schema.column_names`.
        """
        role_names = [
            name for names in roles.values() if isinstance(names, ColumnNames) for name in names
        ]
        if schema:
            feature_names = schema.column_names
        elif self.selected_columns is not None:
            feature_names = self.selected_columns
        else:
            feature_names = [name for name in self.data_columns if name not in role_names]
        if leaked_targets := [name for name in roles.get("y", ()) if name in feature_names]:
            raise ValueError(f"the target {leaked_targets[0]!r} cannot also be one of the columns")
        self._check_columns(feature_names + role_names)
        if not feature_names:
            raise ValueError(f"{self.path} has no remaining columns to use as features")
        return feature_names, role_names

    def _check_columns(self, column_names: list[str]) -> None:
        """Raise ValueError if one of `column_names` is absent or is an invalid partition key."""
        fragment, partition_keys = self.files[0]
        available_names = {*self.data_columns, *partition_keys, *fragment.physical_schema.names}
        if missing_names := [name for name in column_names if name not in available_names]:
            raise ValueError(
                f"{self.path} lacks the columns {missing_names}; it has {self.data_columns}"
            )
        for name in partition_keys.keys() & column_names:
            keys = _iterate_partition_keys(self.files, name)
            if any(str(key.text).startswith(_DEBUG_DUMP_KEY_PREFIXES) for key in keys):
                raise ValueError(
                    f"{self.path} is partitioned by the intervals or periods of {name!r}, whose "
                    "values the directory names do not preserve. Write that column as text"
                )

    def open_chunks(
        self,
        inputs: Inputs,
        thread_count: int,
        schema: Schema | None = None,
        encoding: Encoding = DEFAULT_ENCODING,
    ) -> Chunks:
        """Return a reader of Arrow tables with the features and the columns that `inputs` names.

        `schema` is the schema of an existing model, or None. `encoding` determines which columns
        the metadata scan reads.
        """
        error_hint = "must be a column of the files: pass its name"
        roles = {"offset": ColumnNames(schema.offset)} if schema and schema.offset else {}
        roles |= self.roles | validate_shared_arguments(inputs, error_hint)
        feature_names, role_names = self.resolve_columns(roles, schema)
        column_names = list(dict.fromkeys(feature_names + role_names))
        for role, names in roles.items():
            if isinstance(names, ColumnNames) and names[0] in feature_names:
                roles[role] = FeatureColumnNames(names)
        chunk_row_count = count_chunk_rows(_VALUE_BYTES * (len(feature_names) + 1))
        files = _match_key_types(self.files, schema) if schema else self.files
        row_ranges = [
            row_range for file in files for row_range in _split_row_groups(file, chunk_row_count)
        ]
        reader_bytes = _READER_CHUNK_BYTES + _READER_COLUMN_BYTES * len(feature_names)
        max_reader_count = max(_MAX_TOTAL_READER_BYTES // reader_bytes, 1)
        reader_count = min(len(row_ranges), max_reader_count)
        row_count = sum(file.fragment.metadata.num_rows for file in files)
        total_bytes = _VALUE_BYTES * len(column_names) * row_count
        if total_bytes < _MIN_PARALLEL_BYTES:
            thread_count = 1

        def make_partitions(required_names: Iterable[str], reader_count: int) -> list[Partition]:
            reader = _RowGroupReader(
                column_names=column_names,
                required_names=set(required_names),
                categorical_names=self.categorical_columns,
                roles=roles,
                chunk_row_count=chunk_row_count,
                should_use_threads=reader_count < thread_count,
            )
            return [functools.partial(reader.read_chunks, *row_range) for row_range in row_ranges]

        if total_bytes <= _READER_CHUNK_BYTES:
            caches = list(map(_PartitionCache, make_partitions(column_names, reader_count)))
            return Chunks(
                [cache.pop_chunks for cache in caches],
                thread_count,
                [cache.load_chunks for cache in caches],
                max_reader_count,
            )
        # The metadata scan needs numeric features only to compute means for missing values.
        scanned_names = column_names
        if not encoding.missing:
            scanned_names = [*role_names, *self.categorical_columns, *encoding.categorical]
        return Chunks(
            make_partitions(column_names, reader_count),
            thread_count,
            make_partitions(scanned_names, reader_count),
            max_reader_count,
            sequential_partitions=make_partitions(column_names, reader_count=1),
        )


@dataclass
class _PartitionCache:
    """Retains the chunks that the metadata scan reads from `partition`, for the next pass only."""

    partition: Partition
    chunks: list[Chunk] | None = None

    def load_chunks(self) -> Iterator[Chunk]:
        """Read and retain all chunks, and return an iterator over them."""
        self.chunks = list(self.partition())
        return iter(self.chunks)

    def pop_chunks(self) -> Iterator[Chunk]:
        """Return an iterator over the retained chunks and release them, or else read them again."""
        chunks = self.chunks
        self.chunks = None
        return self.partition() if chunks is None else iter(chunks)


class _RowGroupReader(NamedTuple):
    """Reads row groups as Arrow tables with the columns `column_names`."""

    column_names: list[str]
    required_names: set[str]  # Other numeric columns are not read, and are filled with nulls.
    categorical_names: set[str]
    roles: dict[str, Any]  # The arguments of each chunk's `Inputs`, other than X.
    chunk_row_count: int
    should_use_threads: bool  # Whether pyarrow decodes columns in parallel.

    def read_chunks(
        self, file: _ParquetFile, row_group_indices: list[int], first_row_index: int
    ) -> Iterator[Chunk]:
        """Yield the chunks of the consecutive row groups `row_group_indices` of `file`.

        `first_row_index` is the index in `file` of their first row.
        """
        fragment, partition_keys = file
        stored_types = {field.name: field.type for field in fragment.physical_schema}
        available_names = stored_types.keys() | partition_keys.keys()
        if missing_names := [name for name in self.column_names if name not in available_names]:
            raise ValueError(f"{fragment.path} lacks the columns {missing_names}")
        numeric_names = {name for name, dtype in stored_types.items() if is_arrow_number(dtype)}
        skipped_names = numeric_names.intersection(self.column_names) - self.required_names
        read_names = [
            name for name in self.column_names if name in stored_types and name not in skipped_names
        ]
        partition_values = {
            name: key.value for name, key in partition_keys.items() if name in self.column_names
        }
        with fragment.open() as stream:
            reader = pyarrow.parquet.ParquetFile(
                stream,
                metadata=fragment.metadata,
                read_dictionary=_find_dictionary_columns(fragment, row_group_indices),
                buffer_size=_READ_BUFFER_BYTES,
                pre_buffer=False,
            )
            for batch in reader.iter_batches(
                self.chunk_row_count,
                row_group_indices,
                read_names,
                use_threads=self.should_use_threads,
            ):
                table = self._make_table(batch, partition_values, skipped_names)
                location = f"{fragment.path}, counting from its row {first_row_index:,}"
                yield Chunk(Inputs(table, **self.roles), location)
                first_row_index += len(batch)

    def _make_table(
        self, batch: pa.RecordBatch, partition_values: dict[str, pa.Scalar], skipped_names: set[str]
    ) -> pa.Table:
        """Return `batch` as a table, with added constant and null columns.

        Each entry of `partition_values` becomes a constant column, and each of `skipped_names`
        becomes a null column.
        """
        columns = {name: pa.repeat(value, len(batch)) for name, value in partition_values.items()}
        columns |= dict.fromkeys(skipped_names, pa.nulls(len(batch), pa.int8()))
        columns |= zip(batch.schema.names, batch.columns, strict=True)
        for name in self.categorical_names.intersection(columns):
            if not is_arrow_extension(columns[name].type):
                columns[name] = columns[name].dictionary_encode()
        return pa.table({name: columns[name] for name in self.column_names})


def _iterate_partition_keys(files: list[_ParquetFile], key_name: str) -> Iterator[PartitionKey]:
    """Iterate over the partition key `key_name` in `files`, skipping files without that key."""
    return (file.partition_keys[key_name] for file in files if key_name in file.partition_keys)


def _match_key_types(files: list[_ParquetFile], schema: Schema) -> list[_ParquetFile]:
    """Return `files`, converting a partition key to text if `schema` has text levels for it.

    The levels of timestamps and durations are text too, so such a key retains its type unless its
    text in the directory name is a level.
    """
    text_names = set()
    for name, term in schema.single_column_terms.items():
        if (
            isinstance(term, Categories)
            and "text" in find_value_kinds(term.levels.values[-1:])
            and any(
                not pa.types.is_temporal(key.value.type)
                or key.text.as_py() in term.levels.index_by_value
                for key in _iterate_partition_keys(files, name)
            )
        ):
            text_names.add(name)

    def convert_keys(file: _ParquetFile) -> _ParquetFile:
        keys = {
            name: key._replace(value=key.text) if name in text_names else key
            for name, key in file.partition_keys.items()
        }
        return file._replace(partition_keys=keys)

    return list(map(convert_keys, files))


def _find_dictionary_columns(
    fragment: pyarrow.dataset.ParquetFileFragment, row_group_indices: list[int]
) -> list[str]:
    """Return the text columns of `fragment` that can be read as dictionary arrays.

    A column is excluded if it uses a delta encoding in any of `row_group_indices`.
    """
    metadata = fragment.metadata
    column_index_by_name = {metadata.schema.column(j).path: j for j in range(metadata.num_columns)}
    dictionary_names = []
    for field in fragment.physical_schema:
        if str(field.type) in _TEXT_TYPES:
            column_chunks = (
                metadata.row_group(i).column(column_index_by_name[field.name])
                for i in row_group_indices
            )
            if not any(
                "DELTA" in encoding for column in column_chunks for encoding in column.encodings
            ):
                dictionary_names.append(field.name)
    return dictionary_names


def _split_row_groups(
    file: _ParquetFile, min_row_count: int
) -> Iterator[tuple[_ParquetFile, list[int], int]]:
    """Split the row groups of `file` into ranges of at least `min_row_count` rows.

    Yield `(file, row_group_indices, start_row_index)` for each range. The last may be shorter.
    """
    metadata = file.fragment.metadata
    row_group_indices = []
    start_row_index = 0
    stop_row_index = 0
    for row_group_index in range(metadata.num_row_groups):
        row_group_indices.append(row_group_index)
        stop_row_index += metadata.row_group(row_group_index).num_rows
        if stop_row_index - start_row_index >= min_row_count:
            yield file, row_group_indices, start_row_index
            row_group_indices = []
            start_row_index = stop_row_index
    if stop_row_index > start_row_index:
        yield file, row_group_indices, start_row_index
