"""Predicting with a model, or talking to it."""

import html
from collections.abc import Iterator
from typing import Any

import gradio as gr

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.webui.attachments import IMAGE_SUFFIXES, Attachment, attachment
from wenxin_appzoo.webui.file_panel import FilePanel
from wenxin_appzoo.webui.language import Translate
from wenxin_appzoo.webui.trial import Trial
from wenxin_appzoo.webui.widgets import QUIETLY, console, explained
from wenxin_appzoo.webui.workspace import Workspace

Messages = list[dict[str, Any]]  # Each also has the HTML that shows it, as "shown".


class TryPage:
    def __init__(self, tab: gr.Tab, workspace: Workspace, trial: Trial, t: Translate) -> None:
        self._workspace, self._trial, self._t = workspace, trial, t
        with gr.Row(equal_height=True):
            self.model = gr.Dropdown(
                label=t("Model to try"),
                info=t("A run, an export, or the Hugging Face name of a language model."),
                allow_custom_value=True,
                scale=3,
            )
            with gr.Column():
                loading = gr.Button(t("Load"), variant="primary")
                unloading = gr.Button(t("Free its memory"))
        self._status = console(t("Server"), 8, value=t("No model is loaded."))
        self._loaded, self._messages = gr.State(), gr.State([])
        with gr.Column(visible=False) as self._classifier:
            self._add_classifier()
        with gr.Column(visible=False) as self._chat_panel:
            self._add_chat()
        with gr.Accordion(t("Predict a file")):
            FilePanel(tab, self.model, workspace, t)

        self.views = [
            *(self._status, self._loaded, self._classifier, self._chat_panel),
            *(self._second, self._classes, self._found, self._asking),
            *(self._messages, self._chat, self._images),
        ]
        tab.select(self.select, self.model, self.model, **QUIETLY)
        loading.click(self.load, self.model, self.views, **QUIETLY)
        unloading.click(self._unload, None, self.views, **QUIETLY)

    def select(self, model: str | None) -> Any:
        models = self._workspace.trained_models() + self._workspace.local_models()
        return gr.update(choices=models, value=model or next(iter(models), None))

    def load(self, model: str | None) -> Iterator[dict[Any, Any]]:
        if not model:
            yield self._blank(self._t("Choose a model first."))
            return
        yield self._blank(self._t("Loading…"))
        try:
            client, command = self._trial.load(model)
        except UserError as error:
            yield self._blank(str(error))
            return
        task = client.info["task"]
        panel = self._chat_panel if task == "generate" else self._classifier
        yield {
            self._status: f"$ {command}",
            self._loaded: model,
            self._second: gr.update(visible=client.info.get("texts") != 1),
            self._asking: self._t("Classify") if task == "classify" else self._t("Find"),
            self._classes: gr.update(visible=task == "classify"),
            self._found: gr.update(visible=task != "classify"),
            self._images: gr.update(visible="image" in client.info["modalities"]),
            panel: gr.update(visible=True),
        }

    def _unload(self) -> dict[Any, Any]:
        self._trial.unload()
        return self._blank(self._t("No model is loaded."))

    def _blank(self, status: str) -> dict[Any, Any]:
        hidden = {panel: gr.update(visible=False) for panel in (self._classifier, self._chat_panel)}
        forgotten = dict.fromkeys((self._loaded, self._classes, self._images))
        emptied = {self._second: "", self._found: "", self._messages: [], self._chat: []}
        return {self._status: status, **hidden, **forgotten, **emptied}

    def _add_classifier(self) -> None:
        t = self._t
        with gr.Row():
            with gr.Column():
                first = gr.Textbox(label=t("Text"), max_lines=10)
                self._second = gr.Textbox(label=t("Second text of the pair"), max_lines=10)
                self._asking = gr.Button(t("Classify"), variant="primary")
            self._classes = gr.Label(label=t("Prediction"), num_top_classes=10, elem_id="classes")
            self._found = console(t("Found in the text"), 12)
        gr.on(
            [self._asking.click, first.submit, self._second.submit],
            explained(self._classify),
            [self._loaded, first, self._second],
            [self._classes, self._found],
        )

    def _classify(self, model: str | None, first: str, second: str | None) -> dict[Any, Any]:
        client = self._trial.client(model)
        row = client.predict([first, second] if second else first)
        if row["truncated"]:
            gr.Warning(self._t("The text is longer than the model reads, and was truncated."))
        if "probabilities" not in row:
            return {self._found: "\n".join(_findings(row)) or self._t("none")}
        names = map(str, client.info["labels"])
        return {self._classes: dict(zip(names, row["probabilities"], strict=True))}

    def _add_chat(self) -> None:
        t = self._t
        with gr.Row():
            with gr.Column(scale=3):
                self._chat = gr.Chatbot(
                    label=t("Conversation"), render_markdown=False, buttons=[], elem_id="chat"
                )
                message = gr.Textbox(label=t("Message"), submit_btn=True, stop_btn=True)
            with gr.Column():
                self._images = gr.File(
                    label=t("Images for the next message"),
                    file_count="multiple",
                    file_types=list(IMAGE_SUFFIXES),
                    height=140,
                    elem_id="images",
                )
                system = gr.Textbox(label=t("System prompt"), lines=3)
                temperature = gr.Slider(0, 2, 0, step=0.05, label="temperature")
                most = gr.Slider(1, 4096, 512, step=1, label="max_new_tokens")
        replying = message.submit(
            explained(self._reply),
            [self._loaded, self._messages, message, self._images, system, temperature, most],
            [self._messages, self._chat, message, self._images],
            **QUIETLY,
        )
        message.stop(None, cancels=replying)
        self._chat.clear(list, None, self._messages, cancels=replying)

    def _reply(
        self,
        model: str,
        past: Messages,
        text: str,
        uploads: list[str] | None,
        system: str,
        temperature: float,
        most: int,
    ) -> Iterator[tuple[Any, ...]]:
        attached = [attachment(upload, self._workspace) for upload in uploads or ()]
        client, asked = self._trial.client(model), [*past, _message("user", text, attached)]
        prompt = [{"role": "system", "content": system or ""}, *_with("content", asked)]
        reply, boxes = "", ("", None)  # Emptied once, when the server has taken the message.
        for piece in client.stream(prompt, temperature=temperature, max_new_tokens=int(most)):
            reply += piece
            turns = [*asked, _message("assistant", reply, [])]
            yield turns, _with("shown", turns), *boxes
            boxes = gr.skip(), gr.skip()


def _findings(row: dict[str, Any]) -> Iterator[str]:
    if "embedding" in row:
        yield ", ".join(f"{value:.4f}" for value in row["embedding"])
    for entity in row.get("entities", ()):
        yield "{label}: {text}  [{start}, {end})".format(**entity)
    for triple in row.get("spo_list", ()):
        yield "{subject_text} → {predicate} → {object_text}".format(**triple)
    for mask in row.get("masks", ()):
        yield ", ".join("{token} {score:.3f}".format(**it) for it in mask["candidates"])
    if row.get("answer"):
        yield "{answer}  [{start}, {end})".format(**row)
    elif "score" in row and "answer" not in row:
        yield str(row["score"])


def _message(role: str, text: str, attached: list[Attachment]) -> dict[str, Any]:
    parts = [*(each.part for each in attached), {"type": "text", "text": text}]
    # With Markdown off, Gradio still takes a message for HTML.
    shown = "".join(each.preview for each in attached) + html.escape(text)
    return {"role": role, "content": parts, "shown": shown}


def _with(key: str, turns: Messages) -> Messages:
    return [{"role": turn["role"], "content": turn[key]} for turn in turns]
