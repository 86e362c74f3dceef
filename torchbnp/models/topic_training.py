"""The ways to train a topic model."""

import math
import warnings
from dataclasses import replace
from typing import Any, Self
from weakref import WeakKeyDictionary

import pyro
import torch
from torch import Tensor, nn

from torchbnp.files import PathLike
from torchbnp.inference.checkpoint import EVERY, Checkpoint
from torchbnp.inference.natural_elbo import NaturalELBO, defer, is_natural
from torchbnp.inference.ranks import ALONE, Ranks
from torchbnp.inference.topics import natural
from torchbnp.inference.topics.chain import require_room
from torchbnp.inference.topics.corpus import Corpus
from torchbnp.inference.topics.fit import Fit
from torchbnp.inference.topics.search import Settings
from torchbnp.inference.topics.stream import Stream, follow
from torchbnp.inputs import as_count, as_half_life, as_seed, as_tolerance
from torchbnp.models.documents import (
    Documents,
    Lexicon,
    Words,
    as_documents,
    as_vocabulary,
)
from torchbnp.models.topic_base import TopicModule
from torchbnp.models.topic_program import TopicProgram
from torchbnp.models.topic_source import Source, agreed

_DEFAULTS = Settings()
_PRESSED = 0.9  # of the truncation
_LEARNERS: WeakKeyDictionary[NaturalELBO, WeakKeyDictionary[nn.Module, natural.Learner]] = (
    WeakKeyDictionary()
)


