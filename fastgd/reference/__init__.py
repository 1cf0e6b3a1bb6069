"""The NumPy reference implementation of `fit` and `minimize`.

It shares no loss or update formula with the compiled code. It does share the input checks, the
initial point, the row order, the scaling, the automatic learning rate and the driver, so that an
optimizer takes the same steps in both. For `optimizer="auto"` it verifies the optimum, not the
iterates. Tests compare the two implementations, and `fastgd.compare` runs both on the user's data.
"""

from fastgd.reference.fitting import fit
from fastgd.reference.minimizing import minimize

__all__ = ["fit", "minimize"]
