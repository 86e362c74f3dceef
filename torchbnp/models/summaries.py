"""A fitted model's components as a table."""

from typing import Any

from torchbnp.families import Gaussian
from torchbnp.models.marginals import spread
from torchbnp.summary import Estimate, Share, Summary, counted, number

_MOST_COLUMNS = 4


def summarize_mixture(model: Any) -> Summary:
    """A row for each component, with the columns that best tell the components apart."""
    width, names = model._require_fitted()[:2]
    sizes = model._mixture.sizes(model._components().table)
    table: dict[str, list[Any]] = {
        "component": list(range(model.num_components)),
        "weight": list(map(Share, model.weights.tolist())),
        "rows": [round(size) for size in sizes[model._predictive().shown].tolist()],
    }
    notes, learned = [], f"concentration {number(model.concentration, 3)}"
    if hasattr(model, "group_counts"):
        table["groups"] = (model.group_counts >= 0.5).sum(0).tolist()
        notes.append(f"groups: how many of the {len(model.group_labels):,} have a row in it")
        below = ", ".join(number(value, 3) for value in model.concentrations[1:])
        learned += f"; group concentration {below}"
    if isinstance(model.family, Gaussian):
        found = spread(model)
        places = found.telling_columns(_MOST_COLUMNS)
        for place in places:
            pairs = zip(
                found.means[:, place].tolist(), found.variances[:, place].tolist(), strict=True
            )
            heading = f"{names[place]}" if names else f"x{place}"
            table[heading + " " * (heading in table)] = [Estimate(m, v**0.5) for m, v in pairs]
        which = f" of the {len(places)} columns that differ most" if len(places) < width else ""
        notes.append(f"mean ± deviation{which}")
    notes += [learned, _outcome(model)]
    title = f"{type(model).__name__} with {counted(model.num_components, 'component')}"
    size = f"{counted(round(float(sizes.sum())), 'row')} of {counted(width, 'column')}"
    return Summary(f"{title}, on {size}", table, notes)


def _outcome(model: Any) -> str:
    return f"{'converged' if model.converged else 'not converged'}: {model.stop_reason}"
