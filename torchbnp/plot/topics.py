"""What topics are about."""

from typing import Any

from matplotlib.axes import Axes

from torchbnp.inputs import as_count
from torchbnp.plot.canvas import PLAIN, array, axes, colours, unwrapped


def topic_words(
    model: Any,
    topic: int | None = None,
    *,
    num_words: int = 8,
    num_topics: int = 12,
    relevance: float = 1.0,
    ax: Axes | None = None,
) -> Axes:
    """The heaviest topics' weights beside their words, or one topic's words by probability.

    Args:
        model: A fitted ``HDPTopicModel``.
        topic: The one topic to draw.
        num_words: Of each topic.
        num_topics: The most topics to draw.
        relevance: How words are ranked, as in ``top_words``.
        ax: Where to draw.
    """
    model = unwrapped(model)
    words = model.top_words(as_count(num_words, "num_words"), relevance)
    if topic is None:
        lengths = array(model.weights)[: as_count(num_topics, "num_topics")]
        labels = [f"{k}: {' '.join(map(str, words[k]))}" for k in range(len(lengths))]
        shades, meaning = colours(range(len(lengths))), "weight"
    else:
        if as_count(topic, "topic", minimum=0) >= len(words):
            raise ValueError(f"topic must be below {len(words)}, the number of topics, not {topic}")
        ids = {word: place for place, word in enumerate(model.vocabulary or ())}
        lengths = array(model.topics[topic, [ids.get(word, word) for word in words[topic]]])
        labels = list(map(str, words[topic]))
        shades, meaning = colours([topic]), f"probability in topic {topic}"
    ax = axes(ax)
    ax.barh(range(len(lengths)), lengths, color=shades)
    ax.set_yticks(range(len(lengths)), labels, **PLAIN)
    ax.set(xlabel=meaning, ylim=(len(lengths) - 0.4, -0.6))
    if topic is None:
        ax.yaxis.tick_right()
    return ax
