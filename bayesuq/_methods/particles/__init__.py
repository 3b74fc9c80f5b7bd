"""Sequential Monte Carlo: particles carried from a known distribution to the posterior."""
