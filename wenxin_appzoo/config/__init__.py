"""The whole config: read, translated, checked and typed, without importing Paddle."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from wenxin_appzoo.checkpoints.manifest import MANIFEST_FILE
from wenxin_appzoo.checkpoints.run_layout import CHECKPOINTS, checked_json, saved_steps
from wenxin_appzoo.common.config.aliases import merge_aliases
from wenxin_appzoo.common.config.block import Block, ConfigError, Findings, Origin, adopt
from wenxin_appzoo.common.config.options import build, object_schema
from wenxin_appzoo.common.config.run_config import RunConfig
from wenxin_appzoo.common.config.sources import COMMAND_LINE, ConfigSource, read_config
from wenxin_appzoo.common.config.validation import checked, validate
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.launch import launched_processes
from wenxin_appzoo.common.log import log
from wenxin_appzoo.common.registry import import_user_module
from wenxin_appzoo.config import axes, checks, defaults
from wenxin_appzoo.config.deployment import choose_model_to_score, erniekit_checkpoints
from wenxin_appzoo.config.sections import UNUSED_READER_KEYS, schema
from wenxin_appzoo.data.options import ReaderOptions
from wenxin_appzoo.dialects import collie, transformers
from wenxin_appzoo.dialects.keys import IMPLIED
from wenxin_appzoo.dialects.table import dialect_of
from wenxin_appzoo.dialects.verbs import Run
from wenxin_appzoo.inference.options import InferenceOptions
from wenxin_appzoo.models.model_options import ModelOptions
from wenxin_appzoo.training.options import TrainerOptions

Command = Literal["train", "eval", "infer", "check", "plan", "doctor", "translate"]
Saved = dict[str, Any] | None


class Config(RunConfig):
    """A checked config. Sections are built on request, since a trained model may fill in keys."""

    def __init__(self, block: Block) -> None:
        self._block = block
        self.imports: list[str] = block.get("imports", [])
        self.trainer: TrainerOptions = build(TrainerOptions, block.peek("trainer"))

    def model(self, saved: Saved = None) -> ModelOptions:
        return _build_over(ModelOptions, saved, self._block.peek("model"))

    def inference(self, saved: Saved = None) -> Any:
        return _build_over(InferenceOptions, saved, self._block.peek("inference"))

    def reader(self, name: str, saved: Saved = None) -> Any:
        return _build_over(ReaderOptions, saved, self._block.peek("dataset_reader")[name])

    def phases(self) -> list[str]:
        return checks.phases_of(self._block)

    @property
    def only_predicts(self) -> bool:
        return checks.only_predicts(self._block)

    def resumes_by_itself(self) -> bool:
        """Whether `trainer.resume` finds a run. Its adapters must not slip into a full one."""
        if not self.trainer.resume:
            return False
        run = Path(self.trainer.output_path)
        if not (checkpoints := saved_steps(run, CHECKPOINTS)):
            if theirs := erniekit_checkpoints(run):
                log.warning(f"{theirs[0]} is ERNIEKit's own, and cannot be resumed. Restarting.")
            return False
        saved = checked_json(checkpoints[max(checkpoints)] / MANIFEST_FILE) or {}
        continues = self.trainer.load_parameters or self.trainer.load_checkpoint
        if saved.get("base") and self.get("model.lora") is None and not continues:
            message = "holds a LoRA run, which this config cannot resume. Choose another folder."
            raise self.error("trainer.output_path", message)
        return True

    def own_files(self) -> list[Path]:
        """The config itself and the data that it names."""
        readers = self._block.peek("dataset_reader")
        data = [path for name in readers for path, _ in checks.data_paths(self._block, name)]
        return [Path(path) for path in (self._block.origin.source, *data)]

    def get(self, key: str) -> Any:
        block, last = _find(self._block, key)
        return block.get(last)

    def note_unused(self, reasons: dict[str, str]) -> None:
        origins = ((Block.where(*_find(self._block, key)), why) for key, why in reasons.items())
        if lines := [f"  {origin}: {why}" for origin, why in origins if origin != IMPLIED]:
            log.info("\n".join(["These config keys have no effect on this network:", *lines]))

    def error(self, key: str, message: str) -> ConfigError:
        block, last = _find(self._block, key)
        return ConfigError([(block.where(last), message)])


def load_config(source: ConfigSource, overrides: Sequence[str], command: Command) -> Config:
    findings = Findings()
    block = _in_our_spelling(source, overrides, command, findings)
    typed = _complete(block, findings)
    if command == "infer" or (command == "check" and checks.only_predicts(block)):
        checks.check_for_inference(block, findings)
    elif command == "plan":
        checks.check_for_planning(block, findings)
    elif command != "doctor":  # It reads no data.
        checks.check_for_training(block, findings)
    if _is_launched(command):
        checks.check_launch(block, findings)
    _conclude(block, typed, findings)
    return Config(block)


def translate_config(source: ConfigSource, overrides: Sequence[str]) -> Block:
    """Valid JSON of ours, without our own defaults. Nothing that it names need exist."""
    findings = Findings()
    block = _in_our_spelling(source, overrides, "translate", findings)
    _conclude(block, _complete(adopt(block, block.origin), findings), findings)
    for name, unused in UNUSED_READER_KEYS.items():
        for key in unused:
            block.peek("dataset_reader").peek(name).peek("config").pop(key, None)
    return block


def config_as_written(source: ConfigSource, overrides: Sequence[str]) -> Block:
    """Overridden, but neither translated nor checked, so that a sweep's axes are still in it."""
    block, findings = read_config(source), Findings()
    dialect_of(block).apply_overrides(block, overrides)
    _import_modules(block, findings)
    findings.raise_errors()
    return block


