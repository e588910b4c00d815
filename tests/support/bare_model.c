#include "bare_model.h"

#include "base/random.h"
#include "io/files.h"

#include <math.h>
#include <stdlib.h>

void bare_add_attention(builder *parts, int heads, int key_heads, int head_size) {
    const attention_design design = {.names = {.inputs = {"q", "k", "v"}, .output = "o"},
                                     .heads = heads,
                                     .key_heads = key_heads,
                                     .head_size = head_size,
                                     .scale = 1 / sqrtf((float)head_size),
                                     .alibi = true};
    add_block(parts, &attention_kind, &design, (residual_names){.input_norm = "norm"}, 0);
}

void bare_add_mlp(builder *parts, int inner_width) {
    const mlp_design design = {
        {{"gate", "up"}, "down"}, inner_width, ACTIVATION_SILU, .gated = true};
    add_block(parts, &mlp_kind, &design, (residual_names){.input_norm = "norm"}, 0);
}

static architecture build(block_adder *add_blocks) {
    const projection none = {NO_PARAMETER, NO_PARAMETER};
    architecture shape = {.width = BARE_WIDTH,
                          .vocabulary = BARE_VOCABULARY,
                          .context = BARE_CONTEXT,
                          .norm = {.epsilon = 1e-6f},
                          .embedding = {.positions = NO_PARAMETER,
                                        .layer_inputs = NO_PARAMETER,
                                        .padding_id = -1,
                                        .scale = 1,
                                        .project_in = none,
                                        .norm = {NO_PARAMETER, NO_PARAMETER}},
                          .head = {.project_out = none, .scale = 1}};
    builder parts = {.shape = &shape};
    shape.embedding.tokens = add_matrix(&parts, "tokens", BARE_VOCABULARY, BARE_WIDTH);
    add_blocks(&parts);
    shape.head.norm = add_norm(&parts, "norm", BARE_WIDTH);
    shape.head.weight = add_matrix(&parts, "head", BARE_VOCABULARY, BARE_WIDTH);
    OK(builder_finish(&parts, &error));
    return shape;
}

static float scale_of(int64_t block_row, int64_t block_column) {
    return 1.0f / (float)(16 + 3 * block_row + 5 * block_column);
}

// Codes of either sign, from 0.25 to 1.875: E4M3 with an exponent of 5 to 7.
static void append_value(buffer *file, dtype type, uint64_t key, int64_t row, int64_t column) {
    int sign = key & 1, exponent = 5 + (int)((key >> 1) % 3);
    int fraction = (int)(key >> 40 & 7);
    if (type == DTYPE_FP8)
        BUFFER_PUSH(file, uint8_t, (uint8_t)(sign << 7 | exponent << 3 | fraction));
    else
        BUFFER_PUSH(file, float,
                    ldexpf((float)(sign ? -8 - fraction : 8 + fraction), exponent - 10) *
                        scale_of(row / 128, column / 128));
}

static void append_parameter(buffer *file, parameter *each, dtype type, uint64_t key) {
    const int64_t rows = each->shape.rows, columns = each->shape.columns;
    each->source = tensor_in_file(NULL, (int64_t)file->size, type, rows, columns);
    for (int64_t i = 0; i < rows * columns; i++)
        if (each->shape.vector)
            BUFFER_PUSH(file, float, 1);
        else
            append_value(file, type, random_derive(key, (uint64_t)i), i / columns, i % columns);
    if (type != DTYPE_FP8)
        return;
    stored_scales *scales = calloc(1, sizeof *scales + sizeof(file_place));
    assert_non_null(each->source.scales = scales);
    *scales = (stored_scales){128, 128, rows};
    scales->homes[0] = (file_place){NULL, (int64_t)file->size, DTYPE_F32};
    for (int64_t row = 0; row < divide_up(rows, 128); row++)
        for (int64_t column = 0; column < divide_up(columns, 128); column++)
            BUFFER_PUSH(file, float, scale_of(row, column));
}

void bare_open(bare_model *self, const char *folder, block_adder *add_blocks, dtype type) {
    architecture shape = build(add_blocks);
    OK(self->io = io_open(&io_system_calls, NULL, &error));
    OK(self->device = cpu_backend_open(2, &error));
    OK(self->store = store_open(self->io, self->device, folder, &error));
    OK(model_open(&self->model, &shape, self->store, self->device, &error));
    parameter *all = self->model.parameters;
    buffer file = {0};
    for (int i = 0; i < self->model.parameter_count; i++)
        append_parameter(&file, &all[i], model_is_projection(&self->model, i) ? type : DTYPE_F32,
                         (uint64_t)i);
    path_text path = path_format("%s/weights-%p", folder, (void *)self);
    put_file(path.text, file.data, file.size);
    buffer_free(&file);
    OK(self->file = io_file_open(self->io, path.text, &error));
    for (int i = 0; i < self->model.parameter_count; i++) {
        all[i].source.file = self->file;
        if (all[i].source.scales)
            ((stored_scales *)all[i].source.scales)->homes[0].file = self->file;
    }
}

void bare_close(bare_model *self) {
    model_drop_placement(&self->model);
    for (int i = 0; i < self->model.parameter_count; i++)
        free((void *)self->model.parameters[i].source.scales);
    model_close(&self->model);
    store_close(self->store);
    io_file_close(self->file);
    self->device->close(self->device);
    io_close(self->io);
}

geometry bare_place(bare_model *self, workload job, int64_t budget_bytes) {
    plan chosen = {.budget_bytes = budget_bytes, .free_disk_bytes = INT64_MAX};
    OK(model_unplace(&self->model, &error) && model_plan(&self->model, &job, &chosen, &error));
    if (!budget_bytes)
        return bare_place(self, job, chosen.minimum_bytes);
    OK(model_place(&self->model, &job, &chosen, &error));
    return chosen.demand.geometry;
}
