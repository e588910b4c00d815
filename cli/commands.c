#include "commands.h"

#include "fail.h"

#include <string.h>
#include <strings.h>

static const command commands[] = {
    {"generate", OSP_FOR_GENERATE, "MODEL (--prompt TEXT)... | --input FILE [--output FILE]",
     "Continue prompts",
     "openai-community/gpt2 --prompt \"The meaning of life is\" --memory 128MiB"},
    {"train", OSP_FOR_TRAIN, "MODEL --data FILE --output-dir DIR", "Fine-tune a model",
     "openai-community/gpt2 --data rows.jsonl --output-dir tuned --memory 256MiB"},
    {"eval", OSP_FOR_EVAL, "MODEL --data FILE [--output FILE]", "Measure loss and perplexity",
     "tuned --data rows.jsonl --memory 128MiB"},
    {"chat", OSP_FOR_CHAT, "MODEL", "Talk with a model",
     "HuggingFaceTB/SmolLM2-135M-Instruct --memory 512MiB"},
    {"serve", OSP_FOR_SERVE, "MODEL [--host ADDRESS] [--port N] [--api-key KEY]",
     "Answer OpenAI's API over HTTP", "HuggingFaceTB/SmolLM2-135M-Instruct --memory 512MiB"},
    {"tokenize", OSP_FOR_TOKENIZE, "MODEL --data FILE [--show]",
     "Show the tokens and targets that training would see",
     "openai-community/gpt2 --data rows.jsonl --show"},
    {"merge", OSP_FOR_MERGE, "MODEL [--adapter DIR] --output-dir DIR",
     "Fold a LoRA adapter into its model, or export a checkpoint",
     "openai-community/gpt2 --adapter adapter --output-dir merged --memory 128MiB"},
};

#define ROWS_HELP                                                                                  \
    "rows as JSON Lines, JSON, CSV or .txt, also under gzip or zstd; a folder of them; - for "     \
    "standard input; with pip's overspill, Parquet, Arrow or OWNER/NAME:SPLIT; may be repeated"

static const osp_option own_flags[OWN_FLAGS] = {
    [FLAG_PROMPT] = {"prompt", "TEXT",
                     "a user's message, or for a model with no chat template, text to continue; "
                     "may be repeated",
                     OSP_FOR_GENERATE},
    [FLAG_RAW] = {"raw", NULL, "continue --prompt as plain text, with no chat template",
                  OSP_FOR_GENERATE},
    [FLAG_SHOW] = {"show", NULL, "print each row as text, with its targets marked",
                   OSP_FOR_TOKENIZE},
    [FLAG_INPUT] = {"input", "FILE", ROWS_HELP, OSP_FOR_GENERATE | OSP_FOR_TOKENIZE},
    [FLAG_DATA] = {"data", "FILE", ROWS_HELP, OSP_FOR_TRAIN | OSP_FOR_EVAL | OSP_FOR_TOKENIZE},
    [FLAG_EVAL_DATA] = {"eval-data", "FILE", "rows to evaluate on during the run; may be repeated",
                        OSP_FOR_TRAIN},
    [FLAG_OUTPUT] =
        {"output", "FILE",
         "write the results here instead of standard output; for eval, each row with its loss",
         OSP_FOR_GENERATE | OSP_FOR_EVAL | OSP_FOR_TOKENIZE},
    [FLAG_OUTPUT_DIR] = {"output-dir", "DIR", "the folder for the new model and what goes with it",
                         OSP_FOR_TRAIN | OSP_FOR_MERGE},
    [FLAG_REPORT] = {"report", "FILE", "write the plan and what was measured as one JSON object",
                     OSP_FOR_GENERATE | OSP_FOR_TRAIN | OSP_FOR_EVAL | OSP_FOR_CHAT |
                         OSP_FOR_MERGE | OSP_FOR_SERVE},
    [FLAG_HOST] = {"host", "ADDRESS",
                   "listen there; any but loopback needs an API key (default 127.0.0.1)",
                   OSP_FOR_SERVE},
    [FLAG_PORT] = {"port", "N", "listen on this port; 0 takes a free one (default 8000)",
                   OSP_FOR_SERVE},
    [FLAG_API_KEY] = {"api-key", "KEY",
                      "what clients must send as their bearer token (default: $OVERSPILL_API_KEY)",
                      OSP_FOR_SERVE},
    [FLAG_ALLOW_ORIGIN] =
        {"allow-origin", "URL",
         "let web pages from there call the server, or with * all; may be repeated", OSP_FOR_SERVE},
    [FLAG_ALLOW_HOST] = {"allow-host", "NAME",
                         "accept this Host header on loopback, as from a proxy; may be repeated",
                         OSP_FOR_SERVE},
    [FLAG_MAX_REQUESTS] = {"max-requests", "N",
                           "most requests that run or wait; further ones get 429 (default 192)",
                           OSP_FOR_SERVE},
};

