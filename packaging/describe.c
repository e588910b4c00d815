// Writes the man page and the shells' completions from the tables that the command itself reads.
//
//     describe man|bash|zsh|fish
#include "commands.h"

#include <stdio.h>
#include <string.h>

#define EACH_COMMAND(each) for (size_t c = 0; ((each) = command_at(c)); c++)
#define EACH_FLAG(each, owner)                                                                     \
    for (size_t f = 0; ((each) = flag_at(f)); f++)                                                 \
        if ((each)->commands & (owner)->bit)

// `escapes` is a list of texts, each a character and then what stands for it.
static void print_escaped(const char *text, const char *const *escapes) {
    for (; *text; text++) {
        const char *const *escape = escapes;
        while (*escape && **escape != *text)
            escape++;
        if (*escape)
            fputs(*escape + 1, stdout);
        else
            putchar(*text);
    }
}

typedef enum { TAKES_NOTHING, TAKES_ANYTHING, TAKES_CHOICE, TAKES_FILE, TAKES_FOLDER } operand;

static operand operand_of(const osp_option *flag) {
    if (!flag->value)
        return TAKES_NOTHING;
    if (osp_option_choice(flag->name, 0))
        return TAKES_CHOICE;
    if (!strcmp(flag->value, "FILE") || !strcmp(flag->value, "MODEL")) // which may be a GGUF file
        return TAKES_FILE;
    return strcmp(flag->value, "DIR") ? TAKES_ANYTHING : TAKES_FOLDER;
}

static void print_choices(const osp_option *flag) {
    for (size_t i = 0; osp_option_choice(flag->name, i); i++)
        printf("%s%s", i ? " " : "", osp_option_choice(flag->name, i));
}

// ---- man

static void roff(const char *before, const char *text, const char *after) {
    static const char *const escapes[] = {"-\\-", "\\\\e", "\"\\(dq", "'\\(aq", "`\\(ga", NULL};
    fputs(before, stdout);
    print_escaped(text, escapes);
    fputs(after, stdout);
}

static void write_man(void) {
    const command *each;
    const osp_option *flag;
    printf(".TH OVERSPILL 1 \"\" \"overspill %s\"\n.nh\n.ad l\n.SH NAME\n"
           "overspill \\- fine-tune and run language models that are larger than memory\n"
           ".SH SYNOPSIS\n",
           osp_version());
    EACH_COMMAND(each) {
        printf(".B overspill %s\n", each->name);
        roff("", each->usage, "\n.br\n");
    }
    puts(".SH DESCRIPTION\n"
         "Overspill keeps what fits in a memory budget, and streams the rest from disk.\n"
         "MODEL is a model folder, a GGUF file, a hub name, an adapter or a checkpoint.\n"
         "Results go to standard output, and notices and progress to standard error.\n"
         "In a flag's name, _ may stand for \\-.\n"
         ".SH COMMANDS");
    EACH_COMMAND(each) {
        printf(".SS %s\n", each->name);
        roff("", each->summary, ", as in:\n.IP\n");
        printf("overspill %s ", each->name);
        roff("", each->example, "\n");
        EACH_FLAG(flag, each) {
            roff(".TP\n\\fB\\-\\-", flag->name, "\\fR");
            roff(" \\fI", flag->value ? flag->value : "", "\\fR\n");
            roff("\\&", flag->help, "\n");
        }
    }
    puts(".SH SIGNALS\n"
         "The first SIGINT, SIGTERM or SIGHUP stops the job; training saves a checkpoint first.\n"
         "The server gives its requests three seconds to finish, and exits with 0.\n"
         "A second SIGINT or SIGTERM ends the process at once.\n"
         ".SH ENVIRONMENT\n"
         "OVERSPILL_API_KEY is the key of serve, unless a flag gives one.\n"
         ".SH EXIT STATUS\n"
         "0 when done, 1 after a failure or a stop, and 2 for wrong usage.");
}

// ---- bash

static void write_bash_operand(const osp_option *flag) {
    static const char *const kinds[] = {
        [TAKES_ANYTHING] = "", [TAKES_FILE] = "-f", [TAKES_FOLDER] = "-d"};
    printf("    --%s) kind=(", flag->name);
    if (operand_of(flag) == TAKES_CHOICE) {
        fputs("-W '", stdout);
        print_choices(flag);
        putchar('\'');
    } else {
        fputs(kinds[operand_of(flag)], stdout);
    }
    puts(") ;;");
}

