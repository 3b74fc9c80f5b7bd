"""Checks of a fitted model against its data: predictive checks, LOO and prior sensitivity."""
