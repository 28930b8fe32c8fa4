"""Write a stochastic iteration once; derive, simulate and check its diffusion limits."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Each name is imported on first use, so that `diffapprox --help` need not load sympy.
_PUBLIC = {
    "errors": [
        "DiffapproxError",
        "InvalidModel",
        "ShapeMismatch",
        "InvalidInput",
        "TooLarge",
        "Unsupported",
        "InfiniteExpectation",
        "NoLimit",
        "NotAnEquilibrium",
        "NoStationaryLaw",
        "NotConverged",
    ],
    "model.tensor": ["vector", "matrix", "constant", "basis", "full"],
    "model.algebra": ["dot", "total", "normalize", "each", "outer"],
    "model.substitution": ["substitute"],
    "model.calculus": ["gradient"],
    "model.laws": [
        "Normal",
        "Uniform",
        "Rademacher",
        "Laplace",
        "Exponential",
        "Binomial",
        "Discrete",
        "Symmetric",
    ],
    "model.noise": ["random", "previous", "Rows", "MarkovChain"],
    "model.chain": ["Chain", "iteration"],
    "model.rescaling": ["Rescaling"],
    "model.equations": ["ODE", "SDE", "Absorbing", "Reflecting"],
    "model.ornstein_uhlenbeck": ["OU"],
    "symbolic.expectation": ["expect"],
    "symbolic.limits": ["ode_limit", "sde_limit"],
    "symbolic.local": ["local_limit"],
    "symbolic.scales": ["averaged"],
    "symbolic.rest": ["rest_points"],
    "symbolic.explain": ["explain"],
    "numerical.simulate": ["simulate", "generated_code"],
    "numerical.fluctuation": ["fluctuation_limit"],
    "numerical.statistics": ["statistics"],
    "numerical.sweep": ["sweep"],
    "numerical.passage": ["first_passage"],
    "comparison.compare": ["compare"],
    "comparison.result": ["Comparison"],
    "comparison.files": ["save", "load"],
    "verification.domain": ["Sphere", "every"],
    "verification.claims": ["Undecided"],
    "verification.formulas": ["Identity", "Inequality", "Tends"],
    "verification.measured": ["Numerical", "Simulated", "WeakLimit"],
    "studies.verify": ["verify", "load_claims"],
    "algorithms.eigen.solver": ["leading_eigenpair"],
    "algorithms.ica.model": ["online_ica"],
    "algorithms.ica.separation": ["separate"],
}
_MODULES = {name: module for module, names in _PUBLIC.items() for name in names}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'diffapprox' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"diffapprox.{_MODULES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
