"""The cases that the sweep times."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import fastgd as fg
from bench.harness import IS_FULL_RUN, format_id
from fastgd.losses import LOSSES_BY_NAME

# Each optimizer's class and batch size. "tuned" uses the automatic learning rate.
OPTIMIZERS = {
    "sgd": (fg.SGD, 1),
    "batch": (fg.SGD, None),
    "momentum": (fg.Momentum, 32),
    "adagrad": (fg.AdaGrad, 32),
    "rmsprop": (fg.RMSProp, 32),
    "adam": (fg.Adam, 32),
    "tuned": (fg.Adam, 32),
    "amsgrad": (functools.partial(fg.Adam, amsgrad=True), 32),
    "centered": (functools.partial(fg.RMSProp, centered=True, momentum=0.9), 32),
    "adadelta": (fg.Adadelta, 32),
    "adamax": (fg.Adamax, 32),
    "nadam": (fg.NAdam, 32),
    "radam": (fg.RAdam, 32),
    "lion": (fg.Lion, 32),
    "ftrl": (fg.FTRL, 1),
}
# The losses that `fit` accepts only as instances.
UNNAMED_LOSSES = {"negative_binomial": fg.losses.NegativeBinomial(2.0)}
COMMON_LOSSES = ("squared", "logistic")


@dataclass(frozen=True)
class Case:
    """One case of the sweep.

    Attributes:
        entry_point: "fit", "trainer", "estimator", "pandas", "polars", "parquet", "predict",
            "predict_proba", or a key of `FEATURE_BENCHMARKS`.
        solver: "auto", "l1" (auto with an L1 penalty), a key of `OPTIMIZERS`, or the variant of a
            feature benchmark.
        loss: A key of `LOSSES_BY_NAME` or `UNNAMED_LOSSES`.
        storage: "dense", "sparse", "F" (column-major), "categories", or a table library or format.
        dtype: The dtype of X.
        output_count: The number of targets or classes; 1 for binary labels.
        shape: The row and column counts, or None for a default that depends on the other fields.
        batch_size: Overrides the batch size in `OPTIMIZERS`.
    """

    entry_point: str = "fit"
    solver: str = "auto"
    loss: str = "squared"
    storage: str = "dense"
    dtype: str = "float64"
    output_count: int = 1
    shape: tuple[int, int] | None = None
    batch_size: int | None = None

    @property
    def resolved_shape(self) -> tuple[int, int]:
        """The value of `shape`, or its default."""
        if self.shape:
            return self.shape
        row_count = 2000 if self.loss == "quantile" and self.solver not in OPTIMIZERS else 20_000
        return row_count, row_count // 10 if self.storage == "sparse" else 30

    @property
    def has_blas_peer(self) -> bool:
        """Whether the peer's work is one BLAS call: the product of a dense X and coefficients."""
        return self.entry_point == "predict" and self.storage != "sparse"

    @property
    def name(self) -> str:
        """The case id: the space-separated words that `ONLY=` matches."""
        words = [self.entry_point, self.solver, self.loss, self.storage, self.dtype]
        words.append(format_id(self.resolved_shape))
        if self.output_count > 1:
            words.append(f"outputs={self.output_count}")
        if self.batch_size:
            words.append(f"batch={self.batch_size}")
        return " ".join(words)


def list_cases() -> list[Case]:
    """Return all cases of the sweep, without duplicates."""
    cases = itertools.chain(
        _generate_combination_cases(),
        _generate_shape_cases(),
        _generate_entry_point_cases(),
        _generate_optimizer_cases(),
        _generate_target_cases(),
        _generate_table_cases(),
        _generate_penalty_cases(),
        _generate_summary_and_minimize_cases(),
    )
    return list(dict.fromkeys(cases))


def _generate_combination_cases() -> Iterator[Case]:
    """Yield combinations of loss, solver, storage, dtype and output count.

    Each combination compiles separate kernels, so the default run takes a round-robin sample.
    """
    variants = list(itertools.product(["float64", "float32"], [1, 5]))
    for loss_index, loss in enumerate(LOSSES_BY_NAME):
        for storage_index, storage in enumerate(["dense", "sparse"]):
            optimizer_index = (2 * loss_index + storage_index) % len(OPTIMIZERS)
            solvers = ["auto", list(OPTIMIZERS)[optimizer_index]]
            if IS_FULL_RUN:
                solvers = ["auto", "l1", *OPTIMIZERS]
            elif loss in COMMON_LOSSES:
                solvers += ["l1", "sgd"]
            for solver_index, solver in enumerate(solvers):
                is_exhaustive = IS_FULL_RUN or (loss in COMMON_LOSSES and solver in ("auto", "sgd"))
                variant_index = (loss_index + 2 * storage_index + solver_index) % len(variants)
                for dtype, output_count in variants if is_exhaustive else [variants[variant_index]]:
                    yield Case("fit", solver, loss, storage, dtype, output_count)


def _generate_shape_cases() -> Iterator[Case]:
    for loss in COMMON_LOSSES:
        for solver in "auto", "sgd", "adam":
            base_case = Case("fit", solver, loss)
            for shape in (50, 3), (500_000, 1), (300_000, 3), (10_000, 300), (1000, 5000):
                yield replace(base_case, shape=shape)
            yield replace(base_case, storage="F", shape=(100_000, 30))
            yield replace(base_case, output_count=100, shape=(5000, 20))
            for shape in (200, 100), (100_000, 20), (5000, 1_000_000):
                yield replace(base_case, storage="sparse", shape=shape)
        for solver, batch_size in itertools.product(["sgd", "adam"], [2, 10_000]):
            for storage in "dense", "sparse":
                yield Case("fit", solver, loss, storage, batch_size=batch_size)


