"""What a model's traces and trials show of its structure, and whether its data are usable."""
