"""All file access goes through storage/, so that another kind of store has one place to enter."""

import ast
from pathlib import Path

import pytest

import megatron_ext

PACKAGE = Path(megatron_ext.__file__).parent
EXEMPT = ("storage/", "cli/demo.py", "cli/running.py")

FILE_MODULES = {"shutil", "tempfile", "filecmp", "fcntl", "glob", "fileinput"}
FILE_FUNCTIONS = {"open", "io.open", "numpy.fromfile", "numpy.memmap", "numpy.load", "torch.save"}
# All else in os counts as file access.
HARMLESS_IN_OS = {
    *("environ", "getenv", "PathLike", "fspath", "fsencode", "fsdecode", "sep", "cpu_count", "sched_getaffinity"),
    *("getpid", "kill", "_exit", "path.abspath", "path.normpath", "path.expanduser", "path.join", "path.relpath"),
    *("path.basename", "path.dirname", "path.commonpath", "path.commonprefix", "path.splitext"),
}
# Path.replace cannot be told from str.replace without types.
PATH_METHODS = {
    *("exists", "is_file", "is_dir", "is_symlink", "is_mount", "stat", "lstat", "samefile", "resolve", "readlink"),
    *("glob", "rglob", "iterdir", "open", "read_text", "read_bytes", "write_text", "write_bytes"),
    *("mkdir", "rmdir", "unlink", "rename", "touch", "chmod", "symlink_to", "hardlink_to"),
}


def imported_names(tree):
    """The full dotted name behind each name that a module imports."""
    names = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                package = alias.name.partition(".")[0]
                names[alias.asname or package] = alias.name if alias.asname else package
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                names[alias.asname or alias.name] = f"{node.module}.{alias.name}"
    return names


def is_file_function(full_name):
    package, _, rest = full_name.partition(".")
    if package == "os":
        return rest not in ("", "path") and rest not in HARMLESS_IN_OS and not rest.startswith("environ.")
    if full_name.startswith("pathlib.Path."):
        return full_name.removeprefix("pathlib.Path.") in PATH_METHODS
    return full_name in FILE_FUNCTIONS or (package in FILE_MODULES and rest != "")


def file_accesses(code):
    """The line and the text of each expression that touches files."""
    tree = ast.parse(code)
    imports = {"open": "open"} | imported_names(tree)
    called = {node.func for node in ast.walk(tree) if isinstance(node, ast.Call)}
    accesses = set()
    for node in ast.walk(tree):
        if not isinstance(node, ast.Name | ast.Attribute):
            continue
        text = ast.unparse(node)
        first, dot, rest = text.partition(".")
        if first in imports and is_file_function(imports[first] + dot + rest):
            accesses.add((node.lineno, text))
        elif isinstance(node, ast.Attribute) and node in called and node.attr in PATH_METHODS:
            is_function_of_a_module = ast.unparse(node.value) in imports
            if not is_function_of_a_module:
                accesses.add((node.lineno, text))
    return sorted(accesses)


def test_only_storage_touches_files():
    offences = []
    for path in sorted(PACKAGE.rglob("*.py")):
        name = path.relative_to(PACKAGE).as_posix()
        if not name.startswith(EXEMPT):
            offences += [f"{name}:{line}: {text}" for line, text in file_accesses(path.read_text())]
    assert not offences, "\n".join(offences)


@pytest.mark.parametrize(
    "code",
    [
        "open(name)",
        "import os; os.listdir(name)",
        "import os.path; os.path.realpath(name)",
        "from os import rename as move; move(a, b)",
        "import shutil; shutil.rmtree(name)",
        "import numpy as np; np.fromfile(name)",
        "(folder / 'latest').is_file()",
        "from pathlib import Path; Path(name).exists()",
        "from pathlib import Path; map(Path.resolve, paths)",
    ],
)
def test_file_access_is_noticed(code):
    assert file_accesses(code)


@pytest.mark.parametrize(
    "code",
    [
        "from megatron_ext.storage import folders; folders.is_file(path)",
        "import os; os.environ.get(name); os.path.abspath(name)",
        "path.with_name(name).parent; options.rename",
    ],
)
def test_other_code_is_not_taken_for_file_access(code):
    assert not file_accesses(code)
