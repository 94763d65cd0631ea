"""Projects how voices would start on a trn2 if the Thinker, or the host's vocoder, cost less.

usage: python perf_test/voice_limits.py MODEL

It needs what `lower` needs. The replies are `live`, with 30 tokens, in the projection's best case.
Neither cheaper Thinker exists, so each of their rows is a bound on what such a change could gain.
"""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from statistics import median

from qwen25_omni_neuron.checkpoint.source import open_checkpoint
from qwen25_omni_neuron.components.settings import Settings, make_settings
from qwen25_omni_neuron.diagnostics.lower.projection import voices
from qwen25_omni_neuron.diagnostics.lower.projection.blank_model import SPEAKING, BlankModel
from qwen25_omni_neuron.diagnostics.lower.projection.costs import VOCODER_CORE_SECONDS
from qwen25_omni_neuron.diagnostics.lower.projection.graphs import GraphName, GraphSummary
from qwen25_omni_neuron.diagnostics.lower.projection.overheads import CallTime
from qwen25_omni_neuron.diagnostics.lower.projection.recording import record
from qwen25_omni_neuron.diagnostics.lower.projection.report import call_times, machines
from qwen25_omni_neuron.diagnostics.lower.projection.simulation import Machine, Simulation
from qwen25_omni_neuron.diagnostics.lower.report import lower_graphs
from qwen25_omni_neuron.diagnostics.table import table
from qwen25_omni_neuron.progress import Progress

CROWDS, SEEDS = (4, 6, 16), range(5)


def variants(graphs: Mapping[GraphName, GraphSummary], settings: Settings) -> Iterator[tuple[str, Machine]]:
    """Both changes to the Thinker are bounds: the real thing would gain less."""
    best = machines(call_times(graphs, settings), settings)[0]
    yield "As it is", best
    thinker = {name: graph for name, graph in graphs.items() if name[0] == "thinker"}
    halved = {
        name: replace(graph, work=replace(graph.work, bytes=graph.work.bytes / 2))
        for name, graph in thinker.items()
    }
    yield "An 8-bit Thinker", machines(call_times({**graphs, **halved}, settings), settings)[0]
    free = {name: CallTime(0, 0, 0, 0, 0, 0, best.calls[name].engine) for name in thinker}
    yield "A Thinker on its own chip", replace(best, calls={**best.calls, **free})
    yield "A float32 vocoder", replace(best, vocoder_core_seconds=VOCODER_CORE_SECONDS["float32"].best)


def main() -> None:
    config = open_checkpoint(sys.argv[1], None, weights=False).config
    settings = make_settings(config, backend="neuron-native")
    _, graphs = lower_graphs(config, settings, list(SPEAKING), Progress())
    reply = record(BlankModel(graphs, config, settings), "live", 30)
    rows = [["", "alone", *(f"{count}: median, latest" for count in CROWDS), "at full load"]]
    for name, machine in variants(graphs, settings):
        simulation = Simulation(machine)
        rows.append([name, f"{simulation.play([(0, reply)])[0].first_audio:.2f}"])
        for count in CROWDS:
            crowds = ([(at, reply) for at in voices.arrivals(count, voices.ROUNDS, seed)] for seed in SEEDS)
            starts = [each.first_audio for crowd in crowds for each in simulation.play(crowd)]
            rows[-1].append(f"{median(starts):.2f}, {max(starts):.1f}")
        rows[-1].append(f"{voices.full_load(machine, reply).voices:.1f}")
    print(f"Seconds until a voice starts, among so many voices:\n{table(rows, str.rjust)}")


main()
