// Prints what a config.json describes, as JSON.
#include "model/architecture.h"
#include "base/json.h"

#include <inttypes.h>

static void print_floats(const char *key, const float *values, int count) {
    printf("\"%s\": [", key);
    for (int i = 0; values && i < count; i++)
        printf("%s%.9g", i ? ", " : "", values[i]);
    printf("], ");
}

static void print_attention(const architecture *model, const block *layer) {
    printf("{");
    print_floats("slopes", model->slopes, layer->attention.heads);
    if (layer->attention.rotary >= 0) {
        const rotary_table *table = &model->rotaries[layer->attention.rotary];
        print_floats("short", table->frequencies, table->pairs);
        print_floats("long", table->frequencies + table->pairs, table->pairs);
        printf("\"rotary_scale\": %.9g, ", table->scale);
    }
    printf("\"scale\": %.9g, \"window\": %d}", layer->attention.scale, layer->attention.window);
}

static void print_model(const architecture *model) {
    printf("{\"context\": %" PRId64 ", \"dtype\": \"%s\", \"epsilon\": %.9g, \"padding_id\": %d, ",
           model->context, dtype_name(model->config_type), model->norm.epsilon,
           model->embedding.padding_id);
    printf("\"parameters\": {");
    for (int i = 0; i < model->parameter_count; i++) {
        const parameter_shape *shape = &model->parameters[i];
        printf("%s\"%s\": {\"decayed\": %d, \"shape\": [", i ? ", " : "", shape->name,
               shape->decayed);
        if (!shape->vector)
            printf("%" PRId64 ", ", shape->rows);
        printf("%" PRId64 "]}", shape->columns);
    }
    printf("}, \"layers\": [");
    for (int i = 0; i < model->block_count; i++)
        if (model->blocks[i].kind == BLOCK_ATTENTION) {
            fputs(i ? ", " : "", stdout);
            print_attention(model, &model->blocks[i]);
        }
    printf("]}\n");
}

int main(int count, char **arguments) {
    osp_error error = {.message = "usage: drive_architecture CONFIG"};
    json_object *config = NULL;
    architecture model;
    const bool ok = count == 2 && json_read_file(arguments[1], &config, &error) &&
                    architecture_read(&model, config, &error);
    json_object_put(config);
    if (!ok) {
        fprintf(stderr, "%s\n", error.message);
        return 1;
    }
    print_model(&model);
    architecture_free(&model);
    return 0;
}
