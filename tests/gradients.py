"""Check a `per_sample` function against plain NumPy calls and central differences."""

import numpy as np

import fastgd as fg
from fastgd.autodiff.program import LossProgram
from fastgd.solvers.function.layout import Layout

_STEP = 1e-6


def evaluate_graph(function, x, data):
    """Return the mean and flat gradient of the traced `function`, evaluated in NumPy."""
    layout = Layout.from_parameters(x)
    program = LossProgram(function, layout, data)
    flat_x = layout.flatten_parameters(x, "x")
    return program.evaluate_in_numpy(flat_x, program.check_rows(data, "data"))[:2]


def evaluate_compiled(function, x, data):
    """Return the mean and flat gradient of `function`, evaluated by generated code."""
    value, gradient = fg.per_sample(function).value_and_grad(x, *data)
    return value, Layout.from_parameters(x).flatten_parameters(gradient, "gradient")


def assert_matches_differences(function, x, data, evaluate=evaluate_graph):
    """Assert that `evaluate` agrees with the untraced `function`, in value and gradient."""
    layout = Layout.from_parameters(x)
    flat_x = layout.flatten_parameters(x, "x")

    def compute_mean(point):
        parameters = layout.unflatten_parameters(point)
        return np.mean([function(parameters, *row) for row in zip(*data, strict=True)])

    expected_value = compute_mean(flat_x)
    expected_gradient = [
        (compute_mean(flat_x + step) - compute_mean(flat_x - step)) / (2 * _STEP)
        for step in _STEP * np.eye(len(flat_x))
    ]
    value, gradient = evaluate(function, x, data)
    scale = 1 + abs(expected_value)
    np.testing.assert_allclose(value, expected_value, rtol=1e-11, atol=1e-12, equal_nan=False)
    np.testing.assert_allclose(
        gradient, expected_gradient, rtol=1e-5, atol=1e-7 * scale, equal_nan=False
    )


class RandomExpression:
    """A random loss of `make_inputs`, determined by `seed`, with at most `depth` nested calls."""

    UNARY_FUNCTIONS = (np.tanh, np.sin, np.negative, lambda x: np.log1p(x**2), lambda x: x**3 / 9)
    BINARY_FUNCTIONS = (
        np.add,
        np.subtract,
        np.multiply,
        np.logaddexp,
        lambda x, y: x / (1 + y**2),
        lambda x, y: np.maximum(x, y + 0.123),
        lambda x, y: np.where(x > 0.123, x, y),
    )
    ROW_COUNT = 4
    COLUMN_COUNT = 5

    def __init__(self, seed, depth, has_ids=True):
        self.seed = seed
        self.depth = depth
        self.has_ids = has_ids

    def make_inputs(self, sample_count=3):
        """Return random parameters and data."""
        rng = np.random.default_rng(self.seed)
        shapes = {"scalar": (), "vector": (self.COLUMN_COUNT,), "table": (6, self.COLUMN_COUNT)}
        shapes["matrix"] = self.ROW_COUNT, self.COLUMN_COUNT
        return {key: rng.normal(size=shape) for key, shape in shapes.items()}, (
            rng.normal(size=(sample_count, self.COLUMN_COUNT)),
            rng.integers(0, 6, (sample_count, self.ROW_COUNT)),
        )

    def __call__(self, p, features, ids):
        rng = np.random.default_rng(self.seed)
        table_rows = ids if self.has_ids else np.array([5, 0, 0, 2])
        leaves = [
            [p["scalar"], features[1], p["vector"][-2], p["table"][table_rows[0], 2]],
            [p["vector"], features, p["table"][table_rows[1]], p["matrix"][1, ::-1]],
            [p["matrix"], p["table"][table_rows], np.outer(ids - 2, features)],
        ]

        def choose(options):
            return options[rng.integers(len(options))]

        def build(rank, depth):
            if not depth:
                return choose(leaves[rank])

            def build_child(child_rank):
                return build(child_rank, depth - 1)

            reductions = [
                [
                    lambda: choose([np.sum, np.mean, np.max])(build_child(choose([1, 2]))),
                    lambda: build_child(1) @ build_child(1),
                    lambda: build_child(1)[ids[2] % self.COLUMN_COUNT if self.has_ids else 1],
                ],
                [
                    lambda: choose([np.sum, np.mean, np.min])(build_child(2), axis=0),
                    lambda: (build_child(2) @ build_child(1)) @ build_child(2) / 9,
                    lambda: np.concatenate([build_child(1)[3:], build_child(1)[:3]]),
                ],
                [
                    lambda: build_child(2).T.reshape(self.ROW_COUNT, -1),
                    lambda: build_child(2).sum(1, keepdims=True) * build_child(1),
                    lambda: build_child(2) @ build_child(2).T @ build_child(2) / 9,
                ],
            ]
            kind = rng.integers(4)
            if kind == 0:
                return choose(self.UNARY_FUNCTIONS)(build_child(rank))
            if kind == 1:
                operands = [build_child(rank), build_child(rng.integers(rank + 1))]
                return choose(self.BINARY_FUNCTIONS)(*operands[:: choose([1, -1])])
            return choose(reductions[rank])()

        return np.sum(np.tanh(build(2, self.depth))) + build(0, self.depth)
