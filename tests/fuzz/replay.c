// replay TARGET FILE... runs a target on each file, with any compiler, and prints a line for each:
// why it was refused, or nothing.
#include "base/buffer.h"
#include "targets.h"

#include <stdio.h>
#include <stdlib.h>

int main(int count, char **words) {
    const fuzz_target *target = fuzz_begin(words[1]);
    for (int i = 2; i < count; i++) {
        FILE *file = fopen(words[i], "rbe");
        buffer input = {0};
        if (!file)
            abort();
        buffer_append_file(&input, file, SIZE_MAX);
        fclose(file);
        for (const char *c = fuzz_run(target, buffer_text(&input), input.size); *c; c++)
            putchar(*c == '\n' ? ' ' : *c);
        putchar('\n');
        fflush(stdout);
        buffer_free(&input);
    }
    return 0;
}
