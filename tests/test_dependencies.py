"""pyproject.toml and constraints.txt agree with each other and with the imports."""

import ast
import re
import sys
import tomllib
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PACKAGES = {"infra", "pipeline", "trainer", "tune", "unireco"}
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]


def requirements(*extras):
    lines = PROJECT["dependencies"] + [line for extra in extras for line in EXTRAS[extra]]
    return {canonicalize_name(each.name): each for each in map(Requirement, lines) if each.name != PROJECT["name"]}


def imported_modules():
    for file in (file for package in PACKAGES for file in (ROOT / package).rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


def test_every_dependency_has_a_lower_bound_and_a_pin_that_meets_it():
    lines = (ROOT / "constraints.txt").read_text().split()
    pins = {canonicalize_name(name): version for name, version in (line.split("==") for line in lines)}
    for name, requirement in requirements(*EXTRAS).items():
        assert {clause.operator for clause in requirement.specifier} & {">=", "=="}, name
        assert pins[name] in requirement.specifier, name


def test_the_packages_import_only_what_users_install():
    lists = (distribution(name).read_text("RECORD") for name in requirements(*EXTRAS.keys() - {"dev"}))
    installed = {re.match(r"\w*", line)[0] for files in lists for line in files.splitlines()}
    assert set(imported_modules()) - PACKAGES - sys.stdlib_module_names <= installed
