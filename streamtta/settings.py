"""The base of every group of settings: frozen, typed, and closed to unknown keys."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic_core import PydanticCustomError

from streamtta.errors import unknown

Share = Annotated[float, Field(ge=0, le=1)]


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
                    raise mistake(unknown("key", key, cls.model_fields), key)
        return data


def mistake(message: str, *keys: str | int) -> PydanticCustomError:
    """An error for a validator to raise, blaming `keys` below the value that it validates."""
    return PydanticCustomError("mistake", "{message}", {"message": message, "keys": keys})
