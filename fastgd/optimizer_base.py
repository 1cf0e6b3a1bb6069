"""`Optimizer`: the interface of built-in and custom optimizers, and its validation."""

import annotationlib
import functools
import math
from typing import Any, ClassVar, get_origin

import numpy as np

from fastgd.errors import check_number
from fastgd.jit import Formula, dispatch_method
from fastgd.jit.dispatch import RECIPROCAL_OPTIONS, specialize_formula
from fastgd.schedules import LearningRate

# Compiled code calls the methods of a packed optimizer through these dispatchers.
update = dispatch_method("update", RECIPROCAL_OPTIONS)
step_size = dispatch_method("step_size", RECIPROCAL_OPTIONS)
prepare_update = dispatch_method("prepare_update", RECIPROCAL_OPTIONS)
update_global_state = dispatch_method("update_global_state")
compute_evaluation_point = dispatch_method("compute_evaluation_point")
get_base_weight = dispatch_method("get_base_weight")
get_min_loss = dispatch_method("get_min_loss")

RATE_FACTOR_NAME = "rate_factor"  # The global variable that multiplies the learning rate.
REDUCTION_IDENTITIES = {"sum": 0.0, "max": -math.inf}

# The valid intervals of settings, as arguments of `check_number`.
_FRACTION = (0, 1, "[)")
_POSITIVE = (0, math.inf, "()")
_NON_NEGATIVE = (0, math.inf, "[)")
_FINITE = (-math.inf, math.inf, "()")
_SETTING_INTERVALS = {
    "beta": _FRACTION,
    "beta1": _FRACTION,
    "beta2": _FRACTION,
    "momentum": _FRACTION,
    "eps": _POSITIVE,
    "weight_decay": _NON_NEGATIVE,
    "momentum_decay": _NON_NEGATIVE,
    "weight_power": _NON_NEGATIVE,
    "d0": _POSITIVE,
    "d_coef": _POSITIVE,
}

# The arguments of the trial update that validates and classifies an optimizer.
_TRIAL_PARAMETER = 1
_TRIAL_LEARNING_RATE = 0.01
_TRIAL_UPDATE_COUNT = 100
_TRIAL_LOSS = 1
_TRIAL_CACHE_SIZE = 256
# An optimizer is adaptive if the ratio of its steps for the large and the small trial gradient is
# at most `_MAX_ADAPTIVE_STEP_RATIO`.
_SMALL_TRIAL_GRADIENT = 1e6
_LARGE_TRIAL_GRADIENT = 1e9
_MAX_ADAPTIVE_STEP_RATIO = 30


