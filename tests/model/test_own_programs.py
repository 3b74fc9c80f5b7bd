import numpy as np
import numpyro
import numpyro.distributions as dist

import bayesuq as bq


def test_a_function_given_to_compile_is_compiled_again_when_what_it_reads_changes():
    problem = bq.Problem(lambda: numpyro.sample("a", dist.Normal()))
    settings, position = {}, np.array([2.0])

    def power(problem, position):
        return position ** settings["power"]

    for settings["power"] in 2, 3:
        assert problem.compile(power, position).numpy(position) == 2 ** settings["power"]