def _generate_entry_point_cases() -> Iterator[Case]:
    for loss in COMMON_LOSSES:
        for shape in (1, 3), (10_000, 3), (1, 5000), (1000, 5000):
            yield Case("trainer", "tuned", loss, shape=shape)
            yield Case("trainer", "sgd", loss, shape=shape)
        yield Case("trainer", "tuned", loss, "sparse", shape=(100, 100_000))
        yield Case("trainer", "sgd", loss, "sparse", shape=(100, 100_000))
        for shape in (100, 3), (50_000, 30):
            yield Case("estimator", "auto", loss, shape=shape)
            for entry_point, storage in itertools.product(
                ["pandas", "polars"], ["dense", "categories"]
            ):
                yield Case(entry_point, "auto", loss, storage, shape=shape)
        yield Case("estimator", "auto", loss, "sparse")
        for shape in (1000, 3), (300_000, 3), (5000, 500):
            yield Case("parquet", "auto", loss, shape=shape)
    yield Case("trainer", "tuned", "logistic", output_count=100, shape=(1000, 20))
    for entry_point, loss in [
        *(("predict", loss) for loss in COMMON_LOSSES),
        ("predict_proba", "logistic"),
    ]:
        base_case = Case(entry_point, "sgd", loss)
        for shape in (1, 3), (1, 5000), (1_000_000, 1), (500_000, 3), (1000, 5000):
            yield replace(base_case, shape=shape)
        yield replace(base_case, output_count=100)
        yield replace(base_case, dtype="float32", shape=(100_000, 30))
        yield replace(base_case, storage="F", shape=(100_000, 30))
        yield replace(base_case, storage="sparse")
        yield replace(base_case, storage="sparse", shape=(1, 100_000))


def _generate_optimizer_cases() -> Iterator[Case]:
    for solver in "amsgrad", "centered", "adadelta", "adamax", "nadam", "radam", "lion", "ftrl":
        base_case = Case("fit", solver, "logistic")
        yield from (replace(base_case, shape=shape) for shape in [(60, 4), (3000, 2000)])
        yield replace(base_case, storage="sparse", shape=(8000, 300_000))
    for solver in "lion", "ftrl":
        yield Case("trainer", solver, "logistic", shape=(700, 40))
        yield Case("trainer", solver, "logistic", "sparse", shape=(300, 300_000))


def _generate_target_cases() -> Iterator[Case]:
    for shape in (70, 3), (150_000, 12), (4000, 400):
        yield Case("fit", "auto", "negative_binomial", shape=shape)
        yield Case("proportions", "auto", "logistic", shape=shape)
        yield Case("multilabel", "auto", "logistic", output_count=7, shape=shape)
    for solver in "auto", "adam":
        yield Case("fit", solver, "negative_binomial", "sparse")
    yield Case("trainer", "tuned", "negative_binomial", shape=(700, 40))
    yield Case("multilabel", "auto", "logistic", output_count=60, shape=(6000, 50))
    yield Case("multilabel", "auto", "logistic", "sparse", output_count=12, shape=(6000, 9000))


def _generate_table_cases() -> Iterator[Case]:
    """Yield cases whose `shape` is the row count and the maximum level count of a column."""
    for library in "pandas", "polars", "parquet":
        for variant, loss in ("crosses", "logistic"), ("missing", "squared"):
            for shape in (150, 4), (120_000, 40):
                yield Case("table", variant, loss, library, shape=shape)
    for loss in "squared", "poisson":
        for shape in (400, 30), (30_000, 8000), (300_000, 20_000):
            yield Case("ids", "auto", loss, "pandas", shape=shape)
    for library in "pandas", "polars":
        for shape in (1, 50), (60, 5000), (40_000, 30_000):
            yield Case("hashed", "tuned", "logistic", library, shape=shape)


def _generate_penalty_cases() -> Iterator[Case]:
    for loss in COMMON_LOSSES:
        for shape in (80, 6), (150, 2500), (60_000, 25), (2500, 700):
            for variant in "lasso", "cv":
                yield Case("path", variant, loss, shape=shape)
            yield Case("bounds", "auto", loss, shape=shape)
            yield Case("penalty_scale", "l1", loss, shape=shape)
        yield Case("path", "lasso", loss, "sparse", shape=(3000, 12_000))
        yield Case("bounds", "auto", loss, "sparse", shape=(9000, 4000))
    for shape in (80, 6), (150, 2500), (60_000, 25):
        yield Case("path", "ridge", shape=shape)
    for shape in (200, 2500), (3000, 150):
        yield Case("path", "ridge", output_count=100, shape=shape)
        for dtype in "float64", "float32":
            yield Case(dtype=dtype, output_count=300, shape=shape)


def _generate_summary_and_minimize_cases() -> Iterator[Case]:
    for variant in "model", "robust", "cluster":
        for loss, shape in (
            ("squared", (40, 3)),
            ("squared", (400_000, 6)),
            ("poisson", (5000, 400)),
        ):
            yield Case("summary", variant, loss, shape=shape)
        yield Case("summary", variant, "logistic", "categories", shape=(60_000, 150))
        yield Case("summary", variant, "logistic", "parquet", shape=(150_000, 15))
    for variant in "python", "njit":
        for shape, batch_size in ((90, 3), 8), ((30_000, 5), 16), ((4000, 3000), 128):
            yield Case("minimize", variant, shape=shape, batch_size=batch_size)
