"""One NumPyro model, every practical way to get its uncertainty, and which to trust."""

import lazy_loader as _lazy_loader

# The names are listed in __init__.pyi and load on first use, so `bayesuq --help` needs no JAX.
__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
