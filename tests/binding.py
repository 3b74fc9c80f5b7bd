import bayesuq as bq
from bayesuq._methods.problem import bound_model


def bind_model(model, data=None, **settings):
    """What the engines work on, from the arguments of `fit`."""
    return bound_model(bq.Problem(model, data, **settings))
