"""Trains a model with `transformers.Trainer`, and resumes from the last checkpoint."""

import hashlib
import inspect
import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments, set_seed

from tapp_dspy.engine.config import EngineConfig
from tapp_dspy.engine.model_loader import has_fast_bfloat16, load_model
from tapp_dspy.engine.model_runner import get_max_batched_length
from tapp_dspy.errors import TappError
from tapp_dspy.reporting import plots
from tapp_dspy.tuning import checkpoints
from tapp_dspy.tuning.attention import PER_EXAMPLE_ATTENTION
from tapp_dspy.tuning.collator import Collator, ExampleEncoder, pack_examples, supports_packing
from tapp_dspy.tuning.config import TrainingConfig
from tapp_dspy.tuning.mixture import Mixture
from tapp_dspy.tuning.peft import apply_peft, merge_adapter
from tapp_dspy.utils.files import lock_path

MAX_MICRO_BATCH_SIZE = 8
# The default `steps` is lowered to this many epochs, but not below `MIN_DEFAULT_STEPS`.
MAX_DEFAULT_EPOCHS, MIN_DEFAULT_STEPS = 3, 300

type Row = dict[str, np.ndarray]
type StepCallback = Callable[[int, float], object]  # receives the step number and its loss


class Training:
    """A tuning run. The constructor loads the data and the model, and `run` trains."""

    def __init__(self, config: TrainingConfig, output_directory: Path | str) -> None:
        self.config, self.directory = config, Path(output_directory).expanduser()
        if self.directory.resolve() == Path(config.model).resolve():
            raise TappError(f"{output_directory} is the base model: choose another directory.")
        checkpoints.check_directory(self.directory)
        self._checkpoint_directory = self.directory / checkpoints.CHECKPOINTS_NAME
        self._mixture = Mixture(config)
        base = load_model(EngineConfig(name=config.model, dtype="float32", device="cpu"))
        self._tokenizer, model = base.tokenizer, base.model.requires_grad_(True)
        seq2seq = self._seq2seq = model.config.is_encoder_decoder
        # A soft prompt is prepended once per row, and shifts the positions of the targets.
        is_plain_decoder = not seq2seq and config.method != "prompt"
        self._packed = config.packing and is_plain_decoder and supports_packing(model)
        can_slice_logits = "logits_to_keep" in inspect.signature(model.forward).parameters
        set_seed(config.seed)
        self.model = apply_peft(model, base.tokenizer, config)
        self._row_length = self._get_row_length(base.max_model_len)
        self._device = torch.accelerator.current_accelerator(check_available=True)
        per_example = self._device is None and get_max_batched_length(base) >= self._row_length
        if per_example:
            base.set_attention_backend(PER_EXAMPLE_ATTENTION)
        targets_only = is_plain_decoder and can_slice_logits
        self._collator = Collator(targets_only, with_lengths=per_example and self._packed)
        self.rows, self.record = self._build_dataset(config.steps)
        token_count = sum(len(row["input_ids"]) for row in self.rows)
        if seq2seq:  # the labels are separate, and the encoder's EOS is not counted
            token_count += sum(len(row["labels"]) - 1 for row in self.rows)
        self._rows_per_step = config.batch_tokens * len(self.rows) / token_count
        if "steps" not in config.model_fields_set:
            limit = max(MAX_DEFAULT_EPOCHS * token_count // config.batch_tokens, MIN_DEFAULT_STEPS)
            self.config = config.model_copy(update={"steps": min(config.steps, limit)})
            self.record.settings = self.config

    def run(
        self, on_step: StepCallback = lambda *_: None, *, overwrite: bool = False
    ) -> checkpoints.TrainingRecord:
        """Train and save. In a distributed run every process calls this, and rank 0 writes."""
        if checkpoints.is_finished(self.directory, self.record):
            return checkpoints.read_record(self.directory) or self.record
        trainer = self.build_trainer(on_step)
        is_main_process = trainer.is_world_process_zero()
        self.directory.mkdir(parents=True, exist_ok=True)
        with lock_path(self._checkpoint_directory) if is_main_process else nullcontext():
            if is_main_process:
                checkpoints.start_run(self.directory, self.record, self._get_record_at, overwrite)
            trainer.accelerator.wait_for_everyone()
            checkpoint = checkpoints.find_last_checkpoint(self.directory)
            if checkpoint and self.config.method == "full":
                # Trainer skips weights that are saved under other names, such as Mixtral's experts.
                self.model.load_state_dict(self.model.from_pretrained(checkpoint).state_dict())
            trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
            logs = trainer.state.log_history
            self.record.losses = [(log["step"], log["loss"]) for log in logs if "loss" in log]
            if is_main_process:
                checkpoints.finish_run(self.directory, self.record, self._save_model)
        trainer.accelerator.wait_for_everyone()
        return self.record

    def build_trainer(self, on_step: StepCallback) -> Any:
        """Build the `transformers.Trainer`, which calls `on_step` after each step."""
        config, device = self.config, self._device
        arguments = TrainingArguments(
            str(self._checkpoint_directory),
            max_steps=config.steps,
            optim="adafactor",
            learning_rate=config.learning_rate,
            lr_scheduler_type="constant",
            use_cpu=device is None,
            bf16=has_fast_bfloat16(device or torch.device("cpu")),
            seed=config.seed,
            save_steps=config.checkpoint_steps,
            save_total_limit=1,
            logging_steps=1,
            logging_nan_inf_filter=False,
            remove_unused_columns=False,
            dataloader_pin_memory=False,
            ddp_find_unused_parameters=False,
            disable_tqdm=True,
            log_level="error",  # on resuming, Trainer warns of keys that `run` has already loaded
            report_to="none",
        )
        if arguments.n_gpu > 1:
            raise TappError("Found several GPUs: use accelerate launch or CUDA_VISIBLE_DEVICES.")
        rows_per_process = max(self._rows_per_step / arguments.world_size, 1)
        # One packed row already saturates a CPU.
        max_batch_size = 1 if self.record.packed and device is None else MAX_MICRO_BATCH_SIZE
        micro_batches = math.ceil(round(rows_per_process) / max_batch_size)
        arguments.gradient_accumulation_steps = micro_batches
        arguments.per_device_train_batch_size = max(round(rows_per_process / micro_batches), 1)
        # With a cache, packed examples would attend to each other.
        self.model.config.get_text_config().use_cache = False
        trainer = Trainer(self.model, arguments, self._collator, train_dataset=self.rows)
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(_LossCallback(on_step))
        return trainer

    def _build_dataset(self, steps: int) -> tuple[list[Row], checkpoints.TrainingRecord]:
        """Return the rows and the record of a run of `steps` steps."""
        config = self.config.model_copy(update={"steps": steps})
        encoder = ExampleEncoder(self._tokenizer, config, seq2seq=self._seq2seq)
        examples = encoder.encode(self._mixture.iter_training_examples())
        rows = [
            {name: np.array(values, np.int32) for name, values in row.items()}
            for row in (pack_examples(examples, self._row_length) if self._packed else examples)
        ]
        if not rows:
            raise TappError("Every example exceeds max_input_tokens or max_target_tokens.")
        base_record = checkpoints.read_record(Path(config.model))
        inherited = base_record.list_sources() if base_record else []
        return rows, checkpoints.TrainingRecord(
            settings=config,
            clusters=sorted({*self._mixture.clusters, *inherited}),
            data=_hash_rows(rows),
            examples=encoder.counts["examples"],
            too_long=encoder.counts["too_long"],
            packed=self._packed,
        )

    def _get_record_at(self, steps: int) -> checkpoints.TrainingRecord:
        return self._build_dataset(steps)[1]

    def _get_row_length(self, context_window: int) -> int:
        config = self.config
        length = config.max_input_tokens + (0 if self._seq2seq else config.max_target_tokens)
        soft = self.model.active_peft_config.num_virtual_tokens if config.method == "prompt" else 0
        if length + soft > context_window:
            raise TappError(
                f"A sequence can have {length + soft:,} tokens, but the context window is "
                f"{context_window:,}: lower max_input_tokens, or use --preset laptop."
            )
        return length

    def _save_model(self, path: Path) -> None:
        model, tokenizer = merge_adapter(self.model, self._tokenizer, self.config)
        model.config.get_text_config().use_cache = True
        model.save_pretrained(path)
        tokenizer.chat_template = None  # the model was trained on plain prompts
        tokenizer.save_pretrained(path)
        plot = partial(plots.plot_lines, {"training": self.record.losses}, "Step", "Loss")
        (path / checkpoints.PLOT_NAME).write_bytes(plots.render_image(plot))


class _LossCallback(TrainerCallback):
    def __init__(self, on_step: StepCallback) -> None:
        self._on_step = on_step

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if "loss" not in logs:
            return
        if not math.isfinite(loss := float(logs["loss"])):
            raise TappError(f"The loss is {loss} at step {state.global_step}: lower learning_rate.")
        if state.is_world_process_zero:
            self._on_step(state.global_step, loss)


def _hash_rows(rows: list[Row]) -> str:
    digest = hashlib.sha256()
    for row in rows:
        digest.update(b"|".join(values.tobytes() for values in row.values()))
    return digest.hexdigest()[:24]
