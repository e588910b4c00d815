// Turning a GGUF file's metadata into the config.json of the model that it was made from, which the
// families then read as they read any other. The first fault is recorded in `keys`, as in fields.h.
#pragma once

#include "base/fields.h"
#include "formats/weights.h"
#include "io/io.h"
#include "model/architecture.h"

typedef struct {
    fields keys;         // the architecture's own, without its name
    json_object *unread; // those of them that nothing has taken yet
    const weights *index;
    io_queue *io;          // NULL for a header, whose tensors cannot be read
    int layers, head_size; // draft layers are not counted

    json_object *config;
    const char *wrapper; // the model_type of a multimodal original; or NULL
    weight_layout layout;
} translation;

// A key that only changes its name.
typedef struct {
    const char *key, *in_config;
    const char *fallback; // JSON, for a value that is absent or 0; NULL if there has to be one
} renamed_key;

typedef struct {
    const char *name, *model_type;
    const renamed_key *keys[2]; // each is ended by an empty entry
    void (*translate)(translation *self);
    const char *after_attention; // what it calls post_attention_layernorm
    bool adjacent_pairs;         // as in weight_layout
} ggml_architecture;

// ---- architectures.c

// Refuses one that no family has, and a file that is no model.
const ggml_architecture *ggml_architecture_of(const gguf_file *file, osp_error *error);

// ---- translation.c

// Marks the key as read, and returns it.
const char *take_key(translation *self, const char *key);
// A key may have a value for each layer. Without a layer, they must all be the same.
enum { ALL_LAYERS = -1, REQUIRED = -1 };
int take_integer(translation *self, const char *key, int layer, int fallback);
// Refuses any other value.
void expect_value(translation *self, const char *key, double value);

// Each takes over `value`.
void put_in(translation *self, json_object *object, const char *key, json_object *value);
void put_value(translation *self, const char *key, json_object *value);
void push_item(translation *self, json_object *list, json_object *value);
void put_integer(translation *self, const char *key, int64_t value);
void put_flag(translation *self, const char *key, bool value);
void put_text(translation *self, const char *key, const char *value);
void rename_keys(translation *self, const renamed_key *keys);

// NULL if the file has none.
PRINTF_LIKE(2) const stored_tensor *find_tensor(const translation *self, const char *format, ...);
// Records a fault if the file has none.
int64_t rows_of_tensor(translation *self, const char *name);

// The caller owns *config.
bool gguf_translate(const gguf_file *file, const weights *index, io_queue *io, json_object **config,
                    weight_layout *layout, osp_error *error);

// ---- rotary.c

// The rope_parameters of heads of this size. The caller owns them.
json_object *translate_rotary(translation *self, int head_size);
// For a family whose sliding layers have a rotary embedding of their own, which is never scaled.
// A `sliding_theta` of 0 is that of the full layers.
void put_two_rotaries(translation *self, int full_head_size, double sliding_theta);

// ---- names.c

typedef struct {
    char text[96];
} ggml_name;

// Of a parameter's tensor; for a bank of gates and ups, the one that has both. Empty if unknown.
ggml_name ggml_name_of(const ggml_architecture *kind, const parameter_shape *shape);
