"""`tapp tune`."""

import json
import shlex
from collections import deque
from pathlib import Path
from statistics import fmean
from time import monotonic
from typing import TYPE_CHECKING, Annotated

from typer import Option

from tapp_dspy.cli.common import options
from tapp_dspy.cli.common.console import print_stderr
from tapp_dspy.errors import TappError, require_extra
from tapp_dspy.execution.output_directory import check_not_input, check_output_file

if TYPE_CHECKING:
    from tapp_dspy.tuning.config import TrainingConfig

LOG_INTERVAL_STEPS = 10


def tune(
    out: Annotated[Path | None, Option(metavar="DIR", help="The output directory.")] = None,
    data: Annotated[
        str | None, Option(metavar="DIR", help="A SuperNI directory, whose train tasks are used.")
    ] = None,
    experiment: Annotated[
        Path | None,
        Option(metavar="FILE", help="A TOML file of settings and tables, which flags override."),
    ] = None,
    model: Annotated[
        str | None, Option(metavar="NAME", help="A hub id or directory.  [default: SmolLM2-135M]")
    ] = None,
    preset: Annotated[
        str | None, Option(metavar="flan|laptop", help="Base settings.  [default: flan]")
    ] = None,
    method: Annotated[
        str | None, Option(metavar="full|lora|prompt", help="What to train.  [default: full]")
    ] = None,
    steps: Annotated[
        int | None, Option(metavar="N", help="Optimizer steps. Raise it to continue a run.")
    ] = None,
    learning_rate: Annotated[float | None, Option(metavar="RATE")] = None,
    hold_out: Annotated[str | None, Option(metavar="A,B", help="Clusters to exclude.")] = None,
    templates: Annotated[
        str | None, Option(metavar="NAME|FILE", help="flan, no-template, task-name or a file.")
    ] = None,
    seed: Annotated[int | None, Option(metavar="N")] = None,
    export: Annotated[
        Path | None, Option(metavar="FILE", help="Write the mixture as JSONL instead of training.")
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace a run with other settings, or the export.")
    ] = False,
) -> None:
    """Instruction-tune a model, as FLAN does. If interrupted, the same command resumes.

    \b
    tapp tune --data path/to/superni --preset laptop --out models/tuned
    """
    from tapp_dspy.tuning.config import read_variants

    variants = read_variants(
        experiment,
        data=data,
        model=model,
        preset=preset,
        method=method,
        steps=steps,
        learning_rate=learning_rate,
        hold_out=options.split_list(hold_out),
        templates=templates,
        seed=seed,
    )
    if export and not out:
        if len(variants) > 1:
            raise TappError(f"--export needs one variant, but {experiment} has {len(variants)}.")
        (config,) = variants.values()
        _export_mixture(config, export, overwrite, experiment)
    elif out and not export:
        for name, config in variants.items():
            _train_model(config, out / name, overwrite)
    else:
        raise TappError("Pass either --out for the model, or --export for the mixture.")


def _export_mixture(
    config: TrainingConfig, path: Path, overwrite: bool, experiment: Path | None
) -> None:
    from tapp_dspy.tuning.mixture import Mixture
    from tapp_dspy.utils.files import write_atomic
    from tapp_dspy.utils.formatting import format_count

    table_paths = [table.data for table in config.tables]
    check_not_input(path, filter(None, [experiment, config.templates, *table_paths]))
    check_output_file(path, overwrite=overwrite)
    mixture = Mixture(config)
    write_atomic(path, (json.dumps(example) + "\n" for example in mixture))
    datasets = format_count(len(mixture.tasks), "data set")
    print_stderr(f"Wrote {path}: {datasets} in {format_count(len(mixture.clusters), 'cluster')}.")


def _train_model(config: TrainingConfig, directory: Path, overwrite: bool) -> None:
    from tapp_dspy.reporting.elements import format_duration
    from tapp_dspy.tuning.checkpoints import is_finished

    with require_extra("tune", "Tuning"):
        import transformers

        from tapp_dspy.tuning.trainer import Training

    transformers.logging.disable_progress_bar()
    training = Training(config, directory)
    config, record = training.config, training.record
    if is_finished(training.directory, record):
        print_stderr(f"{directory} already holds this model. {_format_usage(config, directory)}")
        return
    layout = "packed" if record.packed else "padded"
    print_stderr(
        f"Tuning {config.model} on {record.examples:,} examples, {layout}. "
        f"Clusters: {len(record.clusters):,}. Skipped as too long: {record.too_long:,}."
    )
    times: list[float] = []
    losses: deque[float] = deque(maxlen=LOG_INTERVAL_STEPS)  # a single step's loss is noisy

    def log_step(step: int, loss: float) -> None:
        times.append(monotonic())
        losses.append(loss)
        if len(times) > 1 and (step % LOG_INTERVAL_STEPS == 0 or len(times) == 2):
            remaining = (times[-1] - times[0]) / (len(times) - 1) * (config.steps - step)
            status = f"Step {step:,} of {config.steps:,}: loss {fmean(losses):.3f}"
            print_stderr(f"{status}, {format_duration(remaining)} left.")

    try:
        training.run(log_step, overwrite=overwrite)
    except KeyboardInterrupt:
        print_stderr("Interrupted. The same command resumes from the last checkpoint.")
        raise
    print_stderr(f"The model is ready. {_format_usage(config, directory)}")


def _format_usage(config: TrainingConfig, directory: Path) -> str:
    from tapp_dspy.templates import NAMED_TEMPLATES

    model = f"--model {shlex.quote(f'local/{directory}')}"
    if config.templates not in NAMED_TEMPLATES:
        return f"Use it with {model} --prefix none, and one of your templates as --template."
    return (
        f"Use it with:\n  tapp ask|run ... {model} --template {config.templates} --prefix none"
        f"\n  tapp eval ... {model} --conditions {config.templates}"
    )
