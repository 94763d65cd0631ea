"""A rank with no model, for the tests of `RankGroup`. A call's component names what the rank does."""

import subprocess
import sys
import time
from contextlib import contextmanager

from qwen25_omni_neuron.backends.pytorch.rank import Rank
from qwen25_omni_neuron.backends.ranks.worker import fork_ranks
from qwen25_omni_neuron.errors import InputError

WORK = "import time\nend = time.monotonic() + {}\nwhile time.monotonic() < end: pass"


class ToyRank(Rank):
    def __init__(self, place):
        super().__init__(place.rank)
        self.scratch, self.ran = place.scratch, []

    def load(self, spec, weights, advance):
        if spec.component == "refused":
            self._wait_for("loaded")
            if self.index == 1:
                raise InputError("a shard is missing")
        return lambda call: self._run(spec.component, call)

    @contextmanager
    def warming(self):
        self.ran.append("warm")
        self._wait_for("warmed")
        yield

    def history(self):
        return self.ran

    def _run(self, component, call):
        self.ran.append(component)
        work = WORK.format(float(call.inputs[0][0]))
        if component == "held":
            self._wait_for("released")
        elif self.index == 1 and component == "work":
            exec(work)
        elif self.index == 1 and component == "compile":
            subprocess.run([sys.executable, "-c", work], check=True)
        elif self.index == 1 and component == "hang":
            time.sleep(3600)
        elif self.index == 1 and component == "fail":
            deep_in_a_graph()
        return call.trimmed([call.inputs[0] + self.index])

    def _wait_for(self, name):
        while not (self.scratch / name).exists():
            time.sleep(0.005)


def deep_in_a_graph():
    raise ValueError(" ".join(["a", "private", "prompt"]))


if __name__ == "__main__":
    fork_ranks(ToyRank)
