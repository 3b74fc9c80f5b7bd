from bayesuq._conformal.recalibration import *  # noqa: F403
