"""Benchmarks (`make bench`) and the sweep over edge cases (`make sweep`)."""

import os

# Without this, importing adelie pins the process, and so every later benchmark, to one core.
os.environ.setdefault("OMP_PROC_BIND", "FALSE")
