"""Replies to prompts: one or many, whole or streamed."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from wenxin_appzoo.common.config.validation import checked
from wenxin_appzoo.common.device_memory import TO_PREDICT, explained
from wenxin_appzoo.common.files import write_json
from wenxin_appzoo.common.log import log
from wenxin_appzoo.common.spool import Spool, rereadable
from wenxin_appzoo.common.threads import in_turns
from wenxin_appzoo.data.conversations.keys import Json
from wenxin_appzoo.data.conversations.prompts import records_in
from wenxin_appzoo.data.conversations.reasoning import final_answer
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.data.images import images_of
from wenxin_appzoo.data.items import as_items, is_one_item
from wenxin_appzoo.data.reader import Record
from wenxin_appzoo.evaluation.overlap import text_scores
from wenxin_appzoo.inference.generation.constraint import Constraint
from wenxin_appzoo.inference.generation.grammar import constrain
from wenxin_appzoo.inference.generation.loop import decode
from wenxin_appzoo.inference.generation.options import Generation
from wenxin_appzoo.inference.generation.reply import Reply
from wenxin_appzoo.inference.generation.structure import Structure, require_usable
from wenxin_appzoo.inference.generation.thinking import TurnLayout
from wenxin_appzoo.inference.generation.tool_calls import BARE, CallFormat, calls_in
from wenxin_appzoo.inference.inference import Inference
from wenxin_appzoo.inference.options import GenerationInferenceOptions
from wenxin_appzoo.inference.prediction_columns import answer_first

_ESCAPES = str.maketrans({"\\": "\\\\", "\n": "\\n", "\r": "\\r", "\t": "\\t"})


class GenerationInference(Inference):
    """A prompt is a text, a list of messages, or a row in any SFT format.

    `settings` are keys of `inference.generation`.
    """

    Options = GenerationInferenceOptions
    runtime: Any
    reader: Any
    _warned: frozenset[str] = frozenset()

    def generate(self, prompts: Any, **settings: Any) -> Any:
        """The reply to one prompt, or a list of replies to a list of prompts."""
        outputs = [row["output"] for row in self.predict(prompts, **settings)]
        return outputs[0] if self._is_one_prompt(prompts) else outputs

    def predict(self, items: Any, **settings: Any) -> list[dict[str, Any]]:
        """For each prompt, its `output` and `finish_reason`."""
        options = self._settings(settings)
        items = [items] if self._is_one_prompt(items) else as_items(items, self.reader)
        return self.run(self._encode(items, options), False, options) if items else []

    def stream(self, prompt: Any, **settings: Any) -> Iterator[str]:
        """The reply to one prompt, in pieces as they settle."""
        options = self._settings(settings)
        batch = self._encode([prompt], options)
        return (text for _, _, text in self._decode(batch, options) if text)

    def run(
        self, examples: Examples, show_bar: bool = False, options: Generation | None = None
    ) -> list[dict[str, Any]]:
        options = options or self.options.generation
        replies = self.replies(examples, options, show_bar)
        rows: list[Json] = [
            {"output": it.text, "finish_reason": it.finish_reason} for it in replies
        ]
        if options.prompt_lookup_num_tokens:
            for row, reply in zip(rows, replies, strict=True):
                row |= {"drafted_tokens": reply.drafted, "accepted_tokens": reply.accepted}
        if options.tool_choice != "auto":
            format = CallFormat.of(self._assets_for(options).template) or BARE
            for row, tools in zip(rows, _tools_of(examples), strict=True):
                row["tool_calls"] = calls_in(final_answer(row["output"]), format, tools)
        return rows

    def replies(self, prompts: Examples, options: Generation, show_bar: bool) -> list[Reply]:
        replies = {}
        with tqdm(total=len(prompts), unit="row", disable=None if show_bar else True) as bar:
            for batch in self.batches(prompts):
                for index, reply, _ in self._decode(prompts.take(batch), options):
                    replies[batch[index]] = reply
                    bar.update(reply.finish_reason is not None)
        return [replies[row] for row in np.arange(len(prompts))]

    def as_text(self, prediction: dict[str, Any]) -> str:
        return prediction["output"].translate(_ESCAPES)

    def as_columns(self, prediction: dict[str, Any]) -> dict[str, Any]:
        return answer_first(prediction, "output")

    def write(self, records: Iterable[Record], predictions: Sequence[dict[str, Any]]) -> Path:
        """Rows that end with a reply are also scored against it, with no reasoning in either."""
        records = rereadable(records)
        path = super().write(records, predictions)
        scores_path = path.with_name(f"{path.name}.scores.json")
        wanted = Spool(map(self.reader.reference, records))
        if references := Spool(final_answer(it) for it in wanted if it is not None):
            pairs = zip(predictions, wanted, strict=True)
            outputs = Spool(final_answer(row["output"]) for row, it in pairs if it is not None)
            scores = {"rows": len(references), **text_scores(outputs, references)}
            write_json(scores_path, scores)
            log.info(f"Against the references: {json.dumps(scores)}")
        else:
            scores_path.unlink(missing_ok=True)  # They were those of the output just replaced.
        if cut := sum(row["finish_reason"] == "length" for row in predictions):
            log.warning(f"{cut} of {len(predictions)} replies were cut at a length limit.")
        if self.options.generation.prompt_lookup_num_tokens:
            keys = "drafted_tokens", "accepted_tokens"
            drafted, accepted = (sum(row.get(key, 0) for row in predictions) for key in keys)
            log.info(f"Prompt lookup drafted {drafted} tokens, of which {accepted} were accepted.")
        return path

    def _encode(self, prompts: list[Any], options: Generation) -> Examples:
        return self.reader.encode_items(prompts, self._assets_for(options))

    def _assets_for(self, options: Generation) -> Any:
        return self.assets.thinking(options.enable_thinking)

    def _constraints(self, batch: Examples, options: Generation) -> Iterator[Constraint | None]:
        assets = self._assets_for(options)
        for prompt, tools in zip(batch.each("input_ids"), _tools_of(batch), strict=True):
            if structure := Structure.of(options, tools):
                format = CallFormat.of(assets.template) if tools else None
                yield constrain(structure, assets, TurnLayout.after(prompt, assets), format)
            else:
                yield None

    def _decode(self, batch: Examples, options: Generation) -> Iterator[tuple[int, Reply, str]]:
        filters = options.top_k > 0 or options.top_p < 1 or options.min_p
        if filters and not options.temperature:
            self._warn("min_p, top_k and top_p have no effect at temperature 0, which is greedy.")
        if options.prompt_lookup_num_tokens and not self.runtime.verifies_drafts:
            self._warn(
                "prompt_lookup_num_tokens has no effect in a static graph, which gives only its "
                "last token's logits. Set inference.runtime to eager, without turn_on_trt."
            )
        limit = min(self.reader.options.config.max_seq_len or self.max_length, self.max_length)
        prompts = [ids.tolist() for ids in batch.each("input_ids")]
        rows = images_of(batch), list(self._constraints(batch, options))
        with explained("while generating", TO_PREDICT):
            pieces = decode(self.runtime, self.assets, prompts, options, limit, *rows)
            yield from in_turns(pieces, self._paddle_device)

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            log.warning(message)
            self._warned |= {message}

    def _settings(self, settings: dict[str, Any]) -> Generation:
        if isinstance(settings.get("stop"), str):
            settings = settings | {"stop": [settings["stop"]]}
        options = checked(Generation, asdict(self.options.generation) | settings, "generation")
        require_usable(options, self.assets)
        return options

    def _is_one_prompt(self, prompts: Any) -> bool:
        if isinstance(prompts, list) and prompts:
            return all(isinstance(item, dict) and "role" in item for item in prompts)
        return is_one_item(prompts, self.reader)


def _tools_of(examples: Examples) -> list[list[Json]]:
    """Of each row. A user's Reader may give none."""
    if "record_json" in examples.names:
        return [record["tools"] for record in records_in(examples)]
    if "tools" not in examples.names:
        return [[]] * len(examples)
    return [json.loads(row.tobytes()) for row in examples.each("tools")]