const command *command_at(size_t index) {
    return index < sizeof commands / sizeof *commands ? &commands[index] : NULL;
}

const osp_option *flag_at(size_t index) {
    return index < OWN_FLAGS ? &own_flags[index] : osp_option_at(index - OWN_FLAGS);
}

enum { MOST_SLIPS = 2, LETTERS_PER_SLIP = 4, SHORTEST_PART = 3 };

// Whether `typed` is within `slips` edits of `name`: a letter added, dropped, changed or swapped.
static bool is_mistyped(const char *typed, const char *name, size_t slips) {
    while (*name && !strncasecmp(typed, name, 1)) {
        typed++;
        name++;
    }
    if (!*typed || !*name)
        return strlen(typed) + strlen(name) <= slips;
    const bool swapped = typed[0] == name[1] && typed[1] == name[0];
    return slips &&
           (is_mistyped(typed + 1, name, slips - 1) || is_mistyped(typed, name + 1, slips - 1) ||
            is_mistyped(typed + 1 + swapped, name + 1 + swapped, slips - 1));
}

static bool starts_with(const char *text, const char *start) {
    return strlen(start) >= SHORTEST_PART && !strncmp(text, start, strlen(start));
}

// As "temp" is short for "temperature", and "epochs" for "num-train-epochs".
static bool is_short_for(const char *typed, const char *name) {
    const size_t length = strlen(name), tail = strlen(typed);
    return starts_with(name, typed) || (tail < length && name[length - tail - 1] == '-' &&
                                        !strcmp(name + length - tail, typed));
}

typedef struct {
    const char *typed;
    const char *mistyped, *shortened; // names that `typed` may stand for
    size_t slips, shortened_count;
} suggestion;

static void consider(suggestion *self, const char *name, bool is_shortened) {
    for (size_t slips = 0; slips <= MOST_SLIPS && slips <= strlen(name) / LETTERS_PER_SLIP; slips++)
        if ((!self->mistyped || slips < self->slips) && is_mistyped(self->typed, name, slips)) {
            self->mistyped = name;
            self->slips = slips;
        }
    if (is_shortened) {
        self->shortened = name;
        self->shortened_count++;
    }
}

// The name to suggest; NULL if none is close, or if several are.
static const char *meant_by(const suggestion *self) {
    return self->mistyped ? self->mistyped : self->shortened_count == 1 ? self->shortened : NULL;
}

bool command_find(const char *name, const command **found, osp_error *error) {
    suggestion best = {.typed = name};
    for (size_t i = 0; command_at(i); i++) {
        if (!strcmp(commands[i].name, name)) {
            *found = &commands[i];
            return true;
        }
        const char *known = commands[i].name;
        consider(&best, known, starts_with(known, name) || starts_with(name, known));
    }
    if (meant_by(&best))
        return FAIL(error, OSP_ERROR_USAGE, "unknown command '%s'; did you mean '%s'?", name,
                    meant_by(&best));
    return FAIL(error, OSP_ERROR_USAGE, "unknown command '%s'", name);
}

static bool refuse_foreign_flag(const command *owner, const osp_option *flag, osp_error *error) {
    const char *twin = flag == &own_flags[FLAG_DATA]    ? "; its rows come from --input"
                       : flag == &own_flags[FLAG_INPUT] ? "; its rows come from --data"
                                                        : "";
    return FAIL(error, OSP_ERROR_USAGE, "--%s does not apply to %s%s", flag->name, owner->name,
                twin);
}

static size_t count_listed_flags(void) {
    size_t count = 0;
    while (flag_at(count))
        count++;
    return count;
}

const osp_option *flag_find(const command *owner, const char *name, size_t *index,
                            osp_error *error) {
    const size_t listed = count_listed_flags();
    const osp_option *foreign = NULL;
    suggestion best = {.typed = name};
    for (*index = 0;; ++*index) {
        const osp_option *flag =
            *index < listed ? flag_at(*index) : osp_trainer_option_at(*index - listed);
        if (!flag)
            break;
        const bool applies = flag->commands & owner->bit;
        if (!strcmp(flag->name, name) && applies)
            return flag;
        if (!strcmp(flag->name, name))
            foreign = flag;
        if (applies)
            consider(&best, flag->name, *index < listed && is_short_for(name, flag->name));
    }
    if (foreign)
        (void)refuse_foreign_flag(owner, foreign, error);
    else if (meant_by(&best))
        (void)FAIL(error, OSP_ERROR_USAGE, "unknown flag --%s; did you mean --%s?", name,
                   meant_by(&best));
    else
        (void)FAIL(error, OSP_ERROR_USAGE, "unknown flag --%s", name);
    return NULL;
}
