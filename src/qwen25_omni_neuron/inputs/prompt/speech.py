"""The prompt that Qwen's voices need: their own system prompt, with any other instructions after it."""

from dataclasses import replace

from qwen25_omni_neuron.inputs.messages.parsing import MediaItem, Message

# These are Qwen's words. The second is the reply to a persona in the recipe of Qwen's README.
SPEECH_SYSTEM_PROMPT = (
    "You are Qwen, a virtual human developed by the Qwen Team, Alibaba Group, capable of perceiving "
    "auditory and visual inputs, as well as generating text and speech."
)
ACKNOWLEDGEMENT = "Sure, I got it."


def for_speech(messages: list[Message]) -> list[Message]:
    """Starts with Qwen's system prompt, and turns other system text into acknowledged user turns.

    Qwen's README advises this form for giving a voice a persona.
    """
    turns, unanswered = [Message("system", (SPEECH_SYSTEM_PROMPT,))], False
    for message in messages:
        is_system = message.role == "system"
        if is_system and not own_parts(message):
            continue
        if unanswered and message.role != "assistant":
            turns.append(Message("assistant", (ACKNOWLEDGEMENT,)))
        if not is_system:
            turns.append(message)
        elif turns[-1].role == "user":
            turns[-1] = replace(turns[-1], parts=(*turns[-1].parts, "\n\n", *own_parts(message)))
        else:
            turns.append(Message("user", own_parts(message)))
        unanswered = is_system
    return turns


def own_parts(system: Message) -> tuple[str | MediaItem, ...]:
    """What a system message says besides Qwen's prompt."""
    parts = list(system.parts)
    while parts and isinstance(parts[0], str):
        if opening := parts[0].lstrip().removeprefix(SPEECH_SYSTEM_PROMPT).lstrip():
            return opening, *parts[1:]
        del parts[0]
    return tuple(parts)
