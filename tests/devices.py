"""Arrays on array-api-strict's second device, which NumPy cannot read, and data to fit there."""

import functools

import array_api_strict as xp
import numpy as np

DEVICE = xp.Device("device1")


def to_device(array, device=DEVICE):
    return xp.asarray(array, device=device)


def to_host(array):
    assert array.device == DEVICE
    return np.from_dlpack(array, device="cpu")


@functools.cache
def generate_data(row_count=1500, column_count=8):
    """Return an uncentered X, and a dict of targets, weights and offsets by name."""
    random = np.random.default_rng(0)
    noise = random.normal(size=(row_count, column_count))
    X = (noise + noise[:, :1] / 2) * np.geomspace(0.5, 4, column_count) + 3 * np.arange(
        column_count
    )
    z = noise @ random.normal(size=column_count) / column_count**0.5
    latent_scores = 2 * z + random.logistic(size=row_count)
    return X, {
        "real": z + random.normal(size=row_count),
        "matrix": np.c_[z, -2 * z] + random.normal(size=(row_count, 2)),
        "count": random.poisson(np.exp(z / 2)),
        "positive": random.gamma(2, np.exp(z / 2)),
        "binary": (latent_scores > 0).astype(int),
        "class": 10 * np.digitize(latent_scores, [-1, 1]),
        "multilabel": np.c_[latent_scores > 0, latent_scores < 1].astype(int),
        "proportion": 1 / (1 + np.exp(-latent_scores)),
        "weight": random.integers(3, size=row_count) * 0.7,
        "offset": random.normal(size=row_count) / 5,
    }


def move_to_device(settings):
    """Return `settings` with its arrays on the device."""
    return {
        name: to_device(value) if isinstance(value, np.ndarray) else value
        for name, value in settings.items()
    }
