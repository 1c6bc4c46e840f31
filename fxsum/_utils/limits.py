"""The sizes past which fxsum refuses a job. Each lies well above real use; docs/api.md has them."""

from fxsum.errors import FxsumError

OPERATIONS = 1_000_000  # in one forward pass, or half as many in training; and calls of modules
OTHER_CALLS = 5 * OPERATIONS  # of torch functions, in the backward pass or with no effect
DRAWN_READS = 10_000  # in one call of one module
DRAWN_READS_AN_IMAGE = 1_000  # more, as a detector filters each image's boxes class by class
NESTING = 1_000  # modules inside modules, or calls inside calls
BUILT_MODULES = 250_000  # that a loader builds; and as many parameters
CONFIG_LAYERS = 10_000  # that one setting of a config asks for
ARROWS = 5_000  # in one drawing
ARROW_LEVELS = 12_000  # that all the arrows of one drawing cross
DRAWING_SECONDS = 45
SERVED_TOKENS = 2**24  # of a prompt, an answer or a step
SERVED_SEQUENCES = 2**17  # in one step, of all the replicas that share their experts
SERVED_CLIENTS = 10**9
SERVING_DEVICES = 2**16  # along one axis of a layout


class LimitReached(BaseException):
    """No Exception, so that a model's own `except` cannot keep an endless loop going."""


def too_deep() -> FxsumError:
    return FxsumError(f"The model or an input is nested past the limit of {NESTING:,} levels.")
