#include "signals.h"

#include "clock.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdatomic.h>
#include <unistd.h>

// timeout(1) signals its child and then its whole group: that is one request, not two.
enum { ECHO_MILLISECONDS = 50 };

static atomic_llong asked_at_milliseconds; // 0 until then; the handler may run on any thread
static atomic_bool hung_up;

static void on_signal(int number) {
    static const char notice[] = "\nstopping; a second signal exits at once\n";
    const int saved_errno = errno;
    const long long now = (long long)(1000 * clock_seconds()) + 1;
    long long first = 0;
    if (atomic_compare_exchange_strong(&asked_at_milliseconds, &first, now)) {
        const ssize_t written = write(STDERR_FILENO, notice, sizeof notice - 1);
        (void)written;
    } else if (now - first > ECHO_MILLISECONDS) {
        signal(number, SIG_DFL);
        raise(number);
    }
    errno = saved_errno;
}

static void on_hangup(int number) {
    (void)number;
    hung_up = true;
}

// Under nohup, it stays ignored.
static void handle_hangup(void (*handler)(int)) {
    struct sigaction before;
    if (!sigaction(SIGHUP, NULL, &before) && before.sa_handler != SIG_IGN)
        sigaction(SIGHUP, &(struct sigaction){.sa_handler = handler, .sa_flags = SA_RESTART}, NULL);
}

void signals_install(void) {
    const struct sigaction stop = {.sa_handler = on_signal, .sa_flags = SA_RESTART};
    sigaction(SIGINT, &stop, NULL);
    sigaction(SIGTERM, &stop, NULL);
    handle_hangup(on_hangup);
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
}

bool signals_asked_to_stop(void *unused) {
    (void)unused;
    return asked_at_milliseconds != 0 || hung_up;
}

// A signal alone ends only a wait that has already begun, and only on its own thread.
static int wakeup_pipe[2];

static void on_interrupt(int number) {
    (void)number;
    if (!atomic_exchange(&asked_at_milliseconds, 1)) {
        const ssize_t written = write(wakeup_pipe[1], "", 1);
        (void)written;
    }
}

bool signals_interrupt_only(void) {
    if (pipe(wakeup_pipe))
        return false;
    sigaction(SIGINT, &(struct sigaction){.sa_handler = on_interrupt}, NULL);
    signal(SIGTERM, SIG_DFL);
    handle_hangup(SIG_DFL);
    return true;
}

bool signals_wait_to_read(int descriptor) {
    struct pollfd both[] = {{descriptor, POLLIN, 0}, {wakeup_pipe[0], POLLIN, 0}};
    while (!asked_at_milliseconds && poll(both, 2, -1) > 0) {
        if (!both[1].revents)
            return true;
        const ssize_t got = read(wakeup_pipe[0], &(char){0}, 1); // perhaps of a stop long taken
        (void)got;
    }
    return false;
}

bool signals_take_interrupt(void) {
    return atomic_exchange(&asked_at_milliseconds, 0) != 0;
}
