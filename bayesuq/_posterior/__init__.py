"""Fitting, the posterior, its export and its file."""
