"""One annotation's values as plain data and back. This is the only importer of pydantic."""

import dataclasses
import json
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from mainline_jobs.typed.annotations import TypeMismatch

_CONFIG = ConfigDict(
    arbitrary_types_allowed=True,
    ser_json_inf_nan="constants",
    ser_json_bytes="base64",
    val_json_bytes="base64",
)


class Codec:
    def __init__(self, annotation: Any) -> None:
        self._name = _name(annotation)
        try:
            # The type is wrapped in a tuple, because pydantic takes no config for a bare dataclass or model.
            self._adapter: TypeAdapter[Any] = TypeAdapter(tuple[annotation], config=_CONFIG)
            self._adapter.rebuild()
        except Exception as error:
            reason = str(error).partition("\n")[0]
            raise TypeMismatch(f"is annotated {self._name}, which pydantic cannot use ({reason})") from None

    def dump(self, value: object) -> Any:
        """Return plain data that is checked to restore to an equal value, or raise TypeMismatch."""
        problem = ""
        try:
            # A job may ask a model which fields were set, so unset fields are left out where that is safe.
            for sparse in (True, False) if _may_leave_defaults_out(value) else (False,):
                text = self._adapter.dump_json(
                    (value,), by_alias=False, round_trip=True, exclude_unset=sparse, warnings=False
                )
                try:
                    if _same(value, self._validate(text)):
                        return json.loads(text)[0]
                except ValidationError as error:
                    problem = f" ({_reason(error)})"
        except Exception as error:
            problem = f" ({type(error).__name__})"
        raise TypeMismatch(f"would not come back equal as {self._name}{problem}")

    def restore(self, plain: object) -> Any:
        try:
            return self._validate(json.dumps([plain]))
        except ValidationError as error:
            reason = _reason(error)
        except Exception as error:  # One of the app's validators or a __post_init__ has raised.
            reason = type(error).__name__
        raise TypeMismatch(f"does not fit {self._name} ({reason})")

    def _validate(self, text: str | bytes) -> Any:
        # Fields go by name, because a model may read one alias and write another.
        return self._adapter.validate_json(text, by_alias=False, by_name=True)[0]


def _name(annotation: object) -> str:
    return annotation.__name__ if isinstance(annotation, type) else str(annotation)


def _reason(error: ValidationError) -> str:
    first = error.errors(include_input=False)[0]
    # A parser's or a validator's own words may quote the value, which may be a secret.
    text = first["type"] if "error" in first.get("ctx", {}) else first["msg"]
    place = ".".join(map(str, first["loc"][1:]))
    return f"{place}: {text}"[:300] if place else text[:300]


def _parts(value: object) -> dict[Any, Any] | None:
    """What a container holds, by key, index or field."""
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, BaseModel):
        return dict(value) | (value.__pydantic_private__ or {})
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _models(value: object) -> Iterator[BaseModel]:
    if isinstance(value, BaseModel):
        yield value
    for part in value if isinstance(value, set | frozenset) else (_parts(value) or {}).values():
        if not isinstance(part, str | int | float):
            yield from _models(part)


def _may_leave_defaults_out(value: object) -> bool:
    """Whether unset fields can be left out. A factory's default, such as today's date, must be stored."""
    unset = [
        field
        for model in _models(value)
        for name, field in type(model).model_fields.items()
        if name not in model.model_fields_set
    ]
    return bool(unset) and all(field.default_factory in (None, list, dict, set) for field in unset)


def _same(sent: Any, back: Any) -> bool:
    """Equality, which also holds for the few values that Python does not find equal to their own copy."""
    if sent == back:
        return True
    if isinstance(sent, datetime) and isinstance(back, datetime):
        # In the hour that repeats in autumn, a time equals none in another timezone object.
        return sent.isoformat() == back.isoformat()
    if type(sent) is not type(back):
        return False
    ours, theirs = _parts(sent), _parts(back)
    if ours is None or theirs is None:
        return bool(sent != sent and back != back)  # NaN.
    return ours.keys() == theirs.keys() and all(_same(part, theirs[key]) for key, part in ours.items())
