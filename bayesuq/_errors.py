"""The errors and the warning that bayesuq raises. Each message names the cause and the remedy."""


class BayesuqError(Exception):
    """Base of every error that bayesuq raises on purpose.

    Examples:
        >>> try:
        ...     bq.fit(model, train, "no such method")
        ... except bq.BayesuqError as error:
        ...     print(type(error).__name__)
        DataError
    """


class DataError(BayesuqError, ValueError):
    """The data, a file or a setting cannot be used as given.

    Examples:
        >>> try:
        ...     bq.fit(model, {"x": [1.0, np.nan], "y": [3.0, 5.0]})
        ... except bq.DataError as error:
        ...     print(error)
        Argument 'x' is nan in row 1 ...
    """


class UnsupportedModelError(BayesuqError):
    """The model does something for which bayesuq cannot give a right answer.

    Examples:
        >>> def unbounded(y):
        ...     count = numpyro.sample("count", dist.Poisson(3))
        ...     numpyro.sample("obs", dist.Normal(count, 1), obs=y)
        >>> try:
        ...     bq.fit(unbounded, {"y": [2.5]})
        ... except bq.UnsupportedModelError as error:
        ...     print(error)
        Site 'count' is discrete, not observed, and has no finite set of values ...
    """


class InferenceError(BayesuqError, RuntimeError):
    """A method failed to produce a posterior.

    Examples:
        >>> try:
        ...     bq.conformal_bayes(bq.fit(model, train, "map"))
        ... except bq.InferenceError as error:
        ...     print(error)
        conformal_bayes reweights draws, so it needs at least 400 distinct ones; ...
    """


class InferenceWarning(UserWarning):
    """A result was produced, but it should not be trusted as it stands.

    Examples:
        >>> import warnings
        >>> with warnings.catch_warnings(action="error", category=bq.InferenceWarning):
        ...     bq.conformalize(posterior, held_out[:5]).region(test)  # too few rows for an end
        Traceback (most recent call last):
        bayesuq._errors.InferenceWarning: ...
    """
