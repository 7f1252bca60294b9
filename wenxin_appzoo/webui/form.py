"""The controls that describe a run."""

import json
from pathlib import Path
from typing import Any

import gradio as gr

from wenxin_appzoo.common.config.sources import read_document
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.registry import MODELS
from wenxin_appzoo.models_hub.catalog import CATALOG, Repository
from wenxin_appzoo.webui.confinement import confine
from wenxin_appzoo.webui.language import Translate
from wenxin_appzoo.webui.settings import (
    DEV_DATA,
    LORA,
    PRETRAINED,
    READER,
    TRAIN_DATA,
    Draft,
    Setting,
    as_text,
    settings,
)
from wenxin_appzoo.webui.widgets import QUIETLY, explained
from wenxin_appzoo.webui.workspace import DATA_SUFFIXES, EXAMPLES, SAMPLES, Workspace

_MAIN = (
    *(f"{READER}.{name}" for name in ("epoch", "batch_size", "max_seq_len")),
    "model.optimization.learning_rate",
)


class Form:
    def __init__(self, workspace: Workspace, t: Translate) -> None:
        self._workspace, self._t = workspace, t
        self.fields: dict[str, Any] = {}
        self.rest = gr.Textbox("{}", visible=False)  # In the page, so it outlives a restart.
        names = _task_names(t)
        self.task = gr.Radio([(names[model], model) for model in EXAMPLES], label=t("1. Task"))
        self.fields[PRETRAINED] = gr.Dropdown(
            label=t("2. Model"),
            info=t("Pick one, or type a Hugging Face name. It is downloaded at its first use."),
            allow_custom_value=True,
        )
        with gr.Row():
            about = t("A table or JSON Lines. “Check the data” shows how the task reads it.")
            self._add_data(TRAIN_DATA, t("3. Training data"), about, t("Upload training data"))
            about = t("Optional. Rows that are not trained on, to score the model with.")
            self._add_data(DEV_DATA, t("Dev data"), about, t("Upload dev data"))
        with gr.Row():
            for key in _MAIN:
                self._add_setting(settings()[key])
        self.lora = gr.Checkbox(label="LoRA", info=t("Train small adapters: it needs less memory."))
        sections = {
            "dataset_reader": t("More data settings"),
            "model.optimization": t("Optimizer"),
            LORA: t("LoRA settings"),
            "model": t("More model settings"),
            "trainer": t("Evaluation, saving and devices"),
        }
        for prefix, title in sections.items():
            with gr.Accordion(title, open=False), gr.Row():
                for key, setting in settings().items():
                    if key.startswith(f"{prefix}.") and key not in self.fields:
                        self._add_setting(setting)
        upload = gr.UploadButton(t("Upload a config"), file_types=[".json"], size="md")

        self.controls = [self.task, self.lora, self.rest, *self.fields.values()]
        upload.upload(explained(self._from_file), upload, self.controls)
        self.task.input(self.example, self.task, self.controls, **QUIETLY)
        data = [self.fields[TRAIN_DATA], self.fields[DEV_DATA]]
        data[0].change(_without_sample_dev, data, data[1], **QUIETLY)

    def draft(self, values: dict[Any, Any]) -> Draft:
        texts = {key: values[control] or "" for key, control in self.fields.items()}
        return Draft(values[self.task], values[self.lora], texts, json.loads(values[self.rest]))

    def example(self, task: str = "Classification") -> dict[Any, Any]:
        """A task's form starts as its example, which runs as it is."""
        draft, folder = Draft.of(read_document(EXAMPLES[task])), EXAMPLES[task].parents[1]
        draft.rest.pop("inference", None)  # Here, a model is tried on a page of its own.
        draft.rest.get("dataset_reader", {}).pop("predict_reader", None)
        for key in filter(draft.texts.get, (TRAIN_DATA, DEV_DATA)):
            sample = folder / draft.texts[key]
            name = f"{task.lower()}_{sample.name}"
            draft.texts[key] = self._workspace.add_data(sample, name, SAMPLES)
        return self._show(draft)

    def _from_file(self, path: str) -> dict[Any, Any]:
        try:
            config = read_document(Path(path))
        except UserError as error:
            raise UserError(str(error).replace(path, Path(path).name)) from None
        if not isinstance(config, dict):
            raise UserError("A config is a JSON object, in braces.")
        draft = Draft.of(config)
        # A path in a field can be corrected there, and is checked before anything runs.
        confine(draft.rest, self._workspace)
        return self._show(draft)

    def _show(self, draft: Draft) -> dict[Any, Any]:
        files, workspace = self._workspace.data_files(), self._workspace
        task = MODELS.options_of(draft.task)
        published = [
            entry.source.repo if isinstance(entry.source, Repository) else entry.name
            for entry in CATALOG
            if entry.source and entry.generates == task.generates
        ]
        changes: dict[str, dict[str, Any]] = {
            PRETRAINED: {
                "choices": workspace.local_models() + workspace.trained_models() + published,
                "visible": task.needs_weights,
            },
            TRAIN_DATA: {"choices": files},
            DEV_DATA: {"choices": [(self._t("none"), ""), *files]},
        }
        for key, setting in settings().items():
            schema = setting.schemas.get(draft.task)
            changes[key] = {"visible": schema is not None}
            if schema:
                changes[key] |= self._hints(setting, schema)
        shown = {
            control: gr.update(value=draft.texts.get(key, ""), **changes[key])
            for key, control in self.fields.items()
        }
        rest = json.dumps(draft.rest)
        lora = gr.update(value=draft.lora, visible=task.needs_weights)
        return {self.task: draft.task, self.lora: lora, self.rest: rest, **shown}

    def _hints(self, setting: Setting, schema: dict[str, Any]) -> dict[str, Any]:
        default, info = as_text(schema.get("default")), self._t(schema["description"])
        if not setting.choices:
            return {"info": info, "placeholder": default}
        unset = f"{self._t('default')}: {default}" if default else self._t("default")
        return {"info": info, "choices": [(unset, ""), *setting.choices]}

    def _add_setting(self, setting: Setting) -> None:
        control = gr.Dropdown if setting.choices else gr.Textbox
        name, hints = setting.key.rpartition(".")[2], self._hints(setting, setting.schema)
        self.fields[setting.key] = control(value="", label=name, min_width=260, **hints)

    def _add_data(self, key: str, label: str, about: str, action: str) -> None:
        with gr.Column(min_width=260):
            self.fields[key] = gr.Dropdown(label=label, info=about, allow_custom_value=True)
            button = gr.UploadButton(action, file_types=list(DATA_SUFFIXES), size="md")

        def keep(path: str) -> Any:
            name = self._workspace.add_data(Path(path), Path(path).name)
            Path(path).unlink()
            none = [(self._t("none"), "")] * (key == DEV_DATA)
            return gr.update(choices=none + self._workspace.data_files(), value=name)

        button.upload(explained(keep), button, self.fields[key])


