"""Shows how the DiT's and the vocoder's time and memory grow with the speech, each case in a fresh process.

python perf_test/speech_scaling.py COMPILED
"""

import argparse
import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing

import psutil
import torch

from qwen25_omni_neuron.backends.cpu.host import cpu_name
from qwen25_omni_neuron.diagnostics.bench.plan import CODES_A_SECOND
from qwen25_omni_neuron.diagnostics.bench.token2wav import time_evaluations, time_vocoder
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.progress import Progress

STAGES = {"dit": "DiT, one evaluation", "vocoder": "Vocoder"}


def measure(compiled: str, stage: str, speech_seconds: float) -> tuple[float, int, int]:
    """Seconds, the bytes held once loaded, and the most held after that."""
    with closing(Model(compiled, Progress(False))) as model:
        model.runner(stage)
        config, codes = model.weights.source("dit").config.of("dit"), round(speech_seconds * CODES_A_SECOND)
        process, done = psutil.Process(), threading.Event()
        held = [process.memory_info().rss]

        def watch() -> None:  # sampled, because the system's own peak may be that of loading
            while not done.wait(0.01):
                held.append(process.memory_info().rss)

        threading.Thread(target=watch, daemon=True).start()
        if stage == "dit":
            _, seconds = time_evaluations(model, codes, 1)
        else:
            _, seconds = time_vocoder(model, torch.randn(codes * config.repeats, config.mel_dim))
        done.set()
        return seconds, held[0], max(held)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("compiled", help="a build at TP=1, since other ranks' memory is not counted")
    parser.add_argument("--seconds", type=float, nargs="+", default=[9, 90], help="default: 9 90")
    arguments = parser.parse_args()
    print(f"{cpu_name()}, threads: {torch.get_num_threads()}")
    print(f"{'':<20}{'Speech':>9}{'Time':>11}{'A second':>11}{'Peak':>11}{'Over loaded':>13}")
    for stage, title in STAGES.items():
        for length in arguments.seconds:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                seconds, loaded, peak = fresh.submit(measure, arguments.compiled, stage, length).result()
            print(
                f"{title:<20}{length:>7g} s{seconds:>9.2f} s{seconds / length:>9.3f} s"
                f"{peak / 1e9:>8.2f} GB{(peak - loaded) / 1e9:>10.2f} GB",
                flush=True,
            )


if __name__ == "__main__":
    main()
