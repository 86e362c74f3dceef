"""Check a GPU's results against the CPU's, then time each model beside its peers and its floor.

--scale multiplies the numbers of rows, for a card with less than 80 GB.
"""

import torch

from benchmarks import nn
from benchmarks.gpu import agreement, floor, gp, mixture, topics
from benchmarks.harness import main

if __name__ == "__main__":
    parts = {
        "agreement": agreement.report,
        "rates": floor.report,
        "pass": mixture.one_pass,
        "fit": mixture.fit,
        "evidence": gp.evidence,
        "kin40k": gp.kin40k,
        "topics": topics.fit,
        "prior": nn.large_step,
    }
    main(__doc__, parts, device=torch.device("cuda"), scale=1.0)
