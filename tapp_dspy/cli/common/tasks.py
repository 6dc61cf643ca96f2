"""Options that select a command's labelled data: SuperNI, or a user's table."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Self

from typer import Option

from tapp_dspy.cli.common import options
from tapp_dspy.cli.common.console import print_stderr
from tapp_dspy.errors import TappError

if TYPE_CHECKING:
    import dspy

    from tapp_dspy.data.signature_file import SignatureConfig
    from tapp_dspy.data.tables.table import ReadOptions, Table
    from tapp_dspy.evaluation.dataset import Dataset
    from tapp_dspy.evaluation.experiment import Experiment

Data = Annotated[
    str | None,
    Option(
        "--data",
        metavar="DIR|FILE",
        help="A SuperNI directory, or with --instruction or --signature a labelled table or data "
        "set. By default SuperNI is downloaded.",
    ),
]
Patterns = Annotated[
    str | None, Option("--tasks", metavar="GLOB,GLOB", help="Names or categories of tasks.")
]
Instruction = Annotated[
    str | None, Option("--instruction", metavar="TEXT", help="The instruction for each table row.")
]
Column = Annotated[
    list[str] | None,
    Option("--column", metavar="NAME", help="An input column. Repeat it for several."),
]
LabelColumn = Annotated[
    list[str] | None,
    Option(
        "--label-column",
        metavar="NAME",
        help="The true answers, once per output.  [default: label, or the outputs' names]",
    ),
]
TargetAccuracy = Annotated[
    float,
    Option(
        "--target-accuracy",
        metavar="PERCENT",
        min=1,
        max=100,
        help="The accuracy that the reported confidence threshold must reach.",
    ),
]


@dataclass(frozen=True)
class TableSource:
    """A labelled table and its signature. `has_signature_file` is False for --instruction."""

    path: str
    config: SignatureConfig
    has_signature_file: bool
    columns: Sequence[str]
    label_columns: Sequence[str]
    read_options: ReadOptions

    @classmethod
    def from_options(
        cls,
        data: str | None,
        signature: str | None,
        instruction: str | None,
        choices: str | None,
        columns: Sequence[str] | None,
        label_columns: Sequence[str] | None,
        read_options: ReadOptions,
    ) -> Self | None:
        """Return None if no option describes a table, so that `data` is SuperNI."""
        if signature is None and instruction is None and not (choices or columns or label_columns):
            return None
        if data is None or (signature is None and instruction is None):
            raise TappError("A table needs --data, and --instruction or --signature.")
        config = options.read_signature(signature, instruction, choices)
        columns = columns or config.inputs
        label_columns = label_columns or (list(config.outputs) if signature else ["label"])
        if len(config.inputs) > 1 and len(columns) != len(config.inputs):
            raise TappError(f"Pass one --column per input: {', '.join(config.inputs)}.")
        if len(label_columns) != len(config.outputs):
            raise TappError(f"Pass one --label-column per output: {', '.join(config.outputs)}.")
        read_options = replace(read_options, columns=(*columns, *label_columns))
        return cls(data, config, signature is not None, columns, label_columns, read_options)

    def read_dataset(self) -> Dataset:
        from tapp_dspy.data.labelled import LabelledTableSpec
        from tapp_dspy.evaluation.dataset import Dataset, load_table_dataset
        from tapp_dspy.evaluation.outputs import build_output_tasks, mark_numeric_task

        if self.has_signature_file:
            return Dataset(build_output_tasks(self.config, self.read_rows()))
        (output,), (label_column,) = self.config.outputs.values(), self.label_columns
        spec = LabelledTableSpec(
            self.config.instruction, self.columns, label_column, [*output.choices]
        )
        return Dataset(
            [*map(mark_numeric_task, load_table_dataset(self._open_table(), spec).tasks)]
        )

    def read_rows(self) -> list[dspy.Example]:
        """Return every row as an example with the fields of the signature."""
        from tapp_dspy.data.examples import read_examples

        table = self._open_table()
        return read_examples(table, self.config, self.columns, self.label_columns, max_rows=None)

    def read_few_shot_examples(self, path: str) -> list[dspy.Example]:
        """Read the table at `path`, which has the same columns."""
        from tapp_dspy.data.examples import read_examples
        from tapp_dspy.data.tables.readers import open_table

        table = open_table(path, replace(self.read_options, format=None, header_row=None))
        return read_examples(table, self.config, self.columns, self.label_columns)

    def _open_table(self) -> Table:
        from tapp_dspy.data.inputs import select_input_columns
        from tapp_dspy.data.tables.readers import open_table

        table = open_table(self.path, self.read_options)
        if table.note:
            print_stderr(f"{table.name}: {table.note}")
        input_indices = select_input_columns(table, self.columns).values()
        for name in self.label_columns:
            if table.find_column(name) in input_indices:
                raise TappError(f"The column {name!r} cannot be both input and label.")
        return table


def read_superni(data: str | None, experiment: Experiment) -> Dataset:
    """Read the tasks of `experiment` from the directory `data`, or download them."""
    from tapp_dspy.data.download import SUPERNI
    from tapp_dspy.evaluation.dataset import load_superni_dataset

    if data is None:
        print_stderr(f"Downloading any SuperNI files missing from {SUPERNI.directory}.")
        return load_superni_dataset(None, experiment)
    if not (directory := Path(data).expanduser()).is_dir():
        raise TappError(f"{data} is not a SuperNI directory. For a table, add --instruction.")
    return load_superni_dataset(directory, experiment)
