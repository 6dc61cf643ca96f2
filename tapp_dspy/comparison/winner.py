"""The wrapper of a saved stock winner. Pickles refer to this class, so it must not move."""

from typing import Any

import dspy


class InAdapter(dspy.Module):
    """Runs `program` with the DSPy adapter named `adapter`, which it was scored with."""

    def __init__(self, program: dspy.Module, adapter: str) -> None:
        super().__init__()
        self.program, self.adapter = program, adapter

    def forward(self, *args: Any, **inputs: Any) -> Any:
        with dspy.context(adapter=getattr(dspy, self.adapter)()):
            return self.program(*args, **inputs)

    async def aforward(self, *args: Any, **inputs: Any) -> Any:
        with dspy.context(adapter=getattr(dspy, self.adapter)()):
            return await self.program.acall(*args, **inputs)
