"""Work and memory that a small change would save. The rules read only the DAG."""

from fxsum.checks.waste import attention, layers, logits, products  # noqa: F401
from fxsum.checks.waste.pricing import advice_on
from fxsum.checks.waste.registry import waste_in

__all__ = ["advice_on", "waste_in"]
