"""Delete moves (Hughes, Kim and Sudderth 2015)."""

from torch import Tensor

from torchbnp.inference.data import Data
from torchbnp.inference.mixture import Mixture
from torchbnp.inference.rows import Rows
from torchbnp.inference.sweep import State, sweep
from torchbnp.inference.trial import trial

_HOPELESS = 12  # nats a row: the component's rows are far from every other


def delete(mixture: Mixture, rows: Data, state: State, spared: set[int]) -> State:
    """Try to do without the component that the rows need least.

    Those whose ids are in ``spared`` have been tried before, and each new attempt is added.
    """
    ids = state.ids.tolist()
    if len(state) == 1 or spared.issuperset(ids):
        return state
    need = state.table.new_zeros(len(state))

    def gather_need(chunk: Rows, responsibilities: Tensor) -> None:
        """``−Σ_n log(1 − r_nk)``: what the rows would lose before the others adapt."""
        total = responsibilities.sum(-1, keepdim=True)
        others = (1 - responsibilities / total.clamp(min=1e-30)).clamp_(min=1e-7)
        need.sub_((total.mT @ others.log_())[0])

    state = sweep(mixture, rows, state, gather_need)
    (need,) = rows.ranks.sum(need)
    victim = int(need.argmin())
    if ids[victim] in spared or need[victim] > _HOPELESS * mixture.sizes(state.table)[victim]:
        return state
    spared.add(ids[victim])
    others = state.ids != ids[victim]
    return trial(mixture, rows, state, state.table[others], state.ids[others])
