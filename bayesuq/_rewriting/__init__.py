"""What an expert would rewrite in a model before sampling it. The posterior stays the same."""