def _in_our_spelling(
    source: ConfigSource, overrides: Sequence[str], command: Command, findings: Findings
) -> Block:
    block = read_config(source)
    dialect = dialect_of(block)
    dialect.apply_overrides(block, overrides)
    run = Run(command == "eval", launched_processes() if _is_launched(command) else None)
    block.pop("$schema", None)
    _import_modules(block, findings)
    axes.refuse_sweep(block, findings)
    defaults.resolve_aliases(block, findings)
    dialect.translate(block, run, findings)
    if dialect.scores_output_dir and command != "translate":
        choose_model_to_score(block)
    if run.only_evaluates:
        _only_evaluate(block, findings)
    defaults.match_types(block)
    collie.translate(block, run.launched, findings)
    return block


def _is_launched(command: Command) -> bool:
    """Whether the processes that were started are about to train."""
    return command == "train" or (command == "doctor" and launched_processes() > 1)


def _complete(block: Block, findings: Findings) -> Block:
    """Fills in what is implied, and returns the copy with every type that it has validated."""
    defaults.expand_home(block)
    defaults.inherit_readers(block.peek("dataset_reader"), findings)
    typed = defaults.with_likeliest_types(block)
    validate(typed, schema(), findings, transformers.HINTS)
    return typed


def _conclude(block: Block, typed: Block, findings: Findings) -> None:
    findings.raise_errors()
    for key, reason in build(ModelOptions, typed.peek("model")).unused_keys().items():
        findings.ignore(*_find(block.peek("model"), key), reason)
    if ignored := findings.describe_ignored():
        log.info(ignored)


def _find(block: Block, dotted: str) -> tuple[Block, str]:
    *parents, last = dotted.split(".")
    for parent in parents:
        block = block.peek(parent)
    return block, last


def _build_over(options: Any, saved: Saved, block: Block) -> Any:
    """`block`, with a trained model's settings for the keys that it leaves out."""
    merged, findings = adopt(block, block.origin), Findings()
    if saved and merged.get("type", saved["type"]) == saved["type"]:
        merged.fill_from(adopt(saved, Origin("the saved model")))
    name = merged.setdefault("type", options.registry.default)
    if name in options.registry.names:  # Only now is it certain which keys are aliases.
        merge_aliases(merged, [object_schema(options.registry.options_of(name))], findings)
    findings.raise_errors()
    return checked(options, merged)


def _import_modules(block: Block, findings: Findings) -> None:
    names = block.get("imports")
    for index, name in enumerate(names if isinstance(names, list) else ()):
        try:
            if isinstance(name, str):
                import_user_module(name)
        except UserError as error:
            findings.error(block.where("imports").below(index), str(error))


def _only_evaluate(block: Block, findings: Findings) -> None:
    trainer = block.open("trainer")
    if trainer.get("is_do_train", True) and "train_reader" in block.peek("dataset_reader"):
        for key in ("load_parameters", "load_checkpoint"):
            if trainer.where(key).source != COMMAND_LINE:
                reason = "the trained model is evaluated, not its start; override it to choose"
                findings.ignore(trainer, key, reason)
    trainer.update(is_do_train=False, save_inference_model=False)
