"""Shared by the routes' JSON bodies: fields for the request options, and the check for unsupported ones."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, get_type_hints

from pydantic import Field, create_model

from qwen25_omni_neuron.engine.options import OPTIONS, SCOPE_OPTIONS, RequestOptions, our_name_for
from qwen25_omni_neuron.serving.http.errors import Body, HttpError, unsupported, validated

# Fields that are accepted and ignored, because they never change an answer.
IGNORED = {
    "metadata",
    "store",
    "service_tier",
    "prediction",
    "prompt_cache_options",
    "prompt_cache_retention",
    "storage_routing",
    "max_tool_calls",  # counts only the calls to hosted tools
}
# Unsupported options, each with the values that are no-ops. Any other option or value is refused.
NEUTRAL: dict[str, list[Any]] = {
    "n": [1],
    "suffix": [""],
    "functions": [[]],
    "function_call": ["none", "auto"],
    "reasoning_effort": ["none"],
    "verbosity": ["medium"],
    "background": [False],
    "truncation": ["disabled"],
    "context_management": [[]],
    # vLLM's
    "best_of": [1],
    "echo": [False],
    "min_tokens": [0],
    "stop_token_ids": [[]],
    "use_beam_search": [False],
    "skip_special_tokens": [True],
    "include_stop_str_in_output": [False],
    "add_generation_prompt": [True],
    "chat_template_kwargs": [{}, {"enable_thinking": False}],
    "return_token_strs": [False],
}


def option_field(option: str, **rules: Any) -> Any:
    """An optional field, described by the help of a request option."""
    return Field(None, description=OPTIONS[option].help, **rules)


def option_fields(names: Iterable[str]) -> Any:
    """A base class for a body in which these request options keep their names."""
    hints = get_type_hints(RequestOptions)
    fields: dict[str, Any] = {name: (hints[name], option_field(name)) for name in names}
    return create_model("OptionFields", **fields)


def checked_body(model: type[Body], raw: Any, main_field: str, cures: Mapping[str, str]) -> Body:
    """Checks a body, and refuses any other field that asks for something. `cures` says what to do instead."""
    if not isinstance(raw, dict):
        raise HttpError(400, "invalid_option", f"The body must be a JSON object with `{main_field}`.")
    known = {*model.model_fields, *IGNORED, *SCOPE_OPTIONS}  # routes that cache nothing ignore the scope
    for name, value in raw.items():
        if name not in known:
            check_neutral(name, value, NEUTRAL.get(name, []), cures.get(name))
    return validated(model, raw)


def check_neutral(name: str, value: Any, neutral: list[Any], cure: str | None = None) -> None:
    """Refuses an option that we lack, unless it is null or has one of the `neutral` values."""
    if value is None or value in neutral:
        return
    if cure is None and (ours := our_name_for(name)) not in (None, name):
        cure = f"Use {ours}".replace("max_new_tokens", "max_tokens")
    only = f", or set it to {json.dumps(neutral[0])}" if neutral else ""
    raise unsupported(name, cure or f"Leave it out{only}")