class Optimizer(Formula):
    """The base class of optimizers. A custom subclass is compiled like the built-in ones.

    A subclass defines `update`, and optionally `step_size`. Its annotated attributes are its
    numeric settings. With `global_state`, a step calls `prepare_update` for each parameter, then
    `update_global_state` once, and then `update` for each parameter.

    >>> class Signum(Optimizer):
    ...     beta: float = 0.9
    ...     state = {"m": 0.0}
    ...     def update(self, w, g, rate, t, m):
    ...         m = self.beta * m + (1 - self.beta) * g
    ...         return -rate * np.sign(m), m
    >>> Signum(0.01)
    Signum(learning_rate=0.01, beta=0.9)

    Args:
        learning_rate: A positive number, a schedule, or None to derive the rate from the data.

    Attributes:
        state: The name and initial value of each state variable of a parameter. A momentum
            variable should be named "m".
        dual_averaging: Whether `update` recomputes the parameter from all past gradients, so that
            `step_size` is the total for all updates.
        global_state: The name and initial value of each variable that all parameters share. Methods
            read them as attributes of `self`. A variable named "rate_factor" multiplies the
            learning rate of `update`, `step_size` and the weight decay.
        reductions: The name of each term that `prepare_update` returns, and its reduction over the
            parameters: "sum" or "max".
        supports_lazy_updates: Whether a step on sparse rows may omit the columns that are not in
            the batch. It defaults to False if there are `reductions`.
        has_base_iterate: Whether penalties and bounds apply to `w` plus the first state variable.
            See `get_base_weight`.
        is_variance_reduced: Whether `fit` corrects each batch's gradient by stored derivatives.
    """

    learning_rate: LearningRate | None = None

    python_only_fields = ("learning_rate",)
    state: ClassVar[dict[str, float]] = {}
    dual_averaging: ClassVar[bool] = False
    global_state: ClassVar[dict[str, float]] = {}
    reductions: ClassVar[dict[str, str]] = {}
    supports_lazy_updates: ClassVar[bool] = True
    has_base_iterate: ClassVar[bool] = False
    is_variance_reduced: ClassVar[bool] = False
    # `__init_subclass__` derives the remaining class variables for the kernels.
    state_values: ClassVar[tuple[float, ...]] = ()  # The values of `state`.
    reduction_identities: ClassVar[tuple[float, ...]] = ()  # The initial value of each reduction.
    proximal: ClassVar[bool] = False  # Whether `step_size` was defined for this `update`.
    is_elementwise: ClassVar[bool] = True  # Whether `global_state` is empty.
    uses_loss: ClassVar[bool] = False  # Whether `update_global_state` takes the batch's loss.
    has_evaluation_point: ClassVar[bool] = False  # Whether `compute_evaluation_point` is defined.

    def __init_subclass__(cls) -> None:
        _check_declarations(cls)
        cls.kernel_only_fields = tuple(cls.global_state)
        for variable_name, initial_value in cls.global_state.items():
            setattr(cls, variable_name, float(initial_value))
        super().__init_subclass__()
        cls.state_values = tuple(map(float, cls.state.values()))
        cls.reduction_identities = tuple(REDUCTION_IDENTITIES[r] for r in cls.reductions.values())
        if {"update", "step_size"} & vars(cls).keys():
            cls.proximal = "step_size" in vars(cls)
        if "reductions" in vars(cls) and "supports_lazy_updates" not in vars(cls):
            cls.supports_lazy_updates = not cls.reductions
        cls.is_elementwise = not cls.global_state
        global_code = cls.update_global_state.__code__
        cls.uses_loss = global_code.co_varnames[: global_code.co_argcount][-1:] == ("loss",)
        cls.has_evaluation_point = _is_overridden(cls, "compute_evaluation_point")

    def __post_init__(self) -> None:
        learning_rate = self.learning_rate
        if isinstance(learning_rate, type) or not (
            learning_rate is None or callable(learning_rate)
        ):
            check_number("learning_rate", learning_rate, interval_ends="()")
        for setting_name in self.Packed._fields:
            if setting_name not in self.global_state:
                interval = _SETTING_INTERVALS.get(setting_name, _FINITE)
                check_number(setting_name, getattr(self, setting_name), *interval)
        self._run_trial_update(1.0)

    def update(self, w: float, g: float, rate: float, t: float, *state: Any) -> Any:
        """Compute one update of one parameter.

        Args:
            w: The parameter's value.
            g: The gradient with respect to `w`.
            rate: The learning rate.
            t: The update count, which is 1 for the first update.
            *state: The value of each variable in `state`.

        Returns:
            The change in `w`, followed by the new value of each variable in `state`.
        """
        raise TypeError(f"{type(self).__name__} must define update(self, w, g, rate, t, *state)")

    def step_size(self, rate: float, t: float, *state: Any) -> float:
        """Return the step length for a constant gradient of 1, given the updated `state`.

        If a subclass defines it, L1 is applied by a proximal step. Otherwise L1 is applied by its
        subgradient, and steps that would cross 0 are truncated there.
        """
        return rate

    def prepare_update(self, w: float, g: float, rate: float, t: float, *state: Any) -> Any:
        """Compute one parameter's terms of the `reductions`. It takes the arguments of `update`.

        Returns:
            The parameter's term of each of `reductions`, followed by the new value of each variable
            in `state`, which `update` then receives.
        """
        return state

    def update_global_state(self, rate: float, t: float, *reductions: Any) -> Any:
        """Return the new value of each variable in `global_state`.

        Args:
            rate: The learning rate.
            t: The update count, which is 1 for the first update.
            *reductions: The value of each of `reductions`. An additional last parameter named
                `loss` receives the batch's mean loss plus the L2 penalty, minus `get_min_loss()`.
                Under `clip_norm` it is multiplied by the same factor as the gradient.
        """
        return ()

    def compute_evaluation_point(self, w: float, *state: Any) -> float:
        """Return the value that a model has for a parameter whose gradient is computed at `w`."""
        return w

    def get_base_weight(self, *state: Any) -> float:
        """Return the derivative of the updated `w` with respect to the updated base iterate."""
        return 1.0

    def get_min_loss(self) -> float:
        """Return the constant that is subtracted from the `loss` of `update_global_state`."""
        return 0.0

    def get_weight_decay(self) -> float:
        """Return the decoupled weight decay: an update subtracts `rate * decay * w` from `w`."""
        return 0.0

    @property
    def initial_state(self) -> dict[str, float]:
        """The `state` of the update rule that the settings select."""
        return self.pack().formula_class.state

    def allocate_state(self, parameter_count: int) -> np.ndarray:
        """Return the initial state, as an array of shape (state variables, `parameter_count`)."""
        initial_values = list(self.initial_state.values())
        return np.repeat(np.array(initial_values, float)[:, None], parameter_count, axis=1)

    @property
    def momentum_index(self) -> int:
        """The index of "m" in `initial_state`, or -1 if there is no momentum."""
        state_names = list(self.initial_state)
        return state_names.index("m") if "m" in state_names else -1

    @property
    def is_adaptive(self) -> bool:
        """Whether the step length is nearly independent of the gradient's magnitude."""
        large_gradient_step = abs(self._run_trial_update(_LARGE_TRIAL_GRADIENT))
        small_gradient_step = abs(self._run_trial_update(_SMALL_TRIAL_GRADIENT))
        return large_gradient_step <= _MAX_ADAPTIVE_STEP_RATIO * small_gradient_step

    def compute_automatic_rate(self, baseline_rate: float, step_count: int) -> float:
        """Return the learning rate for a run of `step_count` updates.

        `baseline_rate` is the rate that SGD would use, or Adam if this optimizer is adaptive.
        """
        return baseline_rate

    @property
    def acceleration(self) -> float:
        """The ratio of this optimizer's stable step size to SGD's, for noise-free gradients."""
        return 1.0

    def extend_averaging_window(self, window_factor: float) -> Optimizer:
        """Return an optimizer whose moving average of `g^2` has a longer window.

        With default settings, the window is at least `10 * window_factor` updates. An average over
        few rows is correlated with the gradient that it normalizes. Infrequent large gradients are
        then underweighted, and the optimizer converges to a biased point at any learning rate.
        """
        return self

    def _run_trial_update(self, g: float) -> float:
        """Return `_compute_trial_change` for the current values of any captured variables."""
        return _compute_trial_change(specialize_formula(self.pack()), g)


