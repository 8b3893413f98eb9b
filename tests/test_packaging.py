"""Tests of the wheel's contents and of the declared dependencies."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path
from zipfile import ZipFile

from hatchling.builders.wheel import WheelBuilder
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parent.parent


def list_files(directory):
    paths = (path for path in (ROOT / directory).rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(ROOT).as_posix() for path in paths}


def find_imported_packages():
    for path in (ROOT / "healthmon").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


def test_the_wheel_contains_the_whole_package_with_the_dashboards_and_rules(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    bundled = {f"healthmon/bundled/{name}" for name in list_files("dashboards") | list_files("alert_rules")}
    with ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if name.startswith("healthmon/")} == list_files(
            "healthmon"
        ) | bundled


def test_every_import_is_a_declared_dependency():
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    declared = {canonicalize_name(re.match(r"[\w.-]+", line)[0]) for line in requirements}
    declared.add("pydantic-core")  # pydantic pins its exact version
    providers = packages_distributions()
    third_party_packages = set(find_imported_packages()) - sys.stdlib_module_names - {"healthmon"}
    assert {
        name for name in third_party_packages if declared.isdisjoint(map(canonicalize_name, providers[name]))
    } == set()
