"""/v1/embeddings through the `openai` client, and /v1/rerank."""

import numpy as np
import openai
import pytest

import wenxin_appzoo as wenxin
from tests.retrieval import groups, retrieval_config, texts, write_embedder
from tests.servers import started
from tests.zoo import write_lines

TEXTS = [*texts(300), "天" * 30]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = write_embedder(tmp_path_factory.mktemp("embedder"))
    with started("serve", folder, "thread_num=1") as server:
        yield server.client().embeddings, wenxin.load(folder)


@pytest.mark.parametrize(
    ("asked", "meant"),
    [
        ({}, {}),
        ({"encoding_format": "float", "user": "ann"}, {}),
        ({"dimensions": 4}, {"dimensions": 4}),
        ({"extra_body": {"prompt_name": "query"}}, {"prompt": "好"}),
    ],
)
def test_the_client_gets_the_models_vectors(served, asked, meant):
    route, model = served
    given = TEXTS[-3:] if asked else TEXTS
    reply = route.create(model="default", input=given, **asked)
    assert [(it.object, it.index) for it in reply.data] == [
        ("embedding", n) for n in range(len(given))
    ]
    vectors = [it.embedding for it in reply.data]
    np.testing.assert_allclose(vectors, model.encode(given, **meant), atol=1e-5)
    assert [it.truncated for it in reply.data[-2:]] == [False, True]


def test_one_text_or_the_models_own_ids(served):
    route, model = served
    ids = model.assets.tokenizer("天地")["input_ids"]
    for given in ("天地", ids, [ids]):
        reply = route.create(model="default", input=given)
        np.testing.assert_allclose(
            [it.embedding for it in reply.data], model.encode(["天地"]), atol=1e-5
        )
        assert reply.usage.prompt_tokens == reply.usage.total_tokens == 4


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"input": [[9, 10, 11]]}, "check_embedding_ctx_length"),
        ({"input": [[1, 10**6, 2]]}, "not this model's"),
        ({"input": [1, 9, 2], "extra_body": {"prompt_name": "query"}}, "before token ids"),
        ({"input": [7, "天"]}, "takes one text"),
        ({"input": []}, "'input'"),
        ({"input": ["天"] * 2049}, "2048 are allowed"),
        ({"input": "天", "dimensions": 7}, "the vectors have 6"),
        ({"input": "天", "extra_body": {"prompt_name": "title"}}, "no prompt 'title'"),
    ],
)
def test_a_bad_request_is_told_why(served, asked, message):
    with pytest.raises(openai.BadRequestError, match=message):
        served[0].create(model="default", **asked)


def test_rerank_gives_the_best_first(here, encoder):
    wenxin.train(retrieval_config("Reranker", encoder, write_lines("a.jsonl", groups(8, 1))))
    documents = TEXTS[:20]
    expected = wenxin.load("run").rerank("天地", documents)
    with started("serve", "run", "thread_num=1") as server:

        def ask(**body):
            return server.request("POST", "/v1/rerank", json={"query": "天地", **body})

        plain = ask(documents=documents).json()["results"]
        as_objects = [{"text": text} for text in documents]
        top = ask(documents=as_objects, top_n=2, return_documents=True).json()["results"]
        refused = [ask(documents=[]), ask(documents=["天"] * 2000, query="地" * 3000)]
    assert [it["index"] for it in plain] == [it["index"] for it in expected]
    assert [it["relevance_score"] for it in plain] == pytest.approx(
        [it["score"] for it in expected]
    )
    assert [it["document"]["text"] for it in top] == [it["document"] for it in expected[:2]]
    assert "document" not in plain[0]
    assert [it.json()["error"]["param"] for it in refused] == ["documents", "query"]
