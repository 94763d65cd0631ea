"""Checks the projection against the real engine, with graphs that sleep for their projected time on a trn2.

usage: python perf_test/timed_graphs STANDIN LOWERED.json [--against COMMIT]

STANDIN is a checkpoint of the model's widths, and LOWERED.json is what `lower --json` printed for the model.
No device is used, so this measures the host's side alone. Each graph, and the vocoder, sleeps for its best
projected time. To make the inputs for the 7B:

    qwen25-omni standin standin --like Qwen/Qwen2.5-Omni-7B --layers 1
    qwen25-omni lower Qwen/Qwen2.5-Omni-7B --json > lowered.json

The projection's handover and engine costs were read from this script with 4 slots and float32 speech, so a
run at the defaults checks them independently. Text at full load depends most on the host's CPU.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import replies
import round_trips

from qwen25_omni_neuron.backends.cpu.host import cpu_name
from qwen25_omni_neuron.diagnostics.table import table


def figures_of(commit: str, arguments: argparse.Namespace, scratch: Path) -> dict[str, float]:
    """Runs the same measurement on the package as it was at a commit of this checkout."""
    checkout = Path(__file__).parents[2]
    archive = subprocess.run(
        ["git", "archive", commit, "src"], cwd=checkout, stdout=subprocess.PIPE, check=True
    )
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=scratch, check=True)
    command = [sys.executable, str(Path(__file__).parent), arguments.standin, arguments.lowered, "--json"]
    environment = {**os.environ, "PYTHONPATH": str(scratch / "src")}
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("standin", type=Path)
    parser.add_argument("lowered", type=Path)
    parser.add_argument("--against", metavar="COMMIT", help="also measure the package at this commit")
    parser.add_argument("--json", action="store_true", help="print this checkout's figures as JSON")
    arguments = parser.parse_args()
    with TemporaryDirectory() as folder:
        lowered, scratch = json.loads(arguments.lowered.read_text()), Path(folder)
        ours = list(replies.measure(arguments.standin, lowered, scratch))
        if lowered["settings"]["backend"] == "neuron-native":
            ours += round_trips.measure(arguments.standin, scratch)
        theirs = figures_of(arguments.against, arguments, scratch) if arguments.against else None
    if arguments.json:
        return print(json.dumps({name: value for name, value, _ in ours}))
    rows = [[cpu_name(), "measured", "projected", "ratio", *([arguments.against, "ratio"] if theirs else [])]]
    for name, value, projected in ours:
        peer = _beside(value, theirs[name]) if theirs else []
        rows.append([name, f"{value:.2f}", *_beside(value, projected), *peer])
    print(table(rows, str.rjust))


def _beside(value: float, other: float | None) -> list[str]:
    return [f"{other:.2f}", f"{value / other:.2f}"] if other else ["-", "-"]


main()
