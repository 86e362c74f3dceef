"""The one state that every training route reads and writes."""

from typing import Any

import torch
from torch import Tensor, nn

from torchbnp.inference.mixture import Mixture
from torchbnp.inference.search import Components

# Each block is as large as all before it, for 65,536 components in all.
_BLOCK_ROWS = (16, *(16 * 2**n for n in range(12)))


class TableParameters(nn.Module):
    """A table of statistics as unconstrained parameters.

    The posterior is the conjugate update by this table, so natural-gradient steps overwrite it and
    an optimiser can move it freely. The rows live in a fixed list of parameters. Each is empty
    until it is needed and keeps its size from then on, so that the number of components can change
    under an optimiser that holds them.
    """

    ids: Tensor
    next_id: Tensor

    @torch.inference_mode(False)
    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.ParameterList(torch.empty(0, dtype=torch.float64) for _ in _BLOCK_ROWS)
        self.register_buffer("ids", torch.empty(0, dtype=torch.long))
        self.register_buffer("next_id", torch.tensor(0))

    def __len__(self) -> int:
        return len(self.ids)

    def live_blocks(self) -> list[Tensor]:
        return [self.blocks[n] for n in range(((len(self) - 1) // _BLOCK_ROWS[0]).bit_length() + 1)]

    def table(self, mixture: Mixture, blocks: list[Tensor]) -> Tensor:
        """The table, differentiable in ``blocks``, which stand for the live blocks."""
        log_counts, free = mixture.parts(
            (torch.cat(blocks) if blocks[1:] else blocks[0])[: len(self)]
        )
        return torch.cat([log_counts.exp(), mixture.family.constrain(free)], -1)

    def read(self, mixture: Mixture) -> Components:
        blocks = [block.detach() for block in self.live_blocks()]
        return Components(self.table(mixture, blocks), self.ids, int(self.next_id))

    @torch.no_grad()
    def write(self, mixture: Mixture, components: Components) -> None:
        counts, statistics = mixture.parts(components.table)
        free = torch.cat(
            [counts.clamp(min=1e-30).log_(), mixture.family.unconstrain(statistics)], -1
        )
        if not free.sum().isfinite():
            raise FloatingPointError("the components' statistics overflowed; rescale the data")
        self.ids, self.next_id = components.ids.clone(), self.next_id.new_tensor(components.next_id)
        first = 0
        for n, size in enumerate(_BLOCK_ROWS):
            if first < len(free):
                rows = free[first : first + size]
                self._shaped(n, (size, free.shape[1]))[: len(rows)] = rows
            first += size

    @torch.inference_mode(False)
    def _shaped(self, n: int, shape: tuple[int, ...]) -> Tensor:
        block = self.blocks[n]
        if block.shape != shape:
            if block.numel():  # other columns, and so another model
                block = self.blocks[n] = nn.Parameter(block.new_empty(0), block.requires_grad)
            block.data = block.new_zeros(shape)
        return block

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        for n, block in enumerate(self.blocks):
            key = f"{prefix}blocks.{n}"
            if key in state and state[key].numel():
                self._shaped(n, state[key].shape)
            elif key in state:  # an optimiser may hold the block, so it keeps its size
                state[key] = torch.zeros_like(block)
        super()._load_from_state_dict(state, prefix, *args)
