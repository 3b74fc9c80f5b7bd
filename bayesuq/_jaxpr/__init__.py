"""Analyses of traced programs. It knows JAX, and nothing of NumPyro."""
