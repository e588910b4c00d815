// Telling a log's files from others of the same names. A crash may have cut one short, and a power
// cut may have left zeros in place of its end.
#include "io/files.h"
#include "train/chart.h"
#include "train/log.h"

// Whether `text` agrees with `opening` as far as both go.
static bool opens_like(const char *text, const char *opening) {
    return !strncmp(text, opening, strnlen(text, strlen(opening)));
}

// Moves past these fields, each with a plain value, unless one of them is not there.
static bool skip_fields(const char **text, const char *const *keys) {
    const char *at = *text;
    for (; *keys; keys++) {
        char opening[64];
        size_t bytes = (size_t)snprintf(opening, sizeof opening, ", \"%s\": ", *keys);
        if (strncmp(at, opening, bytes) != 0)
            return false;
        at += bytes + strcspn(at + bytes, ",}");
    }
    *text = at;
    return true;
}

#define SKIP(text, ...) skip_fields(text, (const char *const[]){__VA_ARGS__, NULL})

// Rows of earlier versions lack the accuracy, the epoch and the speed.
static bool is_row(const char *line, bool of_scores) {
    int end = 0;
    (void)sscanf(line, "{\"step\": %*[0-9]%n", &end);
    line += end;
    if (!end || !(of_scores ? SKIP(&line, "loss", "perplexity", "tokens")
                            : SKIP(&line, "loss", "grad_norm", "learning_rate", "tokens")))
        return false;
    const bool is_recent = SKIP(&line, "mean_token_accuracy", "epoch");
    if (!of_scores && !(SKIP(&line, "seconds") && (!is_recent || SKIP(&line, "tokens_per_second"))))
        return false;
    return opens_like(line, "}\n") || opens_like(line, ", \"skipped\": true}\n");
}

static bool is_own_beginning(const char *line, const char *name) {
    if (!path_has_suffix(name, ".jsonl"))
        return opens_like(line, CHART_OPENING);
    bool torn = !strpbrk(line, "}\n") && strlen(line) < LOG_ROW_BYTES - 1;
    return torn ? opens_like(line, "{\"step\": ") : is_row(line, !strcmp(name, LOG_SCORES_FILE));
}

bool train_log_inspect(const char *folder, const char *name, log_content *content,
                       osp_error *error) {
    path_text path = path_join(folder, name);
    path_kind kind;
    if (!path_find_kind(path.text, &kind, error))
        return false;
    *content = kind == PATH_ABSENT || kind == PATH_FILE ? LOG_EMPTY : LOG_FOREIGN;
    if (kind != PATH_FILE)
        return true;
    FILE *file = fopen(path.text, "re");
    if (!file)
        return FAIL_SYSTEM(error, "cannot open %s", path.text);
    char line[LOG_ROW_BYTES];
    if (fgets(line, sizeof line, file))
        *content = is_own_beginning(line, name) ? LOG_WRITTEN : LOG_FOREIGN;
    bool ok = !ferror(file) || FAIL_SYSTEM(error, "cannot read %s", path.text);
    (void)fclose(file);
    return ok;
}
