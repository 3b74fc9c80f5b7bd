"""Finding modes, and the engine behind the ensembles."""
