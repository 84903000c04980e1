"""Torch's operations by name, sorted by what they do to a head's scores."""

from densecl._isolation.randomness import DROPOUTS

SOFTMAXES = {"softmax", "softmax2d"}
SIGMOIDS = {"sigmoid", "expit", "special_expit"}
LOG_SOFTMAXES = {"log_softmax", "logsoftmax"}
# After these alone, equal scores give equal predictions, and unequal scores unequal ones.
FIXED = DROPOUTS | {"interpolate", "upsample", "upsample_bilinear", "upsamplingbilinear2d", "upsamplingnearest2d"}
FIXED |= {"identity", "contiguous", "clone", "float", "double", "to", "type", "type_as", "squeeze", "unsqueeze"}
PERMUTATIONS = {"permute", "transpose", "movedim", "moveaxis", "swapaxes", "T", "mT"}
# Each value of the result is one of the input's.
REARRANGEMENTS = (FIXED - {"interpolate", "upsample", "upsample_bilinear"}) | PERMUTATIONS
REARRANGEMENTS |= {"getitem", "narrow", "select", "flip", "rot90", "roll", "chunk", "split", "unbind", "expand"}
REARRANGEMENTS |= {"view", "view_as", "reshape", "flatten", "unflatten", "pixel_shuffle", "pixelshuffle"}
SUMS = {"add", "sum"}
SCALINGS = {"mul", "div", "truediv", "true_divide"}
# These move or pool values over places and passes, and treat every channel alike.
GEOMETRIC = FIXED | REARRANGEMENTS | {"pad", "grid_sample", "fold", "stack", "cat", "concat", "mean", "sum", "amax"}
GEOMETRIC |= {f"{how}_pool{axes}d" for how in ("avg", "max", "adaptive_avg", "adaptive_max") for axes in (1, 2, 3)}
NONLINEARITIES = {"relu", "relu6", "leaky_relu", "leakyrelu", "elu", "gelu", "silu", "mish", "softplus", "tanh"}
NONLINEARITIES |= {"exp", "abs", "clamp", "clip", "clamp_min", "clamp_max", "hardtanh", "normalize", "prelu"}
ACTIVATIONS = SOFTMAXES | SIGMOIDS | LOG_SOFTMAXES | NONLINEARITIES | {"argmax"}
# These give a head's values their range and unit, which mean nothing to another head.
VALUE_MAPS = ACTIVATIONS | SCALINGS | {"add", "sub", "neg", "pow", "sqrt", "square", "log", "reciprocal"}
VALUE_MAPS |= {"gt", "ge", "round", "long", "int", "nan_to_num", "masked_fill"}
NORMALISATIONS = {"batch_norm", "instance_norm", "group_norm", "layer_norm", "rms_norm"}
WEIGHTED = {"linear", *(f"conv{kind}{axes}d" for kind in ("", "_transpose") for axes in (1, 2, 3))}
PRODUCTS = WEIGHTED | {"matmul", "mm", "bmm", "einsum", "scaled_dot_product_attention", "multi_head_attention_forward"}
_ARITHMETIC = {f"{how}{name}": name for how in "ir" for name in ("add", "sub", "mul", "div", "truediv", "pow")}


def plain_name(name: str) -> str:
    """One name for all the spellings of an operation: add_, __iadd__ and __radd__ are add."""
    return _ARITHMETIC.get(name.strip("_"), name.strip("_"))


def is_in_place(name: str) -> bool:
    if name.startswith("__"):
        return name == "__setitem__" or (name[2] == "i" and name[2:-2] in _ARITHMETIC)
    return name.endswith("_")
