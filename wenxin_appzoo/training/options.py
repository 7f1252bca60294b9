"""Options of the built-in Trainer."""

from dataclasses import dataclass
from typing import Literal

from wenxin_appzoo.common.config.options import REQUIRED, TypedOptions, option
from wenxin_appzoo.common.registry import CALLBACKS, TRAINERS
from wenxin_appzoo.evaluation.scorer import ScorerOptions
from wenxin_appzoo.inference.generation.options import Generation
from wenxin_appzoo.inference.options import ExportFormat
from wenxin_appzoo.parallel.options import Parallel


@dataclass(frozen=True, kw_only=True)
class CallbackOptions(TypedOptions):
    registry, has_default_type = CALLBACKS, True
    type: str = option(REQUIRED, "The registered class to use.")


@dataclass(frozen=True, kw_only=True)
class SwanLabSettings:
    # No `online`, so that a config cannot send what the machine's settings keep at home.
    mode: Literal["offline", "local", "disabled"] | None = option(
        None,
        "Keep the run on this machine: for `swanlab sync`, for `swanlab watch`, or not at all.",
    )
    workspace: str | None = option(None, "The organization that owns the project.")
    log_dir: str | None = option(None, "The folder for SwanLab's files.")


@dataclass(frozen=True, kw_only=True)
class DevGeneration:
    max_new_tokens: int | None = option(
        None,
        "The most tokens in a reply. Unset: 256, or GRPO's `max_completion_length`.",
        minimum=1,
    )
    temperature: float = option(0.0, "The sampling temperature. 0 is greedy decoding.", minimum=0)
    top_p: float = option(1.0, "Nucleus sampling: the probability kept.", minimum=0, maximum=1)

    def settings(self, usual_length: int, seed: int) -> Generation:
        """Seeded, or a resumed run could find another best checkpoint."""
        length = self.max_new_tokens or usual_length
        return Generation(
            max_new_tokens=length, temperature=self.temperature, top_p=self.top_p, seed=seed
        )