static void write_bash(void) {
    const command *each;
    const osp_option *flag;
    puts("_overspill() {\n"
         "    local word=$2 before=$3 flags=--help kind\n"
         "    [[ $before == = ]] && before=${COMP_WORDS[COMP_CWORD - 2]}\n"
         "    case ${COMP_WORDS[1]} in");
    EACH_COMMAND(each) {
        printf("    %s) flags+='", each->name);
        EACH_FLAG(flag, each) {
            printf(" --%s", flag->name);
        }
        puts("' ;;");
    }
    fputs("    esac\n"
          "    case ${before//_/-} in\n",
          stdout);
    for (size_t i = 0; (flag = flag_at(i)); i++)
        if (flag->value)
            write_bash_operand(flag);
    fputs("    *) [[ $word == -* ]] && kind=(-W \"$flags\") || kind=(-f) ;;\n"
          "    esac\n"
          "    ((COMP_CWORD == 1)) && kind=(-W '--help --version",
          stdout);
    EACH_COMMAND(each) {
        printf(" %s", each->name);
    }
    puts("')\n"
         "    mapfile -t COMPREPLY < <(compgen \"${kind[@]}\" -- \"$word\")\n"
         "}\n"
         "complete -o filenames -F _overspill overspill");
}

// ---- zsh

static void write_zsh_flag(const osp_option *flag) {
    static const char *const escapes[] = {"''\\''", "[\\[", "]\\]", "\\\\\\", NULL};
    static const char *const actions[] = {
        [TAKES_ANYTHING] = " ", [TAKES_FILE] = "_files", [TAKES_FOLDER] = "_files -/"};
    printf(" \\\n    '*--%s%s[", flag->name, flag->value ? "=" : "");
    print_escaped(flag->help, escapes);
    putchar(']');
    if (operand_of(flag) == TAKES_CHOICE) {
        printf(":%s:(", flag->value);
        print_choices(flag);
        putchar(')');
    } else if (flag->value) {
        printf(":%s:%s", flag->value, actions[operand_of(flag)]);
    }
    putchar('\'');
}

static void write_zsh(void) {
    static const char *const escapes[] = {"''\\''", NULL};
    const command *each;
    const osp_option *flag;
    fputs("#compdef overspill\n"
          "if ((CURRENT == 2)); then\n"
          "    local commands=(",
          stdout);
    EACH_COMMAND(each) {
        printf("\n        '%s:", each->name);
        print_escaped(each->summary, escapes);
        putchar('\'');
    }
    puts(")\n"
         "    _describe command commands\n"
         "    return\n"
         "fi\n"
         "shift words\n"
         "((CURRENT--))\n"
         "case $words[1] in");
    EACH_COMMAND(each) {
        printf("%s) _arguments '--help[list the flags]' ':MODEL:_files'", each->name);
        EACH_FLAG(flag, each) {
            write_zsh_flag(flag);
        }
        puts(" ;;");
    }
    puts("esac");
}

// ---- fish

static void write_fish_help(const char *text) {
    static const char *const escapes[] = {"'\\'", "\\\\\\", NULL};
    fputs(" -d '", stdout);
    print_escaped(text, escapes);
    puts("'");
}

static void write_fish(void) {
    static const char *const operands[] = {
        [TAKES_NOTHING] = "",
        [TAKES_ANYTHING] = " -x",
        [TAKES_CHOICE] = " -x -a '",
        [TAKES_FILE] = " -r",
        [TAKES_FOLDER] = " -x -a '(__fish_complete_directories)'",
    };
    const command *each;
    const osp_option *flag;
    EACH_COMMAND(each) {
        printf("complete -c overspill -n __fish_use_subcommand -f -a %s", each->name);
        write_fish_help(each->summary);
        EACH_FLAG(flag, each) {
            printf("complete -c overspill -n '__fish_seen_subcommand_from %s' -l %s%s", each->name,
                   flag->name, operands[operand_of(flag)]);
            if (operand_of(flag) == TAKES_CHOICE) {
                print_choices(flag);
                putchar('\'');
            }
            write_fish_help(flag->help);
        }
    }
}

int main(int count, char **words) {
    static const struct {
        const char *name;
        void (*write)(void);
    } forms[] = {
        {"man", write_man}, {"bash", write_bash}, {"zsh", write_zsh}, {"fish", write_fish}};
    for (size_t i = 0; count == 2 && i < sizeof forms / sizeof *forms; i++) {
        if (!strcmp(words[1], forms[i].name)) {
            forms[i].write();
            return fflush(stdout) ? 1 : 0;
        }
    }
    fputs("usage: describe man|bash|zsh|fish\n", stderr);
    return 2;
}
