"""Distillation for language models: a teacher's top-k probabilities, as cached columns."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64

from wenxin_appzoo.checkpoints.formats.stored import bytes_of
from wenxin_appzoo.checkpoints.peft.adapter import PeftAdapter
from wenxin_appzoo.checkpoints.run_layout import STATE_FILE
from wenxin_appzoo.checkpoints.saved import SavedModel, find_model, lineage
from wenxin_appzoo.common.checksums import checksum
from wenxin_appzoo.common.config.options import REQUIRED, option
from wenxin_appzoo.common.config.run_config import RunConfig
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.files import read_json
from wenxin_appzoo.common.launch import launched_processes
from wenxin_appzoo.common.log import log
from wenxin_appzoo.common.registry import MODELS
from wenxin_appzoo.common.runtime import set_up_device
from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.data.cache import cached, key_of
from wenxin_appzoo.data.examples import Examples, mapped
from wenxin_appzoo.data.tokenizers import Tokenizer
from wenxin_appzoo.models.model_options import Inputs
from wenxin_appzoo.models_hub.layout import ADAPTER_CONFIG, ADAPTER_WEIGHTS

IDS, PROBS = "teacher_ids", "teacher_probs"  # The columns, and their files in the cache.
_KEY = "model.teacher.path"
_TAUGHT_BY = " with the teacher "  # In the rows' fingerprint.
# With a version of its own of any of these, a student could misread or lose the teacher's term.
_HOOKS = ("rows_for_update", "run", "inputs", "parts", "outputs", "loss", "count", "observe")


@dataclass(frozen=True, kw_only=True)
class LanguageTeacher:
    path: str = option(
        REQUIRED, "Knowledge distillation: the teacher, a language model with the same tokenizer."
    )
    top_k: int = option(
        32, "How many of the teacher's probabilities are kept for each token.", minimum=1
    )
    temperature: float = option(1.0, "The softmax temperature of both models.", exclusiveMinimum=0)
    weight: float = option(
        0.5, "The teacher's share of the loss; the labels have the rest.", minimum=0, maximum=1
    )

    @property
    def settings(self) -> dict[str, float]:
        return {"top_k": self.top_k, "temperature": self.temperature, "weight": self.weight}


def teacher_in(options: object) -> LanguageTeacher | None:
    """A user's Options may have no such key, or one of their own."""
    teacher = getattr(options, "teacher", None)
    return teacher if isinstance(teacher, LanguageTeacher) else None


def check_student(config: RunConfig, kind: str) -> None:
    if config.trainer.parallel.tp_size > 1:
        raise config.error(
            "trainer.parallel.tp_size",
            "tensor parallelism does not work with model.teacher. Use sharding_stage or pp_size.",
        )
    if MODELS.is_built_in(kind):
        return
    own, base = MODELS.find(kind), MODELS.find("Sft")
    if changed := [name for name in _HOOKS if getattr(own, name, None) is not getattr(base, name)]:
        raise config.error(
            "model.teacher",
            f"{kind} has its own `{changed[0]}`, which would not know of a teacher. Remove "
            "model.teacher, or use the type Sft.",
        )


def check_lengths(config: RunConfig, teacher: LanguageTeacher, rows: Examples) -> None:
    try:
        saved = find_model(teacher.path, weights=False, to_run=True)
        limit = saved.network.max_position_embeddings
    except UserError as error:
        raise config.error(_KEY, str(error)) from None
    if saved.generates and (longest := _longest_sequence(rows, limit)) > limit:
        raise config.error(
            _KEY,
            f"the teacher reads at most {limit} tokens, but a training row has {longest}. Set "
            f"train_reader's config.max_seq_len to {limit}.",
        )


def with_teacher(
    config: RunConfig, inputs: Inputs, teacher: LanguageTeacher
) -> Callable[[Examples], Examples]:
    settings = {key: getattr(config.trainer, key) for key in ("PADDLE_PLACE_TYPE", "thread_num")}
    try:
        opened = inputs.open_model(teacher.path, 1, settings)
        sources = lineage(opened.saved, weights=False)
    except UserError as error:
        raise config.error(_KEY, str(error)) from None
    saved, assets = opened.saved, opened.assets
    if not saved.generates:
        raise config.error(_KEY, f"{saved.folder} predicts no next token. Name a language model.")
    if inputs.assets.images or assets.images:
        whose = "student" if inputs.assets.images else "teacher"
        message = f"the {whose} is a vision-language model (VLM). Only text models are distilled."
        raise config.error("model.teacher", message)
    run = Path(config.trainer.output_path).resolve()
    if any(it.manifest and run in it.folder.resolve().parents for it in sources):
        raise config.error("trainer.output_path", "holds the teacher. Choose another folder.")
    _require_same_tokens(config, inputs.assets.tokenizer, assets.tokenizer)
    ours, theirs = (it.tokenizer.settings.get("chat_template") for it in (inputs.assets, assets))
    if theirs and ours != theirs:
        log.warning(
            "The teacher has another chat template, but will read the rows as the student's writes "
            "them. If they differ much, name the teacher's in the readers' config.chat_template."
        )
    digest = None
    if inputs.resumed and not config.trainer.allow_changes:
        with suppress(UserError):  # The weights may be yet to download.
            digest = _digest(sources)
        if digest:
            _require_same_teacher(config, inputs.resumed, digest)
    return partial(_taught, config, inputs, teacher, saved, assets, digest)


