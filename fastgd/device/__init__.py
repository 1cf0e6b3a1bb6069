"""Arrays of Array API libraries, such as PyTorch, CuPy and JAX: detection, transfers and errors."""
