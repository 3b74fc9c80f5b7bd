"""The user's Python files: running them afresh, and telling when any code has changed."""

import ast
import importlib
import os
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bayesuq._errors import DataError
from bayesuq._studies.digests import digest
from bayesuq._tabular.user_model import load_model, model_file
from bayesuq._workbench.executors import is_users

_first_seen: dict[Path, str] = {}


@dataclass(frozen=True)
class UserCode:
    """A function or class from the user's file.

    Attributes:
        value: The function or class.
        path: Its file.
        digest: Changes with whatever in the user's files could change its behaviour.
        texts: That file and those of the user's that it imports, by path from the study file.
    """

    value: Any
    path: Path
    digest: str
    texts: dict[str, str]


def names_code(text: Any) -> bool:
    return isinstance(text, str) and (".py:" in text or text.strip().endswith(".py"))


def locate(reference: str, folder: Path) -> tuple[Path, str]:
    """The file and the name in `file.py:name`."""
    if not names_code(reference):
        raise DataError(f"Give file.py:name; got {reference!r}.")
    file, name = model_file(reference.strip())
    path = folder / file.expanduser()
    if not path.is_file():
        raise DataError(f"There is no file {str(file)!r}. Paths start at the study file's folder.")
    return path, name


def load_code(reference: str, folder: Path) -> UserCode:
    path, name = locate(reference, folder)
    with importing(path):
        value = load_model(f"{path}:{name}")
        # Only now, since the file may have added to sys.path.
        imported = _imported_files(path)
        packages = _packages_behind(value, [path, *imported.values()], imported)
        modules = [sys.modules.get(module) for module in (f"bayesuq_model_{path.stem}", *imported)]
    others = {module: ast.unparse(_parse(file)) for module, file in imported.items()}
    return UserCode(
        value,
        path,
        digest(name, _statements_behind(name, path), others, [*map(_constants, modules)], packages),
        {
            Path(os.path.relpath(file, folder)).as_posix(): file.read_text("utf-8-sig", "replace")
            for file in (path, *imported.values())
        },
    )


@contextmanager
def importing(path: Path) -> Iterator[None]:
    """Let a file import its own neighbours as they are now, not as an earlier import found them."""
    folder, wrote_none = str(path.resolve().parent), sys.dont_write_bytecode
    sys.path.insert(0, folder)
    # Python takes cached bytecode for current if an edit keeps the size within the same second.
    sys.dont_write_bytecode = True
    try:
        importlib.invalidate_caches()
        packages = {module.partition(".")[0] for module in _imported_files(path)}
        for module in [name for name in sys.modules if name.partition(".")[0] in packages]:
            del sys.modules[module]
        yield
    finally:
        sys.dont_write_bytecode = wrote_none
        sys.path.remove(folder)


def own_code() -> str:
    """A digest of bayesuq's source, which may change while its version does not."""
    return _package_digest(Path(__file__).parents[1])


def _packages_behind(value: Any, files: list[Path], own: Collection[str]) -> dict[str, str]:
    """Digests of the package that defines `value`, and of imported ones that are being edited."""
    defining = {getattr(item, "__module__", "") for item in getattr(value, "__mro__", [value])}
    imported = {name for file in files for name in _imported_names(_parse(file), "")}
    found = {}
    for name in {name.partition(".")[0] for name in defining | imported}:
        file = getattr(sys.modules.get(name), "__file__", None)
        if (
            file
            and name not in {"bayesuq", *own, *sys.stdlib_module_names}
            and Path(file) not in files
        ):
            path = Path(file).parent if Path(file).stem == "__init__" else Path(file)
            is_installed = {"site-packages", "dist-packages"} & set(path.parts)
            if not is_installed or any(other.partition(".")[0] == name for other in defining):
                found[name] = _package_digest(path)
    return found


def _package_digest(path: Path) -> str:
    files = [file for file in (path, *path.rglob("*.py")) if file.is_file()]
    # Git may change line endings at checkout.
    texts = {f.relative_to(path).as_posix(): f.read_bytes().replace(b"\r\n", b"\n") for f in files}
    # After an edit this process may run the old code or the new, so its cells are neither's.
    now = digest(texts)
    return digest(_first_seen.setdefault(path, now), now)


def _parse(path: Path) -> ast.Module:
    try:
        return ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):
        # Running the file reports this, if it is ever reached.
        return ast.Module([], [])


def _imported_files(path: Path) -> dict[str, Path]:
    """The user's modules that a file imports, directly or not, inside functions too."""
    found: dict[str, Path] = {}
    pending = [("", path)]
    while pending:
        package, file = pending.pop()
        for name in _imported_names(_parse(file), package):
            if name not in found and (other := _find(name)) and is_users(name, str(other)):
                found[name] = other
                pending.append(
                    (name if other.stem == "__init__" else name.rpartition(".")[0], other)
                )
    return dict(sorted(found.items()))


def _imported_names(tree: ast.Module, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        base = []
        if isinstance(node, ast.ImportFrom):
            above = package.rsplit(".", node.level - 1)[0] if node.level else ""
            base = [part for part in (above, node.module) if part]
        for alias in node.names:
            parts = ".".join([*base, alias.name]).split(".")
            yield from (".".join(parts[:count]) for count in range(1, len(parts) + 1))


def _find(module: str) -> Path | None:
    stems = (Path(root, *module.split(".")) for root in sys.path)
    files = (file for stem in stems for file in (stem / "__init__.py", stem.with_suffix(".py")))
    return next((file for file in files if file.is_file()), None)


def _statements_behind(name: str, path: Path) -> list[str]:
    """A file's statements, without comments and the functions that `name` cannot reach."""
    body = _parse(path).body
    spare = [node for node in body if isinstance(node, ast.FunctionDef) and not node.decorator_list]
    while True:
        used = {name} | {
            getattr(part, "id", None) or getattr(part, "attr", None)
            for node in body
            if node not in spare
            for part in ast.walk(node)
        }
        by_text = used & {"globals", "eval", "exec", "modules"}
        unused = [node for node in spare if node.name not in used and not by_text]
        if unused == spare:
            return [ast.unparse(node) for node in body if node not in spare]
        spare = unused


def _constants(module: Any) -> dict[str, str]:
    """A module's numbers and arrays, which it may have read from a file or the environment."""
    found = {}
    for name, value in vars(module).items() if module else ():
        with suppress(DataError, TypeError):
            if not name.startswith("__") and not callable(value):
                found[name] = digest(value)
    return found
