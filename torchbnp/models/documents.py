"""Users' documents and vocabularies, as a checked corpus."""

import itertools
import numbers
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.utils.data import DataLoader

from torchbnp.inference.topics.corpus import Corpus
from torchbnp.inputs import as_table
from torchbnp.ops.topics import Entries

Words = tuple[str, ...]
_MOST_WORDS, _LARGEST_COUNT = 2**31 - 1, 1e15
_BAGS_AT_ONCE = 4096
_FORMS = "a documents x words matrix of counts, or bags of (word id, count) pairs"


class Documents(NamedTuple):
    """A corpus as it was given. Bags of words have no width of their own; a frame has names."""

    corpus: Corpus
    are_bags: bool = False
    columns: Words | None = None
    dtype: torch.dtype = torch.float64


@dataclass(frozen=True)
class Lexicon:
    """What a model's columns are.

    Attributes:
        num_words: ``V``.
        vocabulary: The words, if they are known.
        unit: The count that stands for one token: 1, unless typical counts are smaller.
    """

    num_words: int
    vocabulary: Words | None = None
    unit: float = 1.0

    def extended(self, documents: Documents, vocabulary: Words | None) -> "Lexicon":
        """With the new words of a longer vocabulary, or of bags that have none."""
        known, width = self.vocabulary or (), documents.corpus.num_words
        if vocabulary is not None:
            if vocabulary[: len(known)] != known or len(vocabulary) < self.num_words:
                raise ValueError(
                    f"vocabulary must begin with the {self.num_words:,} words fitted, in order"
                )
            return replace(self, num_words=len(vocabulary), vocabulary=vocabulary)
        if documents.columns is not None and (known or not self.num_words):
            have = set(known)
            words = known + tuple(word for word in documents.columns if word not in have)
            return replace(self, num_words=len(words), vocabulary=words)
        if not self.num_words or (documents.are_bags and not known):
            return replace(self, num_words=max(width, self.num_words))
        return self

    def conform(self, documents: Documents, drop_unknown: bool) -> Corpus:
        """The corpus in these columns and units. A frame's columns are matched by name."""
        corpus, names = documents.corpus, documents.columns
        if names is not None and self.vocabulary not in (None, names):
            corpus = self._by_name(corpus, names, drop_unknown)
        elif documents.are_bags and corpus.num_words > self.num_words:
            if not drop_unknown:
                raise ValueError(
                    f"counts has the word id {corpus.num_words - 1}, "
                    f"but the vocabulary has {self.num_words:,} words"
                )
            corpus = corpus.keeping(corpus.entries.words < self.num_words)
        elif not documents.are_bags and corpus.num_words != self.num_words:
            raise ValueError(
                f"counts has {corpus.num_words:,} columns, "
                f"but the vocabulary has {self.num_words:,} words"
            )
        corpus = replace(corpus, num_words=self.num_words)
        if self.unit == 1:
            return corpus
        counts = corpus.entries.counts / self.unit
        if (counts > _LARGEST_COUNT).any():
            raise ValueError(f"the model was trained on counts near {self.unit:g}; rescale these")
        return corpus.with_counts(counts)

    def _by_name(self, corpus: Corpus, names: Words, drop_unknown: bool) -> Corpus:
        places = {word: place for place, word in enumerate(self.vocabulary or ())}
        unknown = [name for name in names if name not in places]
        if unknown and (not drop_unknown or len(unknown) == len(names)):
            raise ValueError(
                f"{len(unknown):,} columns of counts are not in the vocabulary: {unknown[:5]}"
            )
        lookup = torch.tensor([places.get(name, -1) for name in names], device=corpus.device)
        words = lookup[corpus.entries.words]
        cells = torch.stack([corpus.entries.documents(), words])[:, words >= 0]
        shape, counts = (len(corpus), self.num_words), corpus.entries.counts[words >= 0]
        return _from_torch(torch.sparse_coo_tensor(cells, counts, shape, check_invariants=False))


