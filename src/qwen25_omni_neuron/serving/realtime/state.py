"""What the parts of a session share."""

import asyncio
import time
from collections.abc import Sequence

from qwen25_omni_neuron.serving.realtime.conversation import Conversation
from qwen25_omni_neuron.serving.realtime.items import MessageItem
from qwen25_omni_neuron.serving.realtime.output_queue import OutputQueue
from qwen25_omni_neuron.serving.realtime.settings import SessionConfig
from qwen25_omni_neuron.serving.realtime.window import ContextWindow, Fit
from qwen25_omni_neuron.serving.service import Service


class SessionState:
    """A session's settings, conversation, service and output queue."""

    def __init__(self, service: Service, output_queue: OutputQueue, settings: SessionConfig) -> None:
        self.service, self.output_queue, self.settings = service, output_queue, settings
        self.conversation = Conversation(output_queue)
        self.lock = asyncio.Lock()  # held while an event is handled, or a response is started
        self.note_activity()

    def note_activity(self) -> None:
        """Notes that the user has spoken, or that the client has sent any event but sound."""
        self.active_at = time.monotonic()
        self.is_user_silent = False  # `idle_timeout_ms` has passed since then

    def window(self, items: Sequence[MessageItem], settings: SessionConfig | None = None) -> ContextWindow:
        """Returns a `ContextWindow` over these items, by default under the session's settings."""
        return ContextWindow(self.service, settings or self.settings, items, self.conversation.calls(items))

    async def fit(self, items: Sequence[MessageItem], settings: SessionConfig | None = None) -> Fit:
        """Works out which of the oldest `items` must go. It changes nothing, so it can look ahead."""
        return await asyncio.to_thread(self.window(items, settings).fit)
