"""A guide for a whole model that is built on DP and HDP blocks."""

import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer.autoguide.initialization import InitMessenger, init_to_median
from pyro.poutine.util import site_is_subsample
from torch import Tensor, nn
from torch.distributions import Transform, biject_to

from torchbnp.pyro.parameters import param
from torchbnp.pyro.weights import DP, HDP


class _Site(NamedTuple):
    name: str
    transform: Transform
    plates: tuple[Any, ...]
    event_dim: int  # before the transform


class MixtureGuide(nn.Module):
    """The blocks' own guides, and independent normals for the model's other continuous sites.

    Those normals are on the unconstrained scale, as ``AutoNormal``'s are. But the guide owns its
    parameters, so a new guide starts from its ``init`` whatever the parameter store holds. They
    are made at the first call, or by ``load_state_dict``.

    Args:
        model: The Pyro model. Discrete sites that it marks for enumeration are left to the ELBO.
        *blocks: The :class:`DP` and :class:`HDP` blocks in it, in the order that it calls them.
        init: First values by site, such as ``{"dp.loc": start.mean(x)}``. Other sites start at
            their prior's median. A real site that starts at a :meth:`Start.mean` is trained in
            units of the clusters' spread, so that one learning rate suits data of any scale.
        local: A guide for the rows' own sites, such as an encoder's. It takes the model's
            arguments, and the sites that it samples get no normals.
        init_scale: The normals' first standard deviation, in those units.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        *blocks: DP | HDP,
        init: Mapping[str, Any] | None = None,
        local: Callable[..., Any] | None = None,
        init_scale: float = 0.03,
    ) -> None:
        super().__init__()
        if not 0 < init_scale < math.inf:
            raise ValueError(f"init_scale must be finite and positive, not {init_scale}")
        self._model = (model,)  # in a tuple, so that a module does not become part of its guide
        self.blocks, self.local = nn.ModuleList(blocks), local
        self.init, self.init_scale = dict(init or {}), init_scale
        self.locs, self.log_scales = nn.ParameterList(), nn.ParameterList()
        self.units = nn.ParameterList()  # which are not trained
        self._sites: list[_Site] | None = None

    def forward(self, *args: Any, **kwargs: Any) -> None:
        if self._sites is None:
            self._sites = self._find_sites(args, kwargs)
        for block in self.blocks:
            block.guide()  # type: ignore[operator]
        frames = {frame.name: frame for site in self._sites for frame in site.plates}
        plates = {name: pyro.plate(name, f.size, dim=f.dim) for name, f in frames.items()}
        normals = zip(self._sites, self.locs, self.log_scales, self.units, strict=True)
        for site, loc, log_scale, unit in normals:
            loc = unit * param(f"{site.name}.loc", loc)
            scale = unit * param(f"{site.name}.log_scale", log_scale).exp()
            law = dist.Normal(loc, scale).to_event(site.event_dim)
            if site.transform(loc) is not loc:
                law = dist.TransformedDistribution(law, site.transform.with_cache())
            with ExitStack() as stack:
                for frame in site.plates:
                    stack.enter_context(plates[frame.name])
                pyro.sample(site.name, law)
        if self.local is not None:
            self.local(*args, **kwargs)

    @torch.no_grad()
    def median(self) -> dict[str, Tensor]:
        """The posterior median of each site that has a normal."""
        if self._sites is None:
            raise RuntimeError("the guide has not been called yet, so it knows no sites")
        normals = zip(self._sites, self.locs, self.units, strict=True)
        return {site.name: site.transform(unit * loc) for site, loc, unit in normals}

    @torch.no_grad()
    def _find_sites(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[_Site]:
        """Run the model once, and make the parameters of the sites that nothing else guides."""

        def guided() -> None:
            for block in self.blocks:
                block.guide()  # type: ignore[operator]
            if self.local is not None:
                self.local(*args, **kwargs)

        with poutine.block():
            taken = poutine.trace(guided).get_trace()
            model = poutine.replay(self._model[0], taken)
            trace = poutine.trace(InitMessenger(self._first_value)(model)).get_trace(
                *args, **kwargs
            )
        found: Any = trace.iter_stochastic_nodes()
        nodes = {
            name: node
            for name, node in found
            if not (name in taken or site_is_subsample(node) or node["infer"].get("enumerate"))
        }
        if unknown := sorted(self.init.keys() - nodes.keys()):
            raise ValueError(f"init names {unknown}, but the sites to start are {sorted(nodes)}")
        sites = list(map(_describe, nodes.values()))
        locs = [site.transform.inv(nodes[site.name]["value"]) for site in sites]
        if not self.locs:
            for site, loc in zip(sites, locs, strict=True):
                is_real = site.transform(loc) is loc
                unit = getattr(self.init.get(site.name), "spread", 1.0) if is_real else 1.0
                self._add_normal(loc, torch.as_tensor(unit).to(loc))
        elif (loaded := [tuple(p.shape) for p in self.locs]) != [loc.shape for loc in locs]:
            shapes = {site.name: tuple(loc.shape) for site, loc in zip(sites, locs, strict=True)}
            raise ValueError(f"the loaded state has the shapes {loaded}, but the model {shapes}")
        return sites

    def _add_normal(self, loc: Tensor, unit: Tensor) -> None:
        self.locs.append((loc / unit).contiguous())
        self.log_scales.append(torch.full_like(self.locs[-1], math.log(self.init_scale)))
        self.units.append(nn.Parameter(unit.expand_as(loc).clone(), requires_grad=False))

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        """A guide that has not been called takes its parameters' shapes from the state."""
        devices = (parameter.device for parameter in self.parameters())
        device, n = next(devices, None), 0
        while (loc := state_dict.get(f"{prefix}locs.{n}")) is not None:
            unit = state_dict.setdefault(f"{prefix}units.{n}", torch.ones_like(loc))
            if self._sites is None and n == len(self.locs):
                self._add_normal(loc.to(device), unit.to(device))
            n += 1
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _first_value(self, node: dict[str, Any]) -> Tensor:
        name, law = node["name"], node["fn"]
        if name not in self.init:
            return law.sample() if law.support.is_discrete else init_to_median(node)
        like = law.sample()
        value = torch.as_tensor(self.init[name]).to(like)
        if value.shape not in (like.shape, ()):
            raise ValueError(
                f"init gives {name!r} the shape {tuple(value.shape)}, not {tuple(like.shape)}"
            )
        value = value.expand_as(like)
        if not biject_to(law.support).inv(value).isfinite().all():
            raise ValueError(f"the first value of {name!r} is not inside its support")
        return value


def _describe(node: Any) -> _Site:
    name, law = node["name"], node["fn"]
    if law.support.is_discrete:
        raise ValueError(
            f"the site {name!r} is discrete; sum it out with Mixture, or give it "
            'infer={"enumerate": "parallel"} and train with TraceEnum_ELBO'
        )
    plates = tuple(frame for frame in node["cond_indep_stack"] if frame.vectorized)
    if any(frame.size != frame.full_size for frame in plates):
        raise ValueError(f"the site {name!r} is in a subsampled plate; guide it in local=")
    transform = biject_to(law.support)
    event_dim = law.event_dim + transform.domain.event_dim - transform.codomain.event_dim
    return _Site(name, transform, plates, event_dim)
