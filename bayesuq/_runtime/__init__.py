"""Compiled programs, and the threads that run them. Nothing here knows of models."""
