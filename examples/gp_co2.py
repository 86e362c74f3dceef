"""Forecast Mauna Loa's CO₂ from dates alone: kernel="auto" finds the trend and the year.

The weekly series (Keeling and Whorf 2004; public domain) comes with statsmodels.
"""

from pathlib import Path

import matplotlib.pyplot as plt
from statsmodels.datasets import co2

from torchbnp import GPRegression

series = co2.load_pandas().data["co2"]  # weeks without a measurement are NaN, which fit skips
past, future = series[:"1993-06"], series["1993-07":]

gp = GPRegression(kernel="auto").fit(past.index, past)  # dates become Unix seconds
print("periods in days:", [round(period / 86400, 1) for period in gp.covar_module.periods])

forecast = gp.predict(future.index)
low, high = forecast.mean - 1.96 * forecast.stddev, forecast.mean + 1.96 * forecast.stddev

figure, ax = plt.subplots(figsize=(10, 4.5), layout="constrained")
ax.plot(past["1980":], ".", color="black", ms=2, label="fitted (from 1958)")
ax.plot(future, ".", color="C3", ms=2, label="held out")
ax.plot(future.index, forecast.mean, color="C0", lw=1, label="forecast")
ax.fill_between(future.index, low, high, color="C0", alpha=0.2, lw=0, label="95% interval")
ax.set(ylabel="CO₂, ppm", title='A forecast by kernel="auto"')
ax.legend(markerscale=4)

Path("figures").mkdir(exist_ok=True)
figure.savefig("figures/gp_co2.png", dpi=130)
