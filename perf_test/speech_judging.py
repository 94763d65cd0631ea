"""How often the judge of `verify --listen` names clean speech, and how often it names damaged speech.

Piper's voices take the place of both transformers and the build, and Whisper that of the model's ear. Each
trial has its own reference and its own two seeds.

    PYTHONPATH=test python perf_test/speech_judging.py [--trials 3] [--whisper base]
"""

import argparse
from collections import Counter
from functools import partial
from itertools import product

from qwen25_omni_neuron.diagnostics.table import table
from qwen25_omni_neuron.diagnostics.verify.speech.cases import BASELINE, SpeechCase
from qwen25_omni_neuron.diagnostics.verify.speech.judging import judge_case, judge_reference
from qwen25_omni_neuron.diagnostics.verify.speech.texts import ENGLISH
from support import piper_speech as speech

VOICES = ("en_US-ljspeech-medium", "en_US-john-medium", "en_GB-cori-high")
LONG = SpeechCase("long-reply")
KINDS = {
    "clean": (BASELINE, None),
    "clean, long": (LONG, None),
    "noise at 20 dB SNR": (BASELINE, speech.noise(20)),
    "noise at 0 dB SNR": (BASELINE, speech.noise(0)),
    "noise at -5 dB SNR": (BASELINE, speech.noise(-5)),
    "one chunk in 10 dropped": (BASELINE, speech.dropped_chunks(10)),
    "one chunk in 4 dropped": (BASELINE, speech.dropped_chunks(4)),
    "every other second repeated": (BASELINE, speech.repeated_chunks(2)),
    "the last quarter lost": (BASELINE, speech.cut_short(0.25)),
    "the last passage lost": (LONG, speech.lost_passage),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=3, help="for each voice")
    parser.add_argument("--whisper", default="base")
    arguments = parser.parse_args()
    ear, named, rates = speech.whisper(arguments.whisper), Counter[str](), {name: [] for name in KINDS}
    for voice, trial in product(VOICES, range(arguments.trials)):
        read = speech.voice(voice, first_seed=10 * trial + 1)
        other = speech.speaker(speech.voice(voice, first_seed=10 * trial))
        reference = judge_reference(partial(other, BASELINE, ENGLISH, seed=0), ear, ENGLISH)
        assert reference.status == "passed", reference.not_judged
        for name, (case, damage) in KINDS.items():
            judgement = judge_case(case, speech.speaker(read, damage), ear, reference)
            named[name] += judgement.status == "worse"
            rates[name].append(judgement.rates[0])
    rows = [
        (name, f"{min(each):.0%} to {max(each):.0%}", f"{named[name]} of {len(each)}")
        for name, each in rates.items()
    ]
    print(table([("speech", "word error rate", "named as worse"), *rows]))


if __name__ == "__main__":
    main()
