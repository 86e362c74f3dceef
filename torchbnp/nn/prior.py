"""A Dirichlet process mixture as the prior of a latent space."""

import copy
import io
from collections.abc import Callable
from typing import Any, Self

import torch
import torch.distributed as dist
from pyro.distributions.torch_distribution import TorchDistributionMixin
from torch import Tensor, nn
from torch.distributions import Distribution, constraints, kl_divergence, register_kl

from torchbnp.allocations import Allocation, HierarchicalSticks, Sticks
from torchbnp.distributions.eager import is_eager
from torchbnp.families import Gaussian
from torchbnp.inference.mixture import Mixture
from torchbnp.inference.ranks import Ranks
from torchbnp.inference.rows import make_generator
from torchbnp.inputs import as_count, as_seed
from torchbnp.memory import require_memory
from torchbnp.nn.encodings import Encoding, read_gaussian, read_points
from torchbnp.nn.latent_mixture import LatentMixture, Slots, result_dtype
from torchbnp.nn.schedule import Schedule
from torchbnp.nn.tracker import Tracker, on_device
from torchbnp.nn.window import Window
from torchbnp.state import check_stamp, stamp

_ROWS_PER_COLUMN, _LEAST_ROWS, _MOST_ROWS = 100, 2**11, 2**15


