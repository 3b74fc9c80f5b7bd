"""Some of a model's values given all the others: drawn, or integrated out."""