def as_vocabulary(vocabulary: Any) -> Words | None:
    """Read words in order, a mapping from words to ids, or one from ids to words."""
    if vocabulary is None:
        return None
    if isinstance(vocabulary, str | Set) or not isinstance(vocabulary, Iterable):
        raise TypeError(
            "vocabulary must be a list of words, or a mapping between words and ids, "
            f"not a {type(vocabulary).__name__}"
        )
    if isinstance(vocabulary, Mapping):
        pairs = dict(vocabulary.items())
        if not all(isinstance(key, numbers.Integral) for key in pairs):
            pairs = {place: word for word, place in pairs.items()}
        if pairs.keys() != set(range(len(vocabulary))):
            raise ValueError(f"the ids of vocabulary must be 0 to {len(vocabulary) - 1}, each once")
        vocabulary = [pairs[place] for place in range(len(pairs))]
    words = tuple(str.__str__(str(word)) for word in vocabulary)
    if not words:
        raise ValueError("vocabulary is empty")
    return words


def as_batches(data: Any) -> tuple[Any, bool]:
    """``data``, whole again after a look at its start, and whether it is a series of batches."""
    if _is_matrix(data) or isinstance(data, str | Mapping) or not isinstance(data, Iterable):
        return data, False
    rest = iter(data)
    head = list(itertools.islice(rest, 1))
    first = _unwrapped(head[0]) if head else None
    are_bags = isinstance(first, list) and any(_has_pairs(bag) for bag in first)
    are_batches = are_bags or len(getattr(first, "shape", ())) == 2
    if isinstance(first, np.ndarray) and first.shape[1:] == (2,):
        raise ValueError(
            "counts holds arrays of two columns, which could be bags or batches; pass each bag as "
            "a list of (word id, count) pairs, or stack the batches"
        )
    if are_batches and not isinstance(data, DataLoader) and rest is iter(data):
        raise TypeError(
            "fit reads batches several times, but an iterator gives them once; pass a list, a "
            "DataLoader or an object with __iter__, or give each batch to partial_fit"
        )
    return data if are_batches else itertools.chain(head, rest), are_batches


def as_documents(data: Any, name: str = "counts") -> Documents:
    """Read sparse or dense counts, a data frame, or gensim's bags of words."""
    data, frame = _unwrapped(data), nw.from_native(data, pass_through=True, eager_only=True)
    if isinstance(frame, nw.DataFrame) and hasattr(data, "sparse"):  # pandas' sparse columns
        named = any(isinstance(label, str) for label in frame.columns)
        found = Documents(_from_scipy(data.sparse.to_coo()))
        found = found._replace(columns=as_vocabulary(frame.columns) if named else None)
    elif _is_matrix(data):
        found = _from_matrix(data, name)
    else:
        found = _from_rows(data, name)
    _check(found, name)
    counts = found.corpus.entries.counts.float()
    return found._replace(corpus=found.corpus.with_counts(counts).keeping(counts > 0))


def _is_matrix(data: Any) -> bool:
    """A column of objects, such as a pandas series of bags, is a list of rows."""
    return hasattr(data, "shape") and not (len(data.shape) == 1 and str(data.dtype) == "object")


def _unwrapped(data: Any) -> Any:
    """A ``TensorDataset``'s batch is a list of one tensor."""
    is_wrapped = isinstance(data, list | tuple) and len(data) == 1 and isinstance(data[0], Tensor)
    return data[0] if is_wrapped and data[0].ndim == 2 else data


def _has_pairs(row: Any) -> bool:
    return isinstance(row, list | tuple) and bool(row) and isinstance(row[0], list | tuple)


def _from_matrix(data: Any, name: str) -> Documents:
    if len(data.shape) != 2:
        hint = "; pass one document with shape (1, words)" if len(data.shape) == 1 else ""
        raise ValueError(f"{name} must be {_FORMS}, but has shape {tuple(data.shape)}{hint}")
    if data.shape[1] > _MOST_WORDS:
        raise ValueError(f"{name} has {data.shape[1]:,} columns; the limit is {_MOST_WORDS:,}")
    if "complex" in str(getattr(data, "dtype", "")):
        raise TypeError(f"{name} holds complex numbers")
    dtype = torch.float32 if str(getattr(data, "dtype", "")).endswith("float32") else torch.float64
    if sparse.issparse(data):
        return Documents(_from_scipy(data), dtype=dtype)
    if isinstance(data, Tensor):
        return Documents(_from_torch(data.detach()), dtype=dtype)
    values, columns = as_table(data, name) if data.shape[0] else (torch.empty(data.shape), None)
    return Documents(_from_torch(values), False, columns, dtype)