class DPMixturePrior(nn.Module, TorchDistributionMixin):
    """A Gaussian mixture over a latent space, which finds its own number of components.

    Put :meth:`kl` or :meth:`log_prob` in the loss, and call :meth:`update` once a step. The prior
    is a standard normal until its first search, and from then on describes the latest rows that
    it was given. It has no parameters, so the optimiser knows nothing of it.

    Args:
        dim: The size of the latent space.
        family: ``"full"``, ``"tied"``, ``"diag"`` or ``"spherical"``, or a
            :class:`~torchbnp.families.Gaussian`.
        num_groups: Makes this an HDP: groups 0 to ``num_groups − 1`` share the components, and
            each has its own weights.
        truncation: An upper limit on the number of components; none if left out.
        concentration: Larger values favour more components; learned if left out.
        group_concentration: Larger values make groups more alike; learned if left out.
        discount: In [0, 1). A positive one makes this a Pitman–Yor mixture, which has no groups.
        memory: How many of the latest rows the prior describes, over all processes. If left
            out, those of 16 calls: at least 2,048 and 100 for each column, and at most 32,768.
        moves_every: The most calls between searches for the number of components. With ``None``
            there is only the first search.
        distributed: Whether the processes of ``torch.distributed``, if it is running, share this
            prior. Each must then call :meth:`update` equally often.
        seed: For the draws that updates make; taken from the global generator if left out.
    """

    # What Pyro asks of the distribution at a sample site.
    batch_shape = torch.Size()
    support = constraints.real_vector

    def __init__(
        self,
        dim: int,
        family: Gaussian | str = "full",
        *,
        num_groups: int | None = None,
        truncation: int | None = None,
        concentration: float | None = None,
        group_concentration: float | None = None,
        discount: float = 0.0,
        memory: int | None = None,
        moves_every: int | None = 1024,
        distributed: bool = True,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        self.dim = as_count(dim, "dim")
        if isinstance(family, str):
            with torch.device("cpu"):
                family = Gaussian(family)  # type: ignore[arg-type]
        elif not isinstance(family, Gaussian):
            raise TypeError(f"a latent space has Gaussian components, not {type(family).__name__}")
        if memory is None:
            rows = min(max(_LEAST_ROWS, _ROWS_PER_COLUMN * self.dim), _MOST_ROWS)
            window = Window(rows, _MOST_ROWS)
        else:
            window = Window(*[as_count(memory, "memory")] * 2)
        schedule = Schedule(None if moves_every is None else as_count(moves_every, "moves_every"))
        self.num_groups = None if num_groups is None else as_count(num_groups, "num_groups")
        with torch.device("cpu"):
            allocation = _allocation(
                self.num_groups, truncation, concentration, group_concentration, discount
            )
            seed = as_seed(seed)
        mixture = Mixture(allocation, copy.deepcopy(family).cpu())
        self.distributed, self.dtype = distributed, torch.get_default_dtype()
        # None of the state is a buffer. DistributedDataParallel would send each before every
        # forward pass, and overwrite this process's rows with those of the first.
        self._tracker = Tracker(mixture, window, schedule, seed)
        self._has_met_ranks = False
        device = torch.get_default_device()  # on "meta", nothing would fill in the state later
        self._load(self._state(), torch.device("cpu") if device.type == "meta" else device)

    def kl(self, q: Distribution, groups: Tensor | None = None) -> Tensor:
        """An upper bound on ``KL(q ‖ prior)`` for each row, exact where one component has it all.

        Args:
            q: A ``Normal`` of shape ``... x dim``, or a multivariate normal.
            groups: Each row's group.
        """
        encoding = read_gaussian(q, self.dim)
        return self._slots.kl(encoding, self._read_groups(groups, encoding.loc.shape[:-1]))

    def log_prob(self, z: Tensor, groups: Tensor | None = None) -> Tensor:
        """The log-density of ``... x dim`` points; ``...``."""
        points = read_points(z, self.dim)
        return self._slots.log_prob(points, self._read_groups(groups, z.shape[:-1]))

    def update(
        self,
        q: Distribution | Tensor,
        groups: Tensor | None = None,
        *,
        moves: bool | None = None,
        process_group: Any = None,
    ) -> None:
        """Learn from a batch, unless the module is in evaluation mode.

        Losses that are already computed, and their gradients, do not change. Rows that are not
        finite are left out.

        Args:
            q: The encoder's Gaussian, as for :meth:`kl`, or else ``... x dim`` points. A Gaussian
                shows clusters sooner than draws from it do.
            groups: Each row's group.
            moves: ``True`` searches for components now, and ``False`` puts a search off.
            process_group: The processes that share the prior, if those are not all of them.
        """
        if not self.training:
            return
        if torch.compiler.is_compiling():
            torch.compiler.disable(self.update)(q, groups, moves=moves, process_group=process_group)
            return
        encoding = self._read(q)
        if encoding.loc.device != (device := self.device):
            raise ValueError(
                f"the prior is on {device}, but the rows are on {encoding.loc.device}; "
                "move the prior with .to()"
            )
        groups = self._read_groups(groups, encoding.loc.shape[:-1])
        if self.num_groups is not None:
            if groups is None:
                raise TypeError("groups is missing: a prior with num_groups needs each row's")
            labels = torch.arange(self.num_groups, device=self.device)  # for a checked copy
            groups = labels.index_select(0, groups.expand(encoding.loc.shape[:-1]).flatten())
        if process_group is None and self.distributed and dist.is_available():
            process_group = dist.group.WORLD
        ranks = Ranks(process_group, device)
        if ranks.size > 1 and not self._has_met_ranks:
            self._tracker.follow_first_rank(ranks)
            self._has_met_ranks = True
            self._refresh(self.device)
        with torch.inference_mode():
            if self._tracker.observe(encoding, groups, self._slots, moves, ranks):
                self._refresh(self.device)

    def predict(self, q: Distribution | Tensor, groups: Tensor | None = None) -> Tensor:
        """The most probable component of each point or Gaussian; ``...``."""
        with torch.no_grad():
            return self._log_joint(q, groups).argmax(-1)

    def predict_proba(self, q: Distribution | Tensor, groups: Tensor | None = None) -> Tensor:
        """``... x K`` probabilities, given that each row is from a known component."""
        shares = self._log_joint(q, groups)[..., : self.num_components].softmax(-1)
        return shares.to(result_dtype(self._read(q).loc))

    def sample(
        self,
        sample_shape: int | tuple[int, ...] = (),
        groups: Tensor | int | None = None,
        *,
        seed: int | None = None,
        labels: bool = False,
    ) -> Any:
        """So many draws. With ``labels``, also the component of each, or -1 for a new one."""
        is_shape = isinstance(sample_shape, tuple | list)
        shape = torch.Size(sample_shape if is_shape else [as_count(sample_shape, "sample_shape")])  # type: ignore[arg-type]
        size = 32 * shape.numel() * (self.dim + len(self._slots.means))
        require_memory(
            size, self.device, f"drawing {shape.numel():,} rows", "Draw fewer at a time."
        )
        generator = None if seed is None else make_generator(seed, self.device)
        z, slots = self._slots.sample(shape, self._read_groups(groups, shape), generator)
        return (z.to(self.dtype), slots - 1) if labels else z.to(self.dtype)

    def distribution(self, groups: Tensor | None = None) -> LatentMixture:
        """The prior as it is now, with a batch shaped like ``groups``."""
        return LatentMixture(self._slots, self._read_groups(groups), self.dtype)

    def expand(self, batch_shape: Any, _instance: Any = None) -> LatentMixture:
        """:meth:`distribution` for a batch of rows, which is how a Pyro plate sees the prior."""
        return self.distribution().expand(batch_shape)

    def forward(self, sample_shape: Any = ()) -> Tensor:
        """A draw, as from any distribution that Pyro calls."""
        return self._slots.sample(torch.Size(sample_shape), None)[0].to(self.dtype)

    @property
    def event_shape(self) -> torch.Size:
        return torch.Size([self.dim])

    @property
    def mean(self) -> Tensor:
        return self.distribution().mean

    @property
    def device(self) -> torch.device:
        return self._slots.means.device

    @property
    def num_components(self) -> int:
        """``K``, which only a search changes."""
        components = self._tracker.components
        return 1 if components is None else len(components.table)

    @property
    def component_ids(self) -> Tensor:
        """``K`` names that stay with their components. Their places change at a search."""
        components = self._tracker.components
        if components is None:
            return torch.zeros(1, dtype=torch.long, device=self.device)
        return components.ids.clone()

    @property
    def weights(self) -> Tensor:
        """The ``K`` expected weights, scaled to sum to one."""
        return self._slots.log_weights[-1, self._known].softmax(-1).to(self.dtype)

    @property
    def group_weights(self) -> Tensor:
        """``num_groups x K``: each group's expected weights, scaled to sum to one."""
        return self._slots.log_weights[:-1, self._known].softmax(-1).to(self.dtype)

    @property
    def means(self) -> Tensor:
        """``K x dim``."""
        return self._slots.means[self._known].to(self.dtype, copy=True)

    @property
    def covariances(self) -> Tensor:
        """``K x dim x dim``."""
        factors = self._slots.factors()[self._known]
        return (factors @ factors.mT).to(self.dtype)

    @property
    def _known(self) -> slice:
        return slice(1, 1 + self.num_components)

    def _read(self, q: Distribution | Tensor) -> Encoding:
        is_law = isinstance(q, Distribution)
        return read_gaussian(q, self.dim) if is_law else read_points(q, self.dim)  # type: ignore[arg-type]

    def _read_groups(self, groups: Any, rows: torch.Size | None = None) -> Tensor | None:
        """Labels on the prior's device, which broadcast to the shape of the ``rows``."""
        if groups is None:
            return None
        if self.num_groups is None:
            raise TypeError("this prior has no groups; build it with num_groups=")
        if isinstance(groups, int) and 0 <= groups < self.num_groups:
            return torch.full((), groups, device=self.device)
        groups = torch.as_tensor(groups)
        if groups.is_floating_point():
            raise TypeError(f"groups must hold integers, not {groups.dtype}")
        if rows is not None and groups.shape not in ((), rows[max(0, len(rows) - groups.ndim) :]):
            raise ValueError(f"groups must have shape {tuple(rows)}, not {tuple(groups.shape)}")
        # On a GPU, looking would mean waiting. There a bad label fails as any bad index does.
        if groups.is_cpu and is_eager() and groups.numel():
            least, most = map(int, groups.aminmax())
            if least < 0 or most >= self.num_groups:
                found = least if least < 0 else most
                raise ValueError(f"groups must be from 0 to {self.num_groups - 1}, not {found}")
        return groups.to(self.device, torch.long)

    def _log_joint(self, q: Distribution | Tensor, groups: Tensor | None) -> Tensor:
        encoding = self._read(q)
        groups = self._read_groups(groups, encoding.loc.shape[:-1])
        return self._slots.log_joint(encoding, groups)[..., 1:]

    def _refresh(self, device: torch.device) -> None:
        """Replace the slots. Editing them would spoil a backward pass that is still to come."""
        tracker = self._tracker
        if tracker.components is None:
            slots = self._standard_normal(device)
        else:
            with torch.inference_mode():
                slots = tracker.slots(tracker.components.table)
        with torch.inference_mode(False):
            self._slots = Slots(
                *(part.clone(memory_format=torch.contiguous_format) for part in slots)
            )

    def _standard_normal(self, device: torch.device) -> Slots:
        whiteners = torch.ones(2, self.dim, dtype=torch.float64, device=device)
        means, truncation = torch.zeros_like(whiteners), self._tracker.mixture.allocation.truncation
        if self._tracker.family.covariance in ("full", "tied"):
            work = f"a prior with full covariances in {self.dim:,} columns"
            require_memory(
                48 * (truncation or 16) * self.dim**2, device, work, 'Use family="diag".'
            )
            whiteners = whiteners.diag_embed()
        log_weights = means.new_tensor([-torch.inf, 0.0]).expand(1 + (self.num_groups or 0), -1)
        return Slots.of(log_weights, means, whiteners, truncation)

    def _shape(self) -> str:
        return f"dim={self.dim}, num_groups={self.num_groups}"

    def _state(self) -> dict[str, Any]:
        return {**self._tracker.state(), "window": self._tracker.window.state()}

    @torch.inference_mode(False)
    def _load(self, state: dict[str, Any], device: torch.device) -> None:
        self._tracker.load(state, device)
        self._tracker.window.load(on_device(state["window"], device))
        self._refresh(device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """The state stays float64. ``dtype`` is that of the results that depend on no input."""
        probe = fn(torch.empty(0, dtype=self.dtype, device=self.device))
        if probe.device != self.device:
            self._load(self._state(), probe.device)
        self.dtype = probe.dtype
        return self

    def get_extra_state(self) -> Tensor:
        """Bytes, so that the network's ``state_dict`` stays a flat mapping to tensors."""
        file = io.BytesIO()
        torch.save(stamp("DPMixturePrior", shape=self._shape(), **self._state()), file)
        return torch.frombuffer(bytearray(file.getbuffer()), dtype=torch.uint8)

    def set_extra_state(self, packed: Tensor) -> None:
        state = None
        if isinstance(packed, Tensor) and packed.dtype == torch.uint8:
            file = io.BytesIO(packed.cpu().numpy().tobytes())
            state = torch.load(file, map_location="cpu", weights_only=True)
        state = check_stamp(state, "DPMixturePrior")
        if state["shape"] != self._shape():
            raise ValueError(f"this state is for {state['shape']}, not for {self._shape()}")
        self._load(state, self.device)
        self._has_met_ranks = False

    def extra_repr(self) -> str:
        family = self._tracker.family.covariance
        return f"{self._shape()}, family={family!r}, num_components={self.num_components}"


@register_kl(Distribution, DPMixturePrior)
def _kl_to_prior(q: Distribution, p: DPMixturePrior) -> Tensor:
    return kl_divergence(q, p.distribution())


def _allocation(
    num_groups: int | None,
    truncation: int | None,
    concentration: float | None,
    group_concentration: float | None,
    discount: float,
) -> Allocation:
    if num_groups is None:
        if group_concentration is not None:
            raise ValueError("group_concentration needs num_groups")
        return Sticks(truncation, concentration, discount)
    if discount:
        raise ValueError("a prior with groups takes no discount")
    allocation = HierarchicalSticks(truncation, concentration, group_concentration)
    allocation.admit(torch.arange(num_groups), num_groups, torch.device("cpu"), afresh=True)
    return allocation
