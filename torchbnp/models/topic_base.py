"""A topic model's state, as a module."""

import math
from collections.abc import Callable
from dataclasses import astuple, replace
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from torchbnp.inference.topics.corpus import Corpus
from torchbnp.inference.topics.posterior import Prior, Tally, Topics
from torchbnp.inference.topics.search import Record
from torchbnp.inference.topics.stream import Stream
from torchbnp.inputs import NotFittedError
from torchbnp.models.documents import Lexicon, as_documents
from torchbnp.ops.topics import Entries
from torchbnp.state import check_stamp, fit_buffers_to_state, keeping_dtype, require_keys, stamp

_SAVED_AS = "HDPTopicModel"
_LEAST = 1e-20  # counts below this are zero
_PLAIN = "dtype", "converged", "stop_reason", "_numbers", "_watch", "_searched", "_seed"
_STREAM = "past_counts", "past_tables", "window_starts", "window_words", "window_counts"

# Outside the modules, so that no copy or pickle takes one along.
_READ: WeakKeyDictionary[nn.Module, tuple[Any, Topics]] = WeakKeyDictionary()


class TopicModule(nn.Module):
    """The one state that every training route reads and writes.

    The parameters are the logs of the ``V x K`` expected counts and of the ``K`` expected tables.
    Buffers hold what ``partial_fit`` remembers. None of them follows a cast: ``dtype``, which
    follows the training data and casts such as ``.float()``, is that of the results.
    """

    ids: Tensor

    @torch.inference_mode(False)
    def __init__(self, prior: Prior) -> None:
        super().__init__()
        self.log_counts = nn.Parameter(torch.empty(0, dtype=torch.float32))
        self.log_tables = nn.Parameter(torch.empty(0, dtype=torch.float64))
        self.register_buffer("ids", torch.empty(0, dtype=torch.long))
        kinds = torch.float32, torch.float64, torch.long, torch.int32, torch.float32
        for name, kind in zip(_STREAM, kinds, strict=True):
            self.register_buffer(name, torch.empty(0, dtype=kind))
        self.dtype = torch.float64
        self.history: list[Record] = []
        self.converged = False
        self.stop_reason = "fit has not run"
        self._prior = prior
        self._lexicon: Lexicon | None = None
        self._numbers: tuple[Any, ...] = ()  # the last fields of Topics
        self._watch: tuple[Any, ...] = ()  # those of Stream
        self._searched = 0  # the documents on which the number of topics was last searched for
        self._seed: int | None = None  # of the next partial_fit

    @property
    def device(self) -> torch.device:
        return self.ids.device

    def _require_fitted(self) -> Lexicon:
        if self._lexicon is None:
            raise NotFittedError(f"this {_SAVED_AS} has not been trained; call fit(counts) first")
        return self._lexicon

    def _read(self, counts: Any, name: str = "counts") -> Corpus:
        """Documents in the model's columns, on its device, less any words that it lacks."""
        lexicon = self._require_fitted()
        return lexicon.conform(as_documents(counts, name), drop_unknown=True).to(self.device)

    def _topics(self) -> Topics:
        """Kept until a parameter changes."""
        self._require_fitted()
        logs = self.log_counts, self.log_tables
        marks = [(id(each), each._version, each.data_ptr()) for each in logs]
        key = marks, self._numbers, torch.is_inference_mode_enabled()
        if self not in _READ or _READ[self][0] != key:
            counts, tables = (torch.threshold_(each.detach().exp(), _LEAST, 0) for each in logs)
            whole = Tally(counts, tables.cpu())
            _READ[self] = key, Topics(self._prior, whole, None, self.ids.cpu(), *self._numbers)
        return _READ[self][1]

    def _stream(self) -> Stream:
        topics, (counts, tables, *entries) = self._topics(), map(self.get_buffer, _STREAM)
        if len(tables):
            past = Tally(counts, tables.cpu())
            active = Tally(*(part.clamp_(min=0) for part in topics.whole.plus(past.scaled(-1))))
            topics = replace(topics, active=active, past=past)
        window = Corpus(Entries(*entries), len(topics.whole.counts)) if len(entries[0]) else None
        return Stream(topics, window, *self._watch)

    @torch.inference_mode(False)
    @torch.no_grad()
    def _write(self, stream: Stream, lexicon: Lexicon) -> None:
        topics, window = stream.topics, stream.window
        logs = [part.clamp(min=_LEAST / 2).log() for part in topics.whole]
        if not math.isfinite(sum(float(part.sum()) for part in logs)):
            raise FloatingPointError("the topics' counts overflowed; scale the counts down")
        self.to(logs[0].device)
        for name, values in zip(("log_counts", "log_tables"), logs, strict=True):
            self._shaped(name, values.shape).copy_(values)
        kept = (
            *(topics.past or [None] * 2),
            *(window.entries if window is not None else [None] * 3),
        )
        for name, value in zip(("ids", *_STREAM), (topics.ids, *kept), strict=True):
            buffer = self.get_buffer(name)
            setattr(
                self, name, buffer.new_empty(0) if value is None else value.to(buffer, copy=True)
            )
        self._numbers = (
            topics.next_id,
            topics.concentration,
            topics.group_concentration,
            topics.smoothing,
        )
        self._watch, self._lexicon = (stream.searched, stream.score, stream.surprise), lexicon

    @torch.inference_mode(False)
    def _shaped(self, name: str, shape: torch.Size) -> Tensor:
        """An optimiser may hold a parameter, so only an empty one changes shape in place."""
        parameter = self.get_parameter(name)
        if parameter.shape != shape:
            if parameter.numel():
                parameter = nn.Parameter(parameter.new_empty(0), parameter.requires_grad)
                setattr(self, name, parameter)
            parameter.data = parameter.new_zeros(shape)
        return parameter

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.dtype = fn(torch.empty(0, dtype=self.dtype)).dtype
        _READ.pop(self, None)
        return super()._apply(keeping_dtype(fn), recurse)

    def get_extra_state(self) -> dict[str, Any]:
        return stamp(
            _SAVED_AS,
            prior=tuple(self._prior),
            lexicon=self._lexicon and astuple(self._lexicon),
            history=list(map(tuple, self.history)),
            **{name.lstrip("_"): getattr(self, name) for name in _PLAIN},
        )

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._prior = Prior(*state["prior"])
        self._lexicon = state["lexicon"] and Lexicon(*state["lexicon"])
        self.history = [Record(*record) for record in state["history"]]
        for name in _PLAIN:
            setattr(self, name, state[name.lstrip("_")])

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        if any(key.startswith(prefix) for key in state):
            check_stamp(state.get(f"{prefix}_extra_state"), _SAVED_AS)
            require_keys(state, self.state_dict(prefix=prefix), _SAVED_AS)
            fit_buffers_to_state(self, state, prefix)
            for name in "log_counts", "log_tables":
                self._shaped(name, state[prefix + name].shape)
            _READ.pop(self, None)
        super()._load_from_state_dict(state, prefix, *args)
