"""Agent libraries at their defaults, against `qwen25-omni serve` on the trained stand-in.

The stand-in is a 135M model, so the tests in libraries/ judge the protocol and not the answers.
"""

import shutil
from pathlib import Path

import pytest

pytestmark = pytest.mark.clients

LIBRARIES = Path(__file__).with_name("libraries")


@pytest.mark.parametrize(
    "library",
    [
        "openai",
        "langchain",
        "openai_agents",
        "pydantic_ai",
        pytest.param(
            "litellm", marks=pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng")
        ),
    ],
)
def test_a_library_works_at_its_defaults(library, python):
    """Each library's tests run under the clients' own pytest, with none of this project's settings."""
    isolated = [
        "--config-file=/dev/null",
        "--noconftest",
        "--disable-plugin-autoload",
        "-p",
        "no:cacheprovider",
    ]
    result = python(
        "-m", "pytest", *isolated, "--tb=short", "--disable-warnings", LIBRARIES / f"with_{library}.py"
    )
    assert result.returncode == 0, result.stdout