class TopicTraining(TopicModule):
    name: str

    def fit(
        self,
        counts: Any,
        *,
        vocabulary: Any = None,
        seed: int | None = None,
        warm_start: bool = False,
        max_sweeps: int = _DEFAULTS.max_sweeps,
        tolerance: float = _DEFAULTS.tolerance,
        progress: bool = True,
        process_group: Any = None,
        checkpoint: PathLike | None = None,
        checkpoint_every: float = EVERY,
    ) -> Self:
        """Train by collapsed sweeps, with splits and merges judged on withheld tokens.

        An interrupted fit leaves the model at its latest topics.

        Args:
            counts: ``D x V`` counts, sparse or dense; bags of ``(word id, count)`` pairs; or
                batches of either, in anything that can be iterated more than once.
            vocabulary: The words in order, or a mapping between words and ids.
            seed: Makes the fit repeatable, and leaves the global generators alone.
            warm_start: Whether to go on from the current topics, if there are any.
            max_sweeps: The most sweeps over the corpus.
            tolerance: The gain in nats a word, over ten sweeps, below which they have converged.
            progress: Whether a fit that takes more than a few seconds shows its progress.
            process_group: The ``torch.distributed`` ranks that each call this with a shard.
            checkpoint: A file that keeps the fit's progress. If it exists, the fit resumes.
            checkpoint_every: The least seconds between writes of it.
        """
        tolerance = as_tolerance(tolerance)
        settings = Settings(as_count(max_sweeps, "max_sweeps"), tolerance)
        is_warm = warm_start and self._lexicon is not None
        lexicon = self._require_fitted() if is_warm else Lexicon(0)
        source = Source(counts, vocabulary, lexicon, self.device)
        ranks = Ranks(process_group, self.device)
        drawn = ranks.gather(as_seed(seed))[0]
        with torch.inference_mode():
            corpus, is_all, identity = source.load(ranks, drawn)
            identity |= {"prior": tuple(self._prior), "seed": None if seed is None else drawn}
            ranks = replace(ranks, device=source.device)
            fit = Fit(Checkpoint(checkpoint, identity, checkpoint_every, ranks), drawn)
            if is_warm:
                with torch.inference_mode(False):  # the topics follow the data
                    self.to(source.device)
            first = self._topics().widened(corpus.num_words) if is_warm else self._prior
            try:
                fit.run(corpus, None if is_all else source, first, settings, progress)
            except KeyboardInterrupt:
                if fit.topics is not None:
                    self._adopt(fit, source, len(corpus), "it was interrupted")
                    fit.save(now=True)
                raise

        settled = f"ten sweeps gained less than {tolerance:g} nats a word, and no move gained"
        reason = settled if fit.converged else f"max_sweeps={max_sweeps} was reached"
        self._adopt(fit, source, len(corpus), reason)
        if not self.converged:
            warnings.warn(f"the fit has not converged: {self.stop_reason}", stacklevel=2)
        elif len(self.ids) > max(1, _PRESSED * (self._prior.truncation or math.inf)):
            pressing = f"{len(self.ids)} of the {self._prior.truncation} topics allowed are in use"
            self.stop_reason += f"; {pressing}"
            warnings.warn(f"{pressing}; raise truncation or leave it out for more", stacklevel=2)
        return self

    def partial_fit(
        self,
        counts: Any,
        *,
        vocabulary: Any = None,
        half_life: float | None = None,
        seed: int | None = None,
    ) -> Self:
        """Learn from more documents, keeping the old topics and adding any that are new.

        Args:
            counts: One batch, in any form that :meth:`fit` takes whole.
            vocabulary: It may have grown at its end since the last call.
            half_life: The number of later documents that halves a document's weight. If left
                out, nothing is forgotten.
            seed: Makes this call and the later ones repeatable.
        """
        half_life = as_half_life(half_life, "documents")
        seed = self._seed if seed is None and self._seed is not None else as_seed(seed)
        with torch.inference_mode():
            documents = as_documents(counts)
            if not documents.corpus.size:
                return self
            batch, lexicon = self._admit(documents, as_vocabulary(vocabulary))
            is_new = self._lexicon is None
            stream = follow(self._prior if is_new else self._stream(), batch, half_life, seed)
        self._write(stream, lexicon)
        self.dtype, self._seed = documents.dtype if is_new else self.dtype, (seed + 1) % 2**62
        self._searched = max(self._searched, len(stream.window or batch))
        self.converged, self.stop_reason = False, "partial_fit has run since any fit"
        return self

    def model(self, counts: Any = None, *, length: int = 100, **options: Any) -> Tensor | None:
        """The generative story, for Pyro.

        Its sites, after ``name`` and a dot, are ``sticks`` (logits), ``weights`` (deterministic),
        ``topics``, and ``group_sticks`` (logits) and ``counts`` in the plate ``documents``. The
        first documents that an untrained model sees set its first topics.

        Args:
            counts: The documents. Without them, the model draws ``total`` documents.
            length: The tokens in each document drawn.
            **options: ``batch_size``, to subsample the documents; ``total``, the number of
                documents in all if ``counts`` is a minibatch; ``vocabulary``, for the first call.
        """
        program = self._program(counts, **options)
        if program.corpus is None or not is_natural():
            return program.model(as_count(length, "length"))
        with program.plate() as index:
            batch = program.batch(index)
        topics, given, total = program.topics, program.corpus, program.total
        bound, target = natural.bound(topics, batch, total)
        pyro.factor(f"{self.name}.elbo", bound)

        def learn(elbo: NaturalELBO) -> None:
            learners = _LEARNERS.setdefault(elbo, WeakKeyDictionary())
            learner = learners.setdefault(self, natural.Learner())
            new = learner.learn(elbo, topics, target, batch, total)
            new, self._searched = learner.search(elbo, new, given, total, self._searched)
            self._write(Stream(new), self._require_fitted())

        if self.log_counts.requires_grad and batch.size:
            defer(self, learn)
        return None

    def guide(self, counts: Any = None, *, length: int = 100, **options: Any) -> None:
        """The mean-field posterior, for Pyro. It takes the arguments of :meth:`model`."""
        if counts is None or not is_natural():
            self._program(counts, **options).guide(self.log_counts, self.log_tables)

    def _program(
        self,
        counts: Any,
        *,
        batch_size: int | None = None,
        total: int | None = None,
        vocabulary: Any = None,
    ) -> TopicProgram:
        batch_size = None if batch_size is None else as_count(batch_size, "batch_size")
        if counts is None:
            total = as_count(1 if total is None else total, "total")
            return TopicProgram(self.name, self._topics(), None, batch_size, total)
        documents = as_documents(counts)
        size = as_count(len(documents.corpus), "the number of documents")
        total = size if total is None else as_count(total, "total", minimum=size)
        if self._lexicon is None:
            corpus, lexicon = self._admit(documents, as_vocabulary(vocabulary))
            topics, self._searched = natural.start(self._prior, corpus, total)
            self._write(Stream(topics), lexicon)
            self.dtype = documents.dtype
        corpus = self._require_fitted().conform(documents, drop_unknown=False).to(self.device)
        return TopicProgram(self.name, self._topics(), corpus, batch_size, total)

    def _admit(self, documents: Documents, vocabulary: Words | None) -> tuple[Corpus, Lexicon]:
        """Documents to train on, and the lexicon with any new words of theirs."""
        lexicon = (self._lexicon or Lexicon(0)).extended(documents, vocabulary)
        corpus = lexicon.conform(documents, drop_unknown=False)
        if self._lexicon is not None:
            require_room(corpus.to(self.device), len(self.ids))
            return corpus.to(self.device), lexicon
        corpus = corpus.to(self.device) if corpus.device.type == "cpu" else corpus
        return agreed(corpus, lexicon, True, ALONE)

    def _adopt(self, fit: Fit, source: Source, searched: int, reason: str) -> None:
        assert fit.topics is not None
        score = fit.history[-1].score
        self._write(Stream(fit.topics.heaviest_first(), score=score), source.lexicon)
        self.history, self.converged = fit.history, fit.converged and fit.is_finished
        self.dtype, self.stop_reason = source.dtype, reason
        self._searched, self._seed = searched, fit.seed
