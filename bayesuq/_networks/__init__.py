"""Networks of Flax and Equinox as models."""
