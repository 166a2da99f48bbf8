"""The base of everything that is plain, immutable, validated data."""

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """A field's alias is its spelling on the wire and on disk."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", validate_by_name=True, serialize_by_alias=True
    )
