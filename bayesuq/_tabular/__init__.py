"""Tables as model arguments, and the ready models."""
