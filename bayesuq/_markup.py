"""Keeping the user's text as text in Markdown and LaTeX."""

import re
import unicodedata

# An underscore inside a word is no emphasis. The last two would start a list or a rule.
_MARKUP = re.compile(r"[\\`*\[\]|$~#{}]|(?<![^\W_])_|_(?![^\W_])|^[-+=](?!\d)|(?<=^\d)[.)](?= )")
_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    # In braces, since they would be arguments of the \\ or the rule before them.
    **{character: f"{{{character}}}" for character in "[]*`"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "±": r"$\pm$",
    "∞": r"$\infty$",
    "†": r"$\dagger$",
    "\N{MULTIPLICATION SIGN}": r"$\times$",
    "\N{EN DASH}": "--",
    "\N{EM DASH}": "---",
    "\N{RIGHT SINGLE QUOTATION MARK}": "'",
    "“": "``",
    "”": "''",
}
# Letters that pdflatex sets without a further package.
_LATIN = "ßæÆøØœŒłŁ"
_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327",
        "`'^~=u.\"rHvc",
        strict=True,
    )
)
_GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau phi "
    "chi psi omega"
)


def markdown(text: str) -> str:
    escaped = _MARKUP.sub(lambda match: f"\\{match[0]}", " ".join(text.split()))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def latex(text: str) -> str:
    """What pdflatex sets as `text`. What it has no glyph for becomes its code point."""
    characters = unicodedata.normalize("NFC", " ".join(text.split()))
    return "".join(
        "-{}" if characters[place : place + 2] == "--" else _latex_character(character)
        for place, character in enumerate(characters)
    )


def _latex_character(character: str) -> str:
    if character in _LATEX:
        return _LATEX[character]
    if " " <= character <= "~" or character in _LATIN:
        return character
    letter, *marks = list(unicodedata.normalize("NFD", character))
    if letter.isascii() and len(marks) == 1 and marks[0] in _ACCENTS:
        return f"\\{_ACCENTS[marks[0]]}{{{letter}}}"
    name = unicodedata.name(character, "").replace("LAMDA", "LAMBDA")
    if (greek := name.removeprefix("GREEK SMALL LETTER ").lower()) in _GREEK.split():
        return f"$\\{greek}$"
    return f"{{[}}U+{ord(character):04X}{{]}}"
