"""Parquet files, re-iterables of chunks and memory maps match the in-memory fit of their rows."""

import itertools
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

import fastgd as fg
from fastgd.api.fit import load_data
from fastgd.data.sources import chunks, parquet
from fastgd.settings import Settings

pytestmark = pytest.mark.usefixtures("disable_chunk_cache")


class CountingIterable:
    """A re-iterable of the chunks from `make_chunks()`, which counts its passes."""

    def __init__(self, make_chunks):
        self.make_chunks = make_chunks
        self.pass_count = 0

    def __iter__(self):
        self.pass_count += 1
        return iter(self.make_chunks())


def split_rows(*arrays, boundaries=(0, 0, 7, 90, 91, 91, 200)):
    return [tuple(array[i:j] for array in arrays) for i, j in itertools.pairwise(boundaries)]


def assert_same_fit(result, expected, tolerance=1e-3):
    assert result.objective == pytest.approx(expected.objective, rel=tolerance**2)
    assert_allclose(result.coef, expected.coef, atol=tolerance)
    assert_array_equal(result.classes, expected.classes)
    assert result.features == expected.features


@pytest.fixture
def table(X, y, c):
    """Rows sorted by label. The first 50 have weight 0, and only the last 9 have the city Lima."""
    rng = np.random.default_rng(4)
    table = pd.DataFrame(X, columns=list("abc")).assign(
        city=rng.choice(["Oslo", "Bern"], 200), y=y, label=np.array(["no", "yes"])[c]
    )
    table = table.sort_values("label").assign(weight=rng.uniform(1, 3, 200), offset=X[:, 0] ** 2)
    table.iloc[:50, table.columns.get_loc("weight")] = 0
    table.iloc[-9:, table.columns.get_loc("city")] = "Lima"
    return table


@pytest.fixture
def directory(tmp_path, table):
    for file_index, (file_rows,) in enumerate(split_rows(table, boundaries=(0, 50, 50, 90, 200))):
        file_rows.to_parquet(tmp_path / f"{file_index}.parquet", row_group_size=30)
    return tmp_path


FEATURES = ["a", "city", "b", "c"]


@pytest.mark.parametrize("cache_bytes", [0, np.inf])
@pytest.mark.parametrize("class_weight", [None, "balanced", {"yes": 3}])
def test_parquet_sorted_by_label_matches_in_memory_fit(directory, table, class_weight, cache_bytes):
    settings = {
        "loss": "logistic",
        "l2": 0.01,
        "class_weight": class_weight,
        "cache_bytes": cache_bytes,
    }
    files = fg.from_parquet(directory, "label", FEATURES, weight="weight", offset="offset")
    row_arguments = {"sample_weight": table.weight, "offset": table.offset}
    result = fg.fit(files, **settings)
    assert result.converged
    assert_same_fit(result, fg.fit(table[FEATURES], table.label, **row_arguments, **settings))
    assert_array_equal(result.predict(files), result.predict(table, table.offset))
    assert result.score(files) == pytest.approx(result.score(table, table.label, **row_arguments))
    assert_array_equal(fg.fit(files, **settings, threads=1).coef, result.coef)


def test_small_parquet_files_are_read_once_and_match_large_ones(monkeypatch, directory):
    read_column_counts = []
    iter_batches = pq.ParquetFile.iter_batches

    def record_read(reader, row_count, row_group_indices, column_names, **options):
        read_column_counts.append(len(column_names))
        return iter_batches(reader, row_count, row_group_indices, column_names, **options)

    monkeypatch.setattr(pq.ParquetFile, "iter_batches", record_read)
    files = fg.from_parquet(directory, "y", FEATURES)
    result = fg.fit(files, cache_bytes=np.inf)
    assert read_column_counts == [5] * 3
    monkeypatch.setattr(parquet, "_READER_CHUNK_BYTES", 0)
    monkeypatch.setattr(parquet, "_MIN_PARALLEL_BYTES", 0)
    assert_array_equal(fg.fit(files, cache_bytes=np.inf).coef, result.coef)
    assert read_column_counts[3:] == [2] * 3 + [5] * 3  # The scan skips the numeric features.


def test_parquet_features_include_partition_keys_and_exclude_index(tmp_path, table):
    table[[*FEATURES, "label"]].to_parquet(tmp_path, partition_cols=["city", "label"])
    result = fg.fit(fg.from_parquet(tmp_path, "label"), loss="logistic", l2=0.01)
    assert_same_fit(
        result, fg.fit(table[["a", "b", "c", "city"]], table.label, "logistic", l2=0.01)
    )