@functools.lru_cache(maxsize=_TRIAL_CACHE_SIZE, typed=True)
def _compute_trial_change(packed_optimizer: Any, g: float) -> float:
    """Return the parameter change from one `update` of `packed_optimizer` with the gradient `g`.

    The update runs in Python, uncompiled, so that errors have normal tracebacks.
    """
    formula_class = packed_optimizer.formula_class
    _check_signatures(formula_class)
    state_names = list(formula_class.state)
    w, g, rate, t, loss, *state = np.array(
        [
            _TRIAL_PARAMETER,
            g,
            _TRIAL_LEARNING_RATE,
            _TRIAL_UPDATE_COUNT,
            _TRIAL_LOSS,
            *formula_class.state_values,
        ]
    )

    def call_method(method_name: str, result_names: list[str], *arguments: Any) -> np.ndarray:
        with np.errstate(all="ignore"):
            result = getattr(formula_class, method_name)(packed_optimizer, *arguments)
        results = result if isinstance(result, tuple) else (result,)
        if result is None or len(results) != len(result_names):
            raise TypeError(
                f"{formula_class.__name__}.{method_name} must return: {', '.join(result_names)}"
            )
        return np.array(results, float)

    if not formula_class.is_elementwise:
        reduction_names = list(formula_class.reductions)
        outputs = call_method(
            "prepare_update", reduction_names + state_names, w, g, rate, t, *state
        )
        state = list(outputs[len(reduction_names) :])
        inputs = [*outputs[: len(reduction_names)], *[loss] * formula_class.uses_loss]
        global_names = list(formula_class.global_state)
        new_values = call_method("update_global_state", global_names, rate, t, *inputs)
        global_state = dict(zip(global_names, new_values, strict=True))
        packed_optimizer = packed_optimizer._replace(**global_state)
        rate *= global_state.get(RATE_FACTOR_NAME, 1.0)
    if formula_class.has_evaluation_point:
        call_method("compute_evaluation_point", ["the evaluated w"], w, *state)
    return call_method("update", ["the change in w", *state_names], w, g, rate, t, *state)[0]


