"""The base class of every config section, and the field types that several sections use."""

from collections.abc import Collection
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from rllib_lite.base.import_strings import is_import_string
from rllib_lite.errors import did_you_mean

NAME_PATTERN = r"^\w[\w.-]{0,79}$"
"""The names that are safe for a folder: up to 80 letters, digits, dots, dashes and underscores."""
Texts = Annotated[
    tuple[Annotated[str, Field(min_length=1)], ...],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]
"""A list of non-empty strings. A single string counts as a list of one."""
Widths = Annotated[tuple[PositiveInt, ...], Field(max_length=1000)]
"""The size of each layer of a network."""


def _count_or_auto(value: object) -> object:
    """Check a `WorkerCount` here, since pydantic would give an error for each of its two types."""
    if isinstance(value, str) and value.lower() == "auto":
        return "auto"
    try:
        count = TypeAdapter(NonNegativeInt).validate_python(value)
    except ValidationError:
        count = None
    if count is None or isinstance(value, bool):
        raise ValueError("give auto, or a whole number of 0 or more")
    return count


WorkerCount = Annotated[int | Literal["auto"], BeforeValidator(_count_or_auto)]
"""A number of workers, or auto to have the run choose it."""


class Section(BaseModel):
    """A frozen group of settings that refuses unknown keys.

    A field's docstring is its description for users, which the tables in docs/ repeat.
    """

    model_config = ConfigDict(
        frozen=True,
        defer_build=True,  # A command that only prints its help validates nothing.
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        hide_input_in_errors=True,  # The input may hold a credential.
    )

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_no_number(cls, value: Any, info: ValidationInfo) -> Any:
        """Refuse a boolean for a number, which pydantic would take as 0 or 1."""
        annotation = cls.model_fields[info.field_name or ""].annotation
        if isinstance(value, bool) and annotation in (int, float, int | None, float | None):
            raise ValueError("give a number")
        return value


def named_or_imported(value: str, names: Collection[str]) -> str:
    """Accept one of the built-in `names`, or the user's own `module:function`."""
    if value in names or is_import_string(value):
        return value
    raise ValueError(
        f"give one of {', '.join(names)}, or module:function.{did_you_mean(value, names)}"
    )
