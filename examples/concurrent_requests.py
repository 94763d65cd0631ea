"""Answers several questions at once: first as a batch, then from asyncio.

python examples/concurrent_requests.py MODEL COMPILED QUESTION...
"""

import asyncio
import sys

from qwen25_omni_neuron import AsyncOmni, InputError, Omni, Reply, compile_model

model, compiled, *questions = sys.argv[1:]
compile_model(model, compiled)  # builds only what the folder lacks
conversations = [[{"role": "user", "content": question}] for question in questions]

# When the conversations are all known at the start. A bad one gets an InputError, and the rest go on.
with Omni.load(compiled) as omni:
    results = omni.generate_batch(conversations, max_new_tokens=32)
for result in results:
    print(f"Skipped: {result}" if isinstance(result, InputError) else result.text)


# When they arrive one by one, as in a server. Tasks that run together share the model's steps.
async def ask_all() -> list[Reply]:
    async with await AsyncOmni.load(compiled) as omni:
        return await asyncio.gather(*(omni.generate(each, max_new_tokens=32) for each in conversations))


replies = asyncio.run(ask_all())
for reply in replies:
    print(reply.text)
