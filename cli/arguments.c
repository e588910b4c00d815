#include "arguments.h"

#include "fail.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

typedef struct {
    char text[128];
} flag_name;

static bool is_flag(const char *word) {
    return word[0] == '-' && word[1];
}

// "--max_steps=3" is named "max-steps".
static flag_name name_of(const char *word) {
    flag_name name;
    word += word[1] == '-' ? 2 : 1;
    snprintf(name.text, sizeof name.text, "%.*s", (int)strcspn(word, "="), word);
    for (char *at = name.text; (at = strchr(at, '_'));)
        *at = '-';
    return name;
}

// Where text is generated, --max-length has the meaning that it has in transformers' generate.
static const char *meaning_of(const arguments *self, const char *name) {
    size_t index;
    return !strcmp(name, "max-length") &&
                   flag_find(self->command, "total-length", &index, &(osp_error){0})
               ? "total-length"
               : name;
}

// Launch scripts write Python's True and False, and Trainer takes these too. Any other word gives
// NULL.
static const char *as_truth(const char *word) {
    static const char *const words[] = {"true", "false", "yes", "no", "t", "f", "y", "n", "1", "0"};
    for (size_t i = 0; i < sizeof words / sizeof *words; i++)
        if (!strcasecmp(word, words[i]))
            return words[i % 2];
    return NULL;
}

// A value may start with dashes, but one that is a flag means that the value was left out.
static bool is_value(const arguments *self, const char *word) {
    size_t index;
    osp_error unknown;
    return strncmp(word, "--", 2) ||
           !flag_find(self->command, name_of(word).text, &index, &unknown);
}

static bool value_is_optional(const osp_option *flag) {
    return !flag->value || flag->value[0] == '[';
}

// Whether the word after a flag is its value. After a flag whose value is optional, the word may
// instead be the model's name.
static bool takes_word(const arguments *self, const osp_option *flag, const char *word) {
    if (!value_is_optional(flag))
        return is_value(self, word);
    if (!self->model)
        return !strcasecmp(word, "true") || !strcasecmp(word, "false");
    return flag->value ? !is_flag(word) : as_truth(word) != NULL;
}

// Reads the further values of a Trainer flag that takes a list: --report_to tensorboard wandb.
static bool read_more_words(arguments *self, const osp_option *flag, char ***at, osp_error *error) {
    const bool is_list = flag->value && strstr(flag->value, "...");
    while (is_list && self->model && (*at)[1] && !is_flag((*at)[1]))
        if (!osp_options_set(self->options, flag->name, *++*at, error))
            return false;
    return true;
}

static void append_word(const char **list, const char *word) {
    while (*list)
        list++;
    *list = word;
}

// Other users of the machine can read a process's arguments.
static bool hide_key(arguments *self, char *word, osp_error *error) {
    self->api_key = strdup(word);
    memset(word, '*', strlen(word));
    return self->api_key || FAIL_MEMORY(error);
}

static bool names_rows(size_t index) {
    return index == FLAG_INPUT || index == FLAG_DATA || index == FLAG_EVAL_DATA;
}

static bool set_own_flag(arguments *self, size_t index, const char *value, osp_error *error) {
    if (index == FLAG_PROMPT)
        self->prompts[self->prompt_count++] = value;
    else if (!*value)
        return FAIL(error, OSP_ERROR_USAGE, "--%s is empty", flag_at(index)->name);
    else if (index == FLAG_ALLOW_ORIGIN || index == FLAG_ALLOW_HOST)
        append_word(index == FLAG_ALLOW_HOST ? self->hosts : self->origins, value);
    else if (names_rows(index))
        append_word(index == FLAG_EVAL_DATA ? self->eval_data : self->data, value);
    else if (self->given[index])
        return FAIL(error, OSP_ERROR_USAGE, "--%s is given twice", flag_at(index)->name);
    self->given[index] = value;
    return index != FLAG_API_KEY || hide_key(self, (char *)value, error);
}

// Reads the further files that a shell makes of --data *.jsonl.
static bool read_more_paths(arguments *self, size_t index, char ***at, osp_error *error) {
    while (names_rows(index) && self->model && (*at)[1] && !is_flag((*at)[1]))
        if (!set_own_flag(self, index, *++*at, error))
            return false;
    return true;
}

// Reads the flag at **at, and leaves *at on its last word.
static bool read_flag(arguments *self, char ***at, osp_error *error) {
    const char *word = (*at)[0], *next = (*at)[1], *equals = strchr(word, '=');
    size_t index;
    const osp_option *flag =
        flag_find(self->command, meaning_of(self, name_of(word).text), &index, error);
    if (!flag)
        return false;

    const char *value = "true";
    if (equals)
        value = equals + 1;
    else if (next && takes_word(self, flag, next))
        value = *++*at;
    else if (!value_is_optional(flag))
        return FAIL(error, OSP_ERROR_USAGE, "--%s needs a value: --%s %s", flag->name, flag->name,
                    flag->value);

    if (!flag->value) {
        if (!as_truth(value))
            return FAIL(error, OSP_ERROR_USAGE, "--%s is '%s', but takes true or false", flag->name,
                        value);
        value = as_truth(value);
    }
    if (index == FLAG_RAW || index == FLAG_SHOW) {
        *(index == FLAG_RAW ? &self->raw : &self->show) = !strcmp(value, "true");
        return true;
    }
    if (index < OWN_FLAGS)
        return set_own_flag(self, index, value, error) && read_more_paths(self, index, at, error);
    if (!strcmp(flag->name, "system") && *value) {
        self->system = value;
        if (self->command->bit == OSP_FOR_CHAT) // which keeps it with the conversation
            return true;
    }
    if (!strcmp(flag->name, "resume"))
        self->resume = !strcmp(value, "true");
    if (!strcmp(flag->name, "dry-run"))
        self->dry_run = !strcmp(value, "true");
    if (!strcmp(flag->name, "ranks"))
        self->alone = strtod(value, NULL) == 1;
    return osp_options_set(self->options, flag->name, value, error) &&
           read_more_words(self, flag, at, error);
}

