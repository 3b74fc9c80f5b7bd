"""Small random models with exact answers, to count how often a verdict is wrong."""
