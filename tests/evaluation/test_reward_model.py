"""A trained reward model as a Scorer, alone and inside a run."""

import paddle
import pytest

import wenxin_appzoo as wenxin
from tests.feedback import write_feedback_tasks
from tests.language import write_language_tasks
from tests.scoring import reply, scorers, scores
from tests.servers import ask
from tests.support import assert_same_weights, last_weights
from tests.thinking import DATA
from wenxin_appzoo.common.runtime import device_in_use, threads_in_use
from wenxin_appzoo.kernels import native

TEXTS = ["blue", "no idea", "<think>hm</think>blue", "", "<think>never ends", "</s>白" * 50]
REPLIES = [reply(text, prompt=ask("sky")) for text in TEXTS]


@pytest.fixture(scope="module")
def block(tmp_path_factory, decoder):
    folder = tmp_path_factory.mktemp("reward")
    write_language_tasks(folder, decoder)
    write_feedback_tasks(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        wenxin.train("reward.json", [f"{DATA}.epoch=5"])
    return {"type": "RewardModel", "path": str(folder / "run")}


def test_it_gives_the_models_own_scores_and_scores_an_empty_reply(block):
    good, bad, thought, empty, unfinished, long = scores(block, REPLIES)
    own = wenxin.load(block["path"]).predict([("sky", "blue"), ("sky", "no idea")])
    assert [good, bad] == pytest.approx([it["score"] for it in own], abs=1e-5) and good > bad
    assert None not in (empty, long)
    assert [thought, unfinished] == pytest.approx([good, empty], abs=1e-5)


def test_another_kind_of_model_or_too_long_a_prompt_is_refused(block, decoder):
    with pytest.raises(wenxin.UserError, match="is no reward model"):
        scorers(block | {"path": str(decoder)})
    with pytest.raises(wenxin.UserError, match=r"dev.jsonl:3: .* leaves no room for the reply"):
        scorers(block).check(reply("", prompt=ask("a" * 200)))


def test_it_leaves_a_run_as_it_would_have_been(block, own_classes, language_tasks, monkeypatch):
    listed, found, threads = scorers(block), [], []
    # Each model that loads tells the kernels a number of threads, which is the whole process's.
    monkeypatch.setattr(
        native, "threads_in_use", lambda: threads.append(threads_in_use()) or threads[-1]
    )

    def state():
        return device_in_use(), paddle.is_grad_enabled(), paddle.is_autocast_enabled()

    @wenxin.register
    class Rating(wenxin.Callback):
        def on_batch_begin(self, batch, weight):  # Dropout has been seeded by now.
            before = state()
            found.append(listed.score(REPLIES)[:, 0].tolist())
            assert state() == before

    settings = ['model.lora={"dropout": 0.5}', "trainer.thread_num=3", f"{DATA}.epoch=2"]
    wenxin.train("sft.json", [*settings, 'trainer.callbacks=[{"type": "Rating"}]'])
    assert set(threads) == {3}
    wenxin.train("sft.json", [*settings, "trainer.output_path=plain"])
    assert_same_weights(last_weights("run"), last_weights("plain"))
    assert found == [pytest.approx(scores(block, REPLIES), abs=1e-5)] * 4
