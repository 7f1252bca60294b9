"""The steps of a GGUF export. With llama.cpp at hand, it appears only if it passes its check."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from wenxin_appzoo.checkpoints.manifest import Manifest
from wenxin_appzoo.checkpoints.param_state import source_of
from wenxin_appzoo.common.checksums import write_checksums
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.files import atomic_folder, write_json
from wenxin_appzoo.common.log import log
from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.inference.export import Request, merge_exactly, release
from wenxin_appzoo.inference.gguf.chat_template import (
    fixes_thinking,
    joins_replies,
    portable_templates,
)
from wenxin_appzoo.inference.gguf.check import CHECK_FILE, Check, summary
from wenxin_appzoo.inference.gguf.file_types import WRITTEN_TYPES, file_type
from wenxin_appzoo.inference.gguf.go_template import GoTemplate
from wenxin_appzoo.inference.gguf.llama_cpp import quantize, why_unchecked
from wenxin_appzoo.inference.gguf.modelfile import MODELFILE, modelfile, usual_context
from wenxin_appzoo.inference.gguf.sampling import Sampling
from wenxin_appzoo.inference.gguf.vocabulary import Vocabulary
from wenxin_appzoo.inference.gguf.writing import TooLarge, metadata, write_gguf
from wenxin_appzoo.inference.model_card import write_card
from wenxin_appzoo.inference.runtimes import eager_runtime
from wenxin_appzoo.models.model import Model
from wenxin_appzoo.models.streaming import streamed

WEIGHTS = "model.gguf"
_USAGE = f"llama-server -m {WEIGHTS}\nollama create NAME -f {MODELFILE} && ollama run NAME"


def export_gguf(model: Model, manifest: Manifest, request: Request) -> None:
    assets, layout = model.assets, model.config.gguf()
    assert assets.template
    vocabulary = Vocabulary.of(assets, model.config.vocab_size)
    merge_exactly(model, request)
    state = model.state_dict()
    if others := state.keys() - model.config.params.keys():
        raise UserError(f"A GGUF file has no place for {min(others)}. Export as paddle.")
    check = None
    if not (unchecked := why_unchecked()):
        with streamed(model):
            run = eager_runtime(model)
            check = Check.of(assets, vocabulary, request.rows, layout.context_length, run)
    sampling, go = Sampling.of(assets.sampling), GoTemplate.of(assets.template)
    context = usual_context(layout.context_length, request.history.max_seq_len)
    templates = portable_templates(assets, vocabulary)
    keys = metadata(vocabulary, templates, sampling, context)
    write = partial(write_gguf, layout=layout, keys=keys, read=lambda it: source_of(state[it])())

    with atomic_folder(request.target) as folder:
        path = folder / WEIGHTS
        written = _write(write, path, request.dtype, manifest.model.get("dtype"))
        release(model)
        dtype = written if request.dtype == "auto" else request.dtype
        found = _checked(check, path, written, unchecked)
        if dtype != written:
            quantize(path, small := path.with_suffix(".small"), file_type(dtype).name)
            small.replace(path)
            found = _checked(check, path, dtype, unchecked) | (
                {"before_quantizing": found} if check else {}
            )
        notes = [
            *layout.notes,
            *vocabulary.notes,
            *go.notes,
            *sampling.notes,
            *_chat_notes(assets, found),
        ]
        if dtype not in ("fp32", "fp16", "bf16"):
            notes.append("Rounding changes a greedy reply where two tokens are nearly as likely.")
        merged = manifest.model | {"lora": None, "quantization": None}
        replace(manifest, base=None, model=merged, coded_layers={}, ranges={}).write(folder)
        write_json(folder / CHECK_FILE, found | {"notes": notes})
        write_json(folder / "generation_config.json", assets.generation_config())
        write_checksums(folder)  # The last two files are the user's to edit.
        stops = (vocabulary.tokens[i] for i in vocabulary.keys["eos_token_ids"])
        text = modelfile(WEIGHTS, go.source(vocabulary), stops, sampling, context)
        (folder / MODELFILE).write_text(text, encoding="utf-8", newline="\n")
        facts = [f"Its weights are {file_type(dtype).name}.", summary(found), *notes]
        write_card(folder, request.name, manifest, request.history, facts, _USAGE)
    log.info(f"Exported {request.target} in {file_type(dtype).name}.")
    (log.info if check else log.warning)(summary(found))
    for note in notes:
        log.warning(note)


def _write(write: Callable[..., None], path: Path, wanted: str, of_run: str | None) -> str:
    """Returns the type of the file. That for a smaller one is the nearest to fp32 in 16 bits."""
    usual = "bf16" if (wanted, of_run) == ("auto", "bf16") else "fp16"
    dtype = wanted if wanted in WRITTEN_TYPES else usual
    try:
        write(path, dtype=dtype)
    except TooLarge:
        if dtype == wanted:
            raise
        log.warning("Some weights are too large for fp16, so they are written in bf16.")
        write(path, dtype=(dtype := "bf16"))
    return dtype


def _checked(check: Check | None, path: Path, dtype: str, unchecked: str | None) -> dict[str, Any]:
    if check is None:
        return {"result": "not checked", "reason": unchecked}
    log.info(f"Checking the export in llama.cpp, in {file_type(dtype).name}.")
    return check.run_on(path, file_type(dtype))


def _chat_notes(assets: Assets, found: dict[str, Any]) -> list[str]:
    assert assets.template
    notes = {
        "In llama.cpp, enable_thinking stays as it was in training.": fixes_thinking(assets),
        "Other tools tokenize a prompt in one piece, so the first word of an earlier reply may "
        "get other tokens than in training. A first turn is not affected.": joins_replies(assets),
        "Ollama takes no tools for this model, since it would write them otherwise than the chat "
        "template does. Use llama-server for tools.": any(
            "tools" in source for source in assets.template.text.templates.values()
        ),
        "llama.cpp writes tools into a prompt otherwise than the chat template does.": (
            found.get("tools") == "differ"
        ),
    }
    return [note for note, applies in notes.items() if applies]
