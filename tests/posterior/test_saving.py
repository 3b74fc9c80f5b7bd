import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import arviz_stats
import h5py
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray

import bayesuq as bq
from tests.posterior.example import DATA, HELD_OUT, model


@pytest.fixture(scope="module")
def posterior():
    return bq.fit(model, {**DATA, "prior_scale": 5.0}, weights=np.linspace(0.5, 1.5, 12))


@pytest.fixture
def path(posterior, tmp_path):
    posterior.save(tmp_path / "fit.nc")
    return tmp_path / "fit.nc"


@pytest.mark.long
def test_a_new_process_predicts_the_same_numbers(posterior, path):
    program = (
        "import sys, bayesuq as bq; from tests.posterior.example import *; "
        "print(bq.load(sys.argv[1], model).predict(HELD_OUT).sample(2, seed=1).tolist())"
    )
    root = Path(__file__).parents[2]
    output = subprocess.check_output([sys.executable, "-c", program, path], cwd=root)
    assert json.loads(output) == posterior.predict(HELD_OUT).sample(2, seed=1).tolist()


def test_without_its_model_a_file_gives_draws_and_is_saved_again_whole(posterior, path):
    loaded = bq.load(path)
    np.testing.assert_equal(loaded.draws, posterior.draws)
    assert loaded.diagnostics == posterior.diagnostics
    whole, stored = posterior.to_arviz(), loaded.to_arviz()
    assert set(stored) == {"posterior", "sample_stats", "observed_data", "log_likelihood"}
    assert all(stored[group].equals(whole[group]) for group in stored)
    with pytest.raises(bq.DataError, match=r"bq.load\(path, model\)"):
        loaded.predict(HELD_OUT)
    loaded.save(path)
    again = bq.load(path, model)
    np.testing.assert_array_equal(again.predict(HELD_OUT).mean, posterior.predict(HELD_OUT).mean)


def test_arviz_reads_the_file(posterior, path):
    tree = xarray.load_datatree(path)
    summary = arviz_stats.summary(tree, round_to="none")
    assert summary.loc["line.b", "mean"] == pytest.approx(posterior.draws["line/b"].mean())
    assert arviz_stats.loo(tree).n_data_points == 12


def other_prior(x, y=None, prior_scale=10.0):
    model(x, y, prior_scale * 1.05)


def other_likelihood(x, y=None, prior_scale=10.0):
    model(x * 1.01, y, prior_scale)


def other_site(x, y=None, prior_scale=10.0):
    numpyro.sample("more", dist.Normal())
    model(x, y, prior_scale)


def other_argument(z, y=None):
    model(z, y)


@pytest.mark.parametrize("edited", [other_prior, other_likelihood, other_site, other_argument])
def test_an_edited_model_is_refused(path, edited):
    with pytest.raises(bq.DataError, match="not the model that was fitted"):
        bq.load(path, edited)


@pytest.mark.slow
def test_an_argument_that_is_code_is_left_out_and_asked_for(tmp_path):
    def linked(x, y, link):
        model(link(x), y)

    fitted = bq.fit(linked, {**DATA, "link": jnp.tanh}, "map")
    fitted.save(tmp_path / "fit.nc")
    with pytest.raises(bq.DataError, match=r"partial\(model, link=...\)"):
        bq.load(tmp_path / "fit.nc", linked)
    loaded = bq.load(tmp_path / "fit.nc", partial(linked, link=jnp.tanh))
    np.testing.assert_array_equal(loaded.predict(DATA).mean, fitted.predict(DATA).mean)


@pytest.mark.parametrize("share", [0.0, 0.01, 0.5, 0.999])
def test_a_truncated_file_is_refused(path, share):
    content = path.read_bytes()
    path.write_bytes(content[: int(share * len(content))])
    with pytest.raises(bq.DataError, match="truncated"):
        bq.load(path)


def test_a_damaged_array_is_refused(posterior, path):
    content = path.read_bytes()
    path.write_bytes(content.replace(posterior.draws["noise"][0].tobytes(), bytes(8)))
    with pytest.raises(bq.DataError, match="damaged"):
        bq.load(path)


def test_newer_and_foreign_files_are_refused(path):
    with h5py.File(path, "r+") as file:
        file.attrs["bayesuq_format"] = 99
    with pytest.raises(bq.DataError, match=r"version 99.*Upgrade"):
        bq.load(path)
    xarray.Dataset({"a": 1}).to_netcdf(path, engine="h5netcdf")
    with pytest.raises(bq.DataError, match="not saved by bayesuq"):
        bq.load(path)


def test_an_interrupted_save_leaves_the_old_file(posterior, path, monkeypatch):
    def interrupted(tree, target, **settings):
        Path(target).write_bytes(b"half")
        raise KeyboardInterrupt

    before = path.read_bytes()
    monkeypatch.setattr(xarray.DataTree, "to_netcdf", interrupted)
    with pytest.raises(KeyboardInterrupt):
        posterior.save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_a_missing_folder_is_named(posterior, tmp_path):
    with pytest.raises(bq.DataError, match=r"Cannot write .*absent"):
        posterior.save(tmp_path / "absent" / "fit.nc")


@pytest.mark.skipif(os.name != "posix", reason="elsewhere a temporary file is removed after a day")
def test_the_next_save_removes_what_a_killed_one_left(posterior, tmp_path):
    program = (
        "import sys; from bayesuq._posterior.netcdf import writing\n"
        "with writing(sys.argv[1]): print(flush=True); input()"
    )
    command, path = [sys.executable, "-c", program, tmp_path / "other.nc"], tmp_path / "fit.nc"
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        posterior.save(path)
        assert len(list(tmp_path.iterdir())) == 2
        writer.kill()
    posterior.save(path)
    assert list(tmp_path.iterdir()) == [path]
