"""The choices that `summary` takes, by member or by value."""

from enum import Enum, IntEnum


class Mode(str, Enum):
    TRAIN = "train"
    EVAL = "eval"
    SAME = "same"


class RowSettings(str, Enum):
    DEPTH = "depth"
    VAR_NAMES = "var_names"
    ASCII_ONLY = "ascii_only"
    HIDE_RECURSIVE_LAYERS = "hide_recursive_layers"


class ColumnSettings(str, Enum):
    KERNEL_SIZE = "kernel_size"
    GROUPS = "groups"
    INPUT_SIZE = "input_size"
    OUTPUT_SIZE = "output_size"
    NUM_PARAMS = "num_params"
    PARAMS_PERCENT = "params_percent"
    MULT_ADDS = "mult_adds"
    TRAINABLE = "trainable"


class Units(str, Enum):
    AUTO = "auto"
    KILOBYTES = "K"
    MEGABYTES = "M"
    GIGABYTES = "G"
    TERABYTES = "T"
    NONE = ""


class Verbosity(IntEnum):
    QUIET = 0
    DEFAULT = 1
    VERBOSE = 2
