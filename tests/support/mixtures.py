"""Unedited mixtures of experts from `transformers`, and plain loops to compare their runs with."""

import functools

import torch
from torch import nn

import oarlock
from support.library_models import DECODER, Samples, Subject, from_config, text
from support.traces import batches_in_order, reference_loop

# The weights are large, so that every expert's gradient is far above the tests' tolerances.
SIZES = {**DECODER, "num_local_experts": 4, "num_experts_per_tok": 2, "initializer_range": 0.3}


def mixtral(**changes):
    balanced = {"output_router_logits": True, "router_aux_loss_coef": 1.0}
    return from_config("MixtralForCausalLM", **SIZES | balanced | changes)


def starved():
    """No token goes to the last expert, nor in the first layer to any of the second rank's."""
    model = from_config("GptOssForCausalLM", **SIZES, head_dim=4)
    first, second = (layer.mlp.router.bias.data for layer in model.model.layers)
    first[2:] = -50
    second[3] = -50
    return model


def tied():
    model = mixtral()
    first, second = (layer.mlp.experts for layer in model.model.layers)
    second.down_proj = first.down_proj
    return model


class NormedExperts(nn.Module):
    """Muse Spark's experts, which share a norm, in a model that calls them with keywords."""

    def __init__(self, width=8):
        from transformers.models.muse_spark import modeling_muse_spark as library

        super().__init__()
        sizes = {"num_local_experts": 4, "moe_hidden_size": width, "moe_intermediate_size": 8}
        config = library.MuseSparkTextConfig(**sizes, experts_implementation="eager")
        self.embed = nn.Embedding(DECODER["vocab_size"], width)
        self.router = nn.Linear(width, 5)  # The fifth choice is no expert.
        self.experts = library.MuseSparkExperts(config)
        self.head = nn.Linear(width, DECODER["vocab_size"])
        for parameter in self.experts.parameters():
            nn.init.normal_(parameter, std=0.5)

    def forward(self, input_ids, labels, attention_mask):
        x = self.embed(input_ids).flatten(0, 1)
        weights, chosen = self.router(x).softmax(-1).topk(2)
        x = x + self.experts(x, top_k_weights=weights, top_k_index=chosen)
        return {"loss": nn.functional.cross_entropy(self.head(x), labels.flatten())}


def settings(model, **changes):
    """The last validation batch has one sample, so that some ranks get none."""
    data = {"train": Samples(text), "validation": Samples(text, 9), "shuffle": False}
    return Subject(model, text, oarlock.OwnLoss("labels")).settings(data=data, **changes)


def _with_eager_experts(make_model):
    model = make_model()
    if hasattr(model, "set_experts_implementation"):
        model.set_experts_implementation("eager")
    return model


@functools.cache
def plain(make_model, dtype=torch.float64):
    return reference_loop(
        functools.partial(_with_eager_experts, make_model),
        batches_in_order(Samples(text), 8),
        lambda model, batch: model(**batch)["loss"],
        dtype=dtype,
        optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0.05),
    )