static bool read_operand(arguments *self, const char *word, osp_error *error) {
    if (self->model)
        return FAIL(error, OSP_ERROR_USAGE,
                    "unexpected '%s' after the model '%s'; text with spaces needs quotes", word,
                    self->model);
    self->model = word;
    return true;
}

static bool need(const arguments *self, size_t index, osp_error *error) {
    const osp_option *flag = flag_at(index);
    return self->given[index] || self->dry_run || !(flag->commands & self->command->bit) ||
           FAIL(error, OSP_ERROR_USAGE, "%s needs --%s %s%s", self->command->name, flag->name,
                flag->value, self->command->bit == OSP_FOR_GENERATE ? " or --prompt TEXT" : "");
}

static int count_standard_input(const char *const *paths) {
    int count = 0;
    for (; *paths; paths++)
        count += !strcmp(*paths, "-");
    return count;
}

static bool check_complete(const arguments *self, osp_error *error) {
    if (!self->model || !*self->model)
        return FAIL(error, OSP_ERROR_USAGE, "%s needs a MODEL: a folder, a GGUF file or a hub name",
                    self->command->name);
    if (self->prompt_count && self->given[FLAG_INPUT])
        return FAIL(error, OSP_ERROR_USAGE, "give --prompt or --input, not both");
    if (self->raw && self->system)
        return FAIL(error, OSP_ERROR_USAGE, "--raw leaves no place for --system");
    if (count_standard_input(self->data) && count_standard_input(self->eval_data))
        return FAIL(error, OSP_ERROR_USAGE, "--data and --eval-data cannot both be standard input");
    if (count_standard_input(self->data) + count_standard_input(self->eval_data) > 1)
        return FAIL(error, OSP_ERROR_USAGE, "standard input can be read only once");
    const size_t rows = self->command->bit == OSP_FOR_GENERATE ? FLAG_INPUT : FLAG_DATA;
    return (self->prompt_count || *self->data || need(self, rows, error)) &&
           need(self, FLAG_OUTPUT_DIR, error);
}

static bool asks_about_program(arguments *self, const char *word) {
    self->help = !strcmp(word, "--help") || !strcmp(word, "-h");
    self->version = !strcmp(word, "--version");
    return self->help || self->version;
}

static bool read_words(arguments *self, char **words, osp_error *error) {
    bool flags_ended = false;
    for (char **at = words; *at; at++) {
        if (flags_ended || !is_flag(*at)) {
            if (!read_operand(self, *at, error))
                return false;
        } else if (!strcmp(*at, "--")) {
            flags_ended = true;
        } else if (asks_about_program(self, *at)) {
            return true;
        } else if (!read_flag(self, &at, error)) {
            return false;
        }
    }
    return check_complete(self, error);
}

bool arguments_parse(arguments *self, char **words, osp_error *error) {
    *self = (arguments){0};
    if (!words[0])
        return FAIL(error, OSP_ERROR_USAGE, "no command given");
    if (asks_about_program(self, words[0]))
        return true;
    if (!strcmp(words[0], "help")) {
        self->help = true;
        return !words[1] || command_find(words[1], &self->command, error);
    }
    if (is_flag(words[0]))
        return FAIL(error, OSP_ERROR_USAGE, "the command comes first, before %s", words[0]);
    if (!command_find(words[0], &self->command, error))
        return false;

    size_t count = 1;
    while (words[count])
        count++;
    self->prompts = calloc(count, sizeof *self->prompts);
    self->origins = calloc(count, sizeof *self->origins);
    self->hosts = calloc(count, sizeof *self->hosts);
    self->data = calloc(count, sizeof *self->data);
    self->eval_data = calloc(count, sizeof *self->eval_data);
    if (!self->prompts || !self->origins || !self->hosts || !self->data || !self->eval_data)
        return FAIL_MEMORY(error);
    self->options = osp_options_new(error);
    const char *reader = getenv("OVERSPILL_DATASET_READER");
    return self->options &&
           (!reader || !*reader ||
            osp_options_set(self->options, "dataset-reader", reader, error)) &&
           (self->command->bit != OSP_FOR_CHAT ||
            osp_options_set(self->options, "context-length", "8192", error)) &&
           read_words(self, words + 1, error);
}

void arguments_free(arguments *self) {
    free(self->prompts);
    free(self->origins);
    free(self->hosts);
    free(self->data);
    free(self->eval_data);
    free(self->api_key);
    osp_options_free(self->options);
}
