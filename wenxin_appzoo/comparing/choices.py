"""Multiple choice: a model's answer is the letter that it finds likeliest."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from wenxin_appzoo.comparing.candidates import Candidate, Loaded
from wenxin_appzoo.comparing.evaluation import Evaluation
from wenxin_appzoo.comparing.request import Request
from wenxin_appzoo.comparing.results import Mean, Place, Results, Row, places_of, units_of
from wenxin_appzoo.data.choices.files import LETTERS, read_questions
from wenxin_appzoo.data.choices.prompts import continuations, lettered, style_of
from wenxin_appzoo.data.choices.shots import find_shots
from wenxin_appzoo.data.continuations import Continuation, continuing
from wenxin_appzoo.data.options import ReaderConfig


class ChoiceEvaluation(Evaluation):
    def __init__(
        self, candidate: Candidate, request: Request, path: str, keys: Mapping[str, Any]
    ) -> None:
        super().__init__(candidate, request)
        self.kind = f"multiple choice, {request.shots}-shot"
        config = request.reader_config(ReaderConfig, path, keys)
        questions, report = read_questions(config)
        self._note_skipped(report)
        shots = find_shots(questions, request.shots, request.shots_from, config)
        solved = {(it.text, it.choices) for own in shots.values() for it in own}
        style, limit = style_of(questions), self._limit(config)
        self._asked: dict[Place, tuple[list[Continuation], int]] = {}
        places = places_of((it.path, it.line) for it in questions)
        for place, question in zip(places, questions, strict=True):
            prompt = style.prompt(question, shots[question.subject])
            choices = continuing(prompt, continuations(question), self.assets.tokenizer)
            if (question.text, question.choices) in solved:
                self.left_out[place] = "it is one of the few-shot examples"
            elif (length := max(it.positions for it in choices)) > limit:
                fewer = "; lower --shots" * bool(request.shots)
                self.left_out[place] = f"the prompt takes {length} tokens, and {limit} fit{fewer}"
            else:
                self._asked[place] = choices, question.answer
                shown = {"question": question.text, "choices": "\n".join(lettered(question))}
                shown["answer"] = LETTERS[question.answer]
                self.rows[place] = Row(shown, [question.text], question.choices)

    def score(self, loaded: Loaded, places: Sequence[Place]) -> Results:
        choices, answers = zip(*(self._asked[place] for place in places), strict=True)
        rows = list(map(np.array, self._log_probs(loaded, choices)))
        picked = np.array([row.argmax() for row in rows])
        shares = [
            np.exp(row[it] - np.logaddexp.reduce(row))
            for row, it in zip(rows, answers, strict=True)
        ]
        outputs = [
            {"answer": LETTERS[index], "log_likelihoods": row.tolist()}
            for index, row in zip(picked, rows, strict=True)
        ]
        scores = {"acc": 1.0 * (picked == answers), "answer_prob": np.array(shares)}
        units = units_of((self.rows[it].inputs, self.rows[it].choices) for it in places)
        return Results(
            {name: Mean(values) for name, values in scores.items()}, outputs, units=units
        )

    def _limit(self, config: ReaderConfig) -> int:
        return min(config.max_seq_len or self.assets.max_positions, self.assets.max_positions)
