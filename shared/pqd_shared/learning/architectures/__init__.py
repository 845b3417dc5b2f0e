"""The torch definition of each network, by name."""

from collections.abc import Callable

from torch import nn

from pqd_shared.learning.architectures.compact import Compact
from pqd_shared.learning.architectures.paper_networks import Cnn, CnnLstm, Lstm

ARCHITECTURES: dict[str, Callable[[], nn.Module]] = {
    "compact": Compact,
    "cnn": Cnn,
    "lstm": Lstm,
    "cnn-lstm": CnnLstm,
}
