"""The disk cache of compiled code, tested in subprocesses on copies of the package."""

import dataclasses
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

import fastgd as fg
from fastgd.jit import cache

pytestmark = pytest.mark.slow

FIT_SCRIPT = """
import json, sys
from numba.core import event
with event.install_recorder("numba:compile") as compilations:
    import fastgd as fg
    assert not compilations.buffer
    result = fg.fit([[1.0]], [4.0], sys.argv[1], optimizer=fg.SGD(0.1), batch_size=1, epochs=1)
print(json.dumps([result.coef[0], bool(compilations.buffer)]))
"""
COMPILED = True
LOADED = False


class Installation(NamedTuple):
    directory: Path
    coefficients: list[float]  # The result of each process that filled the cache.


def start_fit(directory, loss="squared", script=FIT_SCRIPT, **extra_variables):
    """Start a subprocess that runs `script` with the copy of the package in `directory`."""
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")
    }
    command = [sys.executable, "-W", "error", "-c", script, loss]
    return subprocess.Popen(
        command, cwd=directory, env=environment | extra_variables, stdout=subprocess.PIPE
    )


def wait_for_result(process):
    """Return the coefficient that `process` fitted, and whether it compiled any code."""
    output = process.communicate(timeout=200)[0]
    assert process.returncode == 0
    return tuple(json.loads(output))


def run_fit(directory, *args, **kwargs):
    return wait_for_result(start_fit(directory, *args, **kwargs))


def copy_package(directory):
    """Copy the package to `directory` without its cache files, and return `directory`."""
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(fg.__file__).parent, directory / "fastgd", ignore=ignore)
    return directory


@pytest.fixture(scope="module")
def installation(tmp_path_factory):
    """Return a copy of the package whose empty cache four processes have filled concurrently."""
    directory = copy_package(tmp_path_factory.mktemp("install"))
    processes = [start_fit(directory, loss) for loss in ["squared", "huber"] * 2]
    return Installation(directory, [wait_for_result(process)[0] for process in processes])


def test_concurrent_processes_compile_and_cache_correct_code(installation):
    assert installation.coefficients == [0.4, 0.1] * 2
    assert run_fit(installation.directory, "squared") == (0.4, LOADED)
    assert run_fit(installation.directory, "huber") == (0.1, LOADED)


def test_default_solver_kernels_are_cached(installation):
    script = FIT_SCRIPT.replace(", optimizer=fg.SGD(0.1), batch_size=1, epochs=1", "")
    results = [run_fit(installation.directory, script=script) for _ in range(2)]
    assert results == [(0, COMPILED), (0, LOADED)]


CUSTOM_LOSS_SCRIPT = """
import fastgd, os
FACTOR = float(os.environ["FACTOR"])
class Scaled(fastgd.losses.Loss):
    def value(self, z, y):
        return FACTOR * (z - y) ** 2 / 2
    def derivative(self, z, y):
        return FACTOR * (z - y)
"""


def test_custom_loss_is_cached_until_its_code_or_variables_change(installation):
    script = CUSTOM_LOSS_SCRIPT + FIT_SCRIPT.replace("sys.argv[1]", "Scaled()")
    edited_script = script.replace("FACTOR * (z - y)", "FACTOR * 0.5 * (z - y)")
    runs = [(script, "1"), (script, "1"), (script, "2"), (edited_script, "1")]
    results = [
        run_fit(installation.directory, script=text, FACTOR=factor, PYTHONHASHSEED=str(hash_seed))
        for hash_seed, (text, factor) in enumerate(runs)
    ]
    assert results == [(0.4, COMPILED), (0.4, LOADED), (0.8, COMPILED), (0.2, COMPILED)]


def test_precompile_leaves_nothing_to_compile(installation):
    script = "import fastgd; fastgd.precompile(['squared'])\n" + FIT_SCRIPT.replace(
        "[[1.0]], [4.0], sys.argv[1], optimizer=fg.SGD(0.1), batch_size=1, epochs=1",
        "[[1.0, 2.0], [2.0, 1.0], [4.0, 5.0], [0.0, 3.0]], [1.0, 2.0, 4.0, 0.0]",
    )
    assert run_fit(installation.directory, script=script) == (pytest.approx(1), LOADED)


