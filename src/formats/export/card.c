#include "formats/export/card.h"

#include "base/decimal.h"
#include "base/sizes.h"
#include "base/utf8.h"
#include "formats/checksum.h"
#include "formats/hub.h"
#include "io/files.h"

#include <errno.h>

#define SEAL "<!-- Overspill replaces this card only while it is as it was written: %s -->\n"

enum { VALUE_LIMIT_BYTES = 512, DIGITS = 6, CARD_LIMIT_BYTES = 64 * KIB };

// Nothing is markup in a code span, as long as it stays on its line, and its fence is longer than
// any run of backticks in it.
static void append_code(buffer *text, const char *value) {
    const size_t bytes = utf8_valid_bytes(value, strnlen(value, VALUE_LIMIT_BYTES));
    int longest = 0;
    for (size_t at = 0, run = 0; at < bytes; at++) {
        run = value[at] == '`' ? run + 1 : 0;
        longest = (int)max64(longest, (int64_t)run);
    }
    char fence[VALUE_LIMIT_BYTES + 2] = "";
    memset(fence, '`', (size_t)longest + 1);
    const char *padding = longest || !bytes ? " " : "";
    buffer_format(text, "%s%s", fence, padding);
    for (size_t at = 0; at < bytes; at++)
        buffer_append(text, (unsigned char)value[at] < ' ' ? " " : value + at, 1);
    buffer_format(text, "%s%s", padding, fence);
}

static json_object *get(json_object *object, const char *key) {
    return json_object_object_get(object, key);
}

static const char *text_in(json_object *object, const char *key) {
    return json_object_is_type(get(object, key), json_type_string)
               ? json_object_get_string(get(object, key))
               : "";
}

// A value that is absent, zero, false or empty is left out, as is a list or an object.
static void append_item(buffer *text, const char *label, json_object *value) {
    if (!json_object_get_boolean(value))
        return;
    buffer_format(text, "- %s: ", label);
    if (json_object_is_type(value, json_type_string))
        append_code(text, json_object_get_string(value));
    else if (json_object_is_type(value, json_type_double))
        append_code(text, decimal_round(json_object_get_double(value), DIGITS).text);
    else if (json_object_is_type(value, json_type_int))
        buffer_format(text, "`%lld`", (long long)json_object_get_int64(value));
    else
        append_code(text, "true");
    buffer_append_text(text, "\n");
}

static void append_recipe(buffer *text, json_object *recipe) {
    static const char *const keys[] = {"dtype",
                                       "quantize",
                                       "train_batch_size",
                                       "max_steps",
                                       "num_train_epochs",
                                       "learning_rate",
                                       "lr_scheduler_type",
                                       "warmup_steps",
                                       "optim",
                                       "adam_beta1",
                                       "adam_beta2",
                                       "adam_epsilon",
                                       "weight_decay",
                                       "max_grad_norm",
                                       "lora_rank",
                                       "lora_alpha",
                                       "lora_dropout",
                                       "lora_target_modules",
                                       "lora_target_parameters",
                                       "packing",
                                       "max_length",
                                       "seed"};
    if (recipe)
        buffer_append_text(text, "\n## Recipe\n\n");
    for (int i = 0; i < COUNT_OF(keys); i++)
        append_item(text, path_format("`%s`", keys[i]).text, get(recipe, keys[i]));
}

// Where the caller brought each batch, the hash is 0.
static void append_data(buffer *text, json_object *run) {
    const char *hash = text_in(run, "data");
    if (!hash[strspn(hash, "0")])
        return;
    buffer_append_text(text, "\n## Data\n\n");
    append_item(text, "Rows", get(run, "data_rows"));
    append_item(text, "Tokens", get(run, "data_tokens"));
    append_item(text, "XXH3-64 of the tokenized rows", get(run, "data"));
}

// Only a score of these very weights is shown.
static void append_scores(buffer *text, json_object *run, json_object *step) {
    json_object *score = get(run, "evaluation");
    if (!json_object_equal(get(score, "step"), step))
        score = get(run, "best");
    if (!step || !json_object_equal(get(score, "step"), step))
        return;
    buffer_append_text(text, "\n## Scores on held-out rows\n\n");
    append_item(text, "Loss", get(score, "loss"));
    append_item(text, "Token accuracy", get(score, "mean_token_accuracy"));
}

void card_format(const card_facts *facts, buffer *text) {
    const char *on_hub = text_in(facts->names, "hub_base");
    json_object *step = get(facts->run, "exported_step");
    step = step ? step : get(facts->run, "steps");
    buffer_format(text, "---\nlibrary_name: %s\n", facts->of_adapter ? "peft" : "transformers");
    if (hub_is_name(on_hub)) // and so has nothing to escape; the hub refuses any other
        buffer_format(text, "base_model: \"%s\"\n", on_hub);
    buffer_format(
        text,
        "pipeline_tag: text-generation\ntags:\n- overspill\n%s---\n\n# %s made with Overspill\n\n",
        facts->of_adapter ? "- lora\n" : "", facts->of_adapter ? "A LoRA adapter" : "A model");
    append_item(text, "Base model", get(facts->names, "base"));
    append_item(text, "Steps of training", step);
    append_recipe(text, get(facts->run, "recipe"));
    append_data(text, facts->run);
    append_scores(text, facts->run, step);
    buffer_append_text(text, "\n");
    buffer_format(text, SEAL, checksum_of_text(text).text);
}

static bool is_sealed(const buffer *text) {
    const size_t seal_bytes = strlen(SEAL) - strlen("%s") + sizeof(checksum) - 1;
    if (text->size < seal_bytes)
        return false;
    const buffer body = {text->data, .size = text->size - seal_bytes};
    return !strcmp(text->data + body.size, path_format(SEAL, checksum_of_text(&body).text).text);
}

bool card_find_writer(const char *folder, card_writer *writer, osp_error *error) {
    const path_text path = path_join(folder, CARD_FILE);
    path_kind kind;
    if (!path_find_kind(path.text, &kind, error))
        return false;
    *writer = kind == PATH_ABSENT ? CARD_ABSENT : CARD_OTHERS;
    if (kind != PATH_FILE)
        return true;
    FILE *file = fopen(path.text, "re");
    if (!file)
        return errno == EACCES || FAIL_SYSTEM(error, "cannot open %s", path.text);
    buffer text = {0};
    buffer_append_file(&text, file, CARD_LIMIT_BYTES);
    const bool done =
        ferror(file) ? FAIL_SYSTEM(error, "cannot read %s", path.text) : buffer_check(&text, error);
    if (done && is_sealed(&text))
        *writer = CARD_OURS;
    (void)fclose(file);
    buffer_free(&text);
    return done;
}
