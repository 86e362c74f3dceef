"""Cluster handwritten digits without saying how many there are.

The 1,797 images (Alpaydin and Kaynak, UCI Machine Learning Repository) come with scikit-learn.
"""

import time
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.metrics import adjusted_rand_score

from torchbnp import DPMixture

images, digits = load_digits(return_X_y=True)
pca = PCA(20).fit(images)
x = pca.transform(images)

start = time.perf_counter()
model = DPMixture().fit(x, seed=0)
print(f"{model.num_components} components in {time.perf_counter() - start:.1f} s")
print(f"stopped because {model.stop_reason}")

labels = model.predict(x).numpy()
print(f"adjusted Rand index against the true digits: {adjusted_rand_score(digits, labels):.2f}\n")
print("component  weight  mostly")
for k, weight in enumerate(model.weights):
    shares = np.bincount(digits[labels == k]) / np.sum(labels == k)
    print(f"{k:9}  {weight:6.1%}  {shares.argmax()} ({shares.max():.0%})")

draws, sources = model.sample(5000, seed=0, labels=True)
figure, axes = plt.subplots(
    4, model.num_components, figsize=(0.65 * model.num_components, 3.1), layout="constrained"
)
for k, column in enumerate(axes.T):
    pictures = pca.inverse_transform(np.vstack([model.means[k], draws[sources == k][:3]]))
    column[0].set_title(f"{model.weights[k]:.0%}", size=9)
    for ax, picture in zip(column, pictures, strict=False):
        ax.imshow(picture.reshape(8, 8), cmap="gray_r", vmin=0, vmax=16)
        ax.set(xticks=[], yticks=[])
axes[0, 0].set_ylabel("mean")
axes[2, 0].set_ylabel("new draws")
figure.suptitle("The components that DPMixture finds in handwritten digits, and their weights")

Path("figures").mkdir(exist_ok=True)
figure.savefig("figures/demo.png", dpi=110)
print("\nsaved figures/demo.png")
