"""The topics of Python's language reference, which ships with Python: a paragraph is a document."""

from pathlib import Path
from pydoc_data.topics import topics as pages

import matplotlib.pyplot as plt
from sklearn.feature_extraction.text import CountVectorizer

from torchbnp import HDPTopicModel, plot

paragraphs = sorted({part for page in pages.values() for part in page.split("\n\n")})
paragraphs = [part for part in paragraphs if len(part.split()) > 20]
counter = CountVectorizer(stop_words="english", token_pattern="[a-z]{3,}", min_df=4, max_df=0.15)
counts = counter.fit_transform(paragraphs)

model = HDPTopicModel().fit(counts, vocabulary=counter.vocabulary_, seed=0)
print(model.summary())

figure, (left, right) = plt.subplots(1, 2, figsize=(14, 5.5), layout="constrained")
plot.topic_words(model, num_words=6, num_topics=20, relevance=0.6, ax=left)
left.set_title(
    f"The heaviest of {model.num_topics} topics in {len(paragraphs):,} paragraphs", loc="left"
)
plot.history(model, ax=right)
Path("figures").mkdir(exist_ok=True)
figure.savefig("figures/topics_pydoc.png", dpi=120)
