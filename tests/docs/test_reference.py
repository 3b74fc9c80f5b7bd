import re
from pathlib import Path

import bayesuq as bq

PAGES = Path(__file__).parents[2] / "docs" / "api"
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (bq, bq.metrics, bq.plots)
    for name in module.__all__
    if name not in ("metrics", "plots")
}


def test_the_reference_lists_each_public_name_once():
    text = "\n".join(page.read_text("utf-8") for page in PAGES.glob("*.md"))
    assert sorted(re.findall(r"^::: (\S+)", text, re.MULTILINE)) == sorted(PUBLIC)


def test_each_public_name_has_a_docstring_of_its_own():
    # Dataclasses and named tuples make one up from their signature.
    made_up = [
        name
        for name, item in PUBLIC.items()
        if not item.__doc__ or item.__doc__.startswith(f"{item.__name__}(")
    ]
    assert not made_up


def test_each_public_name_has_an_example():
    assert not [name for name, item in PUBLIC.items() if ">>> " not in item.__doc__]
