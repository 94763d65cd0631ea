"""A rank with no model, for the tests of `RankGroup`. A call's component names what the rank does."""

import subprocess
import sys
import time

from qwen25_omni_neuron.backends.ranks.worker import fork_ranks
from qwen25_omni_neuron.errors import InputError

WORK = "import time\nend = time.monotonic() + {}\nwhile time.monotonic() < end: pass"


class ToyRank:
    def __init__(self, place):
        self.place, self.ran = place, []

    def call(self, component, inputs):
        self.ran.append(component)
        work = WORK.format(float(inputs[0][0]))
        if self.place.rank == 1 and component == "work":
            exec(work)
        elif self.place.rank == 1 and component == "compile":
            subprocess.run([sys.executable, "-c", work], check=True)
        elif self.place.rank == 1 and component == "hang":
            time.sleep(3600)
        return (inputs[0] + self.place.rank,)

    def warm(self, component, inputs):
        self.ran.append("warm")
        self._wait_for("warmed")
        return inputs

    def load(self, spec):
        self._wait_for("loaded")
        if self.place.rank == 1:
            raise InputError("a shard is missing")

    def history(self):
        return self.ran

    def _wait_for(self, name):
        while not (self.place.scratch / name).exists():
            time.sleep(0.005)


if __name__ == "__main__":
    fork_ranks(ToyRank)
