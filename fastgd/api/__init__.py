"""The public API. Each function validates its settings and calls a solver."""
