"""One NumPyro model, every practical way to get its uncertainty, and which to trust."""
