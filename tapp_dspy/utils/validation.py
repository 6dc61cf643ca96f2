"""Reads JSON and TOML files and validates them. Each error is one sentence, with no value."""

import tomllib
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from tapp_dspy.errors import TappError

Record = TypeVar("Record", bound=BaseModel)

MAX_FILE_BYTES = 256 * 2**20
MAX_TOML_BYTES = 1_000_000


def read_text(path: Path) -> str:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise TappError(f"{path} is over the limit of {MAX_FILE_BYTES // 2**20} MiB.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise TappError(f"{path} is not UTF-8 text: save it as UTF-8.") from error


def parse_json(text: str, location: str) -> Any:
    try:
        return from_json(text.encode())
    except ValueError as error:
        cause = str(error) if "\n" in text else str(error).replace("line 1 ", "")
        raise TappError(f"{location} is not valid JSON: {cause}.") from error


def read_json(path: Path) -> Any:
    return parse_json(read_text(path), str(path))


def read_toml(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_TOML_BYTES:
        raise TappError(f"{path} is over {MAX_TOML_BYTES:,} bytes: it is not a settings file.")
    try:
        return tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise TappError(f"{path} is not valid TOML: {error}.") from None


def validate_model[Record: BaseModel](model: type[Record], data: Any, location: str) -> Record:
    if not isinstance(data, dict):
        raise TappError(f"{location} is not a JSON object.")
    try:
        return model.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"])
        field = "".join(steps).removeprefix(".")
        if first["type"] == "missing":
            raise TappError(f"{location} has no `{field}`.") from error
        if first["type"] == "extra_forbidden":
            raise TappError(f"{location} has an unknown key, `{field}`.") from error
        cause = first["msg"].removeprefix("Value error, ").removeprefix("Input ")
        cause = cause.replace("a valid tuple", "a list")
        raise TappError(f"{location} has a bad `{field}`: {cause}.") from error
