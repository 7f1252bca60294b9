"""A trained `Reward` model as a Scorer, which may share its process with a training run."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from wenxin_appzoo.api.prediction import prepare_model
from wenxin_appzoo.common.runtime import device_in_use, load_paddle
from wenxin_appzoo.common.threads import turn
from wenxin_appzoo.data.conversations.feedback import RewardReader
from wenxin_appzoo.data.conversations.turns import Conversation, Turn
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.evaluation.completion import Completion
from wenxin_appzoo.evaluation.scorer import Scorer, Unscored
from wenxin_appzoo.evaluation.scorers.reward import RewardModelOptions

if TYPE_CHECKING:
    from wenxin_appzoo.inference.inference import Inference


class RewardModel(Scorer):
    Options = RewardModelOptions

    def __init__(self, options: RewardModelOptions) -> None:
        super().__init__(options)
        described = prepare_model(options.path, options.batch_size, {}, weights=False)
        if not isinstance(described.reader, RewardReader):
            raise ValueError(
                f"{options.path} is no reward model. Give the `path` of one that was trained with "
                'the model.type "Reward"'
            )
        self._reader, self._assets = described.reader, described.assets

    def check(self, row: Completion) -> None:
        self._encoded(row, ".")

    def score(self, completion: Completion) -> float | None:
        return self.score_batch([completion])[0]

    def score_batch(self, completions: Sequence[Completion]) -> Sequence[float | None]:
        rows, outcomes = {}, dict[int, float | Unscored]()
        for index, completion in enumerate(completions):
            try:
                rows[index] = self._encoded(completion, completion.answer)
            except ValueError as error:  # A policy may write anything.
                outcomes[index] = Unscored(error)
        if rows:
            load_paddle()
            from wenxin_appzoo.kernels.fast_paths import kept_random_state

            # A turn within a run's gives it back its device and threads.
            with turn(), kept_random_state():
                predictions = self._model.run(Examples.of(list(rows.values())))
            outcomes.update(zip(rows, (it["score"] for it in predictions), strict=True))
        return self.counted([outcomes[index] for index in range(len(completions))])

    @cached_property
    def _model(self) -> "Inference":
        """Beside any model that is running: the kernels' number of threads is the process's."""
        settings: dict[str, Any] = {}
        if device := device_in_use():
            settings["PADDLE_PLACE_TYPE"] = device.name.partition(":")[0]
            settings |= {"thread_num": device.threads} if device.threads else {}
        with load_paddle().amp.auto_cast(False):
            return prepare_model(self.options.path, self.options.batch_size, settings).start()

    def _encoded(self, row: Completion, answer: str) -> dict[str, Any]:
        messages = [*row.prompt, {"role": "assistant", "content": answer}]
        if answer.strip() or not (template := self._assets.template):
            record = self._reader.record_of({"messages": messages, "tools": list(row.tools)})
            return self._reader.parse(record, self._assets)
        # The reader refuses an empty reply. Unscored, it could beat one with a negative reward.
        ids = template.encode_whole(Conversation(list(map(Turn, messages)), list(row.tools)))
        return {"input_ids": ids[-self._assets.max_positions :]}
