"""Input above a documented size limit raises an error within a memory and CPU time limit."""

import subprocess
import sys

import pytest

SCRIPT = """
import resource
import numpy as np, pytest, scipy.sparse as sp
import fastgd as fg

with open("/proc/self/statm") as statm_file:
    used_bytes = int(statm_file.read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used_bytes + 2**30, resource.RLIM_INFINITY))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))

tall_matrix = np.ones((100_000, 50), np.float32)
wide_matrix = sp.eye_array(2000, 2**40, format="csr")
for fit_model in fg.fit, lambda X, y, **settings: fg.Trainer(**settings).partial_fit(X, y):
    with pytest.raises(ValueError, match="100,000 classes, and the limit is 2,000"):
        fit_model(tall_matrix, np.arange(100_000.0), loss="logistic")
    with pytest.raises(ValueError, match="limit is 100,000,000 coefficients"):
        fit_model(wide_matrix, np.ones(2000))
    with pytest.raises(ValueError, match="limit is 100,000,000 coefficients"):
        fit_model(sp.eye_array(2000, 10**6, format="csr"), np.arange(2000), loss="logistic")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="requires /proc and RLIMIT_AS")
def test_class_or_coefficient_count_above_limit_raises():
    process = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
