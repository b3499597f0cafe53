"""Unedited library models with their default configs, apart from their sizes, and data for them."""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

import oarlock

VOCABULARY = 23
LENGTH = 8
SMALL = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
DECODER = {**SMALL, "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": VOCABULARY}
ENCODER = {**SMALL, "num_attention_heads": 2}


def from_config(class_name, **sizes):
    import transformers

    model_class = getattr(transformers, class_name)
    return model_class(model_class.config_class(**sizes))


def from_diffusers(class_name, **sizes):
    import diffusers

    return getattr(diffusers, class_name)(**sizes)


class Samples:
    """Makes each sample with `make(generator)`."""

    def __init__(self, make, size=24):
        self.make = make
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.make(torch.Generator().manual_seed(index))


def _integers(generator, high, *shape, low=0):
    return torch.randint(low, high, shape, generator=generator)


def text(generator):
    """A sequence that is padded to `LENGTH`, whose padding is masked and not scored."""
    tokens = _integers(generator, VOCABULARY, LENGTH, low=3)
    is_real = torch.arange(LENGTH) < _integers(generator, LENGTH + 1, low=3)
    labels = tokens.masked_fill(~is_real, -100)
    return {"input_ids": tokens * is_real, "attention_mask": is_real.long(), "labels": labels}


def picture(generator):
    pixels = torch.randn(3, 16, 16, generator=generator)
    return {"pixel_values": pixels, "labels": _integers(generator, 2)}


def spectrogram(generator):
    features = torch.randn(6, 2 * LENGTH, generator=generator)
    return {"input_features": features, "labels": text(generator)["labels"]}


def sound(generator):
    return {
        "input_values": torch.randn(400, generator=generator),
        "labels": _integers(generator, 2),
    }


def transcribed_sound(generator):
    return {**sound(generator), "labels": _integers(generator, VOCABULARY, 3, low=1)}


def noisy_picture(generator):
    sample = torch.randn(4, 8, 8, generator=generator)
    return {"sample": sample, "timestep": _integers(generator, 1000)}


def noisy_latent(generator):
    sample = noisy_picture(generator)
    return {
        "sample": sample["sample"],
        "timestep": sample["timestep"],
        "label": sample["timestep"] % 5,
    }


def vectors(generator):
    return torch.randn(LENGTH, 8, generator=generator), torch.randn(LENGTH, 8, generator=generator)


def models_loss(output, batch):
    return output.loss


def denoise(output, batch):
    return F.mse_loss(output.sample, batch["sample"])


def fit(output, batch):
    return F.mse_loss(output, batch[1])


class NoisedDiT(nn.Module):
    """Adds the noise in `forward`, as a diffusion model's training step does."""

    def __init__(self):
        super().__init__()
        sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 2}
        self.dit = from_diffusers(
            "DiTTransformer2DModel", **sizes, sample_size=8, num_embeds_ada_norm=5
        )

    def forward(self, sample, timestep, label):
        return self.dit(sample + torch.randn_like(sample), timestep, label)


class Encoder(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=batch_first)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.dims = (0, 0) if batch_first else (0, 1)

    def forward(self, x):
        return self.encoder(x.transpose(*self.dims)).transpose(*self.dims)


class Subject(NamedTuple):
    model: object
    sample: object
    task: object = models_loss
    has_batch_norm: bool = False

    def settings(self, **changes):
        return {
            "model": self.model,
            "task": self.task,
            "data": {"train": Samples(self.sample), "validation": Samples(self.sample, 11)},
            "batch": {"size": 8},
            "steps": 3,
            "optimizer": {"type": "sgd", "lr": 0.05},
            "precision": "fp64",
            **changes,
        }


def _subject(class_name, sample, task=models_loss, has_batch_norm=False, **sizes):
    return Subject(
        functools.partial(from_config, class_name, **sizes), sample, task, has_batch_norm
    )


_MIXTRAL = {**DECODER, "num_local_experts": 4, "output_router_logits": True}
_IMAGES = {**ENCODER, "image_size": 16, "patch_size": 8}
_WHISPER = {
    **{f"{side}_layers": 2 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 24 for side in ("encoder", "decoder")},
    "d_model": 16,
    "num_mel_bins": 6,
    "max_source_positions": LENGTH,
    "vocab_size": VOCABULARY,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
}
_WAV2VEC2 = {
    **ENCODER,
    "conv_dim": (8, 8),
    "conv_stride": (5, 2),
    "conv_kernel": (10, 3),
    "num_hidden_layers": 4,
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
    "classifier_proj_size": 8,
}
_UNET = {
    "sample_size": 8,
    "in_channels": 4,
    "out_channels": 4,
    "layers_per_block": 1,
    "block_out_channels": (8, 16),
    "norm_num_groups": 4,
    "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
    "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
}

SUBJECTS = {
    "gpt2": _subject(
        "GPT2LMHeadModel", text, n_embd=16, n_layer=2, n_head=2, vocab_size=VOCABULARY
    ),
    "llama": _subject("LlamaForCausalLM", text, oarlock.OwnLoss("labels"), **DECODER),
    "gemma3": _subject("Gemma3ForCausalLM", text, **DECODER, head_dim=4),
    "mixtral": _subject("MixtralForCausalLM", text, **_MIXTRAL),
    "mixtral, own_loss": _subject(
        "MixtralForCausalLM", text, oarlock.OwnLoss("labels"), **_MIXTRAL, router_aux_loss_coef=1.0
    ),
    "bert": _subject("BertForMaskedLM", text, **ENCODER, vocab_size=VOCABULARY),
    "t5": _subject(
        "T5ForConditionalGeneration",
        text,
        d_model=16,
        d_kv=4,
        d_ff=24,
        num_layers=2,
        num_heads=2,
        vocab_size=VOCABULARY,
        decoder_start_token_id=0,
    ),
    "vit": _subject("ViTForImageClassification", picture, **_IMAGES),
    "whisper": _subject("WhisperForConditionalGeneration", spectrogram, **_WHISPER),
    "wav2vec2": _subject("Wav2Vec2ForSequenceClassification", sound, **_WAV2VEC2),
    "wav2vec2 for CTC": _subject(
        "Wav2Vec2ForCTC", transcribed_sound, **_WAV2VEC2, vocab_size=VOCABULARY
    ),
    "resnet": _subject(
        "ResNetForImageClassification",
        picture,
        has_batch_norm=True,
        embedding_size=8,
        hidden_sizes=[8, 16],
        depths=[1, 2],
    ),
    "vit with drop path": _subject(
        "Dinov2ForImageClassification", picture, **_IMAGES, drop_path_rate=0.3
    ),
    "convnext with drop path": _subject(
        "ConvNextForImageClassification",
        picture,
        num_stages=2,
        hidden_sizes=[8, 16],
        depths=[2, 2],
        drop_path_rate=0.4,
        layer_scale_init_value=0.5,
    ),
    "unet": Subject(
        functools.partial(from_diffusers, "UNet2DModel", **_UNET), noisy_picture, denoise
    ),
    "dit": Subject(NoisedDiT, noisy_latent, denoise),
    "encoder": Subject(functools.partial(Encoder, batch_first=True), vectors, fit),
    "encoder, length first": Subject(functools.partial(Encoder, batch_first=False), vectors, fit),
}
