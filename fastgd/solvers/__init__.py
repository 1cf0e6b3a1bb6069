"""The solvers, the choice among them, the certificate of optimality and the driver."""
