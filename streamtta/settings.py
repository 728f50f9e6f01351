"""All settings derive from `Settings`. They are frozen and typed, and refuse unknown keys."""

from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import PydanticCustomError

from streamtta.errors import describe_unknown

T = TypeVar("T")

OPTION_NAMES: dict[str, set[str]] = {}
"""This maps each method to its option names, for `scenario`, which may not import `learners`."""


class Settings(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _name_the_nearest_key(cls, data: Any) -> Any:
        if isinstance(data, dict) and cls.model_config["extra"] == "forbid":
            for key in data:
                if key not in cls.model_fields:
                    raise validation_error(describe_unknown("key", key, cls.model_fields), key)
        return data


def validation_error(message: str, *keys: str | int) -> PydanticCustomError:
    """Return an error for a validator to raise. `keys` lead to the mistake in a nested value."""
    return PydanticCustomError("mistake", "{message}", {"message": message, "keys": keys})


def _printable(name: str) -> str:
    if not name.isprintable() or not 0 < len(name.strip()) <= 100:
        raise validation_error(f"{name!r} is not a valid name: use 1 to 100 printable characters")
    return name


def as_list(value: object) -> object:
    """Wrap a single value in a list."""
    return value if isinstance(value, list | tuple) else [value]


class _OrOneItem:
    @staticmethod
    def __get_pydantic_json_schema__(core: Any, handler: Any) -> dict[str, Any]:
        listed = handler(core)
        return {"anyOf": [listed, listed["items"]]}


Share = Annotated[float, Field(ge=0, le=1)]
Name = Annotated[str, AfterValidator(_printable)]
OneOrMore = Annotated[tuple[T, ...], Field(min_length=1), BeforeValidator(as_list), _OrOneItem]
"""This is a list whose brackets may be left out around a single item."""
