"""Engines behind the samplers."""
