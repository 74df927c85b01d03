"""Penalties, biases and truncation of one request's logits, for the torch engine. The order is vLLM's."""

import torch
from torch import Tensor

from agl_ray.types.calls import Ids, Shaping


def penalise(logits: Tensor, shaping: Shaping, ids: Ids, prompt_length: int) -> None:
    """In place, before the temperature. `ids` are the prompt and the reply so far."""
    if shaping.logit_bias:
        logits[list(shaping.logit_bias)] += logits.new_tensor(list(shaping.logit_bias.values()))
    tokens = torch.tensor(ids, dtype=torch.long, device=logits.device)
    of_text, factor = tokens[tokens >= 0], shaping.repetition_penalty
    logits[of_text] = torch.where(logits[of_text] > 0, logits[of_text] / factor, logits[of_text] * factor)
    sampled, counts = tokens[prompt_length:].unique(return_counts=True)
    logits[sampled] -= shaping.frequency_penalty * counts + shaping.presence_penalty


def truncate(logits: Tensor, shaping: Shaping) -> None:
    """In place, after the temperature. The likeliest token always stays."""
    if shaping.min_p:
        logits[(logits - logits.max()).exp() < shaping.min_p] = -torch.inf
    if 0 < shaping.top_k < len(logits):
        logits[logits < logits.topk(shaping.top_k).values[-1]] = -torch.inf
    if shaping.top_p < 1:
        probabilities, order = logits.softmax(-1).sort(descending=True)
        logits[order[1:][probabilities.cumsum(-1)[:-1] >= shaping.top_p]] = -torch.inf
