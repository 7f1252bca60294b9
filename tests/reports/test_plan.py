"""`wenxin plan`."""

import gc
import re
import shutil
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from tests.experts import MOE, VL
from tests.language import DECODER
from tests.models_hub.conftest import serving
from tests.support import ENCODER, TASKS, shell, write
from wenxin_appzoo import Callback, register
from wenxin_appzoo.api import plan
from wenxin_appzoo.api.planning import read_run
from wenxin_appzoo.cli import main
from wenxin_appzoo.config import load_config
from wenxin_appzoo.kernels.cpu import chosen_build
from wenxin_appzoo.models_hub import ernie_sizes
from wenxin_appzoo.parallel.layout import layer_sizes, why_unsupported
from wenxin_appzoo.reports.memory import activations, search, state
from wenxin_appzoo.reports.memory.activations import Tokens
from wenxin_appzoo.reports.memory.estimate import Estimator
from wenxin_appzoo.reports.memory.parameters import count, layers_of
from wenxin_appzoo.reports.memory.workload import GB


def decoder_of(family, vocabulary, hidden, inner, layers, heads, groups, positions, **rest):
    return {
        "model_type": family,
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": groups,
        "max_position_embeddings": positions,
        **rest,
    }


QWEN = decoder_of("qwen2", 152064, 8192, 29568, 80, 64, 8, 32768)
ERNIE = decoder_of("ernie4_5", 103424, 1024, 3072, 18, 16, 2, 131072, head_dim=128)
SMOL = decoder_of("llama", 49152, 576, 1536, 30, 9, 3, 8192, tie_word_embeddings=True)
WIDE_ENCODER = ENCODER | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24}
TWO_STACKS = ENCODER | {
    "model_type": "ernie3",
    "num_hidden_layers": 3,
    "num_sharing_layers": 2,
    "branch_hidden_size": 8,
    "branch_num_attention_heads": 2,
}
READER, PARALLEL = "dataset_reader.train_reader.config", "trainer.parallel"
OFFLOAD = f"{PARALLEL}.offload_optimizer=true"
BF16 = [f"model.optimization.{it}_dtype=bf16" for it in ("moments", "master")]
ONE = f"{PARALLEL}.dp_size=1"
CARD, SEEING = "trainer.precision=bf16", "model.freeze_vision_tower=false"


@pytest.fixture(autouse=True)
def no_stated_device(here, monkeypatch):
    monkeypatch.delenv("PADDLE_PLACE_TYPE", raising=False)


def config_for(network):
    """Its data does not exist."""
    write("network.json", network)
    config = {
        "dataset_reader": {"train_reader": {"config": {"data_path": "absent", "max_seq_len": 512}}},
        "model": {
            "type": "Classification" if "hidden_act" in network else "Sft",
            "config_path": "network.json",
        },
    }
    return str(write("plan.json", config))


def run_of(config, overrides=(), devices=1):
    return read_run(load_config(config, overrides, "plan"), devices)


def stages_of(network, *overrides, devices=1):
    work, setup = run_of(config_for(network), overrides, devices)
    return Estimator(work).stages(setup)


def built(network, overrides):
    from wenxin_appzoo.adapters.adapter import attach_adapters
    from wenxin_appzoo.common.registry import MODELS
    from wenxin_appzoo.data.assets import Assets
    from wenxin_appzoo.data.labels import Labels

    config = load_config(config_for(network), overrides, "plan")
    work, options = read_run(config, 1)[0], config.model()
    assets = Assets(
        None, 40, Labels(tuple(map(str, range(getattr(options, "num_labels", None) or 2))))
    )
    model = MODELS.find(options.type)(options, work.network, assets)
    if work.lora:
        for parameter in model.network.parameters():
            parameter.stop_gradient = True
        attach_adapters(model, work.network, work.lora)
    return work, model


def offers(text):
    return [line.split() for line in text.splitlines() if re.match(r"  [\w.]+=", line)]


