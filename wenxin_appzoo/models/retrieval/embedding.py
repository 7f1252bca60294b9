"""A bi-encoder: one vector for each text, so that like texts are near."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from wenxin_appzoo.checkpoints.manifest import Manifest
from wenxin_appzoo.checkpoints.param_state import stored_source_of
from wenxin_appzoo.checkpoints.sentence_transformers import write_embedder
from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.data.reader import USUAL_MAX_SEQ_LEN
from wenxin_appzoo.data.retrieval.prompts import ROLES, prompt_named
from wenxin_appzoo.data.retrieval.rows import POSITIVE, QUERY, askers, identities, is_scored
from wenxin_appzoo.evaluation import retrieval
from wenxin_appzoo.kernels.precision import autocast
from wenxin_appzoo.models.pooling import Pooling, unit
from wenxin_appzoo.models.retrieval.base import Retriever, groups_of
from wenxin_appzoo.models.retrieval.losses import cosent, in_batch_negatives
from wenxin_appzoo.models.retrieval.options import EmbeddingOptions
from wenxin_appzoo.networks.base import Network
from wenxin_appzoo.networks.layers.tokens import Tokens

_SCALES = {"cosine": 20.0, "dot": 1.0}


class Embedding(Retriever):
    Options = EmbeddingOptions
    inference_type = EmbeddingOptions.inference_type
    compares_rows = True

    def __init__(self, options: EmbeddingOptions, config: Network, assets: Assets) -> None:
        super().__init__(options, config, assets)
        self.pooling = Pooling(options, config, bool(options.include_prompt))

    def forward(self, tokens: Tokens) -> Tensor:
        """A vector for each sequence."""
        vectors, size = self.pooling(self.network, tokens), self.options.truncate_dim
        vectors = unit(vectors) if self.options.normalize else vectors
        return vectors[:, :size] if size else vectors

    def loss(self, outputs: Tensor, batch: Examples) -> dict[str, Tensor]:
        options, loss = self.options, cosent if is_scored(batch) else in_batch_negatives
        if options.matryoshka_dims:
            cuts = [unit(outputs[:, :size]) for size in options.matryoshka_dims]
        else:
            cuts = [unit(outputs) if options.similarity == "cosine" else outputs]
        scale = options.scale or _SCALES[options.similarity]
        with autocast("fp32"):  # Times 20, a cosine in 16 bits is too coarse.
            return {loss.__name__: paddle.add_n([loss(cut, batch, scale) for cut in cuts])}

    def count(self, term: str, batch: Examples) -> float:
        return 1 if is_scored(batch) else int((batch["roles"] == QUERY).sum())

    def observe(self, outputs: Tensor, batch: Examples) -> dict[str, np.ndarray]:
        vectors = outputs.detach().numpy()
        vectors = retrieval.unit(vectors) if self.options.similarity == "cosine" else vectors
        if is_scored(batch):
            return {"similarity": (vectors[::2] * vectors[1::2]).sum(1), "score": batch["score"]}
        if self.training:  # The vectors of other steps are no corpus.
            return {}
        texts = {"text": identities(batch), "query": askers(batch), "role": batch["roles"]}
        return {"vector": vectors, **texts}

    def ranks(self, observed: dict[str, np.ndarray]) -> Iterator[np.ndarray]:
        """Among the documents of all rows, each counted once."""

        def distinct(wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            texts, first = np.unique(observed["text"][wanted], return_index=True)
            return texts, observed["vector"][np.flatnonzero(wanted)[first]]

        roles = observed["role"]
        (queries, asked), (corpus, vectors) = distinct(roles == QUERY), distinct(roles != QUERY)
        answers = np.searchsorted(corpus, observed["text"][roles == POSITIVE])
        groups = groups_of(observed["query"][roles == POSITIVE])
        searches = zip(queries, groups, retrieval.similarities(asked, vectors), strict=True)
        for query, group, scores in searches:
            others = corpus != query  # That a text finds itself shows nothing.
            others[relevant := np.unique(answers[group])] = False
            yield retrieval.ranks_of(scores[relevant], scores[others])

    def huggingface_config(self) -> dict[str, Any]:
        return self.labelled_config("Model")

    def write_modules(self, folder: Path, manifest: Manifest) -> Collection[str]:
        dense = self.pooling.state_dict(structured_name_prefix="pooling.")
        tensors = {name: stored_source_of(tensor)() for name, tensor in dense.items()}
        reader = manifest.reader["config"]
        length = min(reader["max_seq_len"] or USUAL_MAX_SEQ_LEN, self.assets.max_positions)
        prompts, usual = reader["prompts"], reader["prompt_name"]
        # It takes a role that is not listed to have no prompt.
        prompts = prompts | {role: prompt_named(role, prompts, usual) for role in ROLES}
        reader = reader | {"max_seq_len": length, "prompts": prompts}
        write_embedder(folder, self.settings(), reader, self.config.output_size, tensors)
        return tensors.keys()
