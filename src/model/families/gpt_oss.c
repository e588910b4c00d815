// gpt-oss has attention sinks, biases everywhere, and experts with a clamped SwiGLU.
#include "model/families/family.h"

static void read_gpt_oss(blueprint *self, const fields *config) {
    read_llama_stack(self, config);
    read_experts(self, config, "intermediate_size");
    read_attention_bias(self, config);
    self->swiglu =
        (swiglu_form){.alpha = (float)fields_number(config, "swiglu_alpha", 1.702, 0, 1e6),
                      .limit = (float)fields_number(config, "swiglu_limit", 7, 1e-6, 1e30)};
    read_window(self, config, 0);
    make_full_every(self, 2);
    read_layer_types(self, config);
}

static const blueprint gpt_oss = {
    .names = {LLAMA_STACK, LLAMA_NORMS, .attention = {LLAMA_ATTENTION, .sinks = "self_attn.sinks"},
              .mixture = {.router = "mlp.router.weight",
                          .router_bias = "mlp.router.bias",
                          .experts = {"mlp.experts.gate_up_proj", "mlp.experts.down_proj",
                                      .gate_up_bias = "mlp.experts.gate_up_proj_bias",
                                      .down_bias = "mlp.experts.down_proj_bias"}}},
    .vocabulary = 201088,
    .width = 2880,
    .inner_width = 2880,
    .layers = 36,
    .heads = 64,
    .key_heads = 8,
    .head_size = 64,
    .context = 131072,
    .window = 128,
    .query_key_value_bias = true,
    .norm = {.epsilon = 1e-5f},
    .rotaries = {{.theta = 150000,
                  .if_absent = "{\"rope_type\": \"yarn\", \"factor\": 32, \"truncate\": false, "
                               "\"original_max_position_embeddings\": 4096}"}},
    .router = {.experts = 128, .per_token = 4, .renormalized = true},
    .expert_width = 2880,
    .experts_transposed = true,
    .overflows_f16 = true,
    .balance_coefficient = 0.001f,
};

const family gpt_oss_family = {"gpt_oss", &gpt_oss, read_gpt_oss, add_usual_layer};