def _from_scipy(matrix: Any) -> Corpus:
    if matrix.format != "csr" or not matrix.has_canonical_format:
        cells = matrix.tocoo()  # duplicates are summed as floats, where small integers would wrap
        matrix = sparse.csr_array((cells.data.astype(float), (cells.row, cells.col)), cells.shape)
    kinds = (matrix.indptr, np.int64), (matrix.indices, np.int32), (matrix.data, np.float32)
    with np.errstate(over="ignore"):
        entries = Entries(*(torch.from_numpy(array.astype(kind)) for array, kind in kinds))
    return Corpus(entries, matrix.shape[1])


def _from_torch(matrix: Tensor) -> Corpus:
    if matrix.layout != torch.strided and not matrix.dense_dim():
        cells = matrix.to_sparse_coo().float().coalesce()
        (rows, words), counts = cells.indices(), cells.values()
    else:
        matrix = matrix.to_dense()
        rows, words = matrix.nonzero(as_tuple=True)
        counts = matrix[rows, words].float()
    starts = torch.searchsorted(
        rows.contiguous(), torch.arange(len(matrix) + 1, device=rows.device)
    )
    return Corpus(Entries(starts, words.int(), counts), matrix.shape[1])


def _from_rows(data: Any, name: str) -> Documents:
    """Lists of counts, or bags of words, of which a stream is read a part at a time."""
    if isinstance(data, str | Mapping) or not isinstance(data, Iterable):
        raise TypeError(f"{name} must be {_FORMS}, not a {type(data).__name__}")
    rows, parts = iter(data), list[Corpus]()
    while part := list(itertools.islice(rows, _BAGS_AT_ONCE)):
        part = [list(row.items()) if isinstance(row, Mapping) else row for row in part]
        row = next((row for row in part if not isinstance(row, list | tuple) or row), [(0, 0)])
        if isinstance(row, str) or (isinstance(row, list | tuple) and isinstance(row[0], str)):
            raise TypeError(
                f"{name} holds text, but must be {_FORMS}; count the words first, with "
                "scikit-learn's CountVectorizer or gensim's Dictionary.doc2bow"
            )
        if not parts and not _has_pairs(row):
            if isinstance(row, numbers.Number) or (isinstance(row, tuple) and len(row) == 2):
                raise ValueError(f"{name} looks like one document; pass a list of documents")
            return _from_matrix(as_table([*part, *rows], name).values, name)
        parts.append(_from_bags(part, name))
    return Documents(Corpus.join(parts or [_from_bags([], name)]), True)


def _from_bags(bags: list[Any], name: str) -> Corpus:
    try:
        pairs = [pair for bag in bags for pair in bag]
        words, counts = np.array(pairs, dtype=float).reshape(len(pairs), 2).T
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"each bag of {name} must hold (word id, count) pairs of numbers"
        ) from error
    if (is_bad := ~((words >= 0) & (words < _MOST_WORDS) & (words == words.round()))).any():
        raise ValueError(
            f"the word ids of {name} must be whole numbers from 0 to {_MOST_WORDS - 1:,}, "
            f"but one is {words[is_bad][0]:g}"
        )
    rows = np.repeat(np.arange(len(bags)), [len(bag) for bag in bags])
    shape = len(bags), int(words.max(initial=-1)) + 1
    return _from_scipy(sparse.coo_array((counts, (rows, words.astype(int))), shape))


def _check(documents: Documents, name: str) -> None:
    starts, words, counts = documents.corpus.entries
    is_good = (counts >= 0) & (counts <= _LARGEST_COUNT)
    if is_good.all():
        return
    entry = int(is_good.byte().argmin())
    value, word = float(counts[entry]), int(words[entry])
    what = f"a negative count, {value:g}," if value < 0 else f"a count above {_LARGEST_COUNT:g}"
    what = {"nan": "a missing value (NaN)", "inf": "an infinite value"}.get(str(abs(value)), what)
    advice = "; rescale the counts" if value > 0 else ""
    label = word if documents.columns is None else repr(documents.columns[word])
    document = int(torch.searchsorted(starts, entry, right=True)) - 1
    raise ValueError(f"{name} has {what} in document {document}, word {label}{advice}")