def _is_overridden(optimizer_class: type, method_name: str) -> bool:
    """Return whether `optimizer_class` replaces the method `method_name` of `Optimizer`."""
    return getattr(optimizer_class, method_name) is not getattr(Optimizer, method_name)


def _check_declarations(optimizer_class: type[Optimizer]) -> None:
    """Raise TypeError if `reductions` or `global_state` of `optimizer_class` is invalid."""
    class_name = optimizer_class.__name__
    reductions = optimizer_class.reductions
    if not (isinstance(reductions, dict) and set(reductions.values()) <= {*REDUCTION_IDENTITIES}):
        raise TypeError(
            f'{class_name}.reductions must map each name to "sum" or "max", not {reductions!r}'
        )
    if not optimizer_class.global_state:
        return
    setting_names = {
        setting_name
        for base_class in optimizer_class.__mro__
        for setting_name, annotation in annotationlib.get_annotations(
            base_class, format=annotationlib.Format.FORWARDREF
        ).items()
        if get_origin(annotation) is not ClassVar
    }
    reserved_names = setting_names | {*optimizer_class.state, *dir(Optimizer)}
    if repeated_names := sorted(reserved_names & optimizer_class.global_state.keys()):
        raise TypeError(
            f"{class_name}.global_state has the names {repeated_names}, which are already used by "
            "a setting, a key of `state` or an attribute of Optimizer"
        )


def _check_signatures(optimizer_class: type[Optimizer]) -> None:
    """Raise TypeError unless the methods of `optimizer_class` agree with its declared variables."""
    class_name = optimizer_class.__name__
    has_global_methods = any(
        _is_overridden(optimizer_class, method_name)
        for method_name in ("prepare_update", "update_global_state")
    )
    if optimizer_class.is_elementwise and (optimizer_class.reductions or has_global_methods):
        raise TypeError(
            f"{class_name} must declare global_state, through which `update` receives the results "
            "of `reductions` and `update_global_state`"
        )
    state_names = list(optimizer_class.state)
    global_inputs = [*optimizer_class.reductions, *["loss"] * optimizer_class.uses_loss]
    parameter_names_by_method = {
        "update": ["w", "g", "rate", "t", *state_names],
        "prepare_update": ["w", "g", "rate", "t", *state_names],
        "update_global_state": ["rate", "t", *global_inputs],
        "compute_evaluation_point": ["w", *state_names],
    }
    if optimizer_class.proximal:
        parameter_names_by_method["step_size"] = ["rate", "t", *state_names]
    for method_name, parameter_names in parameter_names_by_method.items():
        method_code = getattr(optimizer_class, method_name).__code__
        is_count_valid = method_code.co_argcount == 1 + len(parameter_names)
        if _is_overridden(optimizer_class, method_name) and not is_count_valid:
            dict_name = "reductions" if method_name == "update_global_state" else "state"
            raise TypeError(
                f"{class_name}.{method_name} must take (self, {', '.join(parameter_names)}), "
                f"with one parameter for each key of `{dict_name}`\n"
                f'  File "{method_code.co_filename}", line {method_code.co_firstlineno}'
            )