def _task_names(t: Translate) -> dict[str, str]:
    return {
        "Classification": t("Text classification"),
        "MultiLabel": t("Multi-label classification"),
        "BagOfWords": t("Classify: bag of words"),
        "TextCnn": t("Classify: CNN"),
        "Matching": t("Text matching"),
        "TowerMatching": t("Match: bi-encoder"),
        "Ranking": t("Match: ranking"),
        "BagOfWordsRanking": t("Match: bag of words"),
        "Embedding": t("Retrieval: embeddings"),
        "Reranker": t("Retrieval: reranking"),
        "Tagging": t("Sequence labeling (NER)"),
        "Extraction": t("Information extraction"),
        "Regression": t("Regression"),
        "QuestionAnswering": t("Question answering"),
        "MaskedLM": t("Masked language modeling"),
        "Sft": t("Chat (SFT)"),
        "Dpo": t("Preferences (DPO)"),
        "Reward": t("Preferences: reward model"),
        "Kto": t("Good and bad replies (KTO)"),
        "Grpo": t("Rewards (GRPO)"),
        "Pretrain": t("Pretraining"),
    }


def _without_sample_dev(train: str | None, dev: str | None) -> Any:
    """The sample's dev rows say nothing about a model of one's own data."""
    is_sample = [(path or "").startswith(SAMPLES) for path in (train, dev)]
    return "" if train and is_sample == [False, True] else gr.skip()
