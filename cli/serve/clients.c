// Connections, and the memory that they hold. When either runs short, it is the client that has
// waited longest without asking for anything that gives way, so a silent one keeps nobody out.
#include "linux.h"
#include "serve/internal.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    LINGER_SECONDS = 5,
    UNREAD_SECONDS = 10,   // after which a client that is not read from is one that does not read
    LINGER_READS = 64,     // in one turn
    HEARTBEAT_SECONDS = 30 // of silence in a stream, after which proxies and clients may give up
};

client *client_of(struct MHD_Connection *connection) {
    return MHD_get_connection_info(connection, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context;
}

// ---- Refusals

void client_refuse_directly(client *self, unsigned status, const char *message) {
    char body[512], response[1024];
    const size_t body_bytes = osp_openai_error((int)status, NULL, message, body, sizeof body);
    const int bytes = snprintf(response, sizeof response,
                               "HTTP/1.1 %u %s\r\nConnection: close\r\n"
                               "Content-Type: application/json\r\nContent-Length: %zu\r\n\r\n%s",
                               status, MHD_get_reason_phrase_for(status), body_bytes, body);
    (void)send(self->socket, response, (size_t)bytes, MSG_NOSIGNAL);
}

static void stop_lingering(lingering *place) {
    if (place->socket >= 0)
        close(place->socket);
    *place = (lingering){.socket = -1};
}

void client_linger(client *self) {
    lingering *places = self->server->lingering, *oldest = places;
    for (lingering *each = places; each < places + CLOSING_CONNECTIONS; each++)
        oldest = each->until < oldest->until ? each : oldest;
    stop_lingering(oldest);
    *oldest =
        (lingering){fcntl(self->socket, F_DUPFD_CLOEXEC, 0), clock_seconds() + LINGER_SECONDS};
}

static bool linger_on(lingering *place, double now) {
    char unwanted[16 * 1024];
    ssize_t bytes = 1;
    for (int i = 0; i < LINGER_READS && bytes > 0; i++)
        bytes = recv(place->socket, unwanted, sizeof unwanted, 0);
    if (!bytes || (bytes < 0 && errno != EAGAIN && errno != EINTR) || now > place->until)
        stop_lingering(place);
    return place->socket >= 0;
}

// ---- Connections

// In a burst, connections are accepted faster than their requests are read.
static bool waits_to_be_read(const client *self) {
    return clock_seconds() < self->since + UNREAD_SECONDS &&
           recv(self->socket, &(char){0}, 1, MSG_PEEK) > 0;
}

// Returns whether one gave way.
static bool make_room_for_client(server *self) {
    client *oldest = NULL;
    int count = 0;
    for (client *each = self->clients; each; each = each->next) {
        count += !each->is_leaving;
        if (!each->is_leaving && !each->request && (!oldest || each->since <= oldest->since))
            oldest = each;
    }
    if (count <= self->most_requests + IDLE_CONNECTIONS || !oldest || waits_to_be_read(oldest))
        return false;
    client_refuse_directly(oldest, MHD_HTTP_SERVICE_UNAVAILABLE,
                           "there are too many connections, and this one was the longest idle");
    shutdown(oldest->socket, SHUT_RDWR);
    oldest->is_leaving = true;
    return true;
}

static client *add_client(server *self, struct MHD_Connection *connection) {
    client *added = malloc(sizeof *added);
    if (!added)
        return NULL;
    *added =
        (client){self, self->clients, connection,
                 MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd,
                 .since = clock_seconds()};
    return self->clients = added;
}

static void drop_request(client *self) {
    self->server->request_count -= self->request != NULL;
    osp_request_free(self->request);
    self->request = NULL;
    self->part = (osp_response){0};
    self->sent_bytes = 0;
}

static void remove_client(server *self, client *gone) {
    client **link = &self->clients;
    while (*link != gone)
        link = &(*link)->next;
    *link = gone->next;
    client_drop_body(gone);
    drop_request(gone);
    free(gone);
}

void clients_on_connection(void *context, struct MHD_Connection *connection, void **socket_context,
                           enum MHD_ConnectionNotificationCode event) {
    server *self = context;
    self->was_active = true;
    if (event == MHD_CONNECTION_NOTIFY_STARTED)
        *socket_context = add_client(self, connection);
    else if (*socket_context)
        remove_client(self, *socket_context);
}

void clients_on_completion(void *context, struct MHD_Connection *connection, void **request_context,
                           enum MHD_RequestTerminationCode how) {
    client *self = client_of(connection);
    (void)context, (void)request_context, (void)how;
    if (!self)
        return;
    client_drop_body(self);
    drop_request(self);
    self->lost_body = false;
    self->since = clock_seconds();
}

// ---- Bodies

void client_drop_body(client *self) {
    self->server->body_bytes -= self->body_room;
    free(self->body);
    self->body = NULL;
    self->body_bytes = self->body_room = 0;
}

static double byte_seconds(const client *self, double now) {
    return (double)self->body_room * (now - self->since);
}

// A small body would free next to nothing, so the one that has held the most for longest goes.
static void make_room_for_body(client *self, size_t more_bytes) {
    server *owner = self->server;
    const double now = clock_seconds();
    while (owner->body_bytes + more_bytes > RECEIVED_BODIES * owner->limits.request_bytes) {
        client *worst = NULL;
        for (client *each = owner->clients; each; each = each->next)
            if (each != self && each->body &&
                (!worst || byte_seconds(each, now) >= byte_seconds(worst, now)))
                worst = each;
        if (!worst)
            return;
        client_drop_body(worst);
        worst->lost_body = true;
    }
}

bool client_receive(client *self, const char *data, size_t bytes) {
    const size_t needed = self->body_bytes + bytes, limit = self->server->limits.request_bytes;
    if (needed > limit)
        return false;
    if (needed > self->body_room) {
        const size_t room = needed + needed / 4 < limit ? needed + needed / 4 : limit;
        make_room_for_body(self, room - self->body_room);
        char *larger = realloc(self->body, room);
        if (!larger)
            return false;
        self->server->body_bytes += room - self->body_room;
        self->body = larger;
        self->body_room = room;
    }
    memcpy(self->body + self->body_bytes, data, bytes);
    self->body_bytes = needed;
    return true;
}

// ---- Requests

void client_suspend(client *self) {
    MHD_suspend_connection(self->connection);
    self->is_suspended = true;
}

static void resume(client *self) {
    MHD_resume_connection(self->connection);
    self->is_suspended = false;
}

bool client_has_news(client *self) {
    static const char heartbeat[] = ":\n\n";
    if (self->sent_bytes < self->part.bytes || self->part.is_last)
        return true;
    const double now = clock_seconds();
    osp_response next;
    if (!osp_next_response(self->request, &next)) {
        if (!self->part.is_stream || now - self->since < HEARTBEAT_SECONDS)
            return false;
        next = (osp_response){MHD_HTTP_OK, true, false, heartbeat, sizeof heartbeat - 1};
    }
    self->part = next;
    self->sent_bytes = 0;
    self->since = now;
    return true;
}

// libmicrohttpd does not watch a connection that is suspended.
bool clients_attend(server *self) {
    for (client *each = self->clients; each; each = each->next) {
        if (!each->is_suspended)
            continue;
        if ((each->is_leaving = peer_has_left(each->socket)))
            drop_request(each);
        if (each->is_leaving || client_has_news(each))
            resume(each);
    }
    while (make_room_for_client(self))
        continue;
    bool lingers = false;
    for (lingering *each = self->lingering; each < self->lingering + CLOSING_CONNECTIONS; each++)
        lingers |= each->socket >= 0 && linger_on(each, clock_seconds());
    return lingers;
}

void clients_dismiss_all(server *self) {
    for (client *each = self->clients; each; each = each->next) {
        each->is_leaving = true;
        if (each->is_suspended)
            resume(each);
    }
    for (lingering *each = self->lingering; each < self->lingering + CLOSING_CONNECTIONS; each++)
        stop_lingering(each);
}
