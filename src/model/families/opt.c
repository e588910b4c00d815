// OPT has learned positions. Its 350m model normalizes after each sum, and has tokens narrower
// than the stream.
#include "model/families/family.h"

static void move_norm_to_sum(residual_names *names) {
    names->sum_norm = names->input_norm;
    names->input_norm = NULL;
}

static void read_opt(blueprint *self, const fields *config) {
    read_sizes(self, config);
    require_whole_heads(self, config);
    self->inner_width = fields_integer(config, "ffn_dim", 3072, 1, INNER_WIDTH_LIMIT);
    read_activation(self, config, "activation_function");
    read_padding(self, config);
    self->mlp_bias = fields_flag(config, "enable_bias", true);
    self->query_key_value_bias = self->attention_output_bias = self->mlp_bias;
    self->attention_dropout = read_dropout(config, "attention_dropout", 0);
    self->branch_dropout = read_dropout(config, "dropout", 0.1f);

    self->token_width = fields_integer(config, "word_embed_proj_dim", self->width, 1, WIDTH_LIMIT);
    if (self->token_width != self->width) {
        self->names.project_in = "model.decoder.project_in";
        self->names.project_out = "model.decoder.project_out";
    }
    if (!fields_flag(config, "do_layer_norm_before", true)) {
        move_norm_to_sum(&self->names.around_attention);
        move_norm_to_sum(&self->names.around_mlp);
    } else if (!fields_flag(config, "_remove_final_layer_norm", false)) {
        self->names.head_norm = "model.decoder.final_layer_norm";
    }

    if (fields_is_set(config, "layerdrop"))
        fields_reject(config, "layerdrop", OSP_ERROR_UNSUPPORTED,
                      "Overspill never skips layers; set it to 0");
    if (!fields_flag(config, "layer_norm_elementwise_affine", true))
        fields_reject(config, "layer_norm_elementwise_affine", OSP_ERROR_UNSUPPORTED,
                      "Overspill has no norms without weights; run this model with transformers");
}

static const blueprint opt = {
    .names = {.tokens = "model.decoder.embed_tokens",
              .positions = "model.decoder.embed_positions",
              .layers = "model.decoder.layers",
              .around_attention = {.input_norm = "self_attn_layer_norm"},
              .attention = {.inputs = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"},
                            .output = "self_attn.out_proj"},
              .around_mlp = {.input_norm = "final_layer_norm"},
              .mlp = {.inputs = {"fc1"}, .down = "fc2"}},
    .vocabulary = 50272,
    .width = 768,
    .layers = 12,
    .heads = 12,
    .context = 2048,
    .norm = {.centered = true, .epsilon = 1e-5f},
    .function = ACTIVATION_RELU,
    .tied = true,
    .padded = true,
    .padding_id = 1,
    .position_offset = 2,
};

const family opt_family = {"opt", &opt, read_opt, add_usual_layer};
