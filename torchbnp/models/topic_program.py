"""A topic model as a Pyro model and guide."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchbnp.distributions import Dirichlet, GroupSticks, log_stick_weights
from torchbnp.inference.topics.corpus import Corpus
from torchbnp.inference.topics.local import QUICK, document_counts
from torchbnp.inference.topics.posterior import Topics
from torchbnp.memory import require_memory
from torchbnp.models.program import KeepingShape, owned_param, record_weights, refuse_other_plates

_COPIES = 12  # of each float64 table, with those that autograd keeps


@dataclass(frozen=True)
class TopicProgram:
    """One call of a topic model's model or guide.

    There is a slot for every stick of the truncation; with none given, for each topic and one
    more. The guide keeps the prior in the slots that no topic has.
    """

    name: str
    topics: Topics
    corpus: Corpus | None
    batch_size: int | None
    total: int

    def __post_init__(self) -> None:
        refuse_other_plates()

    def model(self, length: int) -> Tensor | None:
        empty = map(torch.zeros_like, self.topics.whole)
        with KeepingShape():
            log_weights, words = self._sample_globals(*empty)
        record_weights(self.name, log_weights)
        with self.plate() as index, self._scale():
            shares = self._sample_shares(log_weights, None)
            if self.corpus is None:
                self._require(len(index) * words.shape[-1])
                law = dist.Multinomial(length, shares @ words)
                return pyro.sample(f"{self.name}.counts", law)
            pyro.factor(
                f"{self.name}.counts", self._log_likelihood(self.batch(index), shares, words)
            )
        return None

    def guide(self, log_counts: Tensor, log_tables: Tensor) -> None:
        counts = owned_param(f"{self.name}.log_counts", log_counts).exp()
        tables = owned_param(f"{self.name}.log_tables", log_tables).exp()
        log_weights, _ = self._sample_globals(counts, tables)
        if self.corpus is not None:
            with self.plate() as index, self._scale():
                self._sample_shares(
                    log_weights, document_counts(self.topics, self.batch(index), QUICK)
                )

    def plate(self) -> AbstractContextManager[Any]:
        size = self.total if self.corpus is None else len(self.corpus)
        subsample = None if self.batch_size is None else min(self.batch_size, size)
        device = str(self.topics.whole.counts.device)
        return pyro.plate(f"{self.name}.documents", size, subsample, device=device)

    def batch(self, index: Tensor) -> Corpus:
        assert self.corpus is not None
        return (
            self.corpus
            if len(index) == len(self.corpus) and not self.batch_size
            else self.corpus[index]
        )

    @property
    def _extra(self) -> tuple[int, int]:
        return 0, (self.topics.prior.truncation or len(self.topics) + 1) - len(self.topics)

    def _sample_globals(self, counts: Tensor, tables: Tensor) -> tuple[Tensor, Tensor]:
        """``... x 1 x T`` top log-weights, and ``... x T x V`` topics."""
        self._require(len(counts) * (len(self.topics) + self._extra[1]))
        sticks, tables = self.topics.sticks().to(counts.device), tables.to(counts.device)
        log_weights = sticks.sample_log_weights(self.name, pad(tables, self._extra)[:, None])
        law = Dirichlet(pad(counts.double(), self._extra).T + self.topics.smoothing)
        words = pyro.sample(f"{self.name}.topics", law.to_event(1))
        return log_weights, words.squeeze(-3) if words.ndim > 2 else words

    def _sample_shares(self, log_weights: Tensor, counts: Tensor | None) -> Tensor:
        """``... x D x T`` weights of documents, given their ``D x K`` expected tokens if any."""
        beta = log_weights.new_tensor(self.topics.group_concentration)
        law = GroupSticks(beta, log_top_weights=log_weights[..., 0, :])
        if counts is not None:
            law = law.posterior(pad(counts.double(), self._extra))
        return log_stick_weights(pyro.sample(f"{self.name}.group_sticks", law.logit_sticks())).exp()

    def _log_likelihood(self, batch: Corpus, shares: Tensor, words: Tensor) -> Tensor:
        """Of each document's sequence of tokens, with their assignments summed out."""
        distinct, places = batch.entries.words.unique(return_inverse=True)
        self._require(len(batch) * len(distinct) / 4)
        documents = batch.entries.documents()
        cells = (shares @ words[..., distinct])[..., documents, places]
        terms = cells.clamp(min=1e-300).log() * batch.entries.counts
        return terms.new_zeros(*terms.shape[:-1], len(batch)).index_add(-1, documents, terms)

    def _scale(self) -> AbstractContextManager[Any]:
        return pyro.poutine.scale(scale=self.total / len(self.corpus or range(self.total)))

    def _require(self, cells: float) -> None:
        way_out = "Pass a smaller batch_size, set a lower truncation, or train with NaturalELBO."
        device = self.topics.whole.counts.device
        require_memory(8 * _COPIES * cells, device, "the topic model's Pyro program", way_out)
