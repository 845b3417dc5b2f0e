"""Every function of a network that training and the defenses evaluate, defined once, in torch.

`export` writes them and their gradients as ONNX graphs, so export again after any change here.
"""

import torch
from torch import Tensor

from pqd_shared.model.classes import CLASSES, HEALTHY


def compute_healthy_log_odds(logits: Tensor) -> Tensor:
    healthy_mask = -1e9 * (torch.arange(len(CLASSES), device=logits.device) == HEALTHY)
    return logits[..., HEALTHY] - (logits + healthy_mask).logsumexp(dim=-1)


def compute_loss(
    logits: Tensor, targets: Tensor, log_prior: Tensor, margins: Tensor, margin_weights: Tensor
) -> Tensor:
    """Return the weighted sum of each row's cross-entropy and margin loss. See `Batch.to_loss_inputs`."""
    cross_entropy = -(targets * (logits + log_prior).log_softmax(dim=1)).sum()
    margin_losses = torch.nn.functional.softplus(compute_healthy_log_odds(logits) + margins)
    return cross_entropy + (margin_weights * margin_losses).sum()


def compute_scores(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the log-probabilities [n, classes] and the healthy log-odds [n]."""
    return logits.log_softmax(dim=1), compute_healthy_log_odds(logits)
