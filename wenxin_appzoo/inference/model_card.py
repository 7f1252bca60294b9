"""An export's `README.md`, in the form that model hubs show."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from wenxin_appzoo.checkpoints.manifest import Manifest
from wenxin_appzoo.inference.history import History

CARD_FILE = "README.md"
_LABELS_SHOWN = 100


def write_card(
    folder: Path,
    name: str,
    manifest: Manifest,
    history: History,
    facts: Sequence[str],
    usage: str | None = None,
) -> None:
    """`manifest` is that of the model before any merge. `facts` are sentences about the export."""
    header: dict[str, Any] = {"tags": ["wenxin_appzoo", manifest.format]}
    if history.base_is_on_hub:
        header["base_model"] = history.base
    if manifest.generates:
        header["pipeline_tag"] = "text-generation"
    parts = [
        f"---\n{yaml.safe_dump(header)}---",
        f"# {_escaped(name)}",
        _opening(manifest, history),
        *([f"```sh\n{usage}\n```"] if usage else []),
        "## This export",
        "\n".join(f"- {_escaped(fact)}" for fact in [*facts, *_on_weights(manifest)]),
        *(_training(manifest, history) if history.trained else ()),
    ]
    text = "\n\n".join(parts) + "\n"
    (folder / CARD_FILE).write_text(text, "utf-8", "backslashreplace", "\n")


def _opening(manifest: Manifest, history: History) -> str:
    base = f"**{_escaped(history.base)}**" if history.base else "a base that is not recorded"
    exported = f"exported by wenxin_appzoo in the format `{manifest.format}`"
    if not history.trained:
        return f"The model {base}, {exported} without further training."
    steps = f" for {manifest.step:,} steps" if manifest.step else ""
    return (
        f"A model of the type {_escaped(manifest.model['type'])}, trained from {base}{steps} and "
        f"{exported}. The base's license applies."
    )


def _on_weights(manifest: Manifest) -> Iterator[str]:
    lora, quantization = manifest.model.get("lora"), manifest.model.get("quantization")
    if lora and manifest.format == "peft":
        yield "It is only an adapter, and needs its base."
    elif quantization and manifest.format == "quantized":
        yield f"Its weights are quantized to {quantization['type']}."
        if len(kinds := Counter(it["kind"] for it in manifest.coded_layers.values())) > 1:
            counts = ", ".join(f"{count} in {kind}" for kind, count in sorted(kinds.items()))
            yield f"Its matrices: {counts}."
    elif lora and quantization:
        yield (
            f"The adapter was trained on a base quantized to {quantization['type']} (QLoRA), and "
            "is merged into those quantized values, not into the base's original weights."
        )
    elif lora:
        yield "The adapter is merged into the weights."


def _training(manifest: Manifest, history: History) -> Iterator[str]:
    yield "## Data"
    keys = list(dict.fromkeys(key for counts in history.data.values() for key in counts))
    rows = [[split, *(f"{it.get(key, 0):,}" for key in keys)] for split, it in history.data.items()]
    titles = ["Split", *("Tokens" if key == "tokens" else f"Rows {key}" for key in keys)]
    yield _table(titles, rows) if rows else "The run's reports were not beside the model."
    if labels := manifest.labels:
        more = ", ..." * (len(labels) > _LABELS_SHOWN)
        yield f"Labels: {', '.join(map(_escaped, labels[:_LABELS_SHOWN]))}{more}"
    yield "## Settings"
    yield f"```json\n{json.dumps(history.settings, ensure_ascii=False, indent=2)}\n```"
    yield "## Scores"
    scores = [
        [split, name, f"{value:.4g}", f"{ends[0]:.4g} to {ends[1]:.4g}" if ends else ""]
        for split, found in history.scores.items()
        for name, (value, ends) in found.items()
    ]
    if not scores:
        yield "None were recorded for this step."
        return
    yield "Of the trained model, before it was exported."
    yield _table(["Split", "Metric", "Score", "95% interval"], scores)


def _table(titles: list[str], rows: Iterable[list[str]]) -> str:
    lines = (f"| {' | '.join(map(_escaped, row))} |" for row in [titles, *rows])
    return "\n".join([next(lines), "|---" * len(titles) + "|", *lines])


def _escaped(text: str) -> str:
    """It stays text, on one line."""
    return re.sub(r"[\\`*\[\]<>|#&~$]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(text.split()))
