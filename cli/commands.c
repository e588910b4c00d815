#include "commands.h"

#include "fail.h"

#include <ctype.h>
#include <string.h>

static const command commands[] = {
    {"generate", OSP_FOR_GENERATE, "MODEL (--prompt TEXT)... | --input FILE [--output FILE]",
     "Continue prompts",
     "openai-community/gpt2 --prompt \"The meaning of life is\" --memory 128MiB"},
    {"train", OSP_FOR_TRAIN, "MODEL --data FILE --output-dir DIR", "Fine-tune a model",
     "openai-community/gpt2 --data rows.jsonl --output-dir tuned --memory 256MiB"},
    {"eval", OSP_FOR_EVAL, "MODEL --data FILE", "Measure loss and perplexity",
     "tuned --data rows.jsonl --memory 128MiB"},
    {"chat", OSP_FOR_CHAT, "MODEL", "Talk with a model",
     "HuggingFaceTB/SmolLM2-135M-Instruct --memory 512MiB"},
    {"tokenize", OSP_FOR_TOKENIZE, "MODEL --input FILE",
     "Show the tokens and targets that training would see",
     "openai-community/gpt2 --input rows.jsonl"},
    {"merge", OSP_FOR_MERGE, "MODEL --adapter DIR --output-dir DIR",
     "Fold a LoRA adapter into its model",
     "openai-community/gpt2 --adapter adapter --output-dir merged --memory 128MiB"},
};

static const osp_option own_flags[OWN_FLAGS] = {
    [FLAG_PROMPT] = {"prompt", "TEXT",
                     "a user's message, or for a model with no chat template, text to continue; "
                     "may be repeated",
                     OSP_FOR_GENERATE},
    [FLAG_RAW] = {"raw", NULL, "continue --prompt as plain text, with no chat template",
                  OSP_FOR_GENERATE},
    [FLAG_SYSTEM] = {"system", "TEXT", "the system message", OSP_FOR_CHAT},
    [FLAG_INPUT] = {"input", "FILE", "rows as JSON Lines, JSON, CSV or .txt; - is standard input",
                    OSP_FOR_GENERATE | OSP_FOR_TOKENIZE},
    [FLAG_DATA] = {"data", "FILE", "rows as JSON Lines, JSON, CSV or .txt; - is standard input",
                   OSP_FOR_TRAIN | OSP_FOR_EVAL},
    [FLAG_EVAL_DATA] = {"eval-data", "FILE", "rows to evaluate on during the run", OSP_FOR_TRAIN},
    [FLAG_OUTPUT] = {"output", "FILE", "write the results here instead of standard output",
                     OSP_FOR_GENERATE | OSP_FOR_EVAL | OSP_FOR_TOKENIZE},
    [FLAG_OUTPUT_DIR] = {"output-dir", "DIR", "the folder for the new model and what goes with it",
                         OSP_FOR_TRAIN | OSP_FOR_MERGE},
    [FLAG_REPORT] = {"report", "FILE", "write the plan and what was measured as one JSON object",
                     OSP_FOR_GENERATE | OSP_FOR_TRAIN | OSP_FOR_EVAL | OSP_FOR_CHAT |
                         OSP_FOR_MERGE},
};

const command *command_at(size_t index) {
    return index < sizeof commands / sizeof *commands ? &commands[index] : NULL;
}

const osp_option *flag_at(size_t index) {
    return index < OWN_FLAGS ? &own_flags[index] : osp_option_at(index - OWN_FLAGS);
}

enum { LONGEST_NAME = 63, TOO_FAR = 4 };

static size_t least(size_t a, size_t b) {
    return a < b ? a : b;
}

// Levenshtein's, blind to the letter case of `typed`.
static size_t edit_distance(const char *typed, const char *name) {
    const size_t length = strnlen(name, LONGEST_NAME);
    size_t row[LONGEST_NAME + 1];
    for (size_t j = 0; j <= length; j++)
        row[j] = j;
    for (; *typed; typed++) {
        const int letter = tolower((unsigned char)*typed);
        size_t diagonal = row[0]++;
        for (size_t j = 1; j <= length; j++) {
            const size_t replaced = diagonal + (letter != name[j - 1]);
            diagonal = row[j];
            row[j] = least(replaced, least(row[j], row[j - 1]) + 1);
        }
    }
    return row[length];
}

typedef struct {
    const char *typed, *name;
    size_t distance;
} suggestion;

// Takes a slip of the fingers first, then a name that holds what was typed or is held by it.
static void consider(suggestion *best, const char *name) {
    size_t distance = edit_distance(best->typed, name);
    if (distance >= TOO_FAR - 1 || 2 * distance > strlen(name)) {
        const bool related = strstr(name, best->typed) || strstr(best->typed, name);
        distance = related && strlen(best->typed) > 2 ? TOO_FAR - 1 : TOO_FAR;
    }
    if (distance < best->distance)
        *best = (suggestion){best->typed, name, distance};
}

bool command_find(const char *name, const command **found, osp_error *error) {
    suggestion best = {name, NULL, TOO_FAR};
    for (size_t i = 0; command_at(i); i++) {
        if (!strcmp(commands[i].name, name)) {
            *found = &commands[i];
            return true;
        }
        consider(&best, commands[i].name);
    }
    if (best.name)
        return FAIL(error, OSP_ERROR_USAGE, "unknown command '%s'; did you mean '%s'?", name,
                    best.name);
    return FAIL(error, OSP_ERROR_USAGE, "unknown command '%s'", name);
}

static bool refuse_foreign_flag(const command *owner, const osp_option *flag, osp_error *error) {
    const char *twin = flag == &own_flags[FLAG_DATA]    ? "; its rows come from --input"
                       : flag == &own_flags[FLAG_INPUT] ? "; its rows come from --data"
                                                        : "";
    return FAIL(error, OSP_ERROR_USAGE, "--%s does not apply to %s%s", flag->name, owner->name,
                twin);
}

bool flag_find(const command *owner, const char *name, size_t *index, osp_error *error) {
    suggestion best = {name, NULL, TOO_FAR};
    const osp_option *flag;
    for (*index = 0; (flag = flag_at(*index)); ++*index) {
        const bool applies = flag->commands & owner->bit;
        if (!strcmp(flag->name, name))
            return applies || refuse_foreign_flag(owner, flag, error);
        if (applies)
            consider(&best, flag->name);
    }
    if (best.name)
        return FAIL(error, OSP_ERROR_USAGE, "unknown flag --%s; did you mean --%s?", name,
                    best.name);
    return FAIL(error, OSP_ERROR_USAGE, "unknown flag --%s", name);
}
