"""The Belief State Transformer's loss written plainly: a sequence at a time, whole logits."""

import torch
import torch.nn.functional as F


def backward(model, tokens, autocast):
    """Leaves the mean loss's gradients in the model. `tokens` are whole documents of one length.

    It uses the recipe's encoders and weights. The pairs' gradients gather at the encodings, so the
    encoders get one backward pass here too, and only one sequence's logits exist at a time.
    """
    head = model.head
    end = model.shape.end_of_text
    i, j = torch.triu_indices(tokens.shape[1], tokens.shape[1], 1, device=tokens.device)
    with autocast():
        x = model.embed(tokens)
        encodings = model.prefixes(x[:, :-1]), model.suffixes(x[:, 1:].flip(1)).flip(1)
    f, b = (encoding.detach().requires_grad_() for encoding in encodings)
    total = 0
    for n, sequence in enumerate(tokens):
        targets = torch.stack([sequence[i + 1], sequence[j - 1]], 1)
        targets[j - i == 1] = end
        with autocast():
            z = torch.cat([f[n, i], b[n, j - 1]], 1)
            first_layer = torch.cat([head.from_prefix.weight, head.from_suffix.weight], 1)
            gate, up = F.linear(z, first_layer).chunk(2, 1)
            y = head.norm(z + head.down(F.silu(gate) * up))
            logits = F.linear(y.view(2 * len(i), -1), head.vocabulary.weight)
            loss = F.cross_entropy(logits, targets.flatten()) / len(tokens)
        loss.backward()
        total += loss.detach()
    torch.autograd.backward(encodings, [f.grad, b.grad])
    return total
