"""Countries' birth rates over fifty years: the same few regimes, in shifting proportions.

The data are the World Bank's, as bundled with statsmodels.
"""

from pathlib import Path

import matplotlib.pyplot as plt
from statsmodels.datasets import fertility

from torchbnp import HDPMixture, plot

years = [str(year) for year in range(1960, 2011, 5)]
table = fertility.load_pandas().data.melt("Country Name", years, "year", "births a woman").dropna()
x, groups = table[["births a woman"]], table["year"]
model = HDPMixture().fit(x, groups, seed=0)

figure, axes = plt.subplot_mosaic("aw\nbw\ncw", figsize=(11, 5), layout="constrained")
for name, year in zip("abc", ("1960", "1985", "2010"), strict=True):
    plot.density(model, x[groups == year], group=year, ax=axes[name])
    axes[name].set(title=year, xlim=(0, 9))
    axes[name].label_outer()
    axes[name].get_legend().set_visible(name == "c")
plot.group_weights(model, ax=axes["w"]).set_title("each year's weights of the shared components")
axes["w"].legend([f"{mean:.1f} births" for mean in model.means[:, 0]], bbox_to_anchor=(1, 1))

Path("figures").mkdir(exist_ok=True)
figure.savefig("figures/hdp_fertility.png", dpi=110)
