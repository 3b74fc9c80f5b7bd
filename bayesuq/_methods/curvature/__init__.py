"""Gaussians round a mode: the engine behind the Laplace methods."""
