"""The hierarchical Dirichlet process topic model."""

from typing import Any

from torch import Tensor

from torchbnp.inference.topics import local
from torchbnp.inference.topics.corpus import Corpus
from torchbnp.inference.topics.posterior import Prior
from torchbnp.inputs import as_count, as_seed
from torchbnp.memory import require_memory
from torchbnp.models.documents import Words
from torchbnp.models.summaries import summarize_topics
from torchbnp.models.topic_training import TopicTraining
from torchbnp.summary import Summary

_HELD_OUT = 0.2
_LEAST, _MOST = 1e-8, 1e8  # of a concentration, so that products of them fit in float32


class HDPTopicModel(TopicTraining):
    """A topic model that finds its own number of topics.

    The generative story::

        π    ~ GEM(concentration, truncation)
        φ_k  ~ Dirichlet(smoothing, …, smoothing)
        θ_d  ~ Dirichlet(group_concentration · π)
        w_dn ~ Categorical(Σ_k θ_dk φ_k)

    Train it with :meth:`fit` or :meth:`partial_fit`, or give :meth:`model` and :meth:`guide` to
    Pyro's ``SVI``.

    Args:
        truncation: An upper limit on the number of topics; none if left out.
        concentration: Larger values even out the topics' weights; learned if left out.
        group_concentration: Larger values give each document more topics; learned if left out.
        smoothing: The prior count of each word in each topic; learned if left out.
        name: The prefix of the Pyro sites, which two models in one program must not share.

    Attributes:
        history: A record of each ten sweeps and each move of the last ``fit``.
        converged: Whether that fit stopped by itself.
        stop_reason: Why it stopped.
    """

    def __init__(
        self,
        *,
        truncation: int | None = None,
        concentration: float | None = None,
        group_concentration: float | None = None,
        smoothing: float | None = None,
        name: str = "topics",
    ) -> None:
        super().__init__(
            Prior(
                None if truncation is None else as_count(truncation, "truncation"),
                _positive(concentration, "concentration"),
                _positive(group_concentration, "group_concentration"),
                _positive(smoothing, "smoothing"),
            )
        )
        self.name = name

    @property
    def num_topics(self) -> int:
        return len(self._topics())

    num_components = num_topics

    @property
    def component_ids(self) -> Tensor:
        """``K`` names that stay with their topics through further training."""
        self._require_fitted()
        return self.ids.clone()

    @property
    def topics(self) -> Tensor:
        """``K x V`` posterior means, heaviest first. Each row sums to one."""
        topics = self._topics()
        counts = topics.whole.counts.T.double().contiguous() + topics.smoothing
        return counts.div_(counts.sum(1, keepdim=True)).to(self.dtype)

    @property
    def weights(self) -> Tensor:
        """The ``K`` expected top weights, scaled to sum to one: an empty document's proportions."""
        return self._topics().weights.to(self.device, self.dtype, copy=True)

    @property
    def truncation(self) -> int | None:
        return self._prior.truncation

    @property
    def concentration(self) -> float:
        return self._prior.concentration or self._topics().concentration

    @property
    def group_concentration(self) -> float:
        return self._prior.group_concentration or self._topics().group_concentration

    @property
    def smoothing(self) -> float:
        return self._prior.smoothing or self._topics().smoothing

    @property
    def vocabulary(self) -> Words | None:
        return self._require_fitted().vocabulary

    def transform(self, counts: Any) -> Tensor:
        """``D x K`` posterior means of the documents' proportions. Unseen words are ignored."""
        return self._transform(self._read(counts))

    forward = transform

    def score(self, counts: Any, held_out: Any = None, *, seed: int | None = 0) -> float:
        """The mean log-probability of held-out words, given the rest of their documents.

        Higher is better, and ``exp(−score)`` is the perplexity.

        Args:
            counts: New documents.
            held_out: More words of the same documents. If left out, a random fifth of the tokens
                of ``counts`` are held out.
            seed: Picks that fifth.
        """
        if held_out is None:
            seen, held = self._read(counts).divided(_HELD_OUT, as_seed(seed))
        else:
            seen, held = self._read(counts), self._read(held_out, "held_out")
        if len(seen) != len(held):
            raise ValueError(f"counts has {len(seen):,} documents, but held_out has {len(held):,}")
        if not held.size:
            raise ValueError("no word is held out, so there is nothing to score; pass more words")
        self._require_room(seen)
        return local.log_likelihood(self._topics(), seen, held) / float(held.lengths().sum())

    def top_words(self, n: int = 10, relevance: float = 1.0) -> list[list[Any]]:
        """Each topic's ``n`` leading words, or their ids if there is no vocabulary.

        Args:
            n: The number of words.
            relevance: At 1, words are ranked by their probability in the topic; at 0, by its
                ratio to that in the corpus (Sievert and Shirley 2014). About 0.6 sinks stop words.
        """
        if not 0 <= relevance <= 1:
            raise ValueError(f"relevance must be in [0, 1], not {relevance}")
        topics, words = self._topics(), self.vocabulary
        frequencies = topics.whole.counts.sum(1, keepdim=True)
        merits = (topics.whole.counts / frequencies ** (1 - relevance)).nan_to_num_(-1)
        ids = merits.T.topk(min(as_count(n, "n"), len(merits))).indices.tolist()
        return ids if words is None else [[words[i] for i in row] for row in ids]

    def top_documents(self, counts: Any, n: int = 5) -> Tensor:
        """``K x n``: the rows of ``counts`` that give the largest share to each topic."""
        n, shares = as_count(n, "n"), self.transform(counts)
        return shares.T.topk(min(n, len(shares))).indices

    def summary(self) -> Summary:
        """The topics as a table, with their leading words."""
        return summarize_topics(self)

    def pyldavis(self, counts: Any) -> dict[str, Any]:
        """The arguments of ``pyLDAvis.prepare``, with the topics in this model's order."""
        corpus = self._read(counts)
        arrays = {
            "topic_term_dists": self.topics,
            "doc_topic_dists": self._transform(corpus),
            "doc_lengths": corpus.lengths(),
            "term_frequency": corpus.frequencies(),
        }
        words = list(self.vocabulary or map(str, range(corpus.num_words)))
        named = {name: array.double().cpu().numpy() for name, array in arrays.items()}
        return {**named, "vocab": words, "sort_topics": False, "start_index": 0}

    def extra_repr(self) -> str:
        given = [f"{k}={v:g}" for k, v in self._prior._asdict().items() if v is not None]
        if self._lexicon is not None:
            given.append(f"{len(self.ids)} topics over {self._lexicon.num_words:,} words")
        return ", ".join(given)

    def _transform(self, corpus: Corpus) -> Tensor:
        topics = self._topics()
        self._require_room(corpus)
        return local.proportions(topics, local.document_counts(topics, corpus).to(self.dtype))

    def _require_room(self, corpus: Corpus) -> None:
        work = f"a table of {len(corpus):,} x {self.num_topics:,} proportions"
        size = 20 * len(corpus) * self.num_topics
        require_memory(size, self.device, work, "Pass fewer documents at a time.")


def _positive(value: float | None, name: str) -> float | None:
    if value is not None and not _LEAST <= value <= _MOST:
        raise ValueError(f"{name} must be positive, from {_LEAST:g} to {_MOST:g}, not {value}")
    return None if value is None else float(value)
