#include "fail.h"
#include "serve/internal.h"
#include "signals.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

enum {
    USUAL_REQUESTS = 192,
    REQUEST_LIMIT = 16384,
    OTHER_DESCRIPTORS = 1200,       // for the shards of a model, and the spill files
    CONNECTION_RECORD_BYTES = 2048, // libmicrohttpd's and ours
    IDLE_WAIT_MILLISECONDS = 200,   // a signal that comes just before a wait is seen after it
    BUSY_WAIT_MILLISECONDS = 2,
};

#define STAGE_SECONDS 0.005   // within a pass, the network is attended to at most so often
#define FINISHING_SECONDS 3.0 // after a signal, for requests to finish
#define PARTING_SECONDS 1.0   // and then for their clients to hear of it
#define GATHERING_SHARE 0.02  // of a pass, for which a first request waits for company

// ---- The flags

static bool read_count(const arguments *request, size_t flag, long least, long most, int *count,
                       osp_error *error) {
    const char *text = request->given[flag];
    char *end = "";
    const long value = text ? strtol(text, &end, 10) : *count;
    *count = (int)value;
    return (!*end && value >= least && value <= most) ||
           FAIL(error, OSP_ERROR_USAGE, "--%s is \"%.80s\", but must be from %ld to %ld",
                flag_at(flag)->name, text, least, most);
}

// It has to pass through a header, whose ends lose their blanks.
static bool check_key(const char *key, osp_error *error) {
    for (const char *at = key; at && *at; at++)
        if (*at <= ' ' || *at > '~')
            return FAIL(error, OSP_ERROR_USAGE, "the API key must be ASCII, with no blanks");
    return true;
}

static bool check_origins(const char *const *origins, osp_error *error) {
    for (; *origins; origins++) {
        const char *host = strstr(*origins, "://"), *path = host ? strchr(host + 3, '/') : NULL;
        if (strcmp(*origins, "*") && strcmp(*origins, "null") && (!host || (path && path[1])))
            return FAIL(error, OSP_ERROR_USAGE,
                        "--allow-origin is \"%.80s\", but must be such as http://localhost:3000",
                        *origins);
    }
    return true;
}

static bool take_port(server *self, osp_error *error) {
    const arguments *request = self->request;
    const char *host = self->guards.host;
    listening_place place = {0};
    int port = 8000;
    char port_text[16];
    if (!read_count(request, FLAG_PORT, 0, 65535, &port, error))
        return false;
    snprintf(port_text, sizeof port_text, "%d", port);
    bool done = listener_find(&place, host, port_text, error) &&
                (place.is_loopback || self->guards.key ||
                 FAIL(error, OSP_ERROR_USAGE,
                      "other machines could reach --host %.200s, so it needs a key: set "
                      "OVERSPILL_API_KEY, or give --api-key",
                      host));
    self->guards.is_loopback = place.is_loopback;
    if (done && !request->dry_run)
        done =
            (self->listener = listener_open(&place, host, self->url, sizeof self->url, error)) >= 0;
    listener_forget(&place);
    return done;
}

static unsigned most_connections(const server *self) {
    return (unsigned)self->most_requests + IDLE_CONNECTIONS + CLOSING_CONNECTIONS;
}

static bool allow_descriptors(const server *self, osp_error *error) {
    const rlim_t needed = most_connections(self) + CLOSING_CONNECTIONS + 64;
    struct rlimit limit = {0};
    getrlimit(RLIMIT_NOFILE, &limit);
    if (limit.rlim_cur < needed + OTHER_DESCRIPTORS)
        limit.rlim_cur = needed + OTHER_DESCRIPTORS < limit.rlim_max ? needed + OTHER_DESCRIPTORS
                                                                     : limit.rlim_max;
    return (limit.rlim_cur >= needed && !setrlimit(RLIMIT_NOFILE, &limit)) ||
           FAIL(error, OSP_ERROR_SYSTEM,
                "%d requests need %llu open files, and this process may have %llu; raise "
                "`ulimit -n`, or lower --max-requests",
                self->most_requests, (unsigned long long)needed,
                (unsigned long long)limit.rlim_max);
}

server *server_open(const arguments *request, display *screen, osp_error *error) {
    const char *const *given = request->given;
    const char *key = request->api_key ? request->api_key : getenv("OVERSPILL_API_KEY");
    server *self = malloc(sizeof *self);
    if (!self) {
        (void)FAIL_MEMORY(error);
        return NULL;
    }
    *self = (server){request, screen,
                     .guards = {.key = key && *key ? key : NULL,
                                .host = given[FLAG_HOST] ? given[FLAG_HOST] : "127.0.0.1",
                                .hosts = request->hosts,
                                .origins = request->origins},
                     .listener = -1, .most_requests = USUAL_REQUESTS};
    for (int i = 0; i < CLOSING_CONNECTIONS; i++)
        self->lingering[i].socket = -1;
    if (check_key(self->guards.key, error) && check_origins(request->origins, error) &&
        read_count(request, FLAG_MAX_REQUESTS, 1, REQUEST_LIMIT, &self->most_requests, error) &&
        allow_descriptors(self, error) && take_port(self, error))
        return self;
    server_close(self);
    return NULL;
}

void server_close(server *self) {
    if (self && self->listener >= 0)
        close(self->listener);
    free(self);
}

// ---- The network

static bool has_work_at_once(const server *self) {
    MHD_UNSIGNED_LONG_LONG milliseconds;
    return self->was_active || (MHD_get_timeout(self->daemon, &milliseconds) && !milliseconds);
}