@pytest.mark.parametrize(
    ("values", "partition_columns"),
    [
        (np.array(["01", "02", "10"]), ["z"]),
        (np.array([0.5, 1.5, 4.0]), ["z"]),
        (np.array([True, False, True]), ["z"]),
        (pd.Categorical([10001, 60601, 94110]), ["z"]),
        (pd.Categorical([10001, 60601, 94110]), None),
    ],
)
def test_parquet_column_types_follow_pandas_metadata(tmp_path, table, values, partition_columns):
    table = table[["a", "y"]].assign(z=values[np.arange(200) % 3])
    table.to_parquet(tmp_path / "rows", partition_cols=partition_columns)
    result = fg.fit(fg.from_parquet(tmp_path / "rows", "y"), l2=0.01)
    assert_same_fit(result, fg.fit(table[["a", "z"]], table.y, l2=0.01))


@pytest.mark.parametrize("keys", [[2020, 2021], ["01", "1"], ["a b/c", None], [0.5, 1.5]])
def test_parquet_partitioned_by_polars_matches_in_memory_fit(tmp_path, X, y, keys):
    table = pl.DataFrame({"key": keys * 100, "x": X[:, 0], "y": y})
    table.write_parquet(tmp_path, partition_by="key")
    result = fg.fit(fg.from_parquet(tmp_path, "y"), l2=0.01, missing="indicator")
    assert_same_fit(result, fg.fit(table, "y", l2=0.01, missing="indicator"))


def test_parquet_partition_keys_are_read_from_directories_below_base_path(tmp_path):
    root = tmp_path / "run=7" / "rows"
    for target, key in enumerate(["01", "1", "__HIVE_DEFAULT_PARTITION__"]):
        (root / f"key={key}").mkdir(parents=True)
        pd.DataFrame({"x": [0, 1], "y": target}).to_parquet(root / f"key={key}" / "0.parquet")
    for path in root, f"{root}/*/*.parquet", sorted(root.glob("*/*")):
        result = fg.fit(fg.from_parquet(path, "y"), missing="indicator")
        assert result.features == ["x", "key=01", "key=1", "key=(missing)"]
    assert_allclose(result.predict(fg.from_parquet(root / "key=1")), [1, 1])
    files = fg.from_parquet(root / "key=1", "y", pd.Index(["x", "run"]), weight="x")
    assert fg.fit(files).features == ["x", "run"]


@pytest.mark.parametrize(
    "keys", [[7, -1], [True, False], np.array([0, 3], "M8[D]"), np.array([0, 3], "M8[s]")]
)
def test_parquet_partition_key_types_are_inferred_without_pandas_metadata(tmp_path, X, y, keys):
    table = pa.table({"x": X[:, 0], "y": y, "key": np.tile(keys, 100)})
    pq.write_to_dataset(table, tmp_path, ["key"])
    assert_same_fit(fg.fit(fg.from_parquet(tmp_path, "y")), fg.fit(table, "y"))


@pytest.mark.parametrize(
    "keys",
    [pd.cut([1, 7], [0, 5, 9]), pd.Categorical(pd.period_range("2020", periods=2, freq="M"))],
)
def test_parquet_interval_and_period_partition_keys_are_rejected(tmp_path, keys):
    pd.DataFrame({"x": [1.0, 2], "band": keys}).to_parquet(tmp_path, partition_cols=["band"])
    with pytest.raises(ValueError, match="intervals or periods of 'band'"):
        fg.from_parquet(tmp_path)
    assert sum(len(X) for X, _ in fg.from_parquet(tmp_path, columns=["x"])) == 2


def test_parquet_files_are_read_in_natural_order(tmp_path):
    for file_index in range(12):
        write_options = {"use_dictionary": False, "column_encoding": {"k": "DELTA_BYTE_ARRAY"}}
        table = pd.DataFrame({"k": [f"k{file_index}"], "y": file_index})
        table.to_parquet(tmp_path / f"part.{file_index}.parquet", **write_options)
    files = fg.from_parquet(tmp_path, "y")
    assert_allclose(fg.fit(files).predict(files), np.arange(12), atol=1e-6)


def test_delta_lake_table_is_rejected(tmp_path, table):
    table.to_parquet(tmp_path, partition_cols=["city"])
    (tmp_path / "_delta_log").mkdir()
    for path in tmp_path, tmp_path / "city=Oslo", f"{tmp_path}/*/*.parquet":
        with pytest.raises(ValueError, match="Delta Lake"):
            fg.from_parquet(path, "y")


