// What the configs of mixtures of experts say in the same way.
#include "model/families/family.h"

void read_experts(blueprint *self, const fields *config, const char *width_key) {
    router_form *router = &self->router;
    router->experts = fields_integer(config, "n_routed_experts|num_local_experts|num_experts",
                                     router->experts, 1, EXPERT_LIMIT);
    const char *per_token = "num_experts_per_tok|top_k_experts";
    router->per_token =
        fields_integer(config, per_token, router->per_token, 1, EXPERTS_PER_TOKEN_LIMIT);
    router->scale = router->scale > 0 ? router->scale : 1;
    if (router->per_token > router->experts)
        fields_reject(config, per_token, OSP_ERROR_INPUT, "there are only %d experts",
                      router->experts);
    self->expert_width =
        fields_integer(config, width_key, self->expert_width, 1, INNER_WIDTH_LIMIT);
    // A bank's rows are counted in 32 bits.
    if ((int64_t)router->experts * max64(2 * (int64_t)self->expert_width, self->width) > INT32_MAX)
        fields_reject(config, width_key, OSP_ERROR_UNSUPPORTED,
                      "%d such experts have more rows than Overspill counts", router->experts);
    // A family without a default coefficient has no such loss in transformers.
    const bool balances =
        self->balance_coefficient > 0 && fields_flag(config, "output_router_logits", false);
    self->balance_coefficient = balances ? (float)fields_number(config, "router_aux_loss_coef",
                                                                self->balance_coefficient, 0, 1e6)
                                         : 0;
}

void read_grouped_experts(blueprint *self, const fields *config, int dense_layers) {
    router_form *router = &self->router;
    read_experts(self, config, "moe_intermediate_size");
    router->sigmoid = true;
    router->renormalized = fields_flag(config, "norm_topk_prob", true);
    router->scale = (float)fields_number(config, "routed_scaling_factor", router->scale, 1e-6, 1e6);
    router->groups = fields_integer(config, "n_group", router->groups, 1, EXPERT_LIMIT / 2);
    router->groups_per_token =
        fields_integer(config, "topk_group", router->groups_per_token, 1, EXPERT_LIMIT / 2);
    const int size = router->experts / router->groups;
    if (router->experts % router->groups || size < 2)
        fields_reject(config, "n_group", OSP_ERROR_INPUT,
                      "%d experts do not make %d equal groups of two or more", router->experts,
                      router->groups);
    if (router->groups_per_token > router->groups ||
        router->groups_per_token * size < router->per_token)
        fields_reject(config, "topk_group", OSP_ERROR_INPUT,
                      "a token cannot have %d of %d groups, and %d experts from them",
                      router->groups_per_token, router->groups, router->per_token);
    self->shared_width = self->expert_width * fields_integer(config, "n_shared_experts", 1, 1, 64);
    self->draft_layers =
        fields_integer(config, "num_nextn_predict_layers|num_mtp_layers", 1, 0, LAYER_LIMIT);
    dense_layers = fields_integer(config, "first_k_dense_replace", dense_layers, 0, LAYER_LIMIT);
    for (int layer = 0; layer < dense_layers; layer++)
        self->dense[layer] = true;
}
