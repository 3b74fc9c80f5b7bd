"""The log density against NumPyro's and SciPy's, and the inputs that are refused."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from numpyro.contrib.module import random_eqx_module, random_flax_module, random_nnx_module
from numpyro.infer.reparam import LocScaleReparam
from numpyro.infer.util import potential_energy
from scipy import stats

import bayesuq as bq
from bayesuq._analysis.minibatches import minibatch, require_minibatches
from bayesuq._queries.new_data import query_of
from bayesuq._queries.outcomes import observed
from bayesuq._runtime.programs import tracing
from tests.binding import bind_model

RNG = np.random.default_rng(0)
X = RNG.normal(size=12)
DATA = {"x": X, "y": 1 + 2 * X + 0.5 * RNG.normal(size=12)}


def line(x, y=None):
    b = numpyro.sample("b", dist.Normal(0, 10))
    s = numpyro.sample("s", dist.Exponential(1))
    numpyro.factor("penalty", -(b**2))
    numpyro.sample("obs", dist.Normal(b * x, s), obs=y)


def constrained_sites(x, y=None):
    upper = numpyro.sample("upper", dist.Gamma(2, 1))
    inside = numpyro.sample("inside", dist.Uniform(0, upper))
    share = numpyro.sample("share", dist.Dirichlet(jnp.ones(3)))
    factor = numpyro.sample("factor", dist.LKJCholesky(3, 2.0))
    with numpyro.handlers.scale(scale=0.5), numpyro.handlers.mask(mask=x > -1):
        numpyro.sample("obs", dist.Normal(inside * x + share[0] + factor[1, 0], 1), obs=y)


def decentred(x, y=None):
    tau = numpyro.sample("tau", dist.HalfCauchy(1))
    with numpyro.handlers.reparam(config={"a": LocScaleReparam()}), numpyro.plate("n", len(x)):
        numpyro.sample("obs", dist.Normal(numpyro.sample("a", dist.Normal(1, tau)), 1), obs=y)


def volatility(x, y=None):
    def step(previous, value):
        scale = numpyro.sample("scale", dist.LogNormal(jnp.log(previous), 0.3))
        numpyro.sample("obs", dist.Normal(0, scale), obs=value)
        return scale, None

    scan(step, 1.0, y)


@pytest.mark.parametrize("model", [line, constrained_sites, decentred, volatility])
def test_the_density_is_numpyros(model):
    problem = bind_model(model, DATA)
    position = np.random.default_rng(1).normal(size=problem.size)
    blocks = {name: block.read(position) for name, block in problem.layout.items()}
    with tracing(np.dtype(float)):  # NumPyro's scan fails under JAX's upgrade switch.
        expected = -jax.jit(lambda u, data: potential_energy(model, (), data, u))(blocks, DATA)
    assert problem.value_and_grad(position)[0] == pytest.approx(float(expected), rel=1e-10)


def evaluate(problem, function, *inputs):
    return problem.compile(function, *inputs, quick=True).numpy(*inputs)


def test_weights_multiply_the_rows_and_never_a_factor():
    weights = np.arange(12.0)
    problem = bq.Problem(line, DATA, weights=weights)
    terms = evaluate(problem, bq.Problem.terms, np.array([1.5, np.log(2)]), problem.data)
    assert terms.prior == pytest.approx(stats.norm(0, 10).logpdf(1.5) - 2)
    assert terms.jacobian == pytest.approx(np.log(2))
    assert terms.rows == pytest.approx(weights @ stats.norm(1.5 * X, 2).logpdf(DATA["y"]))
    assert terms.rest == pytest.approx(-2.25)


def minibatch_density(problem, position, data, indices):
    return problem.log_density(position, minibatch(problem, data, indices))


def test_minibatches_average_to_the_density():
    def literal_plate(x, y=None):
        b = numpyro.sample("b", dist.Normal(0, 10))
        with numpyro.plate("rows", 12):
            numpyro.sample("obs", dist.Normal(b * x, 1), obs=y)

    problem, position = bind_model(literal_plate, DATA, weights=np.arange(12)), np.array([0.7])
    require_minibatches(problem, "This test")
    estimates = [
        evaluate(problem, minibatch_density, position, problem.data, indices)
        for indices in np.arange(12).reshape(4, 3)
    ]
    assert np.mean(estimates) == pytest.approx(problem.value_and_grad(position)[0])


def test_a_prior_computed_from_the_rows_rules_out_minibatches_only():
    def empirical(x, y):
        a = numpyro.sample("a", dist.Normal(y.mean(), 10))
        numpyro.sample("obs", dist.Normal(a + x, 1), obs=y)

    problem = bind_model(empirical, DATA)
    assert query_of(problem, {"x": [0.0]}).num_rows == 1
    with pytest.raises(bq.UnsupportedModelError, match="computed from the rows"):
        require_minibatches(problem, "sgld")


def test_a_bound_on_the_data_is_respected_from_the_start():
    def tanks(y):
        numpyro.sample("obs", dist.Uniform(0, numpyro.sample("top", dist.Exponential(1e-3))), obs=y)

    problem = bq.Problem(tanks, {"y": [10.0, 900.0]})
    assert (problem.initial_positions(np.zeros(2, np.uint32), 4) > np.log(900)).all()
    assert problem.value_and_grad(np.log([800.0]))[0] == -np.inf


def test_a_problem_survives_pickling():
    problem = bind_model(line, DATA, weights=np.arange(12), dtype="float32")
    copy = pickle.loads(pickle.dumps(problem))
    assert copy.value_and_grad(np.ones(2))[0] == problem.value_and_grad(np.ones(2))[0]


def changed(name, row, value):
    column = DATA[name].copy()
    column[row] = value
    return {**DATA, name: column}


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (changed("x", 3, np.nan), {}, "'x' is nan in row 3"),
        (changed("y", 5, np.inf), {}, "'y' is inf in row 5"),
        ({**DATA, "x": [*X[:11], None]}, {}, "'x' is nan in row 11"),
        ({**DATA, "y": DATA["y"][:, None]}, {}, r"'obs' observes a value of shape \(12, 1\)"),
        ({**DATA, "x": X[:, None]}, {}, r"distribution has shape \(12, 1\)"),
        ({**DATA, "x": X[:5]}, {}, "shape"),
        ({**DATA, "x": ["a"] * 12}, {}, "'x' holds labels, not numbers"),
        ({"x": X}, {}, "'y'"),
        ({"x": X, "Y": X}, {}, "has 'Y'"),
        ({"y": X}, {}, "'x' is not in the data"),
        ({"x": [], "y": []}, {}, "no rows"),
        ((X, X), {}, "by name"),
        (DATA, {"target": "b"}, "must name an observed site"),
        (DATA, {"rows": ["z"]}, "rows= names 'z'"),
        (DATA, {"weights": -np.ones(12)}, "negative"),
        (DATA, {"weights": np.ones(3)}, "12 numbers"),
        (DATA, {"dtype": "float16"}, "dtype"),
    ],
)
def test_bad_data_is_refused_by_name(data, settings, message):
    with pytest.raises(bq.DataError, match=message):
        bind_model(line, data, **settings)


@pytest.mark.parametrize("label", [3, -1, 0.5])
@pytest.mark.parametrize("validate", [True, False])
def test_a_label_outside_the_support_is_refused(label, validate):
    def classes(y):
        logits = numpyro.sample("logits", dist.Normal(0, 1).expand([3]))
        numpyro.sample("obs", dist.Categorical(logits=logits, validate_args=validate), obs=y)

    with pytest.raises(bq.DataError, match=r"in row 2 .* argument 'y'"):
        bind_model(classes, {"y": [0.0, 2.0, label]})
    with pytest.raises(bq.DataError, match=r"in row 1 .* argument 'y'"):
        observed(bind_model(classes, {"y": [0.0, 2.0, 1.0]}), {"y": [0.0, label]})


def discrete(x, y=None):
    numpyro.sample("obs", dist.Normal(numpyro.sample("z", dist.Bernoulli(0.5)), 1), obs=y)


def with_param(x, y=None):
    line(x * numpyro.param("gain", 1.0), y)


def with_dropout(x, y=None):
    line(x * jax.random.bernoulli(numpyro.prng_key(), 0.5, x.shape), y)


def branches_on_a_latent(x, y=None):
    line(x if numpyro.sample("a", dist.Normal()) > 0 else -x, y)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (discrete, "'z' cannot be summed.*no continuous latent"),
        (with_param, "'gain'"),
        (with_dropout, "prng_key"),
        (branches_on_a_latent, "jnp.where"),
        (lambda x, y: None, "no latent"),
    ],
)
def test_unsupported_models_are_refused_with_a_remedy(model, message):
    with pytest.raises(bq.UnsupportedModelError, match=message):
        bq.fit(model, DATA, "nuts")


def linen_network(prior):
    from flax import linen

    module = linen.Sequential([linen.Dense(4), linen.tanh, linen.Dense(1)])
    return lambda x: random_flax_module("net", module, prior, input_shape=(1, 1))(x)


def nnx_network(prior):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    rngs = nnx.Rngs(0)
    module = nnx.Sequential(nnx.Linear(1, 4, rngs=rngs), nnx.relu, nnx.Linear(4, 1, rngs=rngs))
    return lambda x: random_nnx_module("net", module, prior)(x)


def equinox_network(prior):
    import equinox

    module = equinox.nn.MLP(1, 1, 4, 1, key=jax.random.key(0))
    return lambda x: jax.vmap(random_eqx_module("net", module, prior))(x)


@pytest.mark.long
@pytest.mark.parametrize(
    "build",
    [
        *(pytest.param(n, marks=pytest.mark.slow) for n in (linen_network, nnx_network)),
        equinox_network,
    ],
)
def test_modules_work_throughout_and_need_a_prior_on_every_weight(build, tmp_path):
    def model_with(prior):
        network = build(prior)

        def model(x, y=None):
            numpyro.sample("obs", dist.Normal(network(x[:, None])[:, 0], 0.5), obs=y)

        return model

    model = model_with(dist.Normal(0, 1))
    assert bind_model(model, DATA).treatment.train_stochastically
    posterior = bq.fit(model, DATA, "map")
    assert all("/" in name for name in posterior.draws)
    posterior.save(tmp_path / "fit.nc")
    mean = bq.load(tmp_path / "fit.nc", model).predict(DATA).mean
    assert np.sqrt(np.mean((mean - DATA["y"]) ** 2)) < 0.7

    *matched, unmatched = (name.removeprefix("net/") for name in posterior.draws)
    with pytest.raises(bq.UnsupportedModelError, match=unmatched.split(".")[-1]):
        bq.fit(model_with(dict.fromkeys(matched, dist.Normal(0, 1))), DATA, "laplace")


@pytest.mark.parametrize("model", [line, constrained_sites, volatility])
def test_ordinary_models_are_not_taken_for_networks(model):
    assert not bind_model(model, DATA).treatment.train_stochastically