@pytest.mark.parametrize(
    ("network", "overrides"),
    [
        (DECODER, []),
        (DECODER | {"tie_word_embeddings": False, "attention_bias": True, "mlp_bias": True}, []),
        (DECODER | {"model_type": "qwen2"}, ["model.lora.rank=3"]),
        (DECODER | {"model_type": "ernie4_5", "head_dim": 16}, ['model.lora.targets=["v_proj"]']),
        (MOE | {"tie_word_embeddings": False}, []),
        (MOE | {"moe_num_shared_experts": 0}, ["model.lora.rank=3"]),
        (MOE, ['model.lora.targets=["experts.up_proj","k_proj"]']),
        (VL, []),
        (VL, [SEEING]),
        (VL, ["model.lora.rank=2"]),
        (VL, ["model.lora.rank=2", SEEING]),
        (ENCODER | {"use_task_id": True}, ["model.num_labels=5"]),
        (ENCODER, ['model.lora.targets=["query","output.dense"]']),
        (TWO_STACKS, []),
        (TWO_STACKS, ["model.lora.rank=2"]),
        (TWO_STACKS, ["model.train_shared_stack=false"]),
    ],
)
def test_the_counts_are_those_of_the_built_model(network, overrides):
    work, model = built(network, overrides)
    sizes = [(int(p.size), not p.stop_gradient) for p in model.parameters()]
    assert count(work) == (sum(n for n, _ in sizes), sum(n for n, trainable in sizes if trainable))
    if work.network.can_generate:
        learning = [sum(w.size for w in layer.weights if w.trainable) for layer in layers_of(work)]
        cut = layer_sizes(work.network, work.lora)
        assert [sum(learning[: 1 - len(cut)]), *learning[1 - len(cut) :]] == cut


@pytest.mark.parametrize(
    ("network", "published"), [(QWEN, 72_706_203_648), (ERNIE, 360_748_032), (SMOL, 134_515_008)]
)
def test_the_counts_are_the_published_ones(network, published):
    assert count(run_of(config_for(network))[0]) == (published, published)
    [memory] = stages_of(network, CARD)
    assert memory.gradients == memory.optimizer / 2 == 4 * published
    [lean] = stages_of(network, CARD, "model.dtype=fp32")
    assert lean.weights == 4 * published
    assert memory.weights == pytest.approx(6 * published, rel=0.01)  # With the working copies.


@pytest.mark.parametrize("lora", ["null", '{"rank": 2}'])
def test_a_layer_keeps_what_paddle_allocates_for_it(lora):
    import paddle

    from wenxin_appzoo.kernels.attention import Packed
    from wenxin_appzoo.kernels.causal import SharedPrefix
    from wenxin_appzoo.kernels.rotary import Angles

    text = VL["text_config"] | {"moe_intermediate_size": [256, 8]}
    cpu = "trainer.PADDLE_PLACE_TYPE=cpu"
    work, model = built(VL | {"text_config": text}, [cpu, SEEING, f"model.lora={lora}"])
    if work.kernels != "compiled" or paddle.get_device() != "cpu":
        pytest.skip("The terms are exact only for the compiled kernels.")
    network, layers, tokens = model.network, layers_of(work), 256
    places, turns = paddle.arange(tokens), paddle.ones([4 * tokens, 1, 4])
    context = network.context(places, SharedPrefix(np.array([[tokens]])), places)
    allocated = partial(paddle.base.core.host_memory_stat_current_value, "Allocated", 0)
    for layer, module, rows, rest in (
        (
            layers[1],
            network.tower.blocks[0],
            4 * tokens,
            (Angles(turns, turns), Packed(np.r_[4 * tokens])),
        ),
        (layers[4], network.resampler, 4 * tokens, ()),
        (layers[6], network.blocks[1], tokens, (context,)),
    ):
        states = paddle.randn([rows, layer.hidden if rows == tokens else 16])
        states.stop_gradient = False
        gc.collect()
        before, output = allocated(), module(states, *rest)
        kept = activations.need_of(work, layer, Tokens(tokens), recompute=False).kept
        assert allocated() - before == pytest.approx(kept, rel=0.1), layer.kind
        del output


def test_the_chunks_are_those_of_the_kernels():
    from wenxin_appzoo.kernels import flat, log_probs, plain_attention
    from wenxin_appzoo.parallel import shards

    assert (state.BUCKET, state.CHUNK) == (shards.BUCKET, flat.CHUNK)
    assert activations.LOGITS_AT_ONCE == log_probs.LOGITS_AT_ONCE
    assert activations.LOGITS_AT_ONCE_ON_DEVICE == log_probs.LOGITS_AT_ONCE_ON_DEVICE
    assert activations.QUERIES_AT_ONCE == plain_attention.QUERIES_AT_ONCE


