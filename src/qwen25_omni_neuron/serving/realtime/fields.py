"""The base of every object that a client sends."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints, model_validator
from pydantic_core import PydanticCustomError

from qwen25_omni_neuron.serving.http.errors import unsupported

MAX_CHARACTERS = 2**19  # far more than the largest context holds

Text = Annotated[str, StringConstraints(max_length=MAX_CHARACTERS)]
Name = Annotated[str, StringConstraints(min_length=1, max_length=128)]
Unused = Annotated[bool, BeforeValidator(bool), Field(exclude=True)]  # whether a field that we ignore is set


class Fields(BaseModel):
    """An object in an event. An unknown field is refused, and most that are null count as left out."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    IGNORED: ClassVar[set[str]] = set()  # fields that are accepted and discarded
    NEUTRAL: ClassVar[dict[str, list[Any]]] = {}  # unsupported fields, with their no-op values
    NULLABLE: ClassVar[set[str]] = set()  # null turns these off
    RESETTABLE: ClassVar[set[str]] = set()  # null gives these their default again
    MOVED: ClassVar[dict[str, str]] = {}  # what to write for the beta protocol's fields
    FORM: ClassVar[str] = "an object"
    IS_ONE_VALUE: ClassVar[bool] = False  # its fields depend on each other, so an update replaces them all

    @model_validator(mode="before")
    @classmethod
    def _given(cls, raw: Any) -> Any:
        if not isinstance(raw, dict):
            raise PydanticCustomError("object", "Input should be {form}", {"form": cls.FORM})
        for name in raw.keys() & cls.MOVED.keys():
            raise unsupported(name, f"That is the beta protocol's name. Use {cls.MOVED[name]}")
        given = {name: value for name, value in raw.items() if value is not None or name in cls.NULLABLE}
        given |= {name: cls.model_fields[name].default for name in cls.RESETTABLE & raw.keys() - given.keys()}
        for name in given.keys() & cls.NEUTRAL.keys():
            if given[name] not in cls.NEUTRAL[name]:
                raise unsupported(name)
        return {name: value for name, value in given.items() if name not in {*cls.IGNORED, *cls.NEUTRAL}}

    def updated(self, changes: "Fields") -> Self:
        """Returns a copy with the fields that were set in `changes`, at every depth."""

        def merged(old: Any, new: Any) -> Any:
            merges = isinstance(old, Fields) and isinstance(new, Fields) and not new.IS_ONE_VALUE
            return old.updated(new) if merges else new

        names = changes.model_fields_set & type(self).model_fields.keys()
        return self.model_copy(
            update={name: merged(getattr(self, name), getattr(changes, name)) for name in names}
        )
