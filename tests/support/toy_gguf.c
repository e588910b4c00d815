#include "toy.h"

#include "base/random.h"
#include "base/sizes.h"

enum { WIDTH = 32, VOCABULARY = 50, EXPERTS = 4, ALIGNMENT = 32 };
enum { VALUE_UINT32 = 4, VALUE_FLOAT32 = 6, VALUE_STRING = 8, VALUE_ARRAY = 9 };
enum { GGML_F32 = 0, GGML_Q8_0 = 8, BLOCK_CODES = 32 };

static const struct {
    const char *key;
    uint32_t value;
} integers[] = {
    {"llama.block_count", 1},          {"llama.context_length", 64},
    {"llama.embedding_length", WIDTH}, {"llama.feed_forward_length", WIDTH},
    {"llama.attention.head_count", 2}, {"llama.expert_count", EXPERTS},
    {"llama.expert_used_count", 2},    {"tokenizer.ggml.eos_token_id", 5},
};

static const char *const texts[][2] = {
    {"general.architecture", "llama"},
    {"tokenizer.ggml.model", "gpt2"},
    {"tokenizer.ggml.pre", "gpt-2"},
    {"tokenizer.chat_template", "{% for m in messages %}a {{ m.content }}<end>{% endfor %}b "},
};

// Each has WIDTH columns. Vectors are f32, and the others Q8_0.
static const struct {
    const char *name;
    uint64_t rows, experts;
} tensors[] = {
    {"token_embd.weight", VOCABULARY, 1},
    {"output_norm.weight", 1, 1},
    {"blk.0.attn_norm.weight", 1, 1},
    {"blk.0.attn_q.weight", WIDTH, 1},
    {"blk.0.attn_k.weight", WIDTH, 1},
    {"blk.0.attn_v.weight", WIDTH, 1},
    {"blk.0.attn_output.weight", WIDTH, 1},
    {"blk.0.ffn_norm.weight", 1, 1},
    {"blk.0.ffn_gate_inp.weight", EXPERTS, 1},
    {"blk.0.ffn_gate_exps.weight", WIDTH, EXPERTS},
    {"blk.0.ffn_up_exps.weight", WIDTH, EXPERTS},
    {"blk.0.ffn_down_exps.weight", WIDTH, EXPERTS},
};

static void put_text(buffer *file, const char *text) {
    BUFFER_PUSH(file, uint64_t, strlen(text));
    buffer_append(file, text, strlen(text));
}

static void put_key(buffer *file, const char *key, uint32_t type) {
    put_text(file, key);
    BUFFER_PUSH(file, uint32_t, type);
}

static void begin_texts(buffer *file, const char *key, uint64_t count) {
    put_key(file, key, VALUE_ARRAY);
    BUFFER_PUSH(file, uint32_t, VALUE_STRING);
    BUFFER_PUSH(file, uint64_t, count);
}

static void align(buffer *file) {
    while (file->size % ALIGNMENT)
        BUFFER_PUSH(file, char, 0);
}

static void put_metadata(buffer *file) {
    static const char *const tokens[] = {"a", "b", "ab", "Ġ", "Ġab", "<end>", "1"};
    BUFFER_PUSH(file, uint64_t, COUNT_OF(integers) + COUNT_OF(texts) + 3);
    for (int i = 0; i < COUNT_OF(integers); i++) {
        put_key(file, integers[i].key, VALUE_UINT32);
        BUFFER_PUSH(file, uint32_t, integers[i].value);
    }
    for (int i = 0; i < COUNT_OF(texts); i++) {
        put_key(file, texts[i][0], VALUE_STRING);
        put_text(file, texts[i][1]);
    }
    put_key(file, "llama.attention.layer_norm_rms_epsilon", VALUE_FLOAT32);
    BUFFER_PUSH(file, float, 1e-5f);
    begin_texts(file, "tokenizer.ggml.tokens", VOCABULARY);
    for (int id = 0; id < VOCABULARY; id++)
        put_text(file, id < COUNT_OF(tokens) ? tokens[id] : path_format("t%d", id).text);
    begin_texts(file, "tokenizer.ggml.merges", 2);
    put_text(file, "a b");
    put_text(file, "Ġ ab");
}

static void put_tensor(buffer *file, buffer *data, int index) {
    const uint64_t sizes[] = {WIDTH, tensors[index].rows, tensors[index].experts};
    const uint32_t dimensions = 1 + (sizes[1] > 1) + (sizes[2] > 1);
    put_key(file, tensors[index].name, dimensions);
    buffer_append(file, sizes, dimensions * sizeof *sizes);
    BUFFER_PUSH(file, uint32_t, dimensions == 1 ? GGML_F32 : GGML_Q8_0);
    BUFFER_PUSH(file, uint64_t, data->size);
    for (uint64_t i = 0; i < sizes[0] * sizes[1] * sizes[2]; i++) {
        if (dimensions == 1) {
            BUFFER_PUSH(data, float, 1);
            continue;
        }
        if (i % BLOCK_CODES == 0)
            BUFFER_PUSH(data, uint16_t, f16_from_float(0.002f));
        BUFFER_PUSH(data, uint8_t, (uint8_t)random_derive((uint64_t)index, i));
    }
    align(data);
}

void toy_write_gguf(const char *path) {
    buffer file = {0}, data = {0};
    buffer_append(&file, "GGUF", 4);
    BUFFER_PUSH(&file, uint32_t, 3);
    BUFFER_PUSH(&file, uint64_t, COUNT_OF(tensors));
    put_metadata(&file);
    for (int i = 0; i < COUNT_OF(tensors); i++)
        put_tensor(&file, &data, i);
    align(&file);
    buffer_append(&file, data.data, data.size);
    put_file(path, file.data, file.size);
    buffer_free(&file);
    buffer_free(&data);
}