def _taught(
    config: RunConfig,
    inputs: Inputs,
    teacher: LanguageTeacher,
    saved: SavedModel,
    assets: Assets,
    known_digest: str | None,
    rows: Examples,
) -> Examples:
    try:
        digest = known_digest or _digest(lineage(saved))
    except UserError as error:
        raise config.error(_KEY, str(error)) from None
    if launched_processes() > 1:  # It may be one whose log is not shown.
        log.info("Unless the teacher's answers are cached, one rank gets them and the rest wait.")
    # Either embedding may end in padding rows. The teacher's softmax leaves out those it has alone.
    student_size = max(inputs.saved.network.vocab_size, inputs.assets.tokenizer.vocab_size)
    size = min(student_size, saved.network.vocab_size)
    k, temperature = min(teacher.top_k, size), teacher.temperature
    counts = np.array([np.count_nonzero(it >= 0) for it in rows.each("targets")], np.int64)

    def write(folder: Path) -> None:
        log.info(
            f"Asking the teacher, {saved.folder}, about {counts.sum()} tokens in {len(rows)} rows. "
            f"The cache will take {counts.sum() * (8 * k + 4) / 1e6:.1f} MB."
        )
        set_up_device(config.trainer.PADDLE_PLACE_TYPE, config.trainer.thread_num)
        from wenxin_appzoo.models.teacher_scoring import top_probabilities

        with (folder / IDS).open("wb") as ids, (folder / PROBS).open("wb") as probs:
            try:
                for found in top_probabilities(saved, assets, rows, size, k, temperature):
                    ids.write(found[0].astype(np.int32).tobytes())
                    probs.write(found[1].tobytes())
            except MemoryError:
                raise
            except UserError as error:
                raise config.error(_KEY, str(error)) from None

    def read(folder: Path) -> Examples:
        columns = {
            IDS: (mapped(folder / IDS, "int32"), counts * k),
            PROBS: (mapped(folder / PROBS, "float32"), counts * (k + 1)),
        }
        return rows.with_ragged(columns, rows.fingerprint() + _TAUGHT_BY + digest)

    # The fingerprint leaves the branches out.
    branches = xxh3_64(rows["branches"].tobytes()).hexdigest() if "branches" in rows.names else None
    return cached(
        key_of([IDS, digest, rows.fingerprint(), branches, size, k, temperature]), write, read
    )


def _digest(sources: list[SavedModel]) -> str:
    """Of all that decides the teacher's outputs, and not of where it lies."""
    digest = xxh3_64()
    for source in sources:
        if isinstance(source, PeftAdapter):  # Its `tensors` are only those that can be trained on.
            files = map(source.folder.joinpath, (ADAPTER_CONFIG, *ADAPTER_WEIGHTS))
            digest.update("".join(map(checksum, filter(Path.is_file, files))).encode())
            continue
        model, tensors = source.described.model, source.tensors().as_stored()
        described = [source.stated, model.get("lora"), model.get("quantization")]
        digest.update(json.dumps([*described, source.described.ranges], sort_keys=True).encode())
        for name in sorted(tensors):
            digest.update(name.encode())
            digest.update(bytes_of(tensors[name]))
    return digest.hexdigest()


def _require_same_teacher(config: RunConfig, checkpoint: Path, digest: str) -> None:
    """The trainer would refuse it too, but only after it had scored every row."""
    before = read_json(checkpoint / STATE_FILE)["course"].get("training data", "")
    if before.partition(_TAUGHT_BY)[2] != digest:
        raise config.error(
            _KEY,
            f"{checkpoint} was not trained with this teacher's weights. Restore the teacher "
            "that it had, if any, set trainer.allow_changes=true, or start afresh in another "
            "output folder.",
        )


def _require_same_tokens(config: RunConfig, student: Tokenizer, teacher: Tokenizer) -> None:
    if student.fingerprint == teacher.fingerprint:
        return
    ours, theirs = _tokens(student), _tokens(teacher)
    if odd := [i for i in sorted(ours.keys() | theirs.keys()) if ours.get(i) != theirs.get(i)]:
        own, other = (repr(it[odd[0]]) if odd[0] in it else "unused" for it in (ours, theirs))
        raise config.error(
            _KEY,
            f"the teacher has another tokenizer: {len(odd)} id(s) differ, such as {odd[0]}, which "
            f"is {other} for it and {own} for the student. Choose a teacher of the student's "
            "family, with the same added tokens, or fine-tune on replies that this one writes.",
        )


def _tokens(tokenizer: Tokenizer) -> dict[int, str]:
    spec: Any = tokenizer.to_json()
    vocab = spec["model"]["vocab"]
    if isinstance(vocab, list):  # Unigram's pieces and scores.
        vocab = {piece: i for i, (piece, _) in enumerate(vocab)}
    added = {it["id"]: it["content"] for it in spec["added_tokens"]}
    return {i: token for token, i in vocab.items()} | added


def _longest_sequence(rows: Examples, above: int) -> int:
    """Among the rows of more than so many tokens. A branch sees only the trunk before its fork."""
    longest = 0
    for row in np.flatnonzero(rows.lengths > above):
        own = rows.take(np.array([row]))
        branches = own["branches"] if "branches" in own.names else np.empty(0, int)
        forks, lengths = branches.reshape(-1, 2).T
        longest = max(longest, own.lengths[0] - lengths.sum(), *(forks + lengths))
    return int(longest)
