"""The task that every library gets. Its schemas allow only short replies, so any model finishes them."""

import json
from typing import Literal

from pydantic import BaseModel

MODEL = "omni"
GREETING = "Say hello."
QUESTION = "Will it rain in Oslo tomorrow?"
MESSAGES = [{"role": "user", "content": QUESTION}]
HOURS = 24
FORECAST = " ".join(f"Rain at {hour}." for hour in range(HOURS))

City = Literal["Oslo", "Lima"]


class Answer(BaseModel):
    city: City
    rain: bool


class Forecast(BaseModel):
    """Gives tomorrow's weather in a city."""

    city: City
    hourly: bool


class Station:
    """Holds the tool, and remembers how it was called."""

    def __init__(self):
        self.calls = []

    def forecast(self, city: City, hourly: bool) -> str:
        """Gives tomorrow's weather in a city."""
        self.calls.append(Forecast.model_validate({"city": city, "hourly": hourly}, strict=True))
        return FORECAST

    def answered(self, message):
        """Runs a chat message's calls, and returns the conversation so far."""
        messages = [*MESSAGES, message]
        for call in message.tool_calls:
            result = self.forecast(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        return messages

    def check_round_trip(self, first_total_tokens, next_input_tokens):
        """The tool ran, and the next prompt grew by its result, which has at least four tokens an hour."""
        assert self.calls
        assert next_input_tokens - first_total_tokens >= 4 * HOURS
