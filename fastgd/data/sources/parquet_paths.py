"""Find the Parquet files that a path, URI, directory or glob pattern refers to."""

import glob
import os
import posixpath
import re
import urllib.parse
from pathlib import Path, PurePosixPath

lazy import pyarrow as pa
lazy import pyarrow.dataset
lazy import pyarrow.fs

from fastgd.data.sources.partition_keys import parse_directories
from fastgd.errors import import_extra

# Table formats whose data files retain deleted rows, by the name of their metadata directory.
_TABLE_FORMATS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi"}


def find_fragments(
    location: str | list[str],
) -> tuple[list[pyarrow.dataset.ParquetFileFragment], int]:
    """Return a fragment for each file at `location`, and the depth of their base directory.

    If `location` is a list of files, its order is preserved. If it is a directory or a glob
    pattern, the files are sorted by `_make_natural_sort_key`.
    """
    dataset_module = import_extra("pyarrow.dataset", "parquet")
    dataset_paths: str | list[str]
    if isinstance(location, list):
        filesystem, dataset_paths = _resolve_paths(location)
        base_directory = posixpath.commonpath(
            [posixpath.dirname(path) for path in dataset_paths] or [""]
        )
    else:
        filesystem, dataset_paths = _resolve_path(location)
        base_directory = dataset_paths
        if glob.escape(dataset_paths) != dataset_paths and _is_path_missing(
            filesystem, dataset_paths
        ):
            base_directory = posixpath.dirname(re.split(r"[*?[]", dataset_paths)[0])
            dataset_paths = _expand_pattern(filesystem, dataset_paths, base_directory)
    dataset = None
    if dataset_paths:
        empty_schema = pa.schema([])  # Inferring one would parse the first file's footer twice.
        dataset = dataset_module.dataset(dataset_paths, empty_schema, "parquet", filesystem)
    if dataset is None or not dataset.files:
        raise ValueError(f"there are no Parquet files in {location}")
    fragments = list(dataset.get_fragments())
    base_components = PurePosixPath(base_directory).parts
    if not isinstance(location, list):
        # The base directory may be a `key=value` partition, below the table's root directory.
        table_depth = len(base_components) - len(parse_directories(base_components))
        _reject_table_formats(dataset, table_depth, location)
        fragments.sort(key=lambda fragment: _make_natural_sort_key(fragment.path))
    return fragments, len(base_components)


def _resolve_path(path: str) -> tuple[pyarrow.fs.FileSystem, str]:
    """Return the file system of `path` (a local path or URI), and the absolute path within it."""
    if not (match := re.fullmatch(r"([^/]+://[^/]*)(.*)", path)):
        return pyarrow.fs.LocalFileSystem(), Path(path).expanduser().absolute().as_posix()
    authority, path_and_query = match.groups()
    query_characters = "" if path.startswith("file:") else "?&"  # Otherwise "?" is a wildcard.
    quoted_path = urllib.parse.quote(path_and_query, safe="/%:=+" + query_characters)
    return pyarrow.fs.FileSystem.from_uri(authority + quoted_path)


def _resolve_paths(paths: list[str]) -> tuple[pyarrow.fs.FileSystem | None, list[str]]:
    """Return the common file system of `paths`, and the absolute paths within it."""
    resolved_paths = list(map(_resolve_path, paths))
    filesystem = resolved_paths[0][0] if resolved_paths else None
    for path, (other_filesystem, _) in zip(paths, resolved_paths, strict=True):
        if not other_filesystem.equals(filesystem):
            raise ValueError(f"{paths[0]} and {path} must be on the same file system")
    return filesystem, [path for _, path in resolved_paths]


def _is_path_missing(filesystem: pyarrow.fs.FileSystem, path: str) -> bool:
    return filesystem.get_file_info(path).type == pyarrow.fs.FileType.NotFound


def _expand_pattern(filesystem: pyarrow.fs.FileSystem, pattern: str, directory: str) -> list[str]:
    """Return the files that match the glob `pattern`, all of which are under `directory`."""
    if isinstance(filesystem, pyarrow.fs.LocalFileSystem):  # `glob` prunes the traversal.
        return list(filter(os.path.isfile, glob.glob(pattern, recursive=True)))
    path_regex = re.compile(glob.translate(pattern, recursive=True, seps="/"))
    selector = pyarrow.fs.FileSelector(directory, allow_not_found=True, recursive=True)
    entries = filesystem.get_file_info(selector)
    return [entry.path for entry in entries if entry.is_file and path_regex.match(entry.path)]


def _make_natural_sort_key(path: str) -> list[int | str]:
    """Return a sort key for `path` that compares digit sequences as integers: 2 precedes 10."""
    return [int(token) if i % 2 else token for i, token in enumerate(re.split(r"(\d+)", path))]


def _reject_table_formats(dataset: pyarrow.dataset.Dataset, min_depth: int, location: str) -> None:
    """Raise ValueError if the files of `dataset` belong to a table format in `_TABLE_FORMATS`.

    Parent directories with at least `min_depth` path components are searched for the format's
    metadata directory. `location` is the user's path, for the error message.
    """
    parents = {parent for path in dataset.files for parent in PurePosixPath(path).parents}
    directories = {parent for parent in parents if len(parent.parts) >= min_depth}
    for metadata_directory, format_name in _TABLE_FORMATS.items():
        metadata_paths = [str(directory / metadata_directory) for directory in directories]
        entries = dataset.filesystem.get_file_info(metadata_paths)
        if any(entry.type.name == "Directory" for entry in entries):
            raise ValueError(
                f"{location} is in a {format_name} table, whose files also contain deleted rows. "
                f"Read it with a {format_name} library, and pass the table, its chunks or a list "
                "of its current files"
            )
