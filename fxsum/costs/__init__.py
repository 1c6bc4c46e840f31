"""What each operator costs: rules by family, in a registry."""

from fxsum.costs import collectives, elementwise, movement, products  # noqa: F401  (they fill the registry)
from fxsum.costs.registry import Cost, register_cost
from fxsum.fake.history import Call

__all__ = ["Call", "Cost", "register_cost"]