def test_peak_memory_is_bounded_for_chunks_with_empty_columns(X, y):
    column_count = 2**21
    column_indices = np.tile([5, 70_000, column_count - 1], 200).astype(np.int32)
    sparse_X = sp.csr_array(
        (X.ravel(), column_indices, np.arange(0, 601, 3, dtype=np.int32)), (200, column_count)
    )
    fg.fit([(sparse_X, y)], l2=0.01)  # Exclude compilation from the measurement.
    tracemalloc.start()
    result = fg.fit([(sparse_X, y)], l2=0.01)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_allclose(result.coef[column_indices[:3]], fg.fit(X, y, l2=0.01).coef, atol=1e-3)
    assert peak_bytes < 64 * column_count


def test_parquet_column_only_in_later_file_raises(tmp_path, table):
    table[["a", "y"]].to_parquet(tmp_path / "0.parquet")
    table[["a", "b", "y"]].to_parquet(tmp_path / "1.parquet")
    with pytest.raises(ValueError, match=r"0.parquet lacks the columns \['b'\]"):
        fg.fit(fg.from_parquet(tmp_path, "y"))


def test_parquet_supports_many_levels_and_two_targets(tmp_path, table):
    table = table[["a", "b", "y"]].assign(street=[f"s{row // 3}" for row in range(200)])
    table.to_parquet(tmp_path / "one.parquet")
    result = fg.fit(fg.from_parquet(tmp_path / "one.parquet", ["y", "b"]), l2=0.01)
    assert_same_fit(result, fg.fit(table[["a", "street"]], table[["y", "b"]], l2=0.01))


def test_parquet_is_accepted_as_validation_data(directory, table):
    files = fg.from_parquet(directory, "y", FEATURES[::-1])
    result = fg.fit(table[FEATURES], table.y, optimizer=fg.Adam(), epochs=2, validation=files)
    assert_allclose(result.validation_history, result.history)


def test_parquet_iterates_as_chunks(directory, table):
    items = list(fg.from_parquet(directory, "y", FEATURES, weight="weight"))
    assert_array_equal(np.concatenate([weight for _, _, weight in items]), table.weight)


@pytest.mark.parametrize("column", ["b", "city", "y"])
def test_parquet_errors_name_the_file_and_column(directory, table, column):
    table.assign(**{column: table[column].mask(table.a > 1)}).to_parquet(
        directory / "invalid.parquet"
    )
    with pytest.raises(ValueError, match=f"column '{column}' has a missing value.*invalid.parquet"):
        fg.fit(fg.from_parquet(directory, "y", FEATURES))
    table.drop(columns=column).to_parquet(directory / "invalid.parquet")
    with pytest.raises(ValueError, match=f"invalid.parquet lacks the columns \\['{column}'\\]"):
        fg.fit(fg.from_parquet(directory, "y", FEATURES))


def test_parquet_rejects_invalid_arguments(directory, y):
    files = fg.from_parquet(directory, "y", FEATURES)
    with pytest.raises(ValueError, match="lacks the columns \\['price'\\]"):
        fg.from_parquet(directory, "price")
    with pytest.raises(ValueError, match="'y' cannot also be"):
        fg.from_parquet(directory, "y", ["a", "y"])
    with pytest.raises(ValueError, match="target="):
        fg.fit(fg.from_parquet(directory))
    with pytest.raises(ValueError, match="sample_weight must be a column"):
        fg.fit(files, sample_weight=y**2)
    with pytest.raises(ValueError, match="validation="):
        fg.fit(files, validation=0.2)


@pytest.mark.parametrize("make_source", [list, lambda items: CountingIterable(lambda: items)])
def test_chunks_with_absent_classes_match_in_memory_fit(make_source, X, y):
    order = y.argsort()
    X = X[order]
    labels = np.digitize(y[order], [-1, 1])
    settings = {"loss": "logistic", "l2": 0.01, "class_weight": "balanced"}
    assert_same_fit(
        fg.fit(make_source(split_rows(X, labels)), **settings), fg.fit(X, labels, **settings)
    )


def test_chunks_of_mixed_storage_formats_match_in_memory_fit(X, y):
    X = X.round(1).astype(np.float32)
    mixed_chunks = [
        (X[:50], y[:50]),
        (sp.coo_array(X[50:99]), y[50:99]),
        (X[99:].tolist(), list(y[99:])),
    ]
    assert_same_fit(fg.fit(mixed_chunks), fg.fit(X.astype(float), y))


def test_chunks_with_nonsmooth_loss_and_l1_match_in_memory_fit(X, y):
    settings = {"loss": "quantile", "l1": 0.01}
    expected = fg.fit(X, y, **settings).objective
    assert fg.fit(split_rows(X, y), **settings).objective == pytest.approx(expected, rel=2e-5)


