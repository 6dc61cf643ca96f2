"""Settings of an in-process model. Importing this module does not import torch."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, PositiveInt


class EngineConfig(BaseModel):
    """`name` is a hub id or a directory. docs/engine.md describes the other fields."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    revision: str | None = None
    dtype: Literal["auto", "float32", "bfloat16", "float16", "int8"] = "auto"
    device: str | None = None
    mode: Literal["completion", "chat"] | None = None
    window: PositiveInt | None = None
    token_budget: PositiveInt = 16_384
    concurrency: PositiveInt = 64
