"""What runs inside each process of `MediaWorkers`."""

import gc
import os
import pickle
import resource
import signal
import traceback

import psutil
import torch

from qwen25_omni_neuron.backends.channel import encode
from qwen25_omni_neuron.errors import OmniError
from qwen25_omni_neuron.inputs.prompt.builder import PromptBuilder, PromptRecipe

PRELOADED = ["qwen25_omni_neuron.serving.app"]  # it imports the module of every job
_builder: PromptBuilder


class JobError(Exception):
    """A job raised something other than an `OmniError`. It holds that error's type and frames."""


def start(recipe: PromptRecipe) -> None:
    """Prepares a new worker, which computes on one thread."""
    global _builder
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a Python handler cannot stop a hang in a C library
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch.set_num_threads(1)
    _builder = recipe.builder()
    gc.freeze()  # or the collector would copy every page that is shared with the other workers


def run(job: bytes, seconds: float, memory: int) -> bytes:
    """Runs a pickled job with at most `memory` more bytes, and returns its pickled result."""
    usual = resource.getrlimit(resource.RLIMIT_DATA)
    try:
        resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + memory, usual[1]))
        signal.setitimer(signal.ITIMER_REAL, 2 * seconds)  # ends a hang even if the server has been killed
        return encode(pickle.loads(job)(_builder))
    except OmniError:
        raise
    except BaseException as error:  # which may not pickle, and whose message may quote a prompt
        raise JobError(type(error).__name__, traceback.format_tb(error.__traceback__)) from None
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        resource.setrlimit(resource.RLIMIT_DATA, usual)
        gc.collect()  # an idle worker keeps nothing of a request
