#include "help.h"
#include "job.h"
#include "signals.h"

#include <fcntl.h>
#include <unistd.h>

enum { EXIT_DONE, EXIT_FAILED, EXIT_USAGE };

static int run(arguments *request, char **words, display *screen) {
    osp_error error = {0};
    const bool understood = arguments_parse(request, words, &error);
    const bool speaks = !osp_rank(NULL) || request->alone;
    // A launcher kills all ranks when one fails, so the others exit quietly and let rank 0 print.
    if (!speaks && (!understood || request->help || request->version))
        return EXIT_DONE;
    if (!understood) {
        display_say(screen, "overspill: ", error.message);
        if (request->command)
            fprintf(stderr, "Try 'overspill %s --help'.\n", request->command->name);
        else
            help_print(stderr, NULL);
        return error.status == OSP_ERROR_SYSTEM ? EXIT_FAILED : EXIT_USAGE;
    }
    if (request->help || request->version) {
        if (request->help)
            help_print(stdout, request->command);
        else
            printf("overspill %s\n", osp_version());
        return fflush(stdout) ? EXIT_FAILED : EXIT_DONE;
    }
    signals_install();
    if (speaks ? job_run(request, screen, &error) : job_assist(request, screen, &error))
        return EXIT_DONE;
    if (speaks && error.message[0])
        display_say(screen, "overspill: ", error.message);
    return error.status == OSP_ERROR_USAGE ? EXIT_USAGE : EXIT_FAILED;
}

// If a standard stream is closed, the next file to be opened would take its descriptor and receive
// its text. So /dev/null is put there, open in the wrong direction so that using it still fails.
static bool fill_closed_streams(void) {
    return (fcntl(STDIN_FILENO, F_GETFD) >= 0 || open("/dev/null", O_WRONLY) >= 0) &&
           (fcntl(STDOUT_FILENO, F_GETFD) >= 0 || open("/dev/null", O_RDONLY) >= 0) &&
           (fcntl(STDERR_FILENO, F_GETFD) >= 0 || open("/dev/null", O_RDONLY) >= 0);
}

int main(int count, char **words) {
    if (count < 1)
        return EXIT_USAGE;
    if (!fill_closed_streams())
        return EXIT_FAILED;
    display screen;
    display_init(&screen);
    arguments request;
    const int status = run(&request, words + 1, &screen);
    arguments_free(&request);
    return status;
}
