"""The errors and the warning that bayesuq raises. Each message names the cause and the remedy."""


class BayesuqError(Exception):
    """Base of every error that bayesuq raises on purpose."""


class DataError(BayesuqError, ValueError):
    """The data, a file or a setting cannot be used as given."""


class UnsupportedModelError(BayesuqError):
    """The model does something for which bayesuq cannot give a right answer."""


class InferenceError(BayesuqError, RuntimeError):
    """A method failed to produce a posterior."""


class InferenceWarning(UserWarning):
    """A result was produced, but it should not be trusted as it stands."""
