"""What a component emits. A family knows no allocation."""

from torchbnp.families.base import Cells, Family
from torchbnp.families.bernoulli import Bernoulli
from torchbnp.families.categorical import Categorical
from torchbnp.families.dirichlet_family import DirichletFamily
from torchbnp.families.exponential import ExponentialFamily
from torchbnp.families.fixed_gaussian import FixedGaussian
from torchbnp.families.gamma_family import GammaFamily
from torchbnp.families.gaussian import Gaussian
from torchbnp.families.multinomial import Multinomial
from torchbnp.families.poisson import Poisson
from torchbnp.families.product import Product
from torchbnp.families.regression import LinearRegression
from torchbnp.families.row_law import RowLaw
from torchbnp.families.shaped_gaussian import ShapedGaussian
from torchbnp.families.support import require_cells
from torchbnp.families.von_mises_fisher import VonMisesFisher

__all__ = [
    "Bernoulli",
    "Categorical",
    "Cells",
    "DirichletFamily",
    "ExponentialFamily",
    "Family",
    "FixedGaussian",
    "GammaFamily",
    "Gaussian",
    "LinearRegression",
    "Multinomial",
    "Poisson",
    "Product",
    "RowLaw",
    "ShapedGaussian",
    "VonMisesFisher",
    "require_cells",
]
