import json
import os
import shutil
import subprocess

import pytest

from support.programs import need_compose
from trainmon.up.bundle import BUNDLE


@pytest.fixture
def services(tmp_path):
    """Resolves a copy of the files, so that the developer's own .env plays no part."""
    compose = need_compose()
    for path in BUNDLE.glob("docker-compose*.yml"):
        shutil.copy(path, tmp_path)

    def resolve(dotenv=None):
        if dotenv is not None:
            (tmp_path / ".env").write_text(dotenv)
        env = {name: os.environ[name] for name in ("PATH", "HOME")}
        command = [*compose, "config", "--format", "json"]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        return json.loads(done.stdout)["services"]

    return resolve
