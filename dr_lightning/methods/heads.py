"""The arithmetic of the outputs beside the severity."""

import torch.nn.functional as F
from torch import Tensor


def compute_ordinal_log_probabilities(logits: Tensor) -> Tensor:
    """Convert an ordinal head's logits to the grades' log probabilities.

    Each logit is conditional on the previous one, so P(grade >= k) can never exceed P(grade >= k - 1).

    Args:
        logits: (B, K - 1). Column k - 1 is the logit of "grade >= k", given "grade >= k - 1".

    Returns:
        (B, K) log probabilities.
    """
    log_at_least = F.pad(F.logsigmoid(logits).cumsum(1), (1, 0))
    log_not_higher = F.pad(F.logsigmoid(-logits), (0, 1))
    return log_at_least + log_not_higher


def compute_masked_binary_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the mean binary cross-entropy of (B,) logits. An unknown target is -1, and adds zero."""
    return F.binary_cross_entropy_with_logits(logits, targets.clamp(min=0), (targets >= 0).float())
