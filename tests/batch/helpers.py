import csv
from pathlib import Path

from tests.support import Scripted


def get_input(request):
    return request.messages[-1].text.rpartition("Input: ")[2].removesuffix("\nOutput:")


class EchoModel(Scripted):
    """Echoes its input, unless `overrides` maps that input to a reply or an error."""

    def __init__(self):
        super().__init__(self.get_reply)
        self.overrides, self.load_count = {}, 0

    def get_reply(self, request):
        result = self.overrides.get(get_input(request), get_input(request))
        if isinstance(result, Exception):
            raise result
        return result

    def load(self, name, cache):
        self.load_count += 1
        self.requests.clear()
        return self.lm()

    @property
    def inputs(self):
        return [get_input(request) for request in self.requests]


def read_output(name="out.csv"):
    with Path(name).open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def list_files():
    return sorted(path.name for path in Path().iterdir())
