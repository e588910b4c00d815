// Prints what a config.json describes, as JSON.
#include "base/json.h"
#include "model/blocks/latent_attention.h"

#include <inttypes.h>

static void print_floats(const char *key, const float *values, int count) {
    printf("\"%s\": [", key);
    for (int i = 0; values && i < count; i++)
        printf("%s%.9g", i ? ", " : "", values[i]);
    printf("], ");
}

// What the two kinds have in common.
static attention as_attention(const block *each) {
    if (each->kind == &attention_kind)
        return *(const attention *)each;
    const latent_design *latent = &((const latent_attention *)each)->design;
    return (attention){.design = {.scale = latent->scale, .rotary = latent->rotary}};
}

static void print_attention(const architecture *shape, attention layer) {
    const attention_design *design = &layer.design;
    const rotary_embedding *rotary = &design->rotary;
    printf("{");
    print_floats("slopes", design->alibi ? shape->constants + layer.slopes : NULL, design->heads);
    if (rotary->pairs) {
        print_floats("short", shape->constants + rotary->frequencies, rotary->pairs);
        print_floats("long", shape->constants + rotary->frequencies + rotary->pairs, rotary->pairs);
        printf("\"rotary_scale\": %.9g, ", rotary->scale);
    }
    printf("\"scale\": %.9g, \"window\": %d}", design->scale, design->window);
}

static void print_model(const architecture *whole) {
    printf("{\"context\": %" PRId64 ", \"dtype\": \"%s\", \"epsilon\": %.9g, \"padding_id\": %d, ",
           whole->context, dtype_name(whole->config_type), whole->norm.epsilon,
           whole->embedding.padding_id);
    printf("\"parameters\": {");
    for (int i = 0; i < whole->parameter_count; i++) {
        const parameter_shape *shape = &whole->parameters[i];
        printf("%s\"%s\": {\"decayed\": %d, \"shape\": [", i ? ", " : "", shape->name,
               shape->decayed);
        if (shape->leading)
            printf("%" PRId64 ", ", shape->leading);
        if (!shape->vector)
            printf("%" PRId64 ", ", shape->rows / max64(shape->leading, 1));
        if (shape->taps)
            printf("%" PRId64 ", 1, ", shape->columns / shape->taps);
        printf("%" PRId64 "]}", shape->taps ? shape->taps : shape->columns);
    }
    printf("}, \"layers\": [");
    for (int i = 0, printed = 0; i < whole->block_count; i++)
        if (whole->blocks[i]->kind == &attention_kind ||
            whole->blocks[i]->kind == &latent_attention_kind) {
            fputs(printed++ ? ", " : "", stdout);
            print_attention(whole, as_attention(whole->blocks[i]));
        }
    printf("]}\n");
}

int main(int count, char **arguments) {
    osp_error error = {.message = "usage: drive_architecture CONFIG"};
    json_object *config = NULL;
    architecture whole;
    const bool ok = count == 2 && json_read_file(arguments[1], &config, &error) &&
                    architecture_read(&whole, config, &error);
    json_object_put(config);
    if (!ok) {
        fprintf(stderr, "%s\n", error.message);
        return 1;
    }
    print_model(&whole);
    architecture_free(&whole);
    return 0;
}
