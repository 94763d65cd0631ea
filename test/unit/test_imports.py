"""What importing the package pulls in. Each check needs a fresh process."""

import os
import subprocess
import sys


def imported_by(statement):
    script = f"import sys; {statement}; print(*{{name.split('.')[0] for name in sys.modules}})"
    environment = {name: value for name, value in os.environ.items() if name != "USE_TORCH_XLA"}
    return set(subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).split())


def test_the_command_line_starts_without_pytorch():
    assert not {"torch", "transformers", "fastapi", "numpy"} & imported_by(
        "import qwen25_omni_neuron.cli.main"
    )


def test_the_engine_and_the_server_import_no_sdk_and_no_optional_package():
    modules = imported_by("import qwen25_omni_neuron.serving.server")
    assert "transformers" in modules
    assert not {"torch_xla", "torch_neuronx", "neuronx_distributed", "ray", "vllm"} & modules
