"""The keys in a saved file. Changing one requires a new format version and a migration.

Some keys are the names of dataclass fields, so these tests also detect a renamed field.
"""

import json
from dataclasses import replace

import numpy as np
import pytest

import fastgd as fg
from fastgd import archive
from fastgd.api.trainer_state import SETTING_NAMES
from fastgd.types import TrainerKeywords
from tests.streams import make_wide_sparse

RESULT_KEYS = """
    coef intercept loss classes objective converged stop_reason history times validation_history
    path schema solver gap start_objective passes l1 l2 penalty_scale base at_bounds has_intercept
    separated separating_directions requires_offset target_names weight_name
    metric_history best_epoch learning_rate checkpoint is_theta_estimated
"""
TRAINER_KEYS = "settings version classes result totals places columns sparse memory"
SETTING_KEYS = """
    loss optimizer l2 l1 penalty_scale bounds intercept class_weight categorical crosses missing
    base init batch_size order standardize average clip_norm seed hash_bits
"""
COMMON_ARRAY_KEYS = "counts columns targets digest totals"
NEWTON_ARRAY_KEYS = "center w gradient hessian gram residuals tally"
OPTIMIZER_ARRAY_KEYS = """
    center w moments sum_offset counters last_update scales ceiling scale spread units norms
"""
COMPONENT_KEYS = {
    "losses.Squared": "",
    "losses.Huber": "delta",
    "losses.Quantile": "q",
    "losses.EpsilonInsensitive": "epsilon",
    "losses.Poisson": "",
    "losses.Tweedie": "power",
    "losses.NegativeBinomial": "theta",
    "losses.Logistic": "",
    "losses.Softmax": "",
    "losses.Hinge": "",
    "losses.SquaredHinge": "",
    "losses.ModifiedHuber": "",
    "optimizers.SGD": "learning_rate",
    "optimizers.Momentum": "learning_rate beta nesterov ema",
    "optimizers.AdaGrad": "learning_rate eps",
    "optimizers.FTRL": "learning_rate eps",
    "optimizers.RMSProp": "learning_rate beta eps centered momentum",
    "optimizers.Adadelta": "learning_rate beta eps",
    "optimizers.Adam": "learning_rate beta1 beta2 eps weight_decay amsgrad",
    "optimizers.Adamax": "learning_rate beta1 beta2 eps",
    "optimizers.NAdam": "learning_rate beta1 beta2 eps momentum_decay",
    "optimizers.RAdam": "learning_rate beta1 beta2 eps",
    "optimizers.Lion": "learning_rate beta1 beta2 weight_decay",
    "optimizers.ScheduleFree": "learning_rate beta1 beta2 eps weight_decay weight_power",
    "optimizers.Prodigy": "learning_rate beta1 beta2 eps weight_decay d0 d_coef safeguard_warmup",
    "optimizers.Polyak": "learning_rate min_loss",
    "optimizers.SAGA": "learning_rate",
    "optimizers.SVRG": "learning_rate",
    "schedules.InverseTime": "t0 t1",
    "schedules.InversePower": "rate power steps",
    "schedules.Exponential": "rate decay steps",
    "schedules.Step": "rate decay steps",
    "schedules.Linear": "rate steps warmup final",
    "schedules.Cosine": "rate steps warmup final",
}
SCHEDULE_ARGUMENTS = {"t0": 1, "t1": 10, "rate": 0.1, "decay": 0.5, "steps": 10}


def read_saved_fields(model, path):
    """Save `model` to `path`, and return its fields as they appear in the file's JSON header."""
    model.save(path)
    content = path.read_bytes()
    _, _, header_length = archive.PREFIX.unpack_from(content)
    header = json.loads(content[archive.PREFIX.size :][:header_length])
    _, fields = header["content"]["model"]
    return fields


def get_dict_keys(encoded_dict):
    return {key for key, _ in encoded_dict["dict"]}


def test_result_keys_match_format_version(X, y, tmp_path):
    assert set(read_saved_fields(fg.fit(X, y), tmp_path / "model")) == set(RESULT_KEYS.split())


@pytest.mark.parametrize(
    ("storage", "settings", "array_keys"),
    [
        (np.array, {}, NEWTON_ARRAY_KEYS),
        (np.array, {"loss": "poisson"}, NEWTON_ARRAY_KEYS + " bin_weights bin_row_sums"),
        (make_wide_sparse, {}, "counters"),
        (np.array, {"optimizer": fg.SGD(0.01)}, OPTIMIZER_ARRAY_KEYS),
        (np.array, {"optimizer": fg.Adam()}, OPTIMIZER_ARRAY_KEYS + " rate_factor"),
    ],
    ids=["newton", "newton log link", "ftrl", "explicit rate", "automatic rate"],
)
def test_trainer_keys_match_format_version(X, y, tmp_path, storage, settings, array_keys):
    trainer = fg.Trainer(**settings).partial_fit(storage(X), abs(y))
    fields = read_saved_fields(trainer, tmp_path / "model")
    assert set(fields) == set(TRAINER_KEYS.split())
    assert get_dict_keys(fields["settings"]) == set(SETTING_KEYS.split())
    assert get_dict_keys(fields["memory"]) == {*COMMON_ARRAY_KEYS.split(), *array_keys.split()}


def test_every_trainer_keyword_is_saved():
    assert set(SETTING_NAMES) == {"loss", *TrainerKeywords.__annotations__}


@pytest.mark.parametrize("qualified_name", COMPONENT_KEYS)
def test_component_keys_match_format_version(X, y, tmp_path, qualified_name):
    module_name, class_name = qualified_name.split(".")
    expected_keys = set(COMPONENT_KEYS[qualified_name].split())
    arguments = {key: SCHEDULE_ARGUMENTS[key] for key in expected_keys & SCHEDULE_ARGUMENTS.keys()}
    component = getattr(getattr(fg, module_name), class_name)(**arguments)
    # Saving does not validate fields, so `loss` can contain any component.
    fields = read_saved_fields(replace(fg.fit(X, y), loss=component), tmp_path / "model")
    saved_name, component_fields = fields["loss"]["part"]
    assert saved_name == f"fastgd.{qualified_name}"
    assert set(component_fields) == expected_keys
