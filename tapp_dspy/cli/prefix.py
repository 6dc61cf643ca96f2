"""`tapp prefix`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option, Typer

from tapp_dspy.cli.common import options
from tapp_dspy.cli.common.console import EXIT_FAILURE, print_stderr, print_stdout
from tapp_dspy.cli.common.workers import load_command_lm
from tapp_dspy.execution.output_directory import check_not_input, check_output_file

if TYPE_CHECKING:
    from tapp_dspy.prefix.prefix import Prefix

app = Typer(
    help="Build, show, check and search for prefixes.\n\n"
    "\b\ntapp prefix build --seed 2 --output prefix.json",
    no_args_is_help=True,
    rich_markup_mode=None,
)

PrefixFile = Annotated[
    str | None, Argument(metavar="[FILE]", help="A prefix file.  [default: the built-in prefix]")
]
PoolPath = Annotated[
    Path | None,
    Option(metavar="DIR|FILE", help="A SuperNI directory or a JSONL file.  [default: built-in]"),
]
DemoCount = Annotated[int, Option("--k", min=0, metavar="N", help="Number of demonstrations.")]
Seed = Annotated[int, Option(metavar="N", help="The same seed gives the same prefix.")]
MaxTokens = Annotated[
    int, Option(min=1, metavar="N", help="Rule 3: maximum GPT-2 tokens per demonstration.")
]
OutputPath = Annotated[
    Path | None, Option(metavar="FILE", help="The file to write.  [default: standard output]")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the output file if it exists.")]


@app.command("build")
def build_prefix(
    pool: PoolPath = None,
    k: DemoCount = 8,
    seed: Seed = 1,
    output: OutputPath = None,
    overwrite: Overwrite = False,
    hold_out_task: Annotated[
        list[str] | None, Option(metavar="NAME", help="Exclude this task. Repeatable.")
    ] = None,
    hold_out_category: Annotated[
        list[str] | None, Option(metavar="NAME", help="Exclude this category. Repeatable.")
    ] = None,
    without: Annotated[
        list[str] | None,
        Option(
            metavar="RULE", help="Disable classification, overlap, length or order. Repeatable."
        ),
    ] = None,
    max_tokens: MaxTokens = 256,
    allow_sensitive: Annotated[
        bool, Option("--allow-sensitive", help="Include toxic-language and stereotype tasks.")
    ] = False,
) -> None:
    """Select a prefix from a pool by the four rules. No model is needed.

    \b
    tapp prefix build --seed 2 --output prefix.json
    """
    from tapp_dspy.prefix.pools import load_pool
    from tapp_dspy.prefix.selection import SelectionConfig, select_prefix

    config = SelectionConfig.from_settings(
        k=k,
        seed=seed,
        hold_out_tasks=hold_out_task or (),
        hold_out_categories=hold_out_category or (),
        without=without or (),
        max_tokens=max_tokens,
        allow_sensitive=allow_sensitive,
    )
    prefix = select_prefix(load_pool(pool), config)
    # Rewriting the same prefix loses nothing.
    stored = output.read_bytes().strip() if output and output.is_file() else None
    _check_output(output, overwrite or stored == prefix.to_json().encode(), pool)
    _write_prefix(prefix, output)


@app.command("show")
def show_prefix(
    file: PrefixFile = None,
    free_text: Annotated[bool, Option("--open", help="Show it for a free-text output.")] = False,
) -> None:
    """Print a prefix as it is sent to the model.

    \b
    tapp prefix show prefix.json
    """
    prefix = options.read_prefix(file)
    demos = prefix.get_demos(categorical=not free_text)
    print_stdout("\n\n".join(demo.text for demo in demos))
    source = "".join(f"; {key}: {value}" for key, value in prefix.source.items())
    print_stderr(f"Demonstrations: {len(demos)}{source}.")


@app.command("check")
def check_rules(file: PrefixFile = None, max_tokens: MaxTokens = 256) -> None:
    """Explain why a prefix passes or fails each rule. Exits with 1 if a rule fails.

    \b
    tapp prefix check prefix.json
    """
    from tapp_dspy.prefix.check import check_prefix, find_sensitive_demos
    from tapp_dspy.prefix.rules import get_rule_title

    prefix = options.read_prefix(file)
    results = check_prefix(prefix, max_tokens)
    for result in results:
        heading = f"{get_rule_title(result.rule)}: {result.status}"
        print_stdout("\n  ".join([heading, *result.reasons]))
    if numbers := ", ".join(map(str, find_sensitive_demos(prefix))):
        print_stderr(f"Demonstrations that may contain abusive text: {numbers}.")
    if any(result.status == "fail" for result in results):
        raise Exit(EXIT_FAILURE)


@app.command("generate")
def generate_demos(
    model: options.Model,
    k: DemoCount = 8,
    seed: Seed = 1,
    tries: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Maximum number of attempts.  [default: 6 times --k]"),
    ] = None,
    output: OutputPath = None,
    overwrite: Overwrite = False,
) -> None:
    """Generate a prefix with a chat model, keeping only what passes the four rules.

    \b
    tapp prefix generate --model local/HuggingFaceTB/SmolLM2-1.7B-Instruct --output prefix.json
    """
    _check_output(output, overwrite)
    from tapp_dspy.teleprompt.generate import generate_prefix

    prefix = generate_prefix(
        load_command_lm(model, mode="chat"),
        k,
        seed,
        max_attempts=tries,
        on_accept=lambda demo: print_stderr(f"Accepted {demo.task}: {', '.join(demo.choices)}"),
    )
    _write_prefix(prefix, output)


@app.command("search")
def search_prefixes(
    data: Annotated[
        Path, Option(metavar="DIR|FILE", help="Labelled tasks to score on: SuperNI, or JSONL.")
    ],
    model: options.Model = None,
    minutes: Annotated[float, Option(metavar="N", help="Approximate time budget.")] = 10,
    candidates: Annotated[int, Option(min=2, metavar="N", help="Number of prefixes to try.")] = 8,
    pool: PoolPath = None,
    k: DemoCount = 8,
    seed: Seed = 1,
    output: OutputPath = None,
    overwrite: Overwrite = False,
) -> None:
    """Find the prefix that scores best with a model. If interrupted, the same command resumes.

    \b
    tapp prefix search --data path/to/superni --minutes 20 --output prefix.json
    """
    _check_output(output, overwrite, pool, data)
    from tapp_dspy.prefix.pools import load_pool
    from tapp_dspy.prefix.selection import SelectionConfig
    from tapp_dspy.teleprompt.search import Search

    demo_pool, scoring_pool = load_pool(pool), load_pool(data)
    lm = load_command_lm(model, fallbacks=[])
    search = Search(scoring_pool, minutes, candidates, lm, print_stderr)
    prefix = search.run(demo_pool, SelectionConfig.from_settings(k=k, seed=seed))
    report = prefix.source["search"]
    print_stderr(f"The winner scores {report['score']:.1f} on {report['tasks']} held-out tasks.")
    for baseline, title in (("built-in", "the built-in prefix"), ("none", "no prefix")):
        mean, low, high = report[f"against {baseline}"]
        interval = "" if low is None else f" (95% interval {low:+.1f} to {high:+.1f})"
        print_stderr(f"Against {title}: {mean:+.1f}{interval}.")
    _write_prefix(prefix, output)


def _check_output(output: Path | None, overwrite: bool, *input_paths: Path | None) -> None:
    if output:
        check_not_input(output, filter(None, input_paths))
        check_output_file(output, overwrite=overwrite)


def _write_prefix(prefix: Prefix, output: Path | None) -> None:
    if output is None:
        print_stdout(prefix.to_json())
    else:
        prefix.save(output)
        print_stderr(f"Saved {len(prefix.demos)} demonstrations to {output}.")
