"""transformers' own model and processor, in float32, run as Qwen documents."""

from dataclasses import dataclass

import av
import numpy as np
import torch
from qwen_omni_utils import process_audio_info, process_vision_info
from transformers import Qwen2_5OmniForConditionalGeneration, Qwen2_5OmniProcessor

from qwen25_omni_neuron.inputs.prompt.speech import SPEECH_SYSTEM_PROMPT

SPEECH_SYSTEM = {"role": "system", "content": [{"type": "text", "text": SPEECH_SYSTEM_PROMPT}]}


@dataclass
class Expected:
    token_ids: list
    codes: list
    audio: np.ndarray


class Reference:
    def __init__(self, folder):
        self.model = Qwen2_5OmniForConditionalGeneration.from_pretrained(folder, dtype=torch.float32).eval()
        self.model.requires_grad_(False)
        self.processor = Qwen2_5OmniProcessor.from_pretrained(folder)

    def inputs(self, messages, use_audio_in_video=False):
        images, videos, sampling = process_vision_info(messages, return_video_kwargs=True)
        clips = []
        for item in [
            item for each in messages if isinstance(each["content"], list) for item in each["content"]
        ]:
            if item["type"] == "audio":
                clips += process_audio_info([{"role": "user", "content": [item]}], False)
            elif item["type"] == "video" and use_audio_in_video:
                clips.append(_sound_track(item["video"]))
        return self.processor(
            text=self.processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False),
            images=images,
            videos=videos,
            audio=clips or None,
            fps=(sampling["fps"] or [2.0])[0],
            use_audio_in_video=use_audio_in_video,
            return_tensors="pt",
        )

    def tokens(self, messages, max_new_tokens, **options):
        inputs = self.inputs(messages)
        ids = self.model.generate(
            **inputs, return_audio=False, thinker_max_new_tokens=max_new_tokens, **options
        )
        return ids[0, inputs["input_ids"].shape[1] :].tolist()

    def speak(self, messages, *, voice, seed, max_new_tokens, max_speech_tokens, use_audio_in_video=False):
        """Greedy throughout, so that the seed decides the noise alone."""
        inputs = self.inputs([SPEECH_SYSTEM, *messages], use_audio_in_video)
        codes = []
        hook = self.model.token2wav.register_forward_pre_hook(
            lambda _, given: codes.extend(given[0][0].tolist())
        )
        torch.manual_seed(seed)
        try:
            ids, audio = self.model.generate(
                **inputs,
                speaker=voice,
                use_audio_in_video=use_audio_in_video,
                thinker_max_new_tokens=max_new_tokens,
                talker_max_new_tokens=max_speech_tokens,
                talker_do_sample=False,
            )
        finally:
            hook.remove()
        return Expected(ids[0, inputs["input_ids"].shape[1] :].tolist(), codes, audio.numpy())


def _sound_track(path):
    """Qwen's utilities take 16-bit samples from an ffmpeg program. The tests' videos are at 16 kHz."""
    with av.open(path) as container:
        samples = np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)])
    return np.rint(samples * 32768) / 32768
