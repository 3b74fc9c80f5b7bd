import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import bayesuq as bq
from bayesuq._methods.optimising.scales import find_scales, site_names
from bayesuq._seeds import derive_key
from benchmarks.datasets import uci_split
from tests.binding import bind_model
from tests.modes import toys

DATA = toys.curve_data()
STEPS = 2400


@pytest.mark.parametrize(
    "method",
    [
        bq.Laplace(num_steps=STEPS),
        bq.Laplace(num_steps=STEPS, structure="kronecker"),
        bq.Laplace(num_steps=STEPS, structure="low_rank"),
        bq.LaplaceMixture(num_steps=STEPS, num_members=2),
        bq.DeepEnsemble(num_steps=STEPS, num_members=5),
        bq.SampleThenOptimize(num_steps=STEPS, num_members=5, batch_size=64),
        bq.Bootstrap(num_steps=STEPS, num_members=8),
    ],
    ids=lambda method: f"{method.name}-{getattr(method, 'structure', None)}",
)
@pytest.mark.slow
def test_a_plain_network_predicts_nearly_as_well_as_the_truth(method):
    posterior = bq.fit(toys.network, DATA, method)
    # A straight line is 0.85 nats short of the truth.
    assert toys.held_out_density(posterior) > toys.ORACLE - 0.55
    assert 0.6 < np.median(posterior.draws["sigma"]) / toys.NOISE < 1.7
    assert posterior.diagnostics.verdict == "unchecked"


@pytest.mark.long
def test_held_out_training_rows_guard_against_overconfident_noise():
    def density(fraction):
        method = bq.MLE(num_steps=STEPS, validation_fraction=fraction)
        return toys.held_out_density(bq.fit(toys.network, DATA, method))

    assert density(0.15) > density(0.0) + 1


def test_a_bootstrap_member_never_sees_its_out_of_bag_rows():
    method = bq.Bootstrap(num_steps=STEPS, num_members=2)
    first = bq.fit(toys.network, DATA, method)
    counts = first.info["row_counts"]
    row = np.flatnonzero((counts[0] == 0) & (counts[1] > 0))[0]
    second = bq.fit(toys.network, {**DATA, "y": DATA["y"] + (np.arange(120) == row)}, method)
    assert (first.draws["w1"][0] == second.draws["w1"][0]).all()
    assert (first.draws["w1"][1] != second.draws["w1"][1]).any()


def test_training_that_is_cut_short_is_bad():
    toys.fit_bad("did not converge", toys.network, DATA, bq.MAP(num_steps=40))


def flip(key, batch):
    return {"y": -batch["y"]}


def test_augmentation_changes_what_is_learnt():
    method = bq.MAP(num_steps=800, augment=flip, validation_fraction=0)
    mean = bq.fit(toys.network, DATA, method).predict(DATA).mean
    assert np.corrcoef(mean, DATA["y"])[0, 1] < -0.8
    with pytest.raises(bq.UnsupportedModelError, match="no hidden layer"):
        bq.fit(toys.learnt_noise, toys.regression_data(), method)


@pytest.mark.long
def test_given_weights_and_the_last_layer_make_a_bayesian_linear_model():
    random = np.random.default_rng(0)
    at = {
        "w1": random.normal(size=(4, 16)),
        "b1": random.normal(size=16),
        "w2": random.normal(size=16),
        "b2": 0.3,
        "sigma": 0.5,
    }
    method = bq.Laplace(at=at, sites=["w2", "b2"], num_draws=4000)
    posterior = bq.fit(toys.network, DATA, method)
    features = np.column_stack([np.tanh(DATA["x"] @ at["w1"] + at["b1"]), np.ones(120)])
    covariance = np.linalg.inv(features.T @ features / 0.25 + np.eye(17))
    expected = np.einsum("ni,ij,nj->n", features, covariance, features)
    assert posterior.predict(DATA).epistemic_variance == pytest.approx(expected, rel=0.1)
    assert (posterior.draws["w1"] == at["w1"]).all()
    assert "Gauss-Newton matrix, full, over 17 of 98" in posterior.diagnostics.notes[0]
    for wrong, match in [
        ({"w1": at["b1"]}, "'w1'"),
        ({"sigma": -1.0}, "support"),
        ({"w3": 0}, "latent sites"),
    ]:
        with pytest.raises(bq.DataError, match=match):
            bq.fit(toys.network, DATA, bq.Laplace(at={**at, **wrong}))


