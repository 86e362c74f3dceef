"""Forecast Mauna Loa's CO₂ from dates alone: kernel="auto" finds the trend and the year.

The weekly series (Keeling and Whorf 2004; public domain) comes with statsmodels.
"""

from pathlib import Path

import matplotlib.pyplot as plt
from statsmodels.datasets import co2

from torchbnp import GPRegression, plot

series = co2.load_pandas().data["co2"]  # weeks without a measurement are NaN, which fit skips
past, future = series[:"1993-06"], series["1993-07":]

gp = GPRegression(kernel="auto").fit(past.index, past)  # dates become Unix seconds
print("periods in days:", [round(period / 86400, 1) for period in gp.covar_module.periods])

figure, ax = plt.subplots(figsize=(10, 4.5), layout="constrained")
plot.gp(gp, series["1986":].index, samples=0, ax=ax)
ax.plot(future, ".", color="C3", ms=2, label="held out")
ax.set(xlabel="", ylabel="CO₂, ppm", title='A forecast by kernel="auto", fitted from 1958 on')
ax.legend(markerscale=3)

Path("figures").mkdir(exist_ok=True)
figure.savefig("figures/gp_co2.png", dpi=130)
