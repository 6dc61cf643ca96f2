"""`tapp ask`."""

from typing import Annotated

from typer import Argument, Exit, Option

from tapp_dspy.cli.common import options
from tapp_dspy.cli.common.console import EXIT_FAILURE, print_stderr, print_stdout
from tapp_dspy.cli.common.workers import load_command_lm
from tapp_dspy.errors import TappError


def ask(
    arguments: Annotated[
        list[str],
        Argument(
            metavar="INSTRUCTION INPUT",
            help="The instruction and the input text, or with --signature one text per input. "
            "An input of - reads standard input.",
        ),
    ],
    choices: options.Choices = None,
    signature: options.SignatureFile = None,
    model: options.Model = None,
    prefix: options.PrefixFile = None,
    template: options.Template = None,
    calibrate: options.Calibrate = True,
    max_tokens: options.MaxTokens = None,
    show_prompt: Annotated[
        bool, Option("--show-prompt", help="Print the prompt without loading a model.")
    ] = False,
) -> None:
    """Answer one input. Several outputs are printed as a JSON object.

    \b
    tapp ask "Name the capital of the country." "Portugal"
    """
    from pydantic_core import to_json, to_jsonable_python

    from tapp_dspy.backends.load import get_first_deployment
    from tapp_dspy.batch.row_result import TRUNCATION_ERROR

    instruction, *texts = [None, *arguments] if signature else arguments
    config = options.read_signature(signature, instruction, choices)
    inputs = _read_inputs(config.input_fields, [text or "" for text in texts])
    module = options.build_module(
        config, prefix, template=template, calibrate=calibrate, max_tokens=max_tokens
    )
    if show_prompt:
        module.prefix = module.prefix.for_model(get_first_deployment(model).model)
        print_stdout(module.render(**inputs))
        return
    prediction = module(**inputs, lm=load_command_lm(model))
    answers = list(map(prediction.get_details, config.output_fields))
    values = {name: answer.value for name, answer in zip(config.outputs, answers, strict=True)}
    value = to_jsonable_python(answers[0].value if len(answers) == 1 else values)
    print_stdout(value if isinstance(value, str) else to_json(value).decode())
    if any(answer.truncated for answer in answers):
        print_stderr(TRUNCATION_ERROR)
        raise Exit(EXIT_FAILURE)


def _read_inputs(names: list[str], texts: list[str]) -> dict[str, str | None]:
    from tapp_dspy.data.tables.readers import STDIN, get_stdin
    from tapp_dspy.utils.formatting import format_count

    if len(texts) != len(names):
        expected = f"{format_count(len(names), 'text')} ({', '.join(names)})"
        raise TappError(f"Expected {expected}, got {len(texts)}. Quote each text that has spaces.")
    texts = [get_stdin().read().strip() if text == STDIN else text for text in texts]
    if not any(map(str.strip, texts)):
        raise TappError("The input is empty.")
    return {name: text if text.strip() else None for name, text in zip(names, texts, strict=True)}
