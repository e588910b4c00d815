"""The folder that holds bin/, include/ and lib/, as an installation does."""

from pathlib import Path

from . import __path__ as _folders

# After `pip install -e`, the package has two folders: one of sources, and one of built files.
PREFIX = next((Path(each) for each in _folders if Path(each, "lib").exists()), Path(_folders[0]))