def test_scales_are_found_by_what_they_do():
    def model(x, y=None):
        precision = numpyro.sample("a", dist.Gamma(1.0, 1.0))
        variance = numpyro.sample("b", dist.HalfNormal(1.0))
        log_noise = numpyro.sample("c", dist.Normal())
        first = numpyro.sample("d", dist.Normal(0, precision**-0.5).expand([4, 5]))
        second = numpyro.sample("e", dist.Normal().expand([5]))
        offset = numpyro.sample("f", dist.Normal())
        mean = jax.nn.relu(x @ first + 1) @ (second * jnp.sqrt(variance)) + offset
        numpyro.sample("obs", dist.Normal(mean, jnp.exp(log_noise)), obs=y)

    problem = bind_model(model, DATA)
    scales = find_scales(problem, derive_key(0))
    assert site_names(problem, scales.of_priors) == ["a", "b"]
    assert site_names(problem, scales.of_noise) == ["c"]
    assert site_names(problem, scales.multiplied["b"] == 0.5) == ["e"]
    assert scales.unscaled == ("f",)


@pytest.mark.slow
@pytest.mark.parametrize(
    "method",
    ["map", "laplace", "laplace_mixture", "deep_ensemble", "sample_then_optimize", "bootstrap"],
)
def test_defaults_suit_the_ready_network(method):
    posterior = bq.fit(bq.MLP(), toys.curve_data(300), method)
    assert toys.held_out_density(posterior) > toys.ORACLE - 0.45
    assert posterior.diagnostics.verdict == "unchecked"


def yacht_network(x, y=None):
    def weights(name, *shape):
        return numpyro.sample(name, dist.Normal().expand(shape).to_event())

    hidden = jnp.tanh(x @ weights("w1", 6, 50) + weights("b1", 50))
    sigma = numpyro.sample("sigma", dist.HalfNormal(1.0))
    numpyro.sample("obs", dist.Normal(hidden @ weights("w2", 50) + weights("b2"), sigma), obs=y)


def yacht_error(method, split):
    train, test = uci_split("yacht", split)
    centres, scales = ({name: f(train[name], axis=0) for name in train} for f in (np.mean, np.std))
    train, test = ({n: (part[n] - centres[n]) / scales[n] for n in part} for part in (train, test))
    mean = bq.fit(yacht_network, train, method).predict(test).mean
    return scales["y"] * np.sqrt(np.mean((mean - test["y"]) ** 2))


@pytest.mark.slow
def test_linearising_rescues_yacht(shared_data):
    assert np.mean([yacht_error("laplace", split) for split in range(5)]) < 0.5
    assert yacht_error(bq.Laplace(linearize=False), 0) > 2


def classifier(x, y=None, *, width):
    hidden = x
    for layer, size in enumerate([width, width, 3]):
        weights = numpyro.sample(f"w{layer}", dist.Normal().expand([hidden.shape[1], size]))
        bias = numpyro.sample(f"b{layer}", dist.Normal().expand([size]))
        hidden = (jax.nn.relu(hidden) if layer else hidden) @ weights + bias
    numpyro.sample("obs", dist.Categorical(logits=hidden), obs=y)


def classes(rows, seed):
    x = np.random.default_rng(seed).normal(size=(rows, 8))
    return {"x": x, "y": np.abs(x[:, :3]).argmax(axis=1)}


@pytest.mark.slow
def test_a_classifier_in_single_precision():
    data, test = {**classes(600, 0), "width": 16}, classes(500, 1)
    posterior = bq.fit(classifier, data, bq.Laplace(num_steps=STEPS), dtype="float32")
    assert (posterior.predict(test).probs.argmax(axis=1) == test["y"]).mean() > 0.85


@pytest.mark.slow
def test_a_hundred_thousand_weights():
    data, test = {**classes(1000, 0), "width": 312}, classes(500, 1)
    posterior = bq.fit(classifier, data, "laplace", dtype="float32")
    assert posterior.info["structure"] == "kronecker"
    assert (posterior.predict(test).probs.argmax(axis=1) == test["y"]).mean() > 0.85
