"""Log-likelihoods against lm-evaluation-harness with `transformers`, on local data."""

from pathlib import Path

import datasets
import lm_eval
import numpy as np
import pytest
import yaml
from lm_eval.api.instance import Instance
from lm_eval.api.registry import get_model
from lm_eval.api.task import ConfigurableTask
from lm_eval.models.huggingface import HFLM
from tokenizers import Tokenizer, processors

import wenxin_appzoo as wenxin
from tests.choices import questions, write_questions
from tests.language import write_decoder
from tests.support import read, write
from wenxin_appzoo.data.choices import subjects
from wenxin_appzoo.harness import WenxinLM
from wenxin_appzoo.inference.generation import decoding
from wenxin_appzoo.kernels import native

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TASKS = Path(lm_eval.__file__).parent / "tasks"
MMLU = "mmlu/default/mmlu_world_religions.yaml"
# The harness's task, the language, and our two files as they are published.
LAYOUTS = {
    "mmlu": (MMLU, "en", "test/world_religions_test.csv", "dev/world_religions_dev.csv"),
    "hub": (MMLU, "en", "world_religions_test.jsonl", "world_religions_dev.jsonl"),
    "ceval": ("ceval/ceval-valid_law.yaml", "zh", "val/law_val.csv", "dev/law_dev.csv"),
    "cmmlu": ("cmmlu/cmmlu_anatomy.yaml", "zh", "test/anatomy.csv", "dev/anatomy.csv"),
}

pytestmark = pytest.mark.usefixtures("one_thread")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Like Llama's, its tokenizer opens each text with a token."""
    folder = write_decoder(tmp_path_factory.mktemp("tiny"), max_position_embeddings=700)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    write(folder / "tokenizer.json", tokenizer.to_str())
    settings = folder / "tokenizer_config.json"
    write(settings, read(settings) | {"bos_token": "<s>"})
    return str(folder)


def theirs(model):
    return HFLM(model, device="cpu", dtype="float32", batch_size=1)


def their_task(name, asked, shots):
    """The harness's own definition, on these questions."""

    def split(rows):
        return datasets.Dataset.from_list(
            [
                {"question": q, "Question": q, "choices": c, "Answer": "ABCD"[a]}
                | {"answer": a if name == MMLU else "ABCD"[a], **dict(zip("ABCD", c, strict=True))}
                for q, c, a in rows
            ]
        )

    own = yaml.safe_load((TASKS / name).read_text(encoding="utf-8"))
    config = yaml.safe_load(
        (TASKS / name).with_name(own.pop("include")).read_text(encoding="utf-8")
    )
    splits = {"dev": split(shots), config.get("test_split", "val"): split(asked)}
    local = {"custom_dataset": lambda **_: datasets.DatasetDict(splits), "num_fewshot": len(shots)}
    return ConfigurableTask(config=config | own | local)


def by_harness(model, task):
    result = lm_eval.evaluate(model, {task.config.task: task}, bootstrap_iters=0)
    samples = sorted(result["samples"][task.config.task], key=lambda it: it["doc_id"])
    found = [[choice[0] for choice in it["filtered_resps"]] for it in samples]
    return np.array(found), result["results"][task.config.task]["acc,none"]


def assert_compare_equals_harness(model, layout, count, shots, atol):
    name, language, test, dev = LAYOUTS[layout]
    asked, solved = questions(count, language), questions(shots + 1, language, seed=1)
    write_questions(test, asked, layout)
    write_questions(dev, solved, layout)
    result = wenxin.compare([model, model], test, shots=shots, batch_size=4, rows="rows.jsonl")
    ours = [row["models"][0]["output"]["log_likelihoods"] for row in read("rows.jsonl")]
    wanted, accuracy = by_harness(theirs(model), their_task(name, asked, solved[:shots]))
    np.testing.assert_allclose(ours, wanted, atol=atol)
    assert result["data"][0]["scores"]["acc"]["values"][0] == pytest.approx(accuracy)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_published_files_get_the_harnesss_log_likelihoods(here, tiny, layout):
    assert_compare_equals_harness(tiny, layout, 10, shots=2, atol=1e-4)


