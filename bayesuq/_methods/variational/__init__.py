"""Engines behind the variational methods."""
