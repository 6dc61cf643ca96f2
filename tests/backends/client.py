"""Sends requests to a back end as the adapter does, without depending on its prompts."""

from dspy.lm15 import Config, Message, Request

from tapp_dspy import load_lm
from tapp_dspy.backends.base import RequestHints

PROMPT = "Input: Italy\nOutput: Rome\n\nInput: France\nOutput:"
MESSAGES = [
    {"role": "user", "content": "Input: Italy"},
    {"role": "assistant", "content": "Rome"},
    {"role": "user", "content": "Input: France"},
]
YES_OR_NO = [" yes", " no"]


def connect(server, model="openai/m", **settings):
    address = server.root_url if model.startswith(("anthropic", "ollama")) else server.url
    return load_lm(model, api_base=address, cache=False, **settings)


def send_request(lm, prompt=PROMPT, max_tokens=32, **hints):
    option = RequestHints(**{"shared": [27], "messages": MESSAGES, **hints}).to_option()
    config = Config(max_tokens=max_tokens, temperature=0.0, stop=("\nInput:",), extensions=option)
    return lm(Request(lm.model, (Message.user(prompt),), config=config))
