#include "formats/dataset_reader.h"

#include <signal.h>
#include <string.h>
#include <sys/wait.h>

static const struct {
    const char *word, *description;
} places[] = {
    [ROWS_IN_TABLE] = {"table", "Parquet and Arrow files are"},
    [ROWS_SAVED] = {"saved", "a folder of save_to_disk is"},
    [ROWS_ON_HUB] = {"hub", "there is no such file, and a dataset of the hub is"},
};

bool dataset_reader_check(const char *command, const row_source *source, osp_error *error) {
    return source->place == ROWS_IN_FILE || (command && *command) ||
           FAIL(error, OSP_ERROR_UNSUPPORTED,
                "%s: %s read only by the overspill that pip installs. In Overspill's source folder "
                "and a virtual environment, run `pip install '.[datasets]'`; then give the same "
                "arguments to `python -m overspill`",
                source->name, places[source->place].description);
}

bool dataset_reader_ask(child *reader, const char *command, const row_source *source,
                        osp_error *error) {
    if (!dataset_reader_check(command, source, error))
        return false;
    if (!reader->answers && !child_start(reader, command, error))
        return FAIL_WITHIN(error, "%s", source->name);
    const char *word = places[source->place].word, *choice = source->name + source->location_bytes;
    choice += *choice == ':';
    child_send(reader, word, strlen(word) + 1);
    child_send(reader, source->name, source->location_bytes);
    child_send(reader, "", 1);
    child_send(reader, choice, strlen(choice) + 1);
    return true;
}

bool dataset_reader_check_end(child *reader, const char *line, osp_error *error) {
    static const char failed[] = "error ";
    if (!strcmp(line, "end"))
        return true;
    if (!strncmp(line, failed, strlen(failed)))
        return FAIL(error, OSP_ERROR_INPUT, "%s", line + strlen(failed));
    const int status = child_end(reader);
    const bool killed = WIFSIGNALED(status);
    const int number = killed ? WTERMSIG(status) : WEXITSTATUS(status);
    // Ctrl-C, or a closed terminal, signals both processes.
    const bool stopped = killed && (number == SIGINT || number == SIGTERM || number == SIGHUP);
    return FAIL(error, stopped ? OSP_ERROR_STOPPED : OSP_ERROR_SYSTEM,
                "the dataset's reader ended before the last row, %s %d",
                killed ? "by signal" : "with status", number);
}
