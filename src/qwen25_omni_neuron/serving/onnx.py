"""Opens the small ONNX models for voice activity and end-of-turn detection."""

import os
from pathlib import Path
from typing import Any


def open_onnx(path: Path) -> Any:
    """Returns a session that computes on the thread that calls it. Any number of threads can share it."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or ONNX Runtime sends telemetry
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # more would spin on the vocoder's cores
    return onnxruntime.InferenceSession(path.read_bytes(), options, ["CPUExecutionProvider"])
