"""The compiled functions that the generated code of `per_sample` models calls."""
