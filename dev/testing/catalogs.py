"""Lookup of the schema catalogs of all supported scheduler versions, and creation of their tables."""

from pathlib import Path

from healthmon.demo.schemas import CATALOG_DIRECTORY, create_schema

CATALOG_DIRECTORIES = (CATALOG_DIRECTORY, Path(__file__).with_name("catalog_files"))


def get_catalog_path(name: str) -> Path:
    """Return the path of the catalog `name`, which is in the package if `healthmon demo` uses it."""
    packaged, unpackaged = (directory / f"{name}.json.gz" for directory in CATALOG_DIRECTORIES)
    return packaged if packaged.exists() else unpackaged


def create_catalog(url: str, name: str) -> None:
    create_schema(url, get_catalog_path(name))
