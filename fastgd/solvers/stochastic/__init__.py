"""The stochastic engine of `fit`, `Trainer` and `minimize`. See docs/architecture.md."""