@dataclass(frozen=True, kw_only=True)
class TrainerOptions(TypedOptions):
    registry = TRAINERS
    output_path: str = option("output", "The run's folder.")
    PADDLE_PLACE_TYPE: Literal["cpu", "gpu", "xpu", "npu"] | None = option(
        None, "The device. Unset: `$PADDLE_PLACE_TYPE`, else the best present.", alias="device"
    )
    thread_num: int | None = option(
        None, "CPU threads per rank. Unset: `OMP_NUM_THREADS`, else its share of cores.", minimum=1
    )
    precision: Literal["auto", "fp32", "bf16", "fp16"] = option(
        "auto",
        "Mixed precision (AMP). `auto` is bf16 on a GPU that has it, else fp16; fp32 on other "
        "devices; and on resuming, the run's own. A CPU takes `bf16` if it has the "
        "instructions, and else computes in fp32.",
    )
    random_seed: int = option(
        0,
        "The random seed of new layers, shuffling and dropout.",
        alias="seed",
        minimum=0,
        maximum=2**32 - 1,
    )
    max_steps: int | None = option(None, "Optimizer steps to make, in place of `epoch`.", minimum=1)
    gradient_accumulation_steps: int = option(
        1, "Micro-batches per rank in each optimizer step.", minimum=1
    )
    fill_updates: bool = option(
        False, "Fill an epoch's last batch from the next epoch; else it may be smaller."
    )
    is_recompute: bool = option(
        False,
        "Gradient checkpointing: save memory by recomputing activations in the backward pass.",
        alias="gradient_checkpointing",
    )
    parallel: Parallel = option(
        Parallel, "Distributed training: data, tensor and pipeline parallelism."
    )
    is_do_train: bool = option(True, "False only evaluates, or converts a checkpoint.")
    is_eval_dev: bool | None = option(None, "Evaluate `dev_reader`. Unset: if there is one.")
    is_eval_test: bool | None = option(None, "Evaluate `test_reader`. Unset: if there is one.")
    train_log_step: int = option(
        10, "Steps between lines of the log.", alias="logging_steps", minimum=1
    )
    eval_step: int | None = option(
        None,
        "Steps between evaluations. Unset: each epoch. Always at the end.",
        alias="eval_steps",
        minimum=1,
    )
    eval_on_start: bool | None = option(
        None, "Also evaluate before the first step. Unset: for `Embedding`, `Reranker` and `Grpo`."
    )
    max_eval_batches: int | None = option(
        None, "Score only the rows of this many first batches, over all ranks.", minimum=1
    )
    scorers: list[ScorerOptions] = option(
        list, "Generate replies to the dev and test prompts at each evaluation, and score them."
    )
    generation: DevGeneration = option(DevGeneration, "How those replies are generated.")
    generation_batch_size: int = option(
        64, "The most replies that a rank generates at once, for scorers and GRPO.", minimum=1
    )
    save_model_step: int | None = option(
        None,
        "Steps between checkpoints. The last and each new best are always saved.",
        alias="save_steps",
        minimum=1,
    )
    save_minutes: float = option(
        30.0,
        "Also save when this many minutes have passed without a checkpoint, and keep that one only "
        "until the next. 0 turns it off.",
        minimum=0,
    )
    save_each_epoch: bool = option(False, "Also save a checkpoint after each epoch.")
    save_total_limit: int | None = option(
        None, "Checkpoints to keep. The newest and the best stay even with 1.", minimum=1
    )
    keep_best: bool = option(
        True, "False looks for no best checkpoint, so that the run's model is its newest."
    )
    best_metric: str | None = option(
        None,
        "The dev metric of the best checkpoint. Unset: the task's own, such as `acc` or `f1`.",
    )
    greater_is_better: bool | None = option(
        None, "Whether a higher `best_metric` is the better. Unset: as the Model declares."
    )
    early_stopping_patience: int | None = option(
        None,
        "Early stopping: this many dev evaluations in a row without a new best end the run. "
        "Of equal scores, the one with the lower dev loss is the better.",
        minimum=1,
    )
    save_inference_model: bool | None = option(
        None, "Export each kept checkpoint when the run ends. Unset: yes, if it trains."
    )
    export_format: ExportFormat | None = option(
        None,
        "Unset: `paddle` for an encoder, `huggingface` for a language model, and `quantized` "
        "after `fp8` or `int8` training.",
    )
    load_parameters: str | None = option(None, "Start from these trained weights, head included.")
    load_checkpoint: str | None = option(
        None, "Resume from this checkpoint, with its optimizer, schedule and place in the data."
    )
    resume: bool = option(
        False, "As `--resume`: continue from the newest checkpoint in `output_path`, if it has one."
    )
    allow_changes: bool = option(False, "Resume even if the data or the settings have changed.")
    event_files: list[Literal["visualdl", "tensorboard", "swanlab", "wandb", "mlflow"]] = option(
        lambda: ["visualdl", "tensorboard"],
        "Where the curves go: event files under `events/`, and experiment trackers. Each but "
        "`tensorboard` needs the extra of its name.",
        alias="report_to",
    )
    project: str | None = option(
        None, "The trackers' project. Unset: the one in their settings, else `wenxin_appzoo`."
    )
    run_name: str | None = option(
        None,
        "The run's name in the trackers. Unset: the one in their settings, else `output_path`.",
    )
    swanlab: SwanLabSettings = option(SwanLabSettings, "Unset keys follow SwanLab's own settings.")
    callbacks: list[CallbackOptions] = option(
        list, 'Callbacks of your own, each as `{"type": ...}`.'
    )

    @property
    def exports(self) -> bool:
        return self.is_do_train if self.save_inference_model is None else self.save_inference_model

    @property
    def writes(self) -> bool:
        """Whether the run's folder is this run's to write, and not only to add scores to."""
        return self.is_do_train or self.exports
