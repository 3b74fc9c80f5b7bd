"""A model and its data as pure functions of one flat vector."""
