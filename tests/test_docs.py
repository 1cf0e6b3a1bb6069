"""The examples in the manual and in the docstrings run, and the links and test vectors hold."""

import doctest
import importlib
import re
from datetime import date, datetime
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import fastgd as fg

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
DOCTEST_MODULES = [
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for file in sorted(ROOT.glob("fastgd/**/*.py"))
    if ">>>" in file.read_text(encoding="utf-8")
]


def iter_python_blocks(page):
    """Yield each Python block, padded with newlines so that line numbers match those of `page`."""
    text = page.read_text(encoding="utf-8")
    for block in re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        yield "\n" * text.count("\n", 0, block.start(1)) + block[1]


def run_examples(page):
    """Run the Python blocks of `page` in order, and return their namespace."""
    namespace = {"__name__": "__main__"}
    for block in iter_python_blocks(page):
        exec(compile(block, str(page), "exec"), namespace)
    return namespace


def read_prose(page):
    """Return the text of `page` without its code blocks."""
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def is_valid_link(directory, target):
    """Return whether the file of `target` exists in `directory`, and has its heading anchor."""
    file_name, _, anchor = target.partition("#")
    path = directory / file_name
    if not (anchor and path.exists()):
        return path.exists()
    headings = re.findall(r"^#+ (.*)", read_prose(path), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


@pytest.fixture(autouse=True)
def isolate_side_effects(tmp_path, monkeypatch):
    """Run each example in a temporary directory, with a noninteractive plotting backend."""
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    yield
    plt.close("all")


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(iter_python_blocks(page))], ids=lambda page: page.name
)
def test_page_examples_run_in_order(page):
    run_examples(page)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_relative_links_resolve_to_files_and_headings(page):
    prose = re.sub(r"`.*?`", "", read_prose(page), flags=re.DOTALL)
    targets = [
        page.name + target if target.startswith("#") else target
        for target in re.findall(r"\]\((?!\w+:)([^)]+)", prose)
    ]
    assert [target for target in targets if not is_valid_link(page.parent, target)] == []


def test_pages_named_in_source_exist():
    source = "".join(file.read_text(encoding="utf-8") for file in ROOT.glob("fastgd/**/*.py"))
    targets = re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", source)
    assert targets
    assert [target for target in targets if not is_valid_link(ROOT, target)] == []


def test_readme_links_to_every_page():
    readme = read_prose(ROOT / "README.md")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_hash_vectors_match_documented_algorithm_and_trainer():
    page = ROOT / "docs/file-format.md"
    compute_term_hash = run_examples(page)["compute_term_hash"]
    vector_pattern = r"^\| `(.+)` \| `(.+)` \| `(.+)` \| `(\w{16})` \| (\d+) \|$"
    vectors = re.findall(vector_pattern, read_prose(page), re.MULTILINE)
    row = {}
    expected_features = {"price"}
    for term_name, values_code, texts_code, hash_digits, bucket in vectors:
        term_hash = compute_term_hash(term_name, eval(f"[{texts_code}]"))
        assert (term_hash, term_hash >> (64 - 18)) == (int(hash_digits, 16), int(bucket))
        values = eval(f"[{values_code}]", {"date": date, "datetime": datetime})
        row.update(zip(term_name.split(":"), values, strict=True))
        expected_features.add(f"hash={bucket}")

    trainer = fg.Trainer(
        "logistic",
        classes=[0, 1],
        hash_bits=18,
        categorical=row.keys() - {"price"},
        crosses=[("city", "item"), ("price", "city")],
        missing="indicator",
    )
    result = trainer.partial_fit(row | {"coupon": "A"}, [1]).result
    features = result.features
    _, column_indices = result.schema.encode(row).nonzero()
    assert {features[index] for index in column_indices} == expected_features


@pytest.mark.parametrize("module", DOCTEST_MODULES)
def test_doctests_pass(module):
    doctest_results = doctest.testmod(
        importlib.import_module(module), optionflags=doctest.NORMALIZE_WHITESPACE
    )
    assert doctest_results.attempted and not doctest_results.failed
