// drive_sampling GENERATION_CONFIG DRAWS NEW_TOKENS [ID]... < f32 logits
// Prints each draw as: the token, its log-probability, and the uniform number behind it.
#include "base/random.h"
#include "settings/settings.h"

#include <stdlib.h>

static bool print_draws(const sampling *how, sampling_row row, int64_t draws, osp_error *error) {
    void *scratch = malloc((size_t)sampling_scratch_bytes(row.vocabulary));
    bool ok = scratch || FAIL_MEMORY(error);
    for (int64_t i = 0; ok && i < draws; i++) {
        sampled_token choice;
        row.key = random_derive(42, (uint64_t)i);
        if ((ok = sampling_choose(how, &row, scratch, &choice, error)))
            printf("%d %.9g %.17g\n", choice.token, choice.logprob, random_uniform(row.key));
    }
    free(scratch);
    return ok;
}

int main(int count, char **arguments) {
    static osp_options options;
    static float logits[1 << 19];
    static int32_t ids[256];
    sampling_row row = {.logits = logits, .ids = ids};
    row.vocabulary = (int64_t)fread(logits, sizeof *logits, sizeof logits / sizeof *logits, stdin);
    row.new_tokens = strtoll(arguments[3], NULL, 10);
    for (int i = 4; i < count; i++)
        ids[row.id_count++] = (int32_t)strtol(arguments[i], NULL, 10);
    options_init(&options);
    json_object *config;
    sampling how;
    osp_error error;
    bool ok = json_parse(arguments[1], strlen(arguments[1]), &config, &error) &&
              settings_resolve_sampling(&how, &options, config, NULL, NULL, &error) &&
              print_draws(&how, row, strtoll(arguments[2], NULL, 10), &error);
    json_object_put(config);
    if (!ok)
        fprintf(stderr, "%s\n", error.message);
    return !ok;
}
