"""The methods that the three papers compare against. Their rules follow the literature's usual statements."""

from thinwire.methods.baselines.dprox_admm import DProxADMM
from thinwire.methods.baselines.fista import FISTA
from thinwire.methods.baselines.gradient_agents import NIDS, PGExtra
from thinwire.methods.baselines.prox_mudag import ProxMudag
from thinwire.methods.baselines.variants import DIANA, ECLSVRG, EF21, EFSGD, EControl, LKatyusha

BASELINES = (EFSGD, EF21, EControl, DIANA, ECLSVRG, LKatyusha, FISTA, PGExtra, NIDS, DProxADMM, ProxMudag)

__all__ = [
    "BASELINES",
    "DIANA",
    "ECLSVRG",
    "EF21",
    "EFSGD",
    "FISTA",
    "NIDS",
    "DProxADMM",
    "EControl",
    "LKatyusha",
    "PGExtra",
    "ProxMudag",
]