READ_ONLY_SCRIPT = """
import tempfile
def deny_write(*args, **kwargs):
    raise PermissionError
tempfile.TemporaryFile = deny_write  # Numba's test of write access, which root would always pass.
"""


def test_read_only_cache_is_loaded(installation):
    assert run_fit(installation.directory, script=READ_ONLY_SCRIPT + FIT_SCRIPT) == (0.4, LOADED)


def test_corrupt_cache_files_are_replaced(installation):
    for pattern, corrupt_content in [
        ("*run_dense_sgd*.nbi", lambda content: content[:20]),
        ("*add_losses*.nbc", lambda content: content[: len(content) // 2]),
        ("*draw_orders*.nbc", lambda content: content[:2000] + bytes(500) + content[2500:]),
    ]:
        cache_files = list(installation.directory.rglob(pattern))
        assert cache_files
        for file in cache_files:
            file.write_bytes(corrupt_content(file.read_bytes()))
    assert run_fit(installation.directory) == (0.4, COMPILED)
    assert run_fit(installation.directory) == (0.4, LOADED)


def test_upgrade_while_process_runs_leaves_no_stale_code(installation, tmp_path):
    shutil.copytree(installation.directory, tmp_path, dirs_exist_ok=True)
    upgrade_script = """import fastgd, pathlib
source = pathlib.Path("fastgd/losses.py")
source.write_text(source.read_text().replace("return z - y\\n", "return 2 * (z - y)\\n"))
"""
    assert run_fit(tmp_path, script=upgrade_script + FIT_SCRIPT)[0] == 0.4
    old_entries = set(tmp_path.rglob("*.nb[ic]"))
    assert run_fit(tmp_path) == (0.8, COMPILED)
    entries = set(tmp_path.rglob("*.nb[ic]"))
    written_directories = {entry.parent for entry in entries - old_entries}
    assert written_directories & {entry.parent for entry in old_entries}
    assert not written_directories & {entry.parent for entry in entries & old_entries}


def test_cache_key_includes_vector_width(installation):
    script = "import fastgd.jit.cache; fastgd.jit.cache.LANES *= 2" + FIT_SCRIPT
    assert run_fit(installation.directory, script=script) == (0.4, COMPILED)


def test_source_digest_includes_files_without_kernels(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "__file__", copy_package(tmp_path) / "fastgd/jit/cache.py")
    original_digest = cache._compute_source_digest()
    (tmp_path / "fastgd/solvers/driver.py").write_text("")
    assert cache._compute_source_digest() != original_digest


def test_cache_key_includes_only_numba_settings_that_affect_code(installation):
    assert run_fit(installation.directory, NUMBA_OPT="0") == (0.4, COMPILED)
    assert run_fit(installation.directory, NUMBA_NUM_THREADS="1") == (0.4, LOADED)


def test_disabled_jit_error_names_environment_variable():
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    command = [sys.executable, "-c", "import fastgd as fg; fg.fit([[1], [2]], [2, 4])"]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.stderr.endswith("unset NUMBA_DISABLE_JIT\n")


def test_fit_succeeds_without_writable_cache_directory(tmp_path):
    """Each cache directory's path is a regular file, because root ignores permissions."""
    for init_file in copy_package(tmp_path).rglob("__init__.py"):
        (init_file.parent / "__pycache__").touch()
    home = str(tmp_path / "fastgd" / "__pycache__")
    assert run_fit(tmp_path, HOME=home, XDG_CACHE_HOME=home) == (0.4, COMPILED)
    assert not list(tmp_path.rglob("*.nbi"))


def test_load_resolves_duplicate_class_name_by_module_attribute(tmp_path, monkeypatch, X, y):
    current_class = type("Custom", (fg.losses.Squared,), {"__module__": __name__})
    stale_class = type("Custom", (fg.losses.Squared,), {"__module__": __name__})
    monkeypatch.setitem(globals(), "Custom", current_class)
    dataclasses.replace(fg.fit(X, y), loss=stale_class()).save(tmp_path / "model")
    assert type(fg.load(tmp_path / "model").loss) is current_class
