"""Corrupt saved files at random, and check that loading never crashes, hangs or exhausts memory.

    python -m tests.fuzz.fuzz_files [ROUNDS]

Each round loads one corrupted file, which must be rejected, and one corrupted file with a valid
checksum, which may load. A model that loads is then used for training and prediction.
"""

import collections
import faulthandler
import hashlib
import random
import re
import sys
import tempfile
import time
import tracemalloc
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp

import fastgd as fg
from fastgd import archive

JSON_TOKEN = re.compile(rb'"[^"]*"|-?[\d.]+|null|true|false')
REPLACEMENT_TOKENS = [
    b"-1",
    b"0",
    b"1",
    b"2",
    b"1e308",
    b"9" * 12,
    b"9" * 30,
    b"null",
    b"true",
    b"[]",
    b"{}",
]
ROUND_TIMEOUT_SECONDS = 120


def make_models() -> list[tuple[Any, Any, np.ndarray]]:
    """Return `(model, X, y)` tuples, in which X and y are a valid chunk for the model."""
    X = np.random.default_rng(0).normal(size=(40, 3))
    y = X.sum(axis=1)
    X_sparse = sp.hstack([sp.csr_array(X), sp.csr_array((40, 600))], "csr")
    frame = pd.DataFrame({"a": X[:, 0], "b": list("xy") * 20})
    labels = np.where(y > 0, "up", "down")
    schedule = fg.schedules.InverseTime(1, 10)
    return [
        (fg.fit(frame, labels, "logistic", l2=0.1, keep_path=True), frame, labels),
        (fg.Trainer("logistic").partial_fit(frame, labels), frame, labels),
        (fg.Trainer(optimizer=fg.Adam()).partial_fit(X, y), X, y),
        (fg.Trainer(optimizer=fg.SGD(schedule), l1=0.1).partial_fit(X_sparse, y), X_sparse, y),
        (fg.Trainer().partial_fit(X_sparse, y), X_sparse, y),
    ]


def corrupt_bytes(content: bytes, rng: random.Random) -> bytes:
    """Flip a bit, truncate `content`, or overwrite, delete or insert a range of bytes."""
    index = rng.randrange(rng.choice([20, min(2000, len(content)), len(content)]))
    byte_count = rng.randint(1, 64)
    tail = content[index:]
    return content[:index] + rng.choice(
        [
            bytes([tail[0] ^ 1 << rng.randrange(8)]) + tail[1:],
            b"",
            rng.randbytes(byte_count) + tail[byte_count:],
            tail[byte_count:],
            rng.randbytes(byte_count) + tail,
        ]
    )


def corrupt_with_valid_checksum(content: bytes, rng: random.Random) -> bytes:
    """Replace a token in the header or corrupt the arrays, and recompute the checksum."""
    magic, version, header_length = archive.PREFIX.unpack_from(content)
    body = content[archive.PREFIX.size : -archive.DIGEST_SIZE]
    header = body[:header_length]
    payload = body[header_length:]
    if rng.random() < 0.25:
        payload = corrupt_bytes(payload, rng)
    else:
        tokens = list(JSON_TOKEN.finditer(header))
        token = rng.choice(tokens)
        replacement = rng.choice([*REPLACEMENT_TOKENS, rng.choice(tokens)[0]])
        header = header[: token.start()] + replacement + header[token.end() :]
    body = archive.PREFIX.pack(magic, version, len(header)) + header + payload
    return body + hashlib.sha256(body).digest()


def exercise_model(model: Any, X: Any, y: np.ndarray) -> str:
    """Train and predict with a loaded `model`, and return a description of the result."""
    try:
        with warnings.catch_warnings(action="ignore"):
            result = model.partial_fit(X, y).result if isinstance(model, fg.Trainer) else model
            result.predict(X)
    except (ValueError, ArithmeticError, TypeError) as error:
        return f"loaded, then {type(error).__name__}"
    return "loaded and predicted"


def run_rounds(round_count: int, path: Path) -> None:
    """Run `round_count` rounds with `path` as the temporary file, and print a summary."""
    rng = random.Random(0)
    status_counts = collections.Counter[str]()
    files = []
    for model, X, y in make_models():
        model.save(path)
        files.append((path.read_bytes(), X, y))
    max_seconds = 0.0
    max_bytes = 0
    for _ in range(round_count):
        faulthandler.dump_traceback_later(ROUND_TIMEOUT_SECONDS, exit=True)
        content, X, y = rng.choice(files)
        for corrupt in (corrupt_bytes, corrupt_with_valid_checksum):
            corrupted_content = corrupt(content, rng)
            path.write_bytes(corrupted_content)
            tracemalloc.start()
            start_time = time.process_time()
            model = None
            try:
                model = fg.load(path)
            except ValueError:
                status_counts[f"{corrupt.__name__}: rejected"] += 1
            max_seconds = max(max_seconds, time.process_time() - start_time)
            max_bytes = max(max_bytes, tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
            if model is not None:
                is_checksum_valid = corrupt is not corrupt_bytes or corrupted_content == content
                assert is_checksum_valid, "a file with an invalid checksum was loaded"
                status_counts[f"{corrupt.__name__}: {exercise_model(model, X, y)}"] += 1
    for status, count in sorted(status_counts.items()):
        print(f"{count:7} {status}")
    print(f"maximum load time {max_seconds * 1e3:.0f} ms; peak memory {max_bytes / 1e6:.1f} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        run_rounds(int(sys.argv[1]) if sys.argv[1:] else 10_000, Path(directory) / "model")
