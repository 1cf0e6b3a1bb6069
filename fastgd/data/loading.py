"""Load the row-aligned arguments of `fit` into a validated `Dataset`."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from fastgd.data import targets
from fastgd.data.block import NO_WEIGHT, estimate_coded_entries, estimate_row_cost
from fastgd.data.chunk_encoder import ChunkEncoder
from fastgd.data.dataset import Dataset
from fastgd.data.input_spec import InputSpec
from fastgd.data.inputs import Inputs, make_block
from fastgd.data.schema import DEFAULT_ENCODING, Encoding, Schema
from fastgd.data.sources import chunks
from fastgd.data.sources.chunks import Chunks, StreamedSource
from fastgd.data.sources.device import make_fittable_matrix
from fastgd.data.tables import is_table
from fastgd.data.validation import convert_to_matrix, convert_to_offsets, count_rows, is_dask
from fastgd.device.transfer import is_device_array
from fastgd.losses import Loss
from fastgd.runtime.thread_pool import ThreadCount, add_results, get_thread_count, use_thread_count
lazy from fastgd.data.sources.dask import DaskChunks, DaskSource, get_current_engine
lazy from fastgd.data.sources.parquet import Parquet

_VALUE_BYTES = 8  # A float64.
_INDEX_BYTES = 4  # A category code, or the column index of a sparse entry.
_ROW_OVERHEAD_BYTES = 3 * _VALUE_BYTES  # A row's target, weight and offset.
# The description in error messages of each key of `ChunkMetadata.layout`.
_LAYOUT_DESCRIPTIONS = {
    "is_table": "whether X is a table",
    "column_count": "columns",
    "target_count": "targets",
    "has_weights": "having weights",
    "offset_column_count": "offset columns",
}


def is_chunked(X: object) -> bool:
    """Return whether `X` is a `Parquet`, a Dask collection or an iterable of chunks."""
    return type(X) is not np.ndarray and (is_dask(X) or chunks.is_chunk_iterable(X))


def open_chunks(
    inputs: Inputs,
    threads: ThreadCount,
    schema: Schema | None = None,
    encoding: Encoding = DEFAULT_ENCODING,
) -> Chunks | DaskChunks | None:
    """Return a chunk reader for out-of-core `inputs`, or None if they are in memory.

    The reader uses `threads` threads. Parquet files are read with the columns of `schema`, or if
    `schema` is None, with the columns that are required to infer a schema under `encoding`.
    """
    X = inputs.X
    if not (is_chunked(X) or chunks.is_large_memory_map(X)):
        return None
    thread_count = get_thread_count(threads)
    if isinstance(X, Parquet):
        # Only named columns are read from the files, so omitted names are filled in beforehand.
        # The names from `from_parquet` take precedence over those defaults.
        original_arguments = {
            argument_name: getattr(inputs, argument_name) for argument_name in X.roles
        }
        inputs = inputs.fill_omitted_names(X.data_columns, schema)._replace(**original_arguments)
        return X.open_chunks(inputs, thread_count, schema, encoding)
    # Splitting the other arguments into chunks discards their indexes and column names.
    inputs.check_alignment()
    inputs = inputs.match_targets()
    if is_dask(X):
        return DaskChunks(inputs, get_current_engine(thread_count))
    if is_chunked(X):
        return chunks.open_iterable(inputs, thread_count)
    return chunks.open_memory_map(inputs, thread_count)


def load_dataset(
    inputs: Inputs,
    loss: Loss,
    class_weight: targets.ClassWeight,
    threads: ThreadCount,
    cache_bytes: float,
    encoding: Encoding = DEFAULT_ENCODING,
    template: Any = None,
) -> Dataset:
    """Validate `inputs` and return their dataset.

    Args:
        inputs: The unresolved arguments, in memory or out of core.
        loss: Determines whether y contains labels or regression targets.
        class_weight: The `class_weight` setting.
        threads: The number of threads for passes over the rows, or None for the default.
        cache_bytes: The maximum total encoded size for which chunks are loaded into memory.
        encoding: The settings for encoding a table.
        template: A `Dataset` or `Result` whose schema and classes to use. None infers them.
    """
    X = inputs.X
    if type(X) is not np.ndarray:
        _check_fittable_source(inputs)
    inputs = inputs.copy_row_arguments_to_host()
    if is_device_array(X):
        inputs = inputs._replace(X=make_fittable_matrix(X, loss))
    schema = template.schema if template else None
    classes = template.classes if template else None
    loader = _DatasetLoader(loss, class_weight, threads, encoding, schema, classes, not template)
    reader = open_chunks(inputs, threads, schema, encoding)
    if reader is None:
        with use_thread_count(threads) if threads else nullcontext():
            dataset = loader.load_in_memory(inputs)
    else:
        dataset = loader.load_chunks(reader, cache_bytes)
        dataset.input_spec = inputs.infer_spec().merge(dataset.input_spec)
    if not dataset.total_weight:
        raise ValueError("every row has a weight of zero")
    if not dataset.is_sparse:
        dataset.get_statistics()  # This parallel pass also rejects non-finite values in X.
    return dataset


def _check_fittable_source(inputs: Inputs) -> None:
    """Raise TypeError if `inputs.X` is an iterator, or ValueError for a `Parquet` without y."""
    X = inputs.X
    if isinstance(X, Iterator):
        raise TypeError(
            f"X is a {type(X).__name__}, which can be read only once, and a fit makes several "
            "passes. Pass each chunk to fastgd.Trainer.partial_fit, or pass a re-iterable"
        )
    has_target = inputs.y is not None or (inputs.spec and inputs.spec.target_names)
    if isinstance(X, Parquet) and not has_target and "y" not in X.roles:
        raise ValueError("fitting requires a target column: pass from_parquet(path, target=...)")


@dataclass
class ChunkMetadata:
    """The metadata of one or more chunks, from which a `ChunkEncoder` is built."""

    row_count: int
    total_weight: float
    layout: dict[str, Any]  # Properties that must be equal in all chunks.
    schemas: list[Schema]  # The schemas of table chunks, whose union is the dataset's schema.
    entry_count: int  # The stored entries of X. Each value of a dense table counts as one.
    is_sparse: bool
    class_counts: targets.ClassCounts | None
    input_spec: InputSpec

    def __add__(self, other: ChunkMetadata) -> ChunkMetadata:
        """Merge `self` and `other`. Raise ValueError if their `layout` differs."""
        for layout_key, layout_value in self.layout.items():
            if layout_value != other.layout[layout_key]:
                raise ValueError(
                    f"chunks differ in {_LAYOUT_DESCRIPTIONS[layout_key]}: "
                    f"{layout_value} and {other.layout[layout_key]}"
                )
        schemas = self.schemas + other.schemas
        # A union takes time linear in the levels, so defer it until the level count may double.
        if (
            schemas
            and sum(schema.feature_count for schema in schemas[1:]) >= schemas[0].feature_count
        ):
            schemas = [Schema.from_union(schemas)]
        return ChunkMetadata(
            self.row_count + other.row_count,
            self.total_weight + other.total_weight,
            self.layout,
            schemas,
            self.entry_count + other.entry_count,
            self.is_sparse or other.is_sparse,
            add_results(self.class_counts, other.class_counts),
            self.input_spec.merge(other.input_spec),
        )


class _DatasetLoader(NamedTuple):
    """The settings of one `load_dataset` call, with a loading method for each kind of source."""

    loss: Loss
    class_weight: targets.ClassWeight
    threads: ThreadCount
    encoding: Encoding
    schema: Schema | None  # An existing model's schema.
    classes: np.ndarray | None  # An existing model's classes. None infers them from y.
    should_infer_schema: bool

    def load_in_memory(self, raw_inputs: Inputs) -> Dataset:
        """Return the dataset of `raw_inputs`, whose X is an in-memory array or table."""
        inputs = raw_inputs.resolve_columns(self.schema)
        has_table = is_table(inputs.X)
        row_weights = inputs.validate_weights() if has_table else NO_WEIGHT
        if len(row_weights):
            if not row_weights.any():
                raise ValueError("sample_weight is zero for every row")
            # Avoid converting the column again.
            inputs = inputs._replace(sample_weight=row_weights)
        schema = self._infer_schema(raw_inputs, inputs, row_weights) or self.schema
        is_row_major = self.encoding.is_row_major
        if schema and has_table and schema.should_use_codes(len(inputs.X), is_row_major):
            inputs = inputs._replace(
                X=schema.encode_codes(inputs.X, is_row_major, row_weights=row_weights)
            )
        block, classes = make_block(inputs, self.loss, self.classes, self.class_weight, schema)
        dataset = Dataset.from_block(block, classes, self.threads, schema)
        dataset.input_spec = raw_inputs.infer_spec()
        return dataset

    def load_chunks(self, reader: Chunks | DaskChunks, cache_bytes: float) -> Dataset:
        """Scan `reader` and return its dataset, loaded into memory if within `cache_bytes`."""
        metadata_reader = reader.make_metadata_reader() if isinstance(reader, Chunks) else reader
        metadata = metadata_reader.map_reduce(self._scan_chunk)
        if metadata is None or not metadata.total_weight:
            raise ValueError("X has no rows, or every row has a weight of zero")
        encoder, total_weight = self._make_encoder(metadata)
        entries_per_row, row_bytes = _estimate_row_size(encoder, metadata)
        source: DaskSource | StreamedSource
        if isinstance(reader, DaskChunks):
            source = DaskSource(reader, encoder)
        else:
            source = StreamedSource(reader, encoder, metadata.row_count, row_bytes)
            if metadata.row_count * row_bytes <= cache_bytes:
                block = source.read_all_rows()
                dataset = Dataset.from_block(block, encoder.classes, self.threads, encoder.schema)
                return replace(dataset, loading_passes=2, input_spec=metadata.input_spec)
        return Dataset(
            source,
            row_count=metadata.row_count,
            column_count=encoder.column_count,
            output_count=encoder.output_count,
            total_weight=total_weight,
            row_cost=estimate_row_cost(entries_per_row, encoder.is_sparse, encoder.output_count),
            is_sparse=encoder.is_sparse,
            threads=self.threads,
            classes=encoder.classes,
            schema=encoder.schema,
            is_coded=encoder.is_coded,
            loading_passes=1,
            input_spec=metadata.input_spec,
        )

    def _infer_schema(
        self, raw_inputs: Inputs, resolved_inputs: Inputs, row_weights: np.ndarray
    ) -> Schema | None:
        """Infer the schema of `resolved_inputs.X`, ignoring rows where `row_weights` is 0.

        Return None if X is not a table or `should_infer_schema` is false.
        """
        if not self.should_infer_schema:
            return None
        return Schema.from_table(
            resolved_inputs.X, self.encoding, row_weights, raw_inputs.offset_name
        )

    def _scan_chunk(self, raw_inputs: Inputs) -> ChunkMetadata:
        """Return the metadata of the chunk `raw_inputs`.

        A chunk whose total weight is 0 contributes no levels or classes.
        """
        inputs = raw_inputs.resolve_columns(self.schema)
        inputs.check_target()
        row_count = count_rows(inputs.X)
        row_weights = inputs.validate_weights()
        total_weight = float(row_weights.sum()) if len(row_weights) else row_count
        schema = self._infer_schema(raw_inputs, inputs, row_weights) if total_weight else None
        column_count, entry_count, is_sparse = self._get_feature_metadata(inputs.X, row_count)
        class_counts = None
        if self.loss.classifies:
            y = targets.convert_to_labels(inputs.y, row_count)
            declared_order = targets.get_declared_order(inputs.y)
            if total_weight:
                class_counts = targets.ClassCounts.from_labels(
                    y, self.loss, row_weights, declared_order
                )
        else:
            y = targets.convert_to_regression_targets(inputs.y, row_count, self.loss)
        offset_column_count = (
            0 if inputs.offset is None else convert_to_offsets(inputs.offset, row_count).shape[1]
        )
        layout = {
            "is_table": is_table(inputs.X),
            "column_count": column_count,
            "target_count": y.size // row_count,
            "has_weights": inputs.sample_weight is not None,
            "offset_column_count": offset_column_count,
        }
        return ChunkMetadata(
            row_count=row_count,
            total_weight=total_weight,
            layout=layout,
            schemas=[schema] if schema else [],
            entry_count=entry_count,
            is_sparse=is_sparse,
            class_counts=class_counts,
            input_spec=raw_inputs.infer_spec(),
        )

    def _get_feature_metadata(self, X: Any, row_count: int) -> tuple[int, int, bool]:
        """Return `(column_count, stored_entry_count, is_sparse)` for `X` with `row_count` rows."""
        if not is_table(X):
            X = convert_to_matrix(X)
            return X.shape[1], X.size, not isinstance(X, np.ndarray)
        column_count = len(self.schema.column_names if self.schema else X.columns)
        sparse_entry_count = X.sparse_entry_count
        if sparse_entry_count is None:
            return column_count, row_count * column_count, False
        return column_count, sparse_entry_count, True

    def _make_encoder(self, metadata: ChunkMetadata) -> tuple[ChunkEncoder, float]:
        """Return `(encoder, total_weight)` for the chunks that `metadata` describes.

        `total_weight` is the sum of the row weights after class weighting.
        """
        classes = self.classes
        class_weight = self.class_weight
        total_weight = metadata.total_weight
        if class_counts := metadata.class_counts:
            classes = class_counts.classes if classes is None else classes
            targets.check_classes(classes, self.loss)
            if class_weight is not None:  # "balanced" must use global totals, not each chunk's.
                class_totals = class_counts.get_class_totals(classes)
                class_weights = targets.compute_class_weights(class_weight, classes, class_totals)
                class_weight = dict(zip(classes.tolist(), class_weights, strict=True))
                total_weight = float(class_weights @ class_totals)
        schema = Schema.from_union(metadata.schemas) if metadata.schemas else self.schema
        is_row_major = self.encoding.is_row_major
        column_count = metadata.layout["column_count"]
        is_sparse = metadata.is_sparse
        is_coded = False
        if schema and metadata.layout["is_table"]:
            column_count = schema.feature_count
            is_coded = schema.should_use_codes(metadata.row_count, is_row_major) and not is_sparse
            is_sparse = schema.is_sparse or is_sparse or is_coded
        encoder = ChunkEncoder(
            loss=self.loss,
            classes=classes,
            class_weight=class_weight,
            schema=schema,
            column_count=column_count,
            target_count=metadata.layout["target_count"],
            is_sparse=is_sparse,
            is_coded=is_coded,
            is_row_major=is_row_major,
            spec=InputSpec(target_names=metadata.input_spec.target_names),
        )
        return encoder, total_weight


def _estimate_row_size(encoder: ChunkEncoder, metadata: ChunkMetadata) -> tuple[float, float]:
    """Return the mean entry count and byte size of a row encoded by `encoder`.

    `metadata` provides the total row and entry counts for sparse rows.
    """
    if encoder.is_coded and encoder.schema:
        numeric_column_count, code_count = encoder.schema.coded_shape
        row_bytes = (
            _VALUE_BYTES * numeric_column_count + _INDEX_BYTES * code_count + _ROW_OVERHEAD_BYTES
        )
        return estimate_coded_entries(numeric_column_count, code_count), row_bytes
    if encoder.is_sparse:
        entries_per_row = metadata.entry_count / metadata.row_count
        return entries_per_row, (
            _VALUE_BYTES + _INDEX_BYTES
        ) * entries_per_row + _ROW_OVERHEAD_BYTES
    return encoder.column_count, _VALUE_BYTES * encoder.column_count + _ROW_OVERHEAD_BYTES
