"""Prints what the image needs before the code is copied into it."""

from pathlib import Path

import tomllib

declared = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))
project = declared["project"]
extras = [each for name in ("tensorboard", "kubernetes") for each in project["optional-dependencies"][name]]
print(*declared["build-system"]["requires"], *project["dependencies"], *extras, sep="\n")
