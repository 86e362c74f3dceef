"""The state of a GP regression: its modules, data, cached posterior and saved form."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from typing import Any, Self

import gpytorch
import torch
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.means import Mean
from torch import Tensor, nn

from torchbnp.gp import saved
from torchbnp.gp.adoption import adopt, require_suitable
from torchbnp.gp.data import Data, centre_and_scale, read_outputs
from torchbnp.gp.gram import require_matrices
from torchbnp.gp.guards import Fingerprint, in_mode, undone_on_failure
from torchbnp.gp.kernels import CompositeKernel, DeepKernel
from torchbnp.gp.mean import Level
from torchbnp.gp.noise import KnownNoise, LearnedNoise
from torchbnp.gp.posterior import Posterior
from torchbnp.gp.process import Process
from torchbnp.gp.training.recipes import NAMES, named_kernel
from torchbnp.gp.training.starts import kernels_with_inputs
from torchbnp.inputs import Columns, NotFittedError, as_table
from torchbnp.seeding import seeded
from torchbnp.state import check_stamp, keeping_dtype, stamp

_NO_DATA = "this GPRegression has no data: call fit or condition first"


class GPState(gpytorch.models.ExactGP):
    """The base of ``GPRegression``: an ``ExactGP`` whose factorisation follows its state.

    With several outputs it holds no data itself: ``outputs`` has a whole model for each.
    """

    target_scale: Tensor
    train_inputs: tuple[Tensor] | None
    train_targets: Any

    def __init__(
        self,
        kernel: Kernel | nn.Module | str | None = None,
        mean: Mean | None = None,
        likelihood: GaussianLikelihood | None = None,
        *,
        standardize: bool = True,
    ) -> None:
        if isinstance(kernel, str) and kernel not in NAMES:
            raise ValueError(f"kernel must be a GPyTorch Kernel or one of {NAMES}, not {kernel!r}")
        if isinstance(kernel, nn.Module) and not isinstance(kernel, gpytorch.Module):
            kernel = DeepKernel(kernel)
        name = "smooth" if kernel is None else kernel if isinstance(kernel, str) else None
        given = {"kernel": None if name else kernel, "mean": mean, "likelihood": likelihood}
        if likelihood is None:
            likelihood = GaussianLikelihood()
            likelihood.noise_covar = LearnedNoise()
        super().__init__(None, None, adopt(likelihood, GaussianLikelihood, "likelihood"))
        self.mean_module = Level() if mean is None else adopt(mean, Mean, "mean")
        self.covar_module: Any = None if name else adopt(kernel, Kernel, "kernel")
        self.outputs: Any = nn.ModuleList()
        self.register_buffer("target_scale", torch.ones((), dtype=torch.float64))
        self.standardize = bool(standardize)
        self.columns: Columns | None = None
        self.converged: bool | None = None
        self._kernel_name = name
        self._given_roles = {role for role, module in given.items() if module is not None}
        self._observed: Tensor | None = None  # which of the user's rows had a target
        self._cache: tuple[Fingerprint, Posterior] | None = None
        self.to(next((p.device for p in self.parameters() if not p.is_cpu), "cpu"))

    @property
    def _each(self) -> list[Self]:
        """The model of each output."""
        return list(self.outputs) or [self]

    @property
    def _given(self) -> dict[str, nn.Module]:
        """The modules that the user passed, or has assigned since, by argument."""
        parts: dict[str, tuple[Any, bool]] = {
            "kernel": (
                self.covar_module,
                isinstance(self.covar_module, CompositeKernel | DeepKernel | None),
            ),
            "mean": (self.mean_module, isinstance(self.mean_module, Level)),
            "likelihood": (
                self.likelihood,
                isinstance(self.likelihood.noise_covar, LearnedNoise | KnownNoise),
            ),
        }
        return {
            role: module
            for role, (module, is_ours) in parts.items()
            if role in self._given_roles or not is_ours
        }

    @property
    def _own(self) -> dict[str, str]:
        return {role: type(module).__name__ for role, module in self._given.items()}

    @property
    def _width(self) -> int | None:
        inputs = self._each[0].train_inputs
        return None if inputs is None else inputs[0].shape[1]

    @property
    def _process(self) -> Process:
        self._require_one_output()
        if self.covar_module is None:
            raise NotFittedError("the kernel is built from the data: call fit or condition first")
        return Process(self.mean_module, self.covar_module, self.likelihood, self.target_scale)

    @property
    def _data(self) -> Data:
        self._require_one_output()
        if self.train_inputs is None:
            raise NotFittedError(_NO_DATA)
        noise = self.likelihood.noise_covar
        known = noise.noise if isinstance(noise, KnownNoise) else None
        return Data(self.train_inputs[0], self.train_targets, known)

    def _require_one_output(self) -> None:
        if self.outputs:
            raise ValueError(
                f"this model has {len(self.outputs)} outputs; take one from its .outputs first"
            )

    def _inputs(self, x: Any, needs_data: bool = True) -> Tensor:
        if needs_data and self._width is None:
            raise NotFittedError(_NO_DATA)
        table = as_table(x, width=self._width, columns=self.columns)
        return table.values.to(self.target_scale.device, torch.float64)

    def _batched_inputs(self, x: Any) -> Tensor:
        if isinstance(x, Tensor) and x.ndim > 2:
            return self._inputs(x.flatten(end_dim=-2), needs_data=False).view(x.shape)
        return self._inputs(x, needs_data=False)

    def _take(self, x: Any, y: Any, noise_variance: Any, afresh: bool, seed: int) -> None:
        """Check and store the data; ``afresh``, the model also takes its shape and units."""
        if afresh:
            inputs, self.columns = as_table(x)
            self.to(self.target_scale.device if inputs.is_cpu else inputs.device)
            inputs = inputs.to(self.target_scale.device, torch.float64)
        else:
            inputs = self._inputs(x)
        with torch.no_grad():
            outputs = read_outputs(inputs, y, noise_variance, None if afresh else len(self._each))
            require_matrices(len(outputs) + 0.25, len(inputs), inputs.device)
            if afresh:
                self.converged = None
                self._split(len(outputs))
            for place, (gp, data) in enumerate(zip(self._each, outputs, strict=True)):
                gp._observed = ~data.y.isnan().cpu()
                if not gp._observed.any():
                    raise ValueError(f"y is missing (NaN) in every row of column {place}")
                gp._set_data(data.observed() if afresh else gp._with_noise(data))
                if afresh:
                    with seeded(seed, inputs.device):
                        gp._calibrate()

    def _with_noise(self, data: Data) -> Data:
        """The observed rows of new data, with the known noise that they have or inherit."""
        if data.noise is None and self.train_inputs is not None:
            if self._data.has_row_noise:
                raise ValueError("this model knows each row's noise, so pass noise_variance too")
            data = data._replace(noise=self._data.noise)
        return data.observed()

    def _factorize(self) -> list[Posterior]:
        posteriors = []
        for gp in self._each:
            with gp._conditioned() as posterior:
                posteriors.append(posterior)
        return posteriors

    def _set_data(self, data: Data) -> None:
        if data.noise is not None and "likelihood" in self._given:
            raise ValueError("pass either a likelihood or noise_variance, not both")
        self.train_inputs, self.train_targets = (data.x,), data.y
        if data.noise is not None:
            self.likelihood.noise_covar = KnownNoise(data.noise).train(self.training)
        else:
            self._learn_noise()

    def _learn_noise(self) -> None:
        if isinstance(self.likelihood.noise_covar, KnownNoise):
            self.likelihood.noise_covar = LearnedNoise().to(self.target_scale.device)
            self.likelihood.noise_covar.calibrate(self.target_scale**2)

    @torch.no_grad()
    def _calibrate(self) -> None:
        """Take the units from the data, and start the built-in modules afresh."""
        x, y, _ = self._data
        centre, scale = centre_and_scale(y)
        if not 1e-100 < scale < 1e100:
            raise ValueError(f"y is of size {float(scale):.3g}, too extreme to square; rescale it")
        if isinstance(self.mean_module, Level):
            self.mean_module.calibrate(centre, scale)
        if isinstance(self.likelihood.noise_covar, LearnedNoise):
            self.likelihood.noise_covar.calibrate(scale**2)
        is_scaled = self.standardize or self._kernel_name is not None
        self.target_scale = scale.clone() if is_scaled else torch.ones_like(scale)
        if self._kernel_name is not None:
            self.covar_module = named_kernel(self._kernel_name, x)
        with in_mode([self.covar_module], training=False):
            for kernel, inputs in kernels_with_inputs(self.covar_module, x):
                if isinstance(kernel, DeepKernel):
                    kernel.calibrate(inputs)
            require_suitable(self.covar_module, x)

    def _split(self, count: int) -> None:
        """Hold fresh models for ``count`` outputs, or none if there is one."""
        self.outputs, self._cache = nn.ModuleList(), None
        self.train_inputs = self.train_targets = self._observed = None
        if self._kernel_name is not None:
            self.covar_module = None
        if count > 1:
            self._learn_noise()
        self.outputs = nn.ModuleList([deepcopy(self) for _ in range(count if count > 1 else 0)])

    @contextmanager
    def _conditioned(self) -> Iterator[Posterior]:
        """The posterior, in eval mode. It is rebuilt if anything that it depends on changed."""
        process, data = self._process, self._data
        state = process.modules, (data.x, data.y, process.scale)
        with in_mode(process.modules, training=False):
            if self._cache is None or not self._cache[0].matches(*state):
                self._cache = None  # free the old factor first
                with torch.inference_mode(False):
                    self._remember(Posterior.of(process, data))
            assert self._cache is not None
            yield self._cache[1]

    def _remember(self, posterior: Posterior) -> None:
        process, data = posterior.process, posterior.data
        self._cache = Fingerprint(process.modules, (data.x, data.y, process.scale)), posterior

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow ``.to(device)``, but stay in float64: ``.float()`` would destroy the data."""
        self._cache = None
        return super()._apply(keeping_dtype(fn))

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_cache": None}

    def get_extra_state(self) -> dict[str, Any]:
        data = None if self.train_inputs is None else self._data._asdict()
        name = None if "kernel" in self._given else self._kernel_name
        return stamp(
            "GPRegression",
            kernel=name,
            kernel_layout=saved.kernel_layout(name, self.covar_module),
            own_modules=self._own,
            standardize=self.standardize,
            outputs=len(self._each),
            columns=self.columns,
            data=data,
            observed=self._observed,
            converged=self.converged,
        )

    def set_extra_state(self, state: Any) -> None:
        """Rebuild the structure. Torch then loads the hyperparameters into it."""
        state, device = check_stamp(state, "GPRegression"), self.target_scale.device
        saved.require_same_own_modules(state["own_modules"], self._own)
        self._kernel_name, self.standardize = state["kernel"], state["standardize"]
        self.columns, self.converged = state["columns"], state["converged"]
        self._split(state["outputs"])
        if state["kernel_layout"] is not None:
            with seeded(0, device):
                self.covar_module = saved.kernel_from_layout(state["kernel_layout"]).to(device)
        if state["data"] is not None:
            x, y, noise = (state["data"][name] for name in ("x", "y", "noise"))
            x, y = x.to(device, copy=True), y.to(device, copy=True)
            self._set_data(Data(x, y, noise if noise is None else noise.to(device, copy=True)))
            self._observed = state["observed"].cpu()
        else:
            self._learn_noise()
        self.train(self.training)

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        if "_extra_state" not in state_dict:
            check_stamp(None, "GPRegression")
        with undone_on_failure(self):
            return super().load_state_dict(state_dict, *args, **kwargs)
