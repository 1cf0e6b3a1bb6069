"""Each fit counts its own passes, and is charged once for those of a subproblem."""

import numpy as np

from fastgd.api.fit import fit_dataset, load_data
from fastgd.objective.cost_counter import CostCounter
from fastgd.settings import Settings


def test_subproblem_passes_are_charged_once_at_their_relative_cost():
    cost = CostCounter()
    subproblem_cost = CostCounter()
    cost.record_arithmetic(0.5)
    subproblem_cost.record_passes(8)
    cost.add_subproblem_cost(subproblem_cost, relative_cost=0.25)
    subproblem_cost.record_passes()
    cost.add_subproblem_cost(subproblem_cost)
    cost.add_subproblem_cost(cost)
    assert cost.passes == 3
    assert cost.total == 3.5


def test_fits_of_the_same_dataset_report_equal_passes():
    X = np.random.default_rng(0).normal(size=(50, 3))
    settings = Settings()
    data, _ = load_data(X, X[:, 0] ** 2, settings)
    first_result = fit_dataset(data, None, settings, 0.0)
    assert fit_dataset(data, None, settings, 0.0).passes == first_result.passes > 1
