"""The solvers of `optimizer="auto"`, one algorithm per module, and the fit that runs them."""
