"""What `Omni` and `AsyncOmni` share."""

import weakref
from concurrent.futures import Future
from typing import IO, Any

from qwen25_omni_neuron.components.buckets import CODES_A_SECOND
from qwen25_omni_neuron.engine import pipelines
from qwen25_omni_neuron.engine.core import Engine
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.engine.options import Options
from qwen25_omni_neuron.engine.request import Request
from qwen25_omni_neuron.engine.stages.talker import passage_limit
from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.inputs.messages.parsing import MediaItem, parse_part
from qwen25_omni_neuron.inputs.messages.types import ContentPart, Messages
from qwen25_omni_neuron.inputs.prompt.choices import Choices, read_choices
from qwen25_omni_neuron.inputs.prompt.counts import TokenCount
from qwen25_omni_neuron.inputs.prompt.media import Measured
from qwen25_omni_neuron.inputs.script.passages import Script, build_script
from qwen25_omni_neuron.inputs.types import Prompt, encoder_of
from qwen25_omni_neuron.transcription.recording import Recording, decode
from qwen25_omni_neuron.transcription.task import Task
from qwen25_omni_neuron.validation import brief


class Client:
    """Owns an engine, which is closed once neither the client nor one of its streams is in use."""

    def __init__(self, model: Model) -> None:
        if not isinstance(model, Model):
            raise TypeError(f"Open a compiled folder with {type(self).__name__}.load(folder).")
        self.engine = Engine(model)
        self._close = weakref.finalize(self, self.engine.close)

    def prompt_options(self, options: Options) -> dict[str, Any]:
        """Returns the keywords of `PromptBuilder.build`. Refuses an unknown voice before media is read."""
        self.engine.check_open()
        if options.voice is not None:
            self.engine.model.weights.voice(options.voice)
        vocabulary = self.engine.model.config.thinker.vocab_size
        if (token := max(options.logit_bias or [0])) >= vocabulary:
            problem = (
                f"logit_bias names the token {brief(token)}, but this model's ids end at {vocabulary - 1}."
            )
            raise InputError(problem, code="invalid_option", option="logit_bias")
        return {
            "use_audio_in_video": options.use_audio_in_video,
            "speaking": options.voice is not None and not options.exact_prompt,
            "max_new_tokens": options.max_new_tokens,
            "tools": options.tools,
            "continuing": options.continue_final_message,
        }

    def _preload(self, preload: bool | None) -> list[Future[Any]]:
        names = self.engine.model.settings.components if preload else ["thinker"] if preload is None else []
        if not names:
            return []
        loads, grammars = self.engine.load(*names), self.engine.model.grammars
        # Indexing the vocabulary for grammars holds the GIL, which would stall any request that is running.
        return [*loads, grammars.load()] if grammars.is_usable else loads

    def _prompt(self, messages: Messages, options: Options) -> Prompt:
        return self.engine.model.prompts.build(messages, **self.prompt_options(options))

    def _prompt_and_choices(self, messages: Messages, given: Any, options: Options) -> tuple[Prompt, Choices]:
        choices = read_choices(given, self.engine.model.prompts.tokenize)
        options.max_new_tokens = choices.longest
        with choices.needing_room():
            return self._prompt(messages, options), choices

    def _count(self, messages: Messages, options: Options) -> TokenCount:
        return self.engine.model.prompts.count(messages, **self.prompt_options(options))

    def _load_for_chat(self, request: Request, prompt: Prompt, options: Options) -> list[Future[Any]]:
        request.lap("inputs")
        return self.engine.load(*pipelines.components_for(prompt, options))

    def _script(self, request: Request, text: str, options: Options) -> tuple[Script, list[Future[Any]]]:
        self.prompt_options(options)
        seconds = passage_limit(options.max_speech_tokens) / CODES_A_SECOND
        script = build_script(text, self.engine.model.prompts, seconds)
        return script, self._load_for_chat(request, script.passages[0].prompt, options)

    def _measure(
        self, item: ContentPart, use_audio_in_video: bool | None
    ) -> tuple[Measured, list[Future[Any]]]:
        self.engine.check_open()
        use_sound = Options(use_audio_in_video=use_audio_in_video).use_audio_in_video
        measured = self.engine.model.prompts.measure(item, use_audio_in_video=use_sound)
        return measured, self.engine.load(*map(encoder_of, measured.makers))

    def _recording(self, audio: Any, task: Task, file: IO[bytes]) -> Recording:
        self.engine.check_open()
        item = parse_part({"type": "audio", "audio": audio}, "`audio`")
        assert isinstance(item, MediaItem)
        return decode(item, task, self.engine.model.prompts, file)
