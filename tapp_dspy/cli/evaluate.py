"""`tapp eval`."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from tapp_dspy.cli.common import options, reading, tasks
from tapp_dspy.cli.common.console import EXIT_FAILURE, print_stderr
from tapp_dspy.cli.common.progress import show_progress
from tapp_dspy.cli.common.workers import Ray, Workers, load_command_lm, open_model_and_runner
from tapp_dspy.errors import TappError

if TYPE_CHECKING:
    import dspy

    from tapp_dspy.evaluation.plan import Plan
    from tapp_dspy.execution.runner import Runner


def evaluate(
    out: Annotated[Path | None, Option(metavar="DIR", help="The output directory.")] = None,
    data: tasks.Data = None,
    experiment: Annotated[
        Path | None, Option(metavar="FILE", help="A TOML file of settings, which flags override.")
    ] = None,
    model: options.Model = None,
    conditions: Annotated[
        str | None,
        Option(
            metavar="A,B",
            help="See docs/evaluation.md.  [default: run for a table, otherwise base,tapp]",
        ),
    ] = None,
    prefix: Annotated[
        str | None, Option(metavar="FILE|none", help="The prefix of the conditions run and tapp.")
    ] = None,
    patterns: tasks.Patterns = None,
    instances: Annotated[
        int | None, Option(metavar="N", min=1, help="The first N per task.")
    ] = None,
    seeds: Annotated[
        str | None, Option(metavar="1,2,3", help="A prefix is sampled for each.  [default: 1]")
    ] = None,
    protocol: Annotated[
        str | None, Option(metavar="default|paper", help="paper reproduces the authors' code.")
    ] = None,
    max_tokens: options.MaxTokens = None,
    quick: Annotated[
        bool,
        Option("--quick", help="Test the built-in prefix on this model, on one task per category."),
    ] = False,
    judge: Annotated[
        str | None, Option(metavar="NAME", help="A model to rate answers to generation tasks.")
    ] = None,
    attention: Annotated[
        bool, Option("--attention", help="Compare attention on the instruction and on the input.")
    ] = False,
    pool: Annotated[
        Path | None, Option(metavar="DIR|FILE", help="The pool to sample prefixes from.")
    ] = None,
    news: Annotated[
        Path | None, Option(metavar="FILE", help="Sentences, one per line, for the corruptions.")
    ] = None,
    reuse: Annotated[
        list[Path] | None, Option(metavar="DIR", help="Reuse answers from this run of the model.")
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print calls, tokens and cost without loading a model.")
    ] = False,
    ray: Ray = None,
    workers: Workers = None,
    instruction: tasks.Instruction = None,
    column: tasks.Column = None,
    label_column: tasks.LabelColumn = None,
    choices: options.Choices = None,
    signature: options.SignatureFile = None,
    examples: Annotated[
        str | None, Option(metavar="FILE", help="Other labelled rows for run to show the model.")
    ] = None,
    template: options.Template = None,
    calibrate: options.Calibrate = True,
    target_accuracy: tasks.TargetAccuracy = 90,
    format: reading.Format = None,
    encoding: reading.Encoding = None,
    delimiter: reading.Delimiter = None,
    header_row: reading.HeaderRow = None,
    literal_quotes: reading.LiteralQuotes = None,
    sheet: reading.Sheet = None,
    split: reading.Split = None,
) -> None:
    """Score a model on your labelled table or on SuperNI. Repeat the command to resume.

    \b
    tapp eval --data examples/labelled-tickets.csv --column ticket --label-column team \\
      --instruction "Which team should handle the ticket?" --choices billing,shipping,technical \\
      --out runs/check
    tapp eval --conditions base,tapp --tasks "task0*" --instances 10 --out runs/first
    """
    from tapp_dspy.backends.load import get_first_deployment
    from tapp_dspy.cli.common.tables import print_estimate
    from tapp_dspy.data.tables.table import ReadOptions
    from tapp_dspy.evaluation.conditions import RUN
    from tapp_dspy.evaluation.experiment import QUICK_EXPERIMENT, Experiment
    from tapp_dspy.evaluation.plan import Plan
    from tapp_dspy.evaluation.run_condition import add_run_condition, build_run_condition
    from tapp_dspy.execution.runner import run_jobs

    if attention and ray is not None:
        raise TappError("--attention needs an in-process model, so it cannot be used with --ray.")
    if out is None and not dry_run:
        raise TappError("Name the output directory with --out.")
    file_options = format, encoding, delimiter, header_row, literal_quotes, sheet, split
    table = tasks.TableSource.from_options(
        data, signature, instruction, choices, column, label_column, ReadOptions((), *file_options)
    )
    if choices and quick and not (conditions or experiment):
        conditions = "default-choices,base-choices"
    if table and not (conditions or experiment or quick or protocol == "paper"):
        conditions = RUN
    defaults = QUICK_EXPERIMENT if quick else Experiment()
    config = (Experiment.load(experiment) if experiment else defaults).with_overrides(
        conditions=options.split_list(conditions),
        tasks=options.split_list(patterns),
        seeds=options.split_list(seeds),
        instances=instances,
        protocol=protocol,
        max_tokens=max_tokens,
        judge=judge,
        attention=attention or None,
    )
    if table and RUN in config.conditions:
        dataset = table.read_dataset()
        shots = table.read_few_shot_examples(examples) if examples else []
        run_prefix = options.read_prefix(prefix).for_model(get_first_deployment(model).model)
        condition = build_run_condition(
            table.config, run_prefix, prefix, template, calibrate, shots
        )
        config = add_run_condition(config, condition, dataset.tasks)
    elif examples or template or not calibrate:
        raise TappError("--examples, --template and --no-calibrate need a table's condition run.")
    else:
        config = config if prefix is None else config.with_prefix(prefix)
        dataset = table.read_dataset() if table else tasks.read_superni(data, config)
    if signature and not all(
        item.floor or item.module for item in config.resolve_conditions().values()
    ):
        raise TappError("--signature works only with the condition run and the baselines.")
    dataset = replace(dataset, pool=pool or dataset.pool, news=news or dataset.news)
    sources = {condition.source for condition in config.resolve_conditions().values()}
    model_name = get_first_deployment(model).model if sources & {"built-in", "file"} else ""
    plan = Plan(config, dataset, model_name)
    if dry_run or out is None:
        print_estimate(plan, model)
        return
    run_plan = partial(_run_plan, plan, out.expanduser(), reuse or [], target_accuracy)
    if not plan.queries:
        run_plan(None, run_jobs)
        return
    settings = config.get_model_settings(model)
    with open_model_and_runner(model, ray, workers, **settings) as (lm, runner):
        run_plan(lm, runner)


def _run_plan(
    plan: Plan,
    out: Path,
    reuse: list[Path],
    target_accuracy: float,
    lm: dspy.BaseLM | None,
    runner: Runner,
) -> None:
    from tapp_dspy.adapters.field_request import mute_truncation_warnings
    from tapp_dspy.cli.report import publish_reports
    from tapp_dspy.evaluation.runner import Evaluation
    from tapp_dspy.evaluation.summary import EvalResults
    from tapp_dspy.tuning.checkpoints import get_training_clusters

    judge = plan.experiment.judge
    judge_lm = (
        load_command_lm(judge, **plan.experiment.get_model_settings(judge)) if judge else None
    )
    clusters = get_training_clusters(lm.model) if lm else []
    mute_truncation_warnings()  # the report counts the truncated prompts
    try:
        run = Evaluation(plan, out, lm, judge_lm, reuse, show_progress, runner, clusters).run()
    except KeyboardInterrupt:
        print_stderr("Stopped. The answers so far are kept, and the same command resumes.")
        raise
    publish_reports([(out, EvalResults(run, target_accuracy))], out)
    if any(row.error or row.analysis_error for row in run.rows):
        print_stderr("Repeat the command to retry the failed rows.")
        raise Exit(EXIT_FAILURE)
