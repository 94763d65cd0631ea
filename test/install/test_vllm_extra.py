"""This package's requirements can be met together with the real vLLM's."""

import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
UV = shutil.which("uv", path=Path(sys.executable).parent)


@pytest.mark.skipif(not UV, reason="needs uv, which `make test-install` installs")
def test_the_vllm_extra_resolves(tmp_path):
    settings = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["tool"]["uv"]
    (tmp_path / "placeholders").write_text("\n".join(settings["exclude-dependencies"]))
    # Outside the checkout, uv applies none of its overrides, so it sees what pip would.
    flags = ["--no-python-downloads", "--python-version", "3.12", "--excludes", "placeholders"]
    command = [UV, "pip", "compile", *flags, "-"]
    done = subprocess.run(command, input=f"{CHECKOUT}[vllm]", cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.search(r"^vllm==", done.stdout, re.M)
