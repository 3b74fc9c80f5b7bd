"""The Jinja environment of every page."""

import jinja2


def templates(*packages: str) -> jinja2.Environment:
    """The templates of these packages, with the report's style sheet and macros."""
    loaders = [jinja2.PackageLoader(name, "") for name in (*packages, "bayesuq._report")]
    return jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        autoescape=lambda name: ".html" in str(name),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
