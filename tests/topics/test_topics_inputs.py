"""Counts as users hold them."""

import numpy as np
import pytest
import torch
from scipy import sparse

from tests.topics.planted_topics import disjoint
from torchbnp import HDPTopicModel
from torchbnp.models.documents import as_batches, as_documents, as_vocabulary

COUNTS = np.array([[0, 0, 0, 0], [2, 0, 1, 0], [0, 200, 0, 3]])
BAGS = [[], [(2, 1), (0, 1), (0, 1)], [(1, 200), (2, 0), (3, 3)]]
CELLS = ([1, 1, 1, 2, 2, 2, 0], [2, 0, 0, 1, 1, 3, 3])
VALUES = [1, 1, 1, 100, 100, 3, 0]


class Streamed:
    def __iter__(self):
        return iter(BAGS)


def frame(library, counts=COUNTS, names="abcd"):
    return pytest.importorskip(library).DataFrame(dict(zip(names, counts.T, strict=True)))


FORMS = {
    **{
        f: lambda f=f: sparse.coo_matrix(COUNTS).asformat(f)
        for f in ["csr", "csc", "lil", "dok", "dia", "bsr"]
    },
    "int8 duplicates": lambda: sparse.coo_array((np.array(VALUES, np.int8), CELLS)),
    "unsorted csr": lambda: sparse.csr_array(([1, 2, 0, 3, 200], [2, 0, 1, 3, 1], [0, 0, 3, 5])),
    "array": lambda: COUNTS.astype(np.float16),
    "matrix": lambda: sparse.csr_matrix(COUNTS).todense(),
    "lists": COUNTS.tolist,
    "rows": lambda: list(COUNTS),
    "tensor": lambda: torch.tensor(COUNTS).float().requires_grad_(),
    "torch coo": lambda: torch.sparse_coo_tensor(CELLS, VALUES, check_invariants=True),
    "torch csc": lambda: torch.tensor(COUNTS).to_sparse_csc(),
    "bags": lambda: BAGS,
    "dicts": lambda: [{}, {0: 2, 2: 1}, {3: 3, 1: 200}],
    "streamed": Streamed,
    "generator": lambda: iter(BAGS),
    "pandas": lambda: frame("pandas"),
    "pandas sparse": lambda: frame("pandas").astype("Sparse[int]"),
    "series of bags": lambda: pytest.importorskip("pandas").Series(BAGS),
    "polars": lambda: frame("polars"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_is_the_same_corpus(form):
    data, are_batches = as_batches(FORMS[form]())
    corpus = as_documents(data).corpus
    assert [part.tolist() for part in corpus.entries] == [
        [0, 0, 2, 4],
        [0, 2, 1, 3],
        [2, 1, 200, 3],
    ]
    assert (corpus.num_words, are_batches) == (4, False)


def test_the_user_s_matrix_is_left_alone():
    matrix = FORMS["unsorted csr"]()
    HDPTopicModel().fit(matrix, seed=0)
    assert matrix.indices.tolist() == [2, 0, 1, 3, 1]


def test_vocabularies():
    forms = [["b", "a"], np.array(["b", "a"]), {"a": np.int64(1), "b": 0}, {1: "a", 0: "b"}]
    for words in map(as_vocabulary, forms):
        assert (words, type(words[0])) == (("b", "a"), str)
    corpora = pytest.importorskip("gensim.corpora")
    assert as_vocabulary(corpora.Dictionary([["b"], ["a"]])) == ("b", "a")


def test_a_frame_s_columns_are_matched_by_name():
    counts, names = disjoint().toarray(), [f"w{n}" for n in range(30)]
    model = HDPTopicModel().fit(frame("pandas", counts, names), seed=0)
    other = frame("pandas", counts[:, ::-1], names[::-1]).assign(unknown=1)
    assert model.vocabulary == tuple(names)
    assert torch.equal(model.transform(other), model.transform(counts))
    with pytest.raises(ValueError, match="not in the vocabulary"):
        model.transform(frame("pandas"))


@pytest.mark.parametrize(
    ("counts", "vocabulary", "message"),
    [
        ([[1, 0], [0, -2]], None, "negative count, -2, in document 1, word 1"),
        (sparse.csr_array([[0, 0], [np.nan, 1]]), None, r"\(NaN\) in document 1, word 0"),
        (torch.tensor([[1, torch.inf]]), None, "infinite value in document 0, word 1"),
        ([[1e30, 1]], None, "count above"),
        ([[(0, -1)]], None, "negative count"),
        ([[(-1, 1)]], None, "word ids"),
        ([[(0.5, 1)]], None, "word ids"),
        ([[("cat", 1)]], None, "pairs of numbers"),
        ([(0, 1), (1, 2)], None, "one document"),
        (np.ones(3), None, "one document"),
        (["some text"], None, "holds text"),
        ([["some", "words"]], None, "holds text"),
        (None, None, "not a NoneType"),
        ([[1, 2], [3]], None, "differ in length"),
        (np.zeros((3, 2)), None, "no words"),
        ([], None, "no words"),
        (iter([COUNTS]), None, "an iterator gives them once"),
        ([np.array(bag) for bag in BAGS[1:]], None, "bags or batches"),
        ([COUNTS, COUNTS[:, :3]], None, "3 columns"),
        (COUNTS, ["a", "b"], "4 columns, but the vocabulary has 2 words"),
        (BAGS, ["a", "b"], "word id 3, but the vocabulary has 2 words"),
        (COUNTS, {"a", "b"}, "must be a list"),
        (COUNTS, {"a": 0, "b": 2}, "must be 0 to 1"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(counts, vocabulary, message):
    model = HDPTopicModel()
    with pytest.raises((ValueError, TypeError), match=message):
        model.fit(counts, vocabulary=vocabulary)
    assert model.get_extra_state() == HDPTopicModel().get_extra_state()


@pytest.mark.parametrize(
    "name", ["truncation", "concentration", "group_concentration", "smoothing"]
)
@pytest.mark.parametrize("value", [0, float("nan")])
def test_bad_arguments(name, value):
    with pytest.raises(ValueError, match=name):
        HDPTopicModel(**{name: value})