// Goes on while there is more to do, but leaves the model at least half of the time.
static void attend(server *self, int most_wait_milliseconds) {
    const double began = clock_seconds();
    int wait = most_wait_milliseconds;
    const double until = began + (wait ? 0 : began - self->attended_at) + STAGE_SECONDS;
    if (clients_attend(self) && wait)
        wait = BUSY_WAIT_MILLISECONDS;
    do {
        self->was_active = false;
        MHD_run_wait(self->daemon, wait);
        wait = 0;
    } while (has_work_at_once(self) && clock_seconds() < until);
    self->attended_at = clock_seconds();
    if (!self->stopping_since && signals_asked_to_stop(NULL))
        self->stopping_since = self->attended_at;
}

static bool is_past_finishing(const server *self) {
    return self->stopping_since && clock_seconds() > self->stopping_since + FINISHING_SECONDS;
}

static bool between_stages(void *context) {
    server *self = context;
    if (!self->daemon)
        return signals_asked_to_stop(NULL);
    if (clock_seconds() < self->attended_at + STAGE_SECONDS)
        return false;
    attend(self, 0);
    return is_past_finishing(self);
}

static void pass_on_notice(void *context, const char *text) {
    display_say(((server *)context)->screen, "", text);
}

static void pass_on_progress(void *context, const osp_progress *progress) {
    display *screen = ((server *)context)->screen;
    display_observer(screen).progress(screen, progress);
}

osp_observer server_observer(server *self) {
    return (osp_observer){self, pass_on_notice, pass_on_progress, .should_stop = between_stages};
}

// ---- The run

static bool start_daemon(server *self, osp_error *error) {
    self->daemon = MHD_start_daemon(
        MHD_USE_AUTO | MHD_ALLOW_SUSPEND_RESUME, 0, NULL, NULL, routes_handle, self,
        MHD_OPTION_LISTEN_SOCKET, self->listener, MHD_OPTION_CONNECTION_LIMIT,
        most_connections(self), MHD_OPTION_CONNECTION_MEMORY_LIMIT, (size_t)CONNECTION_BYTES,
        MHD_OPTION_CONNECTION_TIMEOUT, (unsigned)IDLE_SECONDS, MHD_OPTION_NOTIFY_CONNECTION,
        clients_on_connection, self, MHD_OPTION_NOTIFY_COMPLETED, clients_on_completion, self,
        MHD_OPTION_SIGPIPE_HANDLED_BY_APP, 1, MHD_OPTION_END);
    self->listener = -1;
    self->started_at = time(NULL);
    self->attended_at = clock_seconds();
    return self->daemon ||
           FAIL(error, OSP_ERROR_SYSTEM, "cannot start the HTTP server: %s", strerror(errno));
}

static void announce(const server *self) {
    char text[256];
    snprintf(text, sizeof text,
             "Serving up to %d requests, %lld at once, each of up to %lld tokens and %zu KiB",
             self->most_requests, (long long)self->limits.running,
             (long long)self->limits.context_tokens, self->limits.request_bytes / 1024);
    display_say(self->screen, "", text);
    puts(self->url);
    fflush(stdout);
}

// Clients that start together come moments apart, and one that just misses a pass over streamed
// weights waits for all of it.
static void wait_for_requests(server *self) {
    attend(self, IDLE_WAIT_MILLISECONDS);
    const double until =
        clock_seconds() + GATHERING_SHARE * (self->pass_seconds ? self->pass_seconds : 1);
    for (int64_t come; (come = osp_unfinished_requests(self->engine)) &&
                       come < self->limits.running && clock_seconds() < until;)
        attend(self, BUSY_WAIT_MILLISECONDS);
}

static bool run_pass(server *self, osp_error *error) {
    const double began = clock_seconds();
    if (!osp_advance(self->engine, error))
        return false;
    const double seconds = clock_seconds() - began;
    if (!self->pass_seconds || seconds < self->pass_seconds)
        self->pass_seconds = seconds;
    return true;
}

static bool serve(server *self, osp_error *error) {
    while (!is_past_finishing(self) && !(self->stopping_since && !self->request_count)) {
        if (osp_unfinished_requests(self->engine) && !run_pass(self, error))
            return error->status == OSP_ERROR_STOPPED;
        // Answers that have just finished go out before any wait.
        attend(self, 0);
        if (!osp_unfinished_requests(self->engine))
            wait_for_requests(self);
    }
    return true;
}

// Tells the clients of requests that did not finish.
static void stop_daemon(server *self) {
    const double until = clock_seconds() + PARTING_SECONDS;
    self->stopping_since = clock_seconds();
    for (client *each = self->clients; each; each = each->next)
        if (each->request)
            osp_cancel(each->request);
    while (self->request_count && clock_seconds() < until)
        attend(self, IDLE_WAIT_MILLISECONDS);
    clients_dismiss_all(self);
    MHD_stop_daemon(self->daemon);
    self->daemon = NULL;
}

bool server_run(server *self, osp_engine *engine, osp_error *error) {
    const size_t own_bytes =
        most_connections(self) * (size_t)(CONNECTION_BYTES + CONNECTION_RECORD_BYTES) +
        (size_t)self->most_requests * SENDING_BYTES;
    self->engine = engine;
    if (!osp_prepare_requests(engine, own_bytes, &self->limits, error))
        return false;
    if (self->request->dry_run)
        return true;
    if (!start_daemon(self, error))
        return false;
    announce(self);
    const bool done = serve(self, error);
    stop_daemon(self);
    return done;
}
