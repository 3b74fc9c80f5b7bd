"""Mistakes in a study file, and the spellings that are none."""

import re
from pathlib import Path

import pandas as pd
import pytest

import bayesuq as bq
from bayesuq._studies.plan import read_plan

TABLE = 'file = "rows.csv"\ntarget = "y"'
LOADER = 'loader = "data.py:load"'


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("splits", "splitz", "no key 'splitz'. Did you mean 'splits'"),
        ("splits = 2", 'splits = "2"', "splits: Give a count"),
        ("splits = 2", "splits = 2\nseeds = 2", "seeds: Give splits"),
        ("splits = 2", "splits = 2\nSplits = 3", "'splits' is given twice"),
        ("splits = 2", "level = 90", "level: Input should be less than 1; got 90"),
        ("splits = 2", "title = unquoted", "not valid TOML"),
        ("splits = 2", 'reference = "exakt"', "reference: There is no method 'exakt'. Did you"),
        ("splits = 2", 'columns = ["rsme"]', "columns: There is no column 'rsme'"),
        ('"model.py"', '"absent.py"', "models.absent: There is no file 'absent.py'"),
        ('"model.py"', '"model.py:modle"', "has no function 'modle'"),
        ('"model.py"', '"gml"', "models.gml: There is no model"),
        ('"model.py"', '"glm"', "datasets.toy: glm needs a likelihood"),
        ('["model.py"]', "{ mlp = { hidden_sizes = 5 } }", "models.mlp.hidden_sizes: "),
        ("shift =", "shfit =", "methods.shifted: There is no setting 'shfit'. Did you mean"),
        ("shift = 1.5", 'shift = "far"', "methods.shifted.shift: Input should be a valid number"),
        ("shift = 1.5", "num_draws = 0", "methods.shifted: Exact's num_draws must be"),
        ('"method.py:Exact"\n', '"nutz"\n', "methods.exact: There is no method 'nutz'"),
        ('"method.py:Exact"\n', '"model.py"\n', "methods.exact: model must be a subclass"),
        (LOADER, f"{LOADER}\nlevel = 0.8", "goes above the first [table]"),
        (LOADER, f'{LOADER}\ntarget = "y"', "datasets.toy: 'target' is for a file"),
        (LOADER, f'{LOADER}\nmodels = ["m"]', "datasets.toy.models: There is no model 'm'"),
        (
            LOADER,
            f"{LOADER}\narguments = {{ a = 1 }}",
            "datasets.toy: The loader failed on split 0",
        ),
        (LOADER, f'{LOADER}\nlikelihood = "poisson"', "likelihood: It is for glm and mlp"),
        ('["model.py"]', '{ m = { model = "model.py", x = 2 } }', "'x' is both set under [models]"),
        ("shift = 1.5", "num_samples = 5", "Did you mean 'num_draws'"),
        ("[methods]", "[methods]\nlevel = 0.8", "goes above the first [table]"),
        ("[methods]", "[methods]\nlong = {}", "add which method it is"),
        (LOADER, 'file = "absent.csv"', "datasets.toy: There is no file 'absent.csv'"),
        (LOADER, 'file = "diabetis"', "Did you mean 'diabetes'"),
        (LOADER, TABLE.replace('"y"', '"z"'), "datasets.toy: rows.csv has no column 'z' (target)"),
        (
            "[methods]",
            '[[published]]\nlabel = "A"\nsource = "B"\nnll = { tyo = 1 }\n[methods]',
            "published.A.nll: There is no data set 'tyo'",
        ),
    ],
)
def test_a_mistake_is_named_before_anything_runs(example, old, new, message):
    pd.DataFrame({"x": range(20), "y": range(20)}).to_csv(example.folder / "rows.csv", index=False)
    example.edit(old, new)
    with pytest.raises(bq.DataError, match=re.escape(message)):
        bq.study(example.path)
    assert example.take_fits() == 0
    assert not example.out.exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [(", obs=y", "", "never uses 'y'.* Add obs=y"), ("mean + x", "mean + z", "NameError.*line 7")],
)
def test_a_slip_in_the_model_is_named_before_anything_runs(example, old, new, message):
    example.edit(old, new, "model.py")
    with pytest.raises(bq.DataError, match=message):
        bq.study(example.path)


def test_a_model_that_does_not_bind_to_a_later_split_stops_the_study(example):
    example.edit(
        "    return parts", '    if split: del parts["train"]["x"]\n    return parts', "data.py"
    )
    with pytest.raises(bq.DataError, match=r"models\.model on datasets\.toy: .* argument 'x'"):
        bq.study(example.path)
    assert example.take_fits() == 0


def test_letter_case_hyphens_and_a_byte_order_mark_change_nothing(tmp_path):
    clean = (
        'models = ["mlp"]\ndatasets = ["iris"]\ndtype = "float32"\nreference = "mean_field"\n'
        '[methods.fit]\nmethod = "laplace"\nstructure = "low_rank"\nnum_draws = 9\n'
    )
    typed = (
        '\ufeffModels = "MLP"\r\nDatasets = "Iris"\r\ndtype = "Float32"\r\n'
        'reference = "Mean-Field"\r\n'
        '[Methods.fit]\r\nMethod = " Laplace"\r\nstructure = "Low-Rank"\r\nnum-draws = 9\r\n'
    )
    keys = []
    for text in (clean, typed):
        (tmp_path / "study.toml").write_bytes(text.encode())
        keys.append([group.keys for group in read_plan(tmp_path / "study.toml").groups])
    assert keys[0] == keys[1]
    assert list(keys[0][0]) == ["mean_field", "fit"]


def test_models_in_two_folders_each_get_their_own_neighbour(example):
    (other := example.folder / "other").mkdir()
    (other / "model.py").write_text((example.folder / "model.py").read_text())
    (other / "prior.py").write_text("SCALE = 0.5\n")
    example.edit('["model.py"]', '{ wide = "model.py", narrow = "other/model.py" }')
    models = read_plan(example.path).models.values()
    assert [model.source.value.__globals__["prior"].SCALE for model in models] == [10, 0.5]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["conformal", "digits", "failures", "uci"])
def test_the_published_study_files_resolve(name, request):
    if name in ("failures", "uci"):
        request.getfixturevalue("shared_data")
    plan = read_plan(Path(__file__).parents[2] / "reports" / f"{name}.toml")
    assert {group.dataset for group in plan.groups} == set(plan.file.datasets)
