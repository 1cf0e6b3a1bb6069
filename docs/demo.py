"""The script of `make demo`: real data, the NumPy reference, and a large fit with its plot."""

import functools

from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split

import fastgd as fg
from bench.data import generate_dense
from bench.formatting import format_duration
from bench.harness import time_call
from fastgd import plot

PLOT_PATH = "demo.png"


def print_heading(text: str) -> None:
    """Print `text`, underlined."""
    print(f"\n{text}\n{'-' * len(text)}", flush=True)


def fit_real_data() -> None:
    """Fit the breast cancer data set, and print the result and its held-out accuracy."""
    print_heading("Breast cancer: 30 raw columns, no scaler and no learning rate")
    X, y = load_breast_cancer(return_X_y=True)
    X_train, X_test, y_train, y_test = train_test_split(X, y, random_state=0)
    result = fg.fit(X_train, y_train, loss="logistic", l2=1e-3)
    print(result)
    print(f"Accuracy on held-out rows: {result.score(X_test, y_test):.1%}")


def compare_with_reference() -> None:
    """Print the comparison of a compiled Adam fit with the NumPy reference."""
    print_heading("The same steps in NumPy: 5 epochs of Adam on 100,000 x 20, in batches of 32")
    X, y = generate_dense(100_000, 20, "logistic", is_raw=False)
    print(fg.compare(X, y, loss="logistic", optimizer=fg.Adam(0.01), epochs=5))


def fit_large_problem() -> None:
    """Time three optimizers on a million rows, and save their convergence plot to `PLOT_PATH`."""
    print_heading("Logistic regression on 1,000,000 x 100 raw correlated columns")
    X, y = generate_dense(1_000_000, 100, "logistic")
    optimizers = {"auto": "auto", "SGD": fg.SGD(), "Adam": fg.Adam()}
    results = {}
    for name, optimizer in optimizers.items():
        settings = {"loss": "logistic", "l2": 1e-6, "optimizer": optimizer}
        settings |= {} if name == "auto" else {"epochs": 10}
        fg.fit(X[:100_000], y[:100_000], **settings)  # Exclude compilation from the timing.
        result, seconds = time_call(functools.partial(fg.fit, X, y, **settings))
        results[name] = result
        print(
            f"{name:5}{format_duration(seconds):>9}{result.epochs:4} epochs   "
            f"objective {result.objective:.8f}"
        )
    ax = plot.convergence(results, by="seconds", gap=True)
    ax.set_title("Logistic regression, 1,000,000 x 100")
    ax.figure.savefig(PLOT_PATH, dpi=120, bbox_inches="tight")
    print(f"Saved the convergence plot as {PLOT_PATH}")


if __name__ == "__main__":
    print("The first run compiles each kernel on first use; later runs load them from the cache.")
    fit_real_data()
    compare_with_reference()
    fit_large_problem()
