"""Starting, splitting and merging topics."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchbnp.inference.ranks import Ranks
from torchbnp.inference.topics.chain import Chain, State, require_room, total
from torchbnp.inference.topics.corpus import Corpus
from torchbnp.inference.topics.judge import Judge
from torchbnp.inference.topics.posterior import Prior, Tally, Topics

_FEWEST, _MOST = 8, 256  # topics at the start
_NEIGHBOURS = 2, 1  # by words, and by documents
_NOISE = 1.0
_SMOOTHEST = 0.1  # at the start
_CROWD = 3  # times the truncation
_CROWD_BETA, _CROWD_SMOOTHEST = 1.5, 1.0
_SLACK = 1.0  # nats that a merge may lose


def start(
    corpus: Corpus, prior: Prior, generator: torch.Generator, ranks: Ranks, may_crowd: bool
) -> State:
    """Noisy copies of the words' frequencies: more of them the larger the corpus.

    If the corpus calls for more than the truncation and ``may_crowd``, the truncation is raised.
    Such a crowd starts with few topics a document, so that it first sorts whole documents.
    """
    frequencies = total(ranks, corpus.frequencies())
    entries = float(total(ranks, frequencies.new_full((), corpus.size)))
    wanted = min(max(_FEWEST, round(entries**0.5 / 4)), _MOST)
    size = min(wanted, prior.truncation or _MOST)
    beta, smoothest = max(1.0, size / 16), _SMOOTHEST
    if may_crowd and size < (crowd := min(wanted, _CROWD * size)):
        size, beta, smoothest = crowd, _CROWD_BETA, _CROWD_SMOOTHEST
        prior = prior._replace(truncation=crowd)
    require_room(corpus, size)
    noise = torch.randn(corpus.num_words, size, generator=generator, dtype=torch.float32).to(
        corpus.device
    )
    counts = noise.mul_(_NOISE).softmax(1) * frequencies[:, None].float()
    topics = Topics(
        prior,
        Tally(counts, torch.full((size,), entries / size, dtype=torch.float64)),
        None,
        torch.arange(size),
        size,
        prior.concentration or 1.0,
        prior.group_concentration or beta,
        prior.smoothing or min(0.15 * entries / (size * corpus.num_words), smoothest),
    )
    return State(topics, counts.new_zeros(len(corpus), size))


def room_to_split(topics: Topics) -> int:
    """How many topics have tables enough to share, and room within the truncation."""
    return min(
        int((topics.active.tables >= 2).sum()), (topics.prior.truncation or 2**62) - len(topics)
    )


def split(state: State, generator: torch.Generator) -> State:
    """Cut the largest topics' words at random. The past stays with the parent."""
    topics, (counts, tables), number = (
        state.topics,
        state.topics.active,
        room_to_split(state.topics),
    )
    parents = tables.argsort(descending=True, stable=True)[:number]
    noise = torch.randn(len(counts), number, generator=generator, dtype=torch.float32).to(
        counts.device
    )

    def divide(values: Tensor, share: Tensor | float) -> Tensor:
        index = parents.to(values.device)
        values = torch.cat([values, values[..., index] * share], -1)
        return values.index_add_(-1, index, values[..., -number:].clone(), alpha=-1)

    if len(topics) == 1:  # what suits one topic could keep two from ever growing apart
        beta, eta = topics.prior.group_concentration or 1.0, min(topics.smoothing, _SMOOTHEST)
        topics = replace(topics, group_concentration=beta, smoothing=topics.prior.smoothing or eta)
    topics = replace(
        topics,
        active=Tally(divide(counts, noise.mul_(_NOISE).sigmoid_()), divide(tables, 0.5)),
        past=topics.past and Tally(*(pad(part, (0, number)) for part in topics.past)),
        ids=torch.cat([topics.ids, topics.next_id + torch.arange(number)]),
        next_id=topics.next_id + number,
    )
    return State(topics, divide(state.document_counts, 0.5))


def rank_merges(chain: Chain, judge: Judge) -> tuple[Tensor, Tensor]:
    """``2 x M`` disjoint pairs, best first, and ``M`` margins, positive where nothing is lost."""
    pairs = _candidates(chain)
    margins = judge.merges(chain, pairs) + _SLACK if pairs.shape[1] else torch.empty(0)
    order, pairs = margins.argsort(descending=True, stable=True), pairs.cpu()
    chosen, used = [], set[int]()
    for index, pair in zip(order.tolist(), pairs.T[order].tolist(), strict=True):
        if used.isdisjoint(pair):
            chosen.append(index)
            used.update(pair)
    return pairs[:, chosen], margins[chosen]


def merge(state: State, pairs: Tensor) -> State:
    """Join ``2 x M`` disjoint pairs."""
    topics = state.topics
    kept, gone = pairs
    left = torch.ones(len(topics), dtype=torch.bool).index_fill_(0, gone, False).nonzero()[:, 0]

    def join(values: Tensor) -> Tensor:
        a, b, rest = (index.to(values.device) for index in (kept, gone, left))
        return values.index_add(-1, a, values[..., b])[..., rest]

    active, past = Tally(*map(join, topics.active)), topics.past and Tally(*map(join, topics.past))
    topics = replace(topics, active=active, past=past, ids=topics.ids[left])
    return State(topics, join(state.document_counts))


def within(state: State, prior: Prior) -> State:
    """Under another prior, with only as many of the heaviest topics as that allows."""
    topics = replace(state.topics, prior=prior)
    index = topics.whole.tables.argsort(descending=True, stable=True)[: prior.truncation]
    return _selected(state._replace(topics=topics), index)


def without_empty(state: State) -> State:
    tables = state.topics.whole.tables
    return _selected(state, (tables >= tables.max().clamp(max=0.5)).nonzero()[:, 0])


def _selected(state: State, index: Tensor) -> State:
    if len(index) == len(state.topics):
        return state
    counts = state.document_counts
    return State(state.topics.selected(index), counts[:, index.to(counts.device)])


def _candidates(chain: Chain) -> Tensor:
    """Each topic with those most like it in their words, and the one most like it in documents.

    A topic that is mostly of the past never joins a larger one: no withheld token need be of it.
    """
    topics, documents = chain.topics, chain.document_counts
    products = total(chain.ranks, (documents.T @ documents).double())

    def nearest() -> Tensor:
        roots, norms = topics.roots(), products.diagonal().sqrt()
        likenesses = roots.T @ roots, products / (norms * norms[:, None]).clamp(min=1e-30)
        tables = topics.whole.tables
        barred = (tables > 2 * topics.active.tables) & (tables <= tables[:, None])
        barred = (barred | barred.T).fill_diagonal_(True).to(documents.device)
        chosen = torch.zeros_like(barred)
        for likeness, number in zip(likenesses, _NEIGHBOURS, strict=True):
            best = likeness.masked_fill(barred, -1).topk(min(number, len(topics))).indices
            chosen.scatter_(1, best, True)
        return ((chosen | chosen.T) & ~barred).triu().nonzero().T

    return chain.ranks.from_first(nearest)
