"""The compiler's double. A NEFF here is a pickled program with the LNC that it was compiled for."""

import pickle
import re
import shlex
import subprocess
from importlib.metadata import version
from pathlib import Path

from torch_neuronx import bench

__version__ = version("neuronx-cc")


def compile_graph(program, flags, tag):
    options = dict(re.findall(r"(--[\w-]+)[= ](?!-)('[^']*'|\S+)", flags))
    problem = _problem(program, options, tag)
    Path(options["--logfile"]).write_text(f"neuronx-cc {flags}\n{problem or 'Compiler status PASS'}\n")
    if problem:
        raise subprocess.CalledProcessError(70, ["neuronx-cc", "compile", *shlex.split(flags)])
    bench.note("layout" if tag == "layout_opt" else "compile", tag=tag, flags=flags)
    return pickle.dumps((program, int(options["--lnc"])))


def _problem(program, options, tag):
    if options.get("--target") != "trn2":
        return "[ERROR] --target=trn2 is required"
    if options.get("--lnc") not in ("1", "2"):
        return "[ERROR] --lnc must be 1 or 2"
    if program.has_float64:
        return "[ERROR] [NCC_ESPP004] f64 is not supported"
    if any(step.name.startswith(("sort.", "topk.")) for step in program.steps):
        return "[ERROR] [NCC_EVRF029] sort is not supported"
    if tag in bench.orders()["reject"]:
        return "[ERROR] [NCC_EVRF007] the test has ordered this failure"
    return None