def test_validation_and_sampling_take_two_passes(X, c):
    source = CountingIterable(
        lambda: split_rows(np.tile(X, (10, 1)), np.tile(c, 10), boundaries=(0, 700, 2000))
    )
    data, _ = load_data(source, None, Settings(loss="logistic"))
    assert_allclose(data.get_statistics()[0].mean, X.mean(axis=0))
    assert data.sample_rows(100).row_count == pytest.approx(100, abs=3)
    assert source.pass_count == 2


def test_small_source_is_read_twice_and_then_cached(X, c):
    source = CountingIterable(lambda: split_rows(X, c))
    result = fg.fit(source, loss="logistic", cache_bytes=1e6)
    assert_array_equal(result.coef, fg.fit(X, c, "logistic").coef)
    assert source.pass_count == 2


@pytest.mark.parametrize("cache_bytes", [0, np.inf])
def test_iterable_may_reuse_its_buffers(X, y, cache_bytes):
    def read_chunks():
        X_buffer = np.empty((20, 3))
        y_buffer = np.empty(20)
        for start in range(0, 200, 20):
            X_buffer[:] = X[start : start + 20]
            y_buffer[:] = y[start : start + 20]
            yield X_buffer, y_buffer

    result = fg.fit(CountingIterable(read_chunks), threads=2, cache_bytes=cache_bytes)
    assert_same_fit(result, fg.fit(X, y))
    assert_allclose(result.predict(CountingIterable(read_chunks)), result.predict(X))
    assert result.score(CountingIterable(read_chunks)) == pytest.approx(result.score(X, y))


@pytest.mark.parametrize("batch_size", [None, 7])
def test_sequential_optimizer_matches_in_memory_fit(monkeypatch, X, y, batch_size):
    monkeypatch.setattr(chunks, "SHUFFLE_BUFFER_BYTES", 2000)
    settings = {"optimizer": fg.Adam(0.05), "order": "sequential", "batch_size": batch_size}
    source = CountingIterable(lambda: split_rows(X, y))
    result = fg.fit(source, **settings)
    expected = fg.fit(X, y, **settings)
    assert_allclose(result.coef, expected.coef, rtol=1e-9)
    assert_allclose(result.history, expected.history, rtol=1e-9)
    assert source.pass_count <= 20 + 5


def test_optimizer_shuffles_chunks_that_are_sorted_by_label(monkeypatch):
    monkeypatch.setattr(chunks, "SHUFFLE_BUFFER_BYTES", 100_000)
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20_000, 3))
    labels = X[:, 0] + rng.logistic(size=len(X)) > 0
    X = X[labels.argsort()]
    labels = np.sort(labels)
    source = split_rows(X, labels, boundaries=range(0, 20_001, 250))
    min_objective = fg.fit(X, labels, "logistic").objective
    assert fg.fit(source, loss="logistic", optimizer=fg.Adam()).objective < 1.002 * min_objective


def test_large_memory_map_is_read_in_chunks(monkeypatch, tmp_path, X, c):
    monkeypatch.setattr(chunks, "MIN_MEMORY_MAPPED_BYTES", 100)
    monkeypatch.setattr(chunks, "TARGET_CHUNK_BYTES", 200)
    np.save(tmp_path / "X.npy", X)
    memory_map = np.load(tmp_path / "X.npy", mmap_mode="r")
    settings = {"loss": "logistic", "sample_weight": np.arange(200) // 80}
    assert_same_fit(fg.fit(memory_map, c, **settings), fg.fit(X, c, **settings))
    with pytest.raises(ValueError, match="X has 200 rows, but y has 199"):
        fg.fit(memory_map, c[1:])


def test_error_for_one_shot_iterator_suggests_trainer(X, y):
    iterator = iter(split_rows(X, y))
    with pytest.raises(TypeError, match="Trainer"):
        fg.fit(iterator)
    with pytest.raises(ValueError, match=r"changed between passes.*Trainer"):
        fg.fit(CountingIterable(lambda: iterator))


@pytest.mark.parametrize(
    ("make_invalid_chunk", "message"),
    [
        (lambda X, y: (X[:, :2], y), "differ in columns: 3 and 2"),
        (lambda X, y: (X, y, y**2), "differ in having weights"),
        (lambda X, y: (X, y[1:]), r"200 rows, but y has 199 \(in chunk 1\)"),
        (lambda X, y: (X * [1, np.nan, 1], y), r"NaN at row 0, column 1 \(in chunk 1\)"),
    ],
)
def test_invalid_chunk_raises_descriptive_error(X, y, make_invalid_chunk, message):
    with pytest.raises(ValueError, match=message):
        fg.fit([(X, y), make_invalid_chunk(X, y)])


def test_source_without_weighted_rows_is_rejected(X, y):
    for source in [(X[:0], y[:0])], [(X, y, 0 * y)], CountingIterable(list):
        with pytest.raises(ValueError, match="no rows"):
            fg.fit(source)
