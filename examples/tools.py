"""Makes the model call a function, gives it the result, and gets the answer as JSON.

python examples/tools.py MODEL COMPILED QUESTION
"""

import json
import sys

from qwen25_omni_neuron import Omni, compile_model

TEMPERATURES = {"Oslo": 4, "Cairo": 27}
CITY = {"type": "object", "properties": {"city": {"enum": list(TEMPERATURES)}}, "required": ["city"]}
TOOL = {
    "name": "get_temperature",
    "description": "Gives a city's temperature in Celsius.",
    "parameters": CITY,
}
ADVICE = {"type": "object", "properties": {"wear_a_coat": {"type": "boolean"}}, "required": ["wear_a_coat"]}

model, compiled, question = sys.argv[1:]
compile_model(model, compiled)  # builds only what the folder lacks

with Omni.load(compiled) as omni:
    messages = [{"role": "user", "content": question}]
    tools = [{"type": "function", "function": TOOL}]
    (call,) = omni.generate(messages, tools=tools, tool_choice="get_temperature").tool_calls
    result = TEMPERATURES[json.loads(call.arguments)["city"]]

    messages += [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call.id, "content": f"{result} degrees"},
        {"role": "user", "content": 'Should I wear a coat? Answer in JSON, with the key "wear_a_coat".'},
    ]
    advice = {"type": "json_schema", "json_schema": {"name": "advice", "schema": ADVICE}}
    reply = omni.generate(messages, response_format=advice)
print(reply.text)
