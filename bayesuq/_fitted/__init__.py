"""`fit` and the `Posterior` that it returns: the public face of a fit and of its checks."""
