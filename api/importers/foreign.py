"""Reads records that other programs wrote."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from firstcause.api.importers.format import Unreadable
from firstcause.eventstore.errors import describe
from firstcause.projections.drafts import present


class Foreign(BaseModel):
    """Unknown fields are ignored, and null means absent."""

    model_config = ConfigDict(validate_by_name=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, value: Any) -> Any:
        return present(**value) if isinstance(value, dict) else value

    @classmethod
    def read(cls, record: Any, what: str) -> Self:
        try:
            return cls.model_validate(record)
        except ValidationError as error:
            raise Unreadable(f"not a valid {what}: {describe(error)}") from None
