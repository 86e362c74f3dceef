"""A fitted model's components as a table."""

from typing import Any

from torchbnp.families import LinearRegression
from torchbnp.models.marginals import telling_columns
from torchbnp.summary import Estimate, Share, Summary, counted, number

_MOST_COLUMNS = 4
_WORDS = 8


def summarize_mixture(model: Any) -> Summary:
    """A row for each component, with the columns that best tell the components apart."""
    width = model._require_fitted().width
    sizes = model._mixture.sizes(model._components().table)
    table: dict[str, list[Any]] = {
        "component": list(range(model.num_components)),
        "weight": list(map(Share, model.weights.tolist())),
        "rows": [round(size) for size in sizes[model._predictive().shown].tolist()],
    }
    notes, learned = [], f"concentration {number(model.concentration, 3)}"
    if hasattr(model, "group_counts"):
        table["groups"] = (model.group_counts >= 0.5).sum(0).tolist()
        count = len(model.group_labels)
        notes.append(f"weight: in a new group; groups: how many of the {count:,} have a row in it")
        below = ", ".join(number(value, 3) for value in model.concentrations[1:])
        learned += f"; group concentration {below}"
    columns, note = (
        _coefficients(model) if isinstance(model.family, LinearRegression) else _columns(model)
    )
    table |= {name + " " * (name in table): values for name, values in columns.items()}
    notes += [note, learned, _outcome(model)]
    title = f"{type(model).__name__} with {counted(model.num_components, 'component')}"
    size = f"{counted(round(float(sizes.sum())), 'row')} of {counted(width, 'column')}"
    return Summary(f"{title}, on {size}", table, notes)


def summarize_topics(model: Any) -> Summary:
    """A row for each topic, with its leading words."""
    table: dict[str, list[Any]] = {
        "topic": list(range(model.num_topics)),
        "weight": list(map(Share, model.weights.tolist())),
        "words": [", ".join(map(str, words)) for words in model.top_words(_WORDS)],
    }
    names = ("concentration", "group_concentration", "smoothing")
    learned = (f"{name.replace('_', ' ')} {number(getattr(model, name), 3)}" for name in names)
    title = f"{type(model).__name__} with {counted(model.num_topics, 'topic')}"
    return Summary(title, table, ["; ".join(learned), _outcome(model)])


def _columns(model: Any) -> tuple[dict[str, list[Any]], str]:
    schema, places = model._require_fitted(), telling_columns(model, _MOST_COLUMNS, categories=True)
    means, deviations, columns = model.means.T, model.variances.T.sqrt(), {}
    for place in places:
        cells: list[Any] = list(map(Estimate, means[place].tolist(), deviations[place].tolist()))
        if (key := schema.key(place)) in model.categories:
            shares, codes = model.category_probabilities[key].max(1)
            pairs = zip(codes.tolist(), shares.tolist(), strict=True)
            cells = [f"{model.categories[key][code]} {share:.0%}" for code, share in pairs]
        columns[_name(key)] = cells
    note = "mean ± deviation" + (", or the commonest category" if model.categories else "")
    return columns, note + f", of the {len(places)} columns that differ most" * (
        len(places) < schema.width
    )


def _coefficients(model: Any) -> tuple[dict[str, list[Any]], str]:
    schema, target, found = model._require_fitted(), model.family.position, model.estimates
    inputs = [_name(schema.key(place)) for place in range(schema.width) if place != target]
    slopes = {
        f"slope of {name}": slope
        for name, slope in zip(inputs, found["coefficients"].T.tolist(), strict=True)
    }
    columns = {
        "intercept": found["intercepts"].tolist(),
        **slopes,
        "noise": found["noise_variances"].sqrt().tolist(),
    }
    return columns, f"the regressions of {_name(schema.key(target))}; noise is a deviation"


def _name(key: str | int) -> str:
    return key if isinstance(key, str) else f"x{key}"


def _outcome(model: Any) -> str:
    if not model.history:  # trained some other way than by fit
        return model.stop_reason
    return f"{'converged' if model.converged else 'not converged'}: {model.stop_reason}"
