"""Turns a request's messages into a prompt. Its media is downloaded, and then decoded in a worker process."""

import asyncio
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, ExitStack, suppress
from functools import partial
from typing import Any, TypeVar

from qwen25_omni_neuron.api.async_omni import AsyncOmni
from qwen25_omni_neuron.engine.options import Options
from qwen25_omni_neuron.inputs.access import Access
from qwen25_omni_neuron.inputs.messages.defaults import with_defaults
from qwen25_omni_neuron.inputs.messages.parsing import MediaItem, items_of, parse_messages
from qwen25_omni_neuron.inputs.prompt.builder import PromptBuilder
from qwen25_omni_neuron.inputs.prompt.counts import TokenCount
from qwen25_omni_neuron.inputs.prompt.media import Prepared
from qwen25_omni_neuron.inputs.types import Prompt
from qwen25_omni_neuron.serving.config import ServerConfig
from qwen25_omni_neuron.serving.media_workers.backlog import Backlog
from qwen25_omni_neuron.serving.media_workers.downloads import Downloads
from qwen25_omni_neuron.serving.media_workers.pool import MediaWorkers, NotBriefError
from qwen25_omni_neuron.serving.service.admission import Admission
from qwen25_omni_neuron.serving.service.lifecycle import Lifecycle

Result = TypeVar("Result")


class MediaReader:
    """Reads requests' media under the server's access rules and memory limits."""

    def __init__(
        self,
        config: ServerConfig,
        omni: AsyncOmni,
        access: Access,
        admission: Admission,
        lifecycle: Lifecycle,
    ) -> None:
        self.config, self._omni, self._access = config, omni, access
        self._admission, self._lifecycle = admission, lifecycle
        self._builder, self._downloads = omni.engine.model.prompts, Downloads(access)
        self.workers = MediaWorkers(self._builder.recipe, config)
        # Spoken requests have their own backlog, so that text can pass those that wait for a voice.
        self._backlogs = {
            speaks: Backlog(config.decode_workers, config.long_decodes) for speaks in (False, True)
        }

    async def build(self, messages: Any, options: Options, queued: ExitStack) -> tuple[Prompt, float]:
        """Returns the prompt and the seconds waited. Its media is in the backlog until `queued` closes."""
        return await self._lifecycle.unless_aborted(self._build(messages, options, queued))

    async def count(self, messages: Any, options: Options) -> TokenCount:
        """Counts the tokens of the prompt that `build` would return, even if they do not fit."""
        with self._admission.preparing():
            prompt_options = self._omni.prompt_options(options)
            messages, items = await self._with_defaults(messages)
            count = partial(_count_prompt, messages, prompt_options)
            if not items:
                return await asyncio.to_thread(count, self._access, self._builder)
            return await self.decode(items, count)

    async def decode(
        self, items: list[MediaItem], job: Callable[[Access, PromptBuilder], Result], allowances: int = 1
    ) -> Result:
        """Downloads the items' URLs, and then runs `job` as `MediaWorkers.run` does."""

        async def download_and_run() -> Result:
            async with self._downloads.fetched(items) as access:
                return await self.workers.run(partial(job, access), allowances)

        return await self._lifecycle.unless_aborted(download_and_run())

    async def _with_defaults(self, messages: Any) -> tuple[Any, list[MediaItem]]:
        """Returns the messages with the server's `max_pixels`, and their media that is yet to be read."""
        items = items_of(await asyncio.to_thread(parse_messages, messages, self._access))
        items = [item for item in items if not isinstance(item.source, Prepared)]
        if items and self.config.max_pixels:
            messages = await asyncio.to_thread(with_defaults, messages, max_pixels=self.config.max_pixels)
        return messages, items

    async def _build(self, messages: Any, options: Options, queued: ExitStack) -> tuple[Prompt, float]:
        prompt_options = self._omni.prompt_options(options)
        messages, items = await self._with_defaults(messages)
        build = partial(_build_prompt, messages, prompt_options)
        if not items:
            return await asyncio.to_thread(build, self._access, self._builder), 0
        backlog, waited = self._backlogs[options.voice is not None], 0.0

        async def attempt(access: Access, long: bool) -> tuple[Prompt, float]:
            nonlocal waited
            async with AsyncExitStack() as turn:
                arrived = time.perf_counter()
                async with self._admission.limited_wait(waited):
                    await turn.enter_async_context(backlog.turn(long))
                waited += time.perf_counter() - arrived
                prompt = await self.workers.attempt(partial(build, access), long)
                queued.enter_context(backlog.holding(prompt.media_bytes))
            return prompt, waited

        async with self._downloads.fetched(items) as access:
            with suppress(NotBriefError):  # its turn is given up, so that short work can pass
                return await attempt(access, long=False)
            return await attempt(access, long=True)


def _build_prompt(messages: Any, options: dict[str, Any], access: Access, builder: PromptBuilder) -> Prompt:
    return builder.build(messages, **options, access=access)


def _count_prompt(
    messages: Any, options: dict[str, Any], access: Access, builder: PromptBuilder
) -> TokenCount:
    return builder.count(messages, **options, access=access)
