"""Projects replies that are text alone: to a prompt, to a picture and to a piece of a recording."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from qwen25_omni_neuron.diagnostics.lower.projection.blank_model import BlankModel
from qwen25_omni_neuron.diagnostics.lower.projection.costs import Range
from qwen25_omni_neuron.diagnostics.lower.projection.recording import (
    PROMPT_TOKENS,
    ReplyTrace,
    picture,
    record_text,
    sound,
)
from qwen25_omni_neuron.diagnostics.lower.projection.simulation import Machine, Simulation

TEXT_TOKENS = 200
LONG_PROMPTS = (1000, 8000)
PICTURE = (1280, 720)
PIECE_SECONDS = 30
MEDIA_PROMPT_TOKENS, MEDIA_REPLY_TOKENS = 40, 100  # 30 s of English at 150 words a minute is 100 tokens
REQUESTS_A_SLOT = 4  # at full load
HOUR = 3600


@dataclass(frozen=True)
class Throughput:
    """What one chip does with replies that are not spoken. A figure that the build cannot give is None."""

    tokens_a_second_alone: Range | None  # after the first
    tokens_a_second_at_full_load: Range | None  # of all replies together, with their prompts' time
    first_token_seconds: dict[int, Range | None]  # by the prompt's tokens
    pictures_an_hour: Range | None
    hours_of_sound_an_hour: Range | None

    def rows(self) -> Iterator[list[str]]:
        """The rows of its table."""
        figures = [
            ("text tokens a second, alone", self.tokens_a_second_alone, 1),
            ("text tokens a second, at full load", self.tokens_a_second_at_full_load, 1),
            *((f"first token after {n:,} tokens, ms", at, 1e3) for n, at in self.first_token_seconds.items()),
            ("pictures an hour", self.pictures_an_hour, 1),
            ("hours of sound transcribed an hour", self.hours_of_sound_an_hour, 1),
        ]
        return ([label, figure.shown(scale)] for label, figure, scale in figures if figure)


def project_throughput(model: BlankModel, ends: Sequence[Machine]) -> Throughput:
    """Projects each kind of work with the chip to itself."""
    crowd = REQUESTS_A_SLOT * model.settings.max_num_seqs

    def span(recording: ReplyTrace | None, requests: int, read: Callable[[float], float]) -> Range | None:
        """Applies `read` to the seconds that `requests` simultaneous requests take, at best and at worst."""
        if recording is None:
            return None
        plays = (Simulation(machine).play([(0, recording)] * requests) for machine in ends)
        return Range(*(read(max(each.seconds for each in playbacks)) for playbacks in plays))

    text = record_text(model, PROMPT_TOKENS, TEXT_TOKENS)
    whole, first = span(text, 1, float), span(record_text(model, PROMPT_TOKENS, 1), 1, float)
    looking, listening = (
        record_text(model, MEDIA_PROMPT_TOKENS, MEDIA_REPLY_TOKENS, media) if media else None
        for media in (picture(model, *PICTURE), sound(model, PIECE_SECONDS))
    )
    return Throughput(
        whole and first and Range(*((TEXT_TOKENS - 1) / (a - b) for a, b in zip(whole, first, strict=True))),
        span(text, crowd, lambda seconds: crowd * TEXT_TOKENS / seconds),
        {tokens: span(record_text(model, tokens, 1), 1, float) for tokens in LONG_PROMPTS},
        span(looking, crowd, lambda seconds: crowd * HOUR / seconds),
        span(listening, crowd, lambda seconds: crowd * PIECE_SECONDS / seconds),
    )
