"""T5's shapes, for shapes.write_model."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple


class T5Shape(NamedTuple):
    d_model: int
    d_ff: int
    d_kv: int
    num_heads: int
    num_layers: int  # of the encoder, and of the decoder
    vocab_size: int
    relative_attention_num_buckets: int = 32
    delta_heads = 0  # write_model asks every shape

    def config(self) -> dict[str, Any]:
        return self._asdict() | {"model_type": "t5", "decoder_start_token_id": 0}

    def tensors(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        width, inner = self.d_model, self.num_heads * self.d_kv
        attention = dict.fromkeys("qkv", (inner, width)) | {"o": (width, inner)}
        dense = {"wi": (self.d_ff, width), "wo": (width, self.d_ff)}
        parts = {"SelfAttention": attention, "EncDecAttention": attention, "DenseReluDense": dense}
        yield "shared.weight", (self.vocab_size, width)
        for stack in "encoder", "decoder":
            kinds = [kind for kind in parts if stack == "decoder" or kind != "EncDecAttention"]
            biases = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
            yield biases, (self.relative_attention_num_buckets, self.num_heads)
            for block in range(self.num_layers):
                for index, kind in enumerate(kinds):
                    layer = f"{stack}.block.{block}.layer.{index}"
                    yield f"{layer}.layer_norm.weight", (width,)
                    for name, sizes in parts[kind].items():
                        yield f"{layer}.{kind}.{name}.weight", sizes
            yield f"{stack}.final_layer_norm.weight", (width,)

    @property
    def parameters(self) -> int:
        return sum(math.prod(sizes) for _, sizes in self.tensors())


T5_SHAPES = {
    "toy": T5Shape(128, 256, 32, 4, 2, 1024),
    "3B": T5Shape(1024, 16384, 128, 32, 24, 32128),
}
