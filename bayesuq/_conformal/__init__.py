"""Conformal scores, calibrators and recalibration."""