@pytest.mark.parametrize(
    ("settings", "each"),
    [
        ([], [(4, 4, 8, 0), (4, 4, 2, 0), (4, 1, 2, 0), (1, 1, 2, 0)]),
        ([CARD], [(6, 4, 8, 0), (3, 4, 2, 0), (3, 1, 2, 0), (1, 1, 2, 0)]),
        ([CARD, OFFLOAD], [(6, 4, 0, 8), (2, 4, 0, 3), (2, 1, 0, 3), (1, 1, 0, 2)]),
        ([CARD, *BF16], [(2, 2, 4, 0), (2, 2, 1, 0), (2, 0.5, 1, 0), (0.5, 0.5, 1, 0)]),
        (BF16, [(4, 4, 4, 0), (4, 4, 1, 0), (4, 1, 1, 0), (1, 1, 1, 0)]),
    ],
)
def test_each_stage_of_sharding_shares_out_one_more_part(settings, each):
    """The bytes of a parameter on each of four ranks."""
    for stage, expected in enumerate(each):
        [memory] = stages_of(SMOL, *settings, f"{PARALLEL}.sharding_stage={stage}", devices=4)
        parts = memory.weights, memory.gradients, memory.optimizer, memory.offloaded
        assert np.array(parts) / 134_515_008 == pytest.approx(expected, abs=0.01)


def test_a_callback_keeps_the_weights_in_fp32_under_zero():
    @register
    class Planned(Callback):
        pass

    listed = 'trainer.callbacks=[{"type": "Planned"}]'
    [memory] = stages_of(SMOL, CARD, listed, f"{PARALLEL}.sharding_stage=1", devices=4)
    assert memory.weights == stages_of(SMOL, CARD)[0].weights