def test_so_does_a_real_model(here):
    assert_compare_equals_harness(SMOLLM, "cmmlu", 2, shots=1, atol=1e-3)


def test_the_subjects_have_the_harnesss_names():
    for names, file in ((subjects.CEVAL, "ceval/ceval-valid_"), (subjects.CMMLU, "cmmlu/cmmlu_")):
        tasks = [
            yaml.safe_load(it.read_text(encoding="utf-8")) for it in TASKS.glob(f"{file}*.yaml")
        ]
        assert len(tasks) == len(names)
        assert all(f"关于{names[it['dataset_name']]}的" in it["description"] for it in tasks)


def requests(*arguments):
    return [Instance("loglikelihood", {}, each, index) for index, each in enumerate(arguments)]


@pytest.mark.parametrize("compiled", [True, False])
def test_the_adapter_scores_as_the_harnesss_own_model(tiny, compiled, monkeypatch):
    if not compiled:  # The KV cache is then the one that a GPU has.
        monkeypatch.setattr(native, "library", None)
    ours, reference = WenxinLM(tiny, batch_size=3), theirs(tiny)
    long = "".join(f"{n} is a number. " for n in range(60))
    greedy = reference.generate_until(requests(("ab", {"max_gen_toks": 1, "until": []})))[0]
    pairs = [(long[:n], ending) for n in (5, 90, 91, 600, 900) for ending in ("x", "yes", "no way")]
    pairs = requests(*pairs, ("", "alone"), ("<s>open ", "end"), ("a", long[:690]), ("ab", greedy))
    found, wanted = (np.array(it.loglikelihood(pairs), float) for it in (ours, reference))
    np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-4)
    texts = requests(("short",), (long * 2,))
    found, wanted = (it.loglikelihood_rolling(texts) for it in (ours, reference))
    np.testing.assert_allclose(found, wanted, rtol=1e-5)


def test_what_questions_share_is_computed_once(tiny, monkeypatch):
    fed, feed = [], decoding.EagerDecoding.feed

    def counted(self, tokens, **options):
        fed.extend(map(len, tokens))
        return feed(self, tokens, **options)

    monkeypatch.setattr(decoding.EagerDecoding, "feed", counted)
    pairs = [(f"{'shot ' * 40}{question}?", letter) for question in "abcdef" for letter in "ABCD"]
    WenxinLM(tiny, batch_size=2).loglikelihood(requests(*pairs))
    assert sum(fed) == 1 + 200 + 6 * 2


def test_the_adapter_generates_and_writes_chats_as_the_harnesss_own_model(tiny):
    ours, reference = get_model("wenxin").create_from_arg_string(f"pretrained={tiny}"), theirs(tiny)
    plain = {"max_gen_toks": 12, "until": [], "do_sample": False}
    (whole,) = reference.generate_until(requests(("sky", plain)))
    stop = next(it for it in whole[1:] if it.isascii())
    asked = requests(("sky", plain), ("sky", plain | {"until": [stop]}), ("grass " * 150, plain))
    assert ours.generate_until(asked) == reference.generate_until(asked)
    chat = [{"role": "user", "content": "sky?"}, {"role": "assistant", "content": "It is "}]
    for turns, opens_reply in ((chat[:1], True), (chat, False)):
        wanted = reference.apply_chat_template(turns, opens_reply)
        assert ours.apply_chat_template(turns, opens_reply) == wanted
    assert ours.chat_template(True) == reference.chat_template(True)


def test_the_harness_drives_the_adapter(tiny):
    task = their_task(MMLU, questions(3), questions(1, seed=1))
    found, wanted = (by_harness(it, task)[0] for it in (WenxinLM(tiny), theirs(tiny)))
    np.testing.assert_allclose(found, wanted, atol=1e-4)
