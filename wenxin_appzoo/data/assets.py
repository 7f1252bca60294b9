"""A model's tokenizer, labels, chat template and image settings."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from itertools import groupby
from typing import Any

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.data.conversations.template import ChatTemplate
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.data.images import ImageSettings
from wenxin_appzoo.data.labels import Labels
from wenxin_appzoo.data.tokenizers import Tokenizer


@dataclass(frozen=True)
class Assets:
    """These travel with the weights, so that training and prediction encode alike."""

    tokenizer: Tokenizer
    max_positions: int
    labels: Labels = Labels(())
    template: ChatTemplate | None = None
    end_ids: frozenset[int] = frozenset()  # The tokens that stop generation.
    end_target: int | None = None  # What is learned in place of the template's end token.
    companions: dict[str, bytes] = field(default_factory=dict)  # Files for other tools' tokenizers.
    sampling: dict[str, Any] = field(default_factory=dict)  # The base's defaults, for other tools.
    takes_pairs: bool = True
    images: ImageSettings | None = None  # For a vision-language model.

    def require_fit(self, examples: Examples) -> None:
        if not self.takes_pairs and (examples["token_type_ids"] > 0).any():
            raise UserError("This model has one segment embedding, so it takes no pairs of texts.")

    def thinking(self, enabled: bool | None) -> "Assets":
        """The same, with another `enable_thinking` for the chat template."""
        return replace(self, template=self.template and self.template.thinking(enabled))

    def generation_config(self) -> dict[str, Any]:
        """For other tools' `generation_config.json`."""
        ids = {"eos_token_id": sorted(self.end_ids), "pad_token_id": self.tokenizer.pad_id}
        return self.sampling | ids

    def readable(self, ids: Iterable[int]) -> str:
        """Decoded for people. An image's tokens are counted, as thousands would hide the text."""
        placeholder = self.images.token_id if self.images else None
        return "".join(
            f"[{len(list(run))} image tokens]" if is_image else self.tokenizer.decode(list(run))
            for is_image, run in groupby(map(int, ids), lambda token: token == placeholder)
        )

    def describe(self) -> list[Any]:
        """All that they contribute to encoding, as JSON."""
        # The settings hold the chat template, and the special tokens that it may write.
        tokenizer = self.tokenizer.fingerprint, self.tokenizer.settings
        return [
            tokenizer,
            self.max_positions,
            self.labels.names,
            self.labels.stated,
            sorted(self.end_ids),
            self.end_target,
            self.images and asdict(self.images),
        ]
