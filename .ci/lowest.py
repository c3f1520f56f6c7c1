"""Prints pip constraints that pin what users install to the lowest versions that pyproject.toml allows."""

import re
import sys
import tomllib
from pathlib import Path

FOR_DEVELOPERS = {"bench", "lint", "test"}

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = [group for name, group in project["optional-dependencies"].items() if name not in FOR_DEVELOPERS]
# These have to match the SDK, and pip would search for them for many minutes.
companions = [it for it in project["optional-dependencies"]["test"] if it.startswith("opentelemetry-")]
for group in (project["dependencies"], *extras, companions):
    for requirement in group:
        if not (match := re.fullmatch(r"([\w.-]+)>=([\w.]+)(;.*)?", requirement)):
            sys.exit(f"{requirement!r} has no lowest version to test: write it as name>=version")
        print(f"{match[1]}=={match[2]}{match[3] or ''}")
