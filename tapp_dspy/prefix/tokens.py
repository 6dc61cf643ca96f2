"""Counts GPT-2 tokens, the unit of the paper's length limit for every model."""

from functools import cache
from typing import Any

from tapp_dspy.errors import TappError

REPOSITORY = "openai-community/gpt2"


def count_tokens(text: str) -> int:
    return len(_load_tokenizer().encode(text))


@cache
def _load_tokenizer() -> Any:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from tokenizers import Tokenizer

    path = try_to_load_from_cache(REPOSITORY, "tokenizer.json")
    if not isinstance(path, str):
        try:
            path = hf_hub_download(REPOSITORY, "tokenizer.json")
        except OSError as error:
            raise TappError(
                f"The length rule needs the tokenizer of {REPOSITORY} (1.4 MB, downloaded once), "
                "and the Hugging Face hub could not be reached."
            ) from error
    return Tokenizer.from_file(path)