@pytest.mark.parametrize(("vocabulary", "held"), [(49152, 49152 // 3), (49153, 49153)])
def test_tensor_parallelism_splits_a_vocabulary_that_it_divides(vocabulary, held):
    [memory] = stages_of(SMOL | {"vocab_size": vocabulary}, f"{PARALLEL}.tp_size=3", devices=3)
    matrices = 30 * 576 * (960 + 576 + 3 * 1536)
    assert memory.weights == 4 * (matrices // 3 + (held + 61) * 576)


def test_a_pipeline_has_a_tied_matrix_twice_and_more_in_flight_at_its_start():
    def stages(accumulation):
        steps = f"trainer.gradient_accumulation_steps={accumulation}"
        return stages_of(SMOL, f"{PARALLEL}.pp_size=3", steps, devices=3)

    assert sum(stage.weights for stage in stages(1)) == 4 * (134_515_008 + 49152 * 576)
    for accumulation, in_flight in ((2, [2, 2, 1]), (8, [3, 2, 1])):
        pairs = zip(stages(accumulation), stages(1), strict=True)
        assert [many.activations / one.activations for many, one in pairs] == in_flight


def test_recompute_offload_lora_and_dpo_change_their_own_parts():
    [plain], offload = stages_of(SMOL, CARD), f"{PARALLEL}.offload_optimizer=true"
    [recomputed] = stages_of(SMOL, CARD, "trainer.is_recompute=true")
    assert recomputed.activations == 2 * 576 * 8 * 512 * (30 + 3) < plain.activations / 5
    assert stages_of(SMOL, CARD, offload) == [
        replace(plain, optimizer=0, offloaded=plain.optimizer)
    ]
    cpu = "trainer.PADDLE_PLACE_TYPE=cpu"
    assert stages_of(SMOL, cpu, CARD, offload) == stages_of(SMOL, cpu)
    [adapted] = stages_of(SMOL, CARD, "model.lora.rank=8")
    assert adapted.gradients == adapted.weights - 2 * 134_515_008 == adapted.optimizer / 2
    assert stages_of(SMOL, "model.type=Dpo") == stages_of(SMOL, f"{READER}.batch_size=16")


@pytest.mark.parametrize(
    ("stored", "settings", "each"),
    [
        ("float32", ["trainer.device=gpu"], 2),
        ("bfloat16", ["trainer.device=gpu", "trainer.precision=fp32"], 4),
        ("bfloat16", ["trainer.device=gpu", "model.dtype=fp32"], 4),
        ("bfloat16", [], 2 if chosen_build() else 4),
        ("float16", [], 4),
    ],
)
def test_frozen_weights_are_counted_as_they_are_held(stored, settings, each):
    [memory] = stages_of(SMOL | {"torch_dtype": stored}, "model.lora={}", *settings)
    assert memory.weights - memory.gradients == pytest.approx(each * 134_515_008, rel=1e-3)


def test_only_plain_attention_needs_memory_for_its_scores():
    def passing(length, *settings):
        work, _ = run_of(config_for(SMOL), [f"{READER}.max_seq_len={length}", *settings])
        return activations.need_of(work, layers_of(work)[1], Tokens(8192), recompute=False).passing

    assert passing(8192, CARD) == passing(64, CARD) == passing(8192, CARD, "model.dropout=0.1")
    plain = CARD, "trainer.device=npu"
    assert passing(8192, *plain) - passing(8192, CARD) == 4 * 4 * 9 * 512 * 8192


def test_activations_follow_the_active_experts_and_weights_all_of_them():
    cpu = "trainer.PADDLE_PLACE_TYPE=cpu"
    [few], [many], [busy] = (
        stages_of(MOE | {"moe_num_experts": experts, "moe_k": active}, cpu)
        for experts, active in ((8, 2), (16, 2), (8, 4))
    )
    assert many.weights > 1.2 * few.weights == 1.2 * busy.weights
    assert many.activations < 1.05 * few.activations and busy.activations > 1.2 * few.activations


def test_ranks_split_every_expert_but_no_router_and_no_tower():
    network = VL | {"text_config": VL["text_config"] | {"num_key_value_heads": 2}}
    params = run_of(config_for(network))[0].network.params
    matrices = r"network\.(embeddings|blocks\..*(qkv|attention_out|gate_up|down))\."
    split = sum(spec.size for name, spec in params.items() if re.match(matrices, name))
    [whole], [half] = (stages_of(network, f"{PARALLEL}.tp_size={n}", devices=n) for n in (1, 2))
    assert whole.weights - half.weights == 4 * split // 2


def test_under_ep_a_rank_has_whole_experts_and_fewer_of_them():
    params = run_of(config_for(MOE))[0].network.params
    experts = sum(spec.size for spec in params.values() if len(spec.shape) == 3)
    [whole], [quarter] = (stages_of(MOE, f"{PARALLEL}.ep_size={n}", devices=4) for n in (1, 4))
    assert whole.weights - quarter.weights == whole.gradients - quarter.gradients == 3 * experts
    assert quarter.activations == whole.activations  # It gets as many rows as it sends.
    text = plan(config_for(MOE), [f"{PARALLEL}.ep_size=4"], devices=2, memory=8)
    assert "Routing is taken to be even" in text and "takes 4 device(s), not 2" in text


@pytest.mark.parametrize(
    ("settings", "ranks", "of_head"),
    [(["tp_size=4", "sequence_parallel=true"], 4, 1), (["cp_size=2"], 2, 1 / 2)],
)
def test_sp_and_cp_split_what_the_blocks_and_the_norm_keep(settings, ranks, of_head):
    overrides = [CARD, "trainer.is_recompute=true", *(f"{PARALLEL}.{it}" for it in settings)]
    [memory] = stages_of(QWEN, *overrides, devices=ranks)
    assert memory.activations == 2 * 8192 * 8 * 512 * (81 / ranks + 2 * of_head)


@pytest.mark.parametrize(
    "settings", [["sequence_parallel=true"], ["ep_size=2"], ["strict=false", "cp_size=2"]]
)
def test_a_key_that_has_no_effect_changes_no_estimate(settings):
    overrides = (f"{PARALLEL}.{it}" for it in settings)
    assert stages_of(SMOL, *overrides, devices=2) == stages_of(SMOL, devices=2)


def test_the_hosts_memory_is_given_for_a_device_a_node_and_all():
    settings = [CARD, f"{PARALLEL}.offload_optimizer=true"]
    text = plan(config_for(SMOL), settings, devices=12, memory=80)
    line = r"up to (\S+) GB for a device, (\S+) GB for a node of 8, (\S+) GB in all"
    expected = [n * 8 * 134_515_008 / GB for n in (1, 8, 12)]
    assert list(map(float, re.search(line, text).groups())) == pytest.approx(expected, abs=0.01)


def test_the_tower_is_on_the_first_stage_and_keeps_nothing_while_frozen():
    deeper = VL | {"vision_config": VL["vision_config"] | {"depth": 6}}
    pipeline = f"{PARALLEL}.pp_size=2", f"{PARALLEL}.pp_partition_method=uniform"
    for overrides, grows in (((), False), ((SEEING,), True)):
        (first, last), (deeper_first, deeper_last) = (
            stages_of(network, *pipeline, *overrides, devices=2) for network in (VL, deeper)
        )
        assert deeper_last == last and deeper_first.weights > first.weights
        assert (deeper_first.activations > first.activations) == grows
        assert (deeper_first.optimizer > first.optimizer) == grows


def test_zero_shards_experts_over_the_ranks_that_have_the_same():
    def moments(ep_size):
        sizes = f"{PARALLEL}.sharding_stage=1", f"{PARALLEL}.ep_size={ep_size}"
        return stages_of(MOE, *sizes, devices=4)[0].optimizer

    assert moments(1) == moments(2) == moments(4) == stages_of(MOE)[0].optimizer / 4


def test_a_frozen_shared_stack_keeps_no_activations():
    [frozen] = stages_of(TWO_STACKS, "model.train_shared_stack=false")
    deeper = TWO_STACKS | {"num_hidden_layers": 9, "num_sharing_layers": 8}
    assert stages_of(deeper, "model.train_shared_stack=false")[0].activations == frozen.activations


@pytest.mark.parametrize(
    ("network", "overrides", "devices", "memory"),
    [
        (SMOL, [], 1, 4),
        (SMOL, [f"{PARALLEL}.dp_size=1"], 3, 2.2),
        (SMOL, ["model.type=Dpo", "model.lora.rank=8"], 2, 2),
        (ERNIE, [CARD, f"{READER}.max_seq_len=8192", f"{READER}.packing=true"], 2, 8),
        (ERNIE, [CARD, f"{READER}.in_tokens=true", f"{READER}.batch_size=65536"], 1, 16),
        (QWEN, [CARD], 32, 80),
        (QWEN, [CARD, f"{PARALLEL}.tp_size=4", f"{PARALLEL}.pp_size=8"], 16, 80),
        (ernie_sizes.A3B, [CARD], 12, 80),
        (ernie_sizes.VL_A47B, [CARD, SEEING, f"{READER}.batch_size=1"], 256, 80),
        (WIDE_ENCODER, [CARD], 4, 12),
        # One long row for many devices. And keys that had no effect must not then take one.
        (ERNIE, [CARD, f"{READER}.max_seq_len=131072", f"{READER}.batch_size=1", ONE], 8, 9),
        (ernie_sizes.A3B, [CARD, f"{PARALLEL}.strict=false", f"{PARALLEL}.ep_size=16"], 8, 80),
    ],
)
def test_a_pasted_proposal_fits_and_keeps_the_global_batch(network, overrides, devices, memory):
    config = config_for(network)
    text = plan(config, overrides, devices=devices, memory=memory)
    assert "This fits, with the same global batch" in text
    [pasted] = offers(text)
    work, setup = run_of(config, overrides + pasted, devices)
    assert why_unsupported(setup.parallel, work.network, work.lora) is None
    assert setup.devices == devices
    assert setup.global_batch == run_of(config, overrides, devices)[1].global_batch
    assert Estimator(work).peak(setup) <= search.USABLE * memory * GB
    assert "It fits" in plan(config, overrides + pasted, devices=devices, memory=memory)


@pytest.mark.parametrize(
    ("override", "key"),
    [("model.type=Reward", "pp_size"), ('model.teacher={"path": "absent"}', "tp_size")],
)
def test_no_layout_is_tried_that_the_model_would_refuse(override, key):
    def tried(*overrides):
        work, own = run_of(config_for(SMOL), overrides)
        choices = search.setups(Estimator(work), replace(own, batch_size=3), 3)
        return {getattr(setup.parallel, key) for setup in choices}

    assert (tried(), tried(override)) == ({1, 3}, {1})


def test_when_nothing_fits_each_remedy_does():
    config, overrides = config_for(ERNIE), [CARD, f"{READER}.max_seq_len=32768"]
    text = plan(config, overrides, devices=1, memory=8)
    assert "No layout fits on 1 x 8 GB" in text
    remedies = re.findall(r"^- (.*):$", text, re.MULTILINE)
    assert len(remedies) >= 3
    for remedy, pasted in zip(remedies, offers(text), strict=True):
        number = remedy.split()[0]
        devices = int(number) if remedy.endswith("devices") else 1
        memory = float(number) if "GB" in remedy else 8
        assert "It fits" in plan(config, overrides + pasted, devices=devices, memory=memory)


def test_a_global_batch_that_the_devices_cannot_share_is_named():
    text = plan(config_for(ENCODER), [f"{PARALLEL}.dp_size=1"], devices=3, memory=8)
    assert "No layout of 3 devices keeps a global batch of 8" in text


@pytest.mark.parametrize(
    ("example", "network", "devices"),
    [
        ("qwen2.5_72b", QWEN, 32),
        *((f"ernie_4.5_0.3b_{name}", ERNIE, 1) for name in ("full", "8k", "32k", "128k")),
    ],
)
def test_the_examples_are_valid_and_fit(example, network, devices, here, monkeypatch):
    overrides = [f"model.config_path={here / write('network.json', network)}"]
    monkeypatch.chdir(TASKS / "sft")
    load_config(f"examples/{example}.json", overrides, "check")
    assert "It fits" in plan(f"examples/{example}.json", overrides, devices=devices, memory=80)


@pytest.mark.slow
def test_the_config_alone_is_fetched_and_paddle_is_not_imported(here):
    config = config_for(DECODER)
    script = (
        "import sys; from wenxin_appzoo.cli import main; status = main(sys.argv[1:]);"
        "assert 'paddle' not in sys.modules; sys.exit(status)"
    )
    with serving() as hub:
        body = (here / "network.json").read_bytes()
        hub.publish("an/llm", {"config.json": body, "vocab.txt": b"a", "model.safetensors": b"b"})

        def command(*overrides, check=True):
            settings = {"HF_HOME": str(here), "HF_HUB_CACHE": str(here / "hub"), "NO_PROXY": "*"}
            settings |= {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "no_proxy": "*"}
            settings |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
            words = ("plan", config, "--memory", 8, "model.pretrained=an/llm", *overrides)
            return shell(sys.executable, "-c", script, *words, check=check, **settings)

        offline = command().stdout
        listed = "model.config_path=null", "model.pretrained=baidu/ERNIE-4.5-21B-A3B-PT"
        assert "come from the catalog" in command(*listed).stderr
        assert not hub.requests
        assert command("model.config_path=null").stdout == offline
        assert [path.name for path in here.glob("hub/*/snapshots/*/*")] == ["config.json"]
        hub.requests.clear()
        assert command("model.config_path=null").stdout == offline
        assert not hub.requests
        unknown = command("model.config_path=null", "model.pretrained=no/llm", check=False)
        assert unknown.returncode == 2
        assert "neither a local folder nor a model" in unknown.stderr


def test_the_network_comes_from_a_folder_or_the_catalog(encoder):
    config, unset = config_for(ENCODER), "model.config_path=null"
    shutil.copytree(encoder, "model", ignore=shutil.ignore_patterns("*.safetensors", "vocab.txt"))
    untrained = "trainer.load_parameters=output/later"
    assert run_of(config, [unset, "model.pretrained=model", untrained]) == run_of(config)
    assert run_of(config, [unset, "model.pretrained=ernie_3.0_nano"])[0].network.hidden_size == 312


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--devices", "0"], "--devices must be from 1"),
        *(([f"--memory={size}"], "--memory must be") for size in ("0", "-1", "nan", "inf")),
        (["model.config_path=absent.json"], "absent.json: cannot be read"),
        (["model.config_path=null"], "name the model here"),
        (["model.config_path=null", "model.pretrained=ernie_2.0_base_ch"], "only in one archive"),
        (["model.config_path=null", "model.pretrained=ernie_3.0_ch"], "no public source"),
        (["model.type=Classification"], "does not fit the decoder"),
        (['model.lora.targets=["qproj"]'], "Did you mean 'q_proj'?"),
        ([f"{PARALLEL}.tp_size=2"], "2 does not divide the model's num_attention_heads"),
        ([f"{PARALLEL}.pp_size=2", f"{PARALLEL}.sharding_stage=3"], "do not combine"),
        ([f"{PARALLEL}.cp_size=2"], "2 ranks cannot share"),
        (["trainer.is_do_train=false"], "a plan is for training"),
    ],
)
def test_bad_input_is_explained(words, message, capsys):
    assert main(["plan", config_for(SMOL), "--memory", "8", *words]) == 2
    assert message in capsys.readouterr().err
