#include "help.h"

#include <string.h>

enum { TEXT_COLUMN = 30, PAGE_COLUMNS = 80 };

static void print_commands(FILE *stream) {
    fputs("Fine-tune and run Hugging Face language models that are larger than memory.\n\n"
          "Usage: overspill COMMAND MODEL [FLAG]...\n\n",
          stream);
    for (size_t i = 0; command_at(i); i++)
        fprintf(stream, "  %-10s%s\n", command_at(i)->name, command_at(i)->summary);
    fputs("\nMODEL is a model folder, a GGUF file, or a hub name such as\n"
          "openai-community/gpt2 or unsloth/Qwen3-30B-A3B-GGUF:Q4_K_M.\n"
          "'overspill COMMAND --help' lists a command's flags; --version prints the version.\n",
          stream);
}

static void print_flag(FILE *stream, const osp_option *flag) {
    int column = fprintf(stream, "  --%s %s", flag->name, flag->value ? flag->value : "");
    bool full = column >= TEXT_COLUMN - 1;
    for (const char *word = flag->help; *word; word += strspn(word, " ")) {
        const int length = (int)strcspn(word, " ");
        if (full || column + 1 + length > PAGE_COLUMNS) {
            fputc('\n', stream);
            column = 0;
            full = false;
        }
        const int gap = column < TEXT_COLUMN ? TEXT_COLUMN - column : 1;
        column += fprintf(stream, "%*s%.*s", gap, "", length, word);
        word += length;
    }
    fputc('\n', stream);
}

void help_print(FILE *stream, const command *topic) {
    if (!topic) {
        print_commands(stream);
        return;
    }
    fprintf(stream, "%s.\n\nUsage: overspill %s %s\n\n", topic->summary, topic->name, topic->usage);
    for (size_t i = 0; flag_at(i); i++)
        if (flag_at(i)->commands & topic->bit)
            print_flag(stream, flag_at(i));
    fprintf(stream, "\nIn a flag's name, _ may stand for -. Example:\n  overspill %s %s\n",
            topic->name, topic->example);
}
