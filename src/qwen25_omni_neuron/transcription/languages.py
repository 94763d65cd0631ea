"""Turns the caller's language into the name that the prompt uses."""

import re
from contextlib import suppress

import langcodes

from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.validation import brief

_CODE = re.compile(r"([a-z]{2,3})([-_][a-z0-9]{1,8}){0,6}")  # a script or a region may follow
_NAME = re.compile(r"[^\x00-\x1f<>{}\[\]|\ud800-\udfff]{1,64}")
_NO_LANGUAGE = ("", "auto", "und", "mul", "mis", "zxx")  # the last four are ISO's codes for that


def language_name(language: str) -> str:
    """Returns the English name for an ISO 639 code, a name as it is given, and an empty string for `auto`."""
    language = language.strip()
    if language.lower() in _NO_LANGUAGE:
        return ""
    if (code := _CODE.fullmatch(language.lower())) and langcodes.tag_is_valid(code[1]):
        name = langcodes.get(code[1]).language_name()
        if not name.startswith("Unknown language"):  # a code for private use
            return name
    elif _NAME.fullmatch(language):
        with suppress(LookupError):
            langcodes.find(language)
            return language
    message = f"Unknown language {brief(language)}. Give an ISO 639 code such as de, a name, or auto."
    raise InputError(message, code="invalid_option", option="language")
