"""Static graphs in oneDNN. A test of one of Paddle's faults fails once a release has mended it."""

import itertools
import re
import sys
from pathlib import Path

import numpy as np
import paddle.inference
import pytest

import wenxin_appzoo as wenxin
from tests.experts import write_experts
from tests.support import ROOT, read, shell
from tests.zoo import QUIET, write_zoo_encoder
from wenxin_appzoo.checkpoints.sentence_transformers import POOLING_FLAGS
from wenxin_appzoo.inference import onednn
from wenxin_appzoo.inference.probes import in_rows_of, sequences_in_a_row, synthetic_rows
from wenxin_appzoo.webui.workspace import EXAMPLES

pytestmark = pytest.mark.skipif(
    not paddle.inference.Config().onednn_enabled(), reason="This Paddle has no oneDNN."
)
of_this_paddle = pytest.mark.skipif(paddle.__version__ != "3.3.1", reason="A fault of 3.3.1.")

POOLED = (
    f"model.pooling={'+'.join(POOLING_FLAGS)}",
    'model.dense=[{"size": 8, "activation": "sigmoid"}]',
)
# Between them, these have every operation that oneDNN is used with.
KINDS = {
    "Classification": ("gelu", ()),
    "Tagging": ("gelu_new", ()),
    "TowerMatching": ("gelu", ()),
    "Embedding": ("relu", POOLED),
    "BagOfWordsRanking": (None, ()),
    "TextCnn": (None, ()),
}
# Rows and lengths that equal 1, each other, the heads or the width are where broadcasts go wrong.
SHAPES = [*itertools.product([1, 2, 3, 16, 32], [2, 3, 16, 32]), (1, 128), (7, 127)]


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("graphs")
    for kind, (activation, settings) in (KINDS | {"MaskedLM": ("gelu", ())}).items():
        settings = [*settings, *(f"trainer.{key}={it}".lower() for key, it in QUIET.items())]
        settings += "trainer.max_steps=2", "trainer.max_eval_batches=1"
        settings += (
            f"trainer.output_path={folder}/run{kind}",
            "model.optimization.learning_rate=0.01",
        )
        if activation:
            base = write_zoo_encoder(folder / f"base{kind}", hidden_act=activation)
            settings.append(f"model.pretrained={base}")
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(EXAMPLES[kind].parents[1])
            wenxin.train(EXAMPLES[kind], settings)
        wenxin.export(folder / f"run{kind}", folder / kind, "paddle")
    wenxin.export(write_experts(folder / "experts"), folder / "decoder", "paddle")
    return folder


def assert_equals_eager(export, shapes=SHAPES):
    graph, eager = (wenxin.load(export, runtime=it, thread_num=1) for it in ("graph", "eager"))
    for rows, length in shapes:
        lengths = [length, *np.random.default_rng(0).integers(1, length + 1, rows - 1)]
        batch = synthetic_rows(eager.assets, lengths)
        if (sequences := sequences_in_a_row(export)) > 1:
            batch = in_rows_of(sequences, batch)
        np.testing.assert_allclose(graph.runtime(batch), eager.runtime(batch), atol=2e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_a_graph_in_onednn_equals_the_network_at_many_shapes(exports, said, capfd, kind):
    assert_equals_eager(exports / kind)
    assert "oneDNN is on." in said() and not capfd.readouterr().out


def test_onednn_is_trusted_only_with_the_operations_of_those_graphs(exports):
    tried = (onednn.operations_of(read(exports / kind / "model.json")) for kind in KINDS)
    assert set().union(*tried) == onednn.TRIED_OPERATIONS


@pytest.mark.parametrize("kind, reason", [("MaskedLM", "nonzero"), ("decoder", "generating")])
def test_other_graphs_run_without_it(exports, said, kind, reason):
    wenxin.load(exports / kind, runtime="graph")
    assert re.search(f"oneDNN is off: .*{reason}", said())


def test_a_batch_is_run_in_parts_that_are_padded_less(exports, monkeypatch):
    model, shapes = wenxin.load(exports / "Tagging", runtime="graph", thread_num=1), []
    copy = paddle.inference.Tensor.copy_from_cpu
    monkeypatch.setattr(
        paddle.inference.Tensor,
        "copy_from_cpu",
        lambda to, x: (shapes.append(x.shape), copy(to, x)),
    )
    model.runtime(synthetic_rows(model.assets, [120] * 6 + [20] * 6))
    assert set(shapes) == {(6, 120), (6, 20)}


@of_this_paddle
def test_the_inplace_pass_spoils_a_decoder_and_the_probes_show_it(
    exports, said, capfd, monkeypatch
):
    monkeypatch.setattr(onednn, "obstacle", lambda *_: None)
    monkeypatch.setattr(onednn, "in_small_batches", lambda runtime, _: runtime)
    wenxin.load(exports / "decoder", runtime="graph")
    assert "oneDNN is on." in said()
    assert "ReduceMeanCheck" in capfd.readouterr().out  # Which is why `mean` is not trusted.
    monkeypatch.setattr(paddle.inference.Config, "delete_pass", lambda *_: None)
    graph, eager = (wenxin.load(exports / "decoder", runtime=it) for it in ("graph", "eager"))
    assert "oneDNN is off: with it, the graph does not reproduce" in said()
    assert graph.generate("sky", max_new_tokens=4) == eager.generate("sky", max_new_tokens=4)
    assert "delete inplace_pass" in (exports / "decoder/README.md").read_text()


@pytest.mark.parametrize("fault", [lambda x: 0 * x, lambda x: x[[]][0]], ids=["wrong", "raises"])
def test_a_fault_with_a_single_row_turns_it_off(exports, said, monkeypatch, fault):
    copy, settings = paddle.inference.Tensor.copy_from_cpu, []
    create = paddle.inference.create_predictor

    def faulty(to, x):
        copy(to, fault(x) if settings[-1] and len(x) == 1 else x)

    def noted(config):
        settings.append(config.onednn_enabled())
        return create(config)

    monkeypatch.setattr(paddle.inference, "create_predictor", noted)
    monkeypatch.setattr(paddle.inference.Tensor, "copy_from_cpu", faulty)
    assert_equals_eager(exports / "Classification", [(1, 9)])
    assert settings == [True, False] and "oneDNN is off: with it" in said()


@of_this_paddle
@pytest.mark.slow
def test_with_the_documented_settings_an_empty_matmul_crashes(exports, here):
    """Which is why `nonzero` is not trusted."""
    page = (ROOT / "docs/inference.md").read_text(encoding="utf-8")
    settings = re.search(r"```python\n(config = paddle.inference.*?)```", page, re.DOTALL)[1]
    program = ["import paddle.inference, resource"]
    program.append("resource.setrlimit(resource.RLIMIT_CORE, (0, 0))")
    program.append(settings.replace("deploy", str(exports / "MaskedLM")))
    program.append("predictor = paddle.inference.create_predictor(config)")
    for token in (3, 9):  # [MASK], and another.
        program.append(
            f"predictor.run([paddle.full([1, 4], it, 'int64') for it in ({token}, 0, 1)])"
        )
        program.append(f"print('Ran {token}', flush=True)")
    Path("deploy.py").write_text("\n".join(program))
    done = shell(sys.executable, "deploy.py", check=False)
    assert done.returncode < 0 and "Ran 3" in done.stdout and "Ran 9" not in done.stdout
