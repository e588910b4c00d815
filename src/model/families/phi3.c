// Phi-3 is Llama with fused input projections, and may turn only part of each head.
#include "model/families/family.h"

static void read_phi3(blueprint *self, const fields *config) {
    read_llama_stack(self, config);
    read_window(self, config, 0);
    // transformers reads embd_pdrop too, but never applies it.
    self->branch_dropout = read_dropout(config, "resid_pdrop", 0);
}

static const blueprint phi3 = {
    .names = {LLAMA_STACK, LLAMA_NORMS,
              .attention = {.inputs = {"self_attn.qkv_proj"}, .output = "self_attn.o_proj"},
              .mlp = {.inputs = {"mlp.gate_up_proj"}, .down = "mlp.down_proj"}},
    .vocabulary = 32064,
    .width = 3072,
    .inner_width = 8192,
    .layers = 32,
    .heads = 32,
    .context = 4096,
    .norm = {.epsilon = 1e-5f},
    .function = ACTIVATION_SILU,
    .padded = true,
    .padding_id = 32000,
    .rotaries = {{.original_context = 4096, .turned_share = 1, .yarn_is_longrope = true}},
};

const family phi3_family = {"phi3", &phi3, read_phi3, add_usual_layer};
