"""Questions to a fit: summaries, simulations, averages, contrasts and slopes."""
