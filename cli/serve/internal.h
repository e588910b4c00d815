// What the files of the server share.
#pragma once

#include "clock.h"
#include "serve/guards.h"
#include "serve/server.h"

#include <microhttpd.h>

enum {
    CONNECTION_BYTES = 16 * 1024, // libmicrohttpd's, which a request's headers must fit in
    SENDING_BYTES = 4 * 1024,     // its buffer for a response
    IDLE_CONNECTIONS = 64,        // beyond one for each request
    CLOSING_CONNECTIONS = 32,     // beyond those, on their way out
    IDLE_SECONDS = 60,
    RECEIVED_BODIES = 4, // of the largest size, for which the library sets memory aside
};

// One connection, and the request that it is on.
typedef struct client {
    server *server;
    struct client *next;
    struct MHD_Connection *connection;
    int socket;
    double since; // when it connected, or its last response ended, or it was last sent anything
    bool is_leaving, is_suspended;

    char *body;
    size_t body_bytes, body_room;
    bool lost_body; // to make room for newer ones

    osp_request *request;
    osp_response part;
    size_t sent_bytes; // of the part
} client;

typedef struct {
    int socket; // or -1
    double until;
} lingering;

struct server {
    const arguments *request;
    display *screen;
    guards guards;
    int listener; // until the daemon takes it over; else -1
    char url[320];
    int most_requests;

    osp_engine *engine;
    osp_request_limits limits;
    struct MHD_Daemon *daemon;
    long long started_at;
    client *clients; // newest first
    int request_count;
    size_t body_bytes; // of all clients
    lingering lingering[CLOSING_CONNECTIONS];

    bool was_active; // in the latest turn of the daemon
    double attended_at;
    double pass_seconds;   // of the quickest so far; 0 before the first
    double stopping_since; // 0 until a signal
};

// ---- listener.c

typedef struct {
    struct addrinfo *addresses;
    bool is_loopback;
} listening_place;

bool listener_find(listening_place *place, const char *host, const char *port, osp_error *error);
// Takes the port, and writes where clients find it. Returns the socket, or -1.
int listener_open(const listening_place *place, const char *host, char *url, size_t url_bytes,
                  osp_error *error);
void listener_forget(listening_place *place);

// ---- clients.c

// libmicrohttpd's callbacks for a connection that begins or ends, and for a request that ends.
void clients_on_connection(void *context, struct MHD_Connection *connection, void **socket_context,
                           enum MHD_ConnectionNotificationCode event);
void clients_on_completion(void *context, struct MHD_Connection *connection, void **request_context,
                           enum MHD_RequestTerminationCode how);
client *client_of(struct MHD_Connection *connection);

// False if memory ran out, or the body is now too large.
bool client_receive(client *self, const char *data, size_t bytes);
void client_drop_body(client *self);
void client_suspend(client *self);
// Whether there is anything of its response to send.
bool client_has_news(client *self);

// Closing a socket with unread data resets it, and its client may then never see the refusal. So
// this keeps it open for a moment, to read what still comes.
void client_linger(client *self);
// For when libmicrohttpd takes no response: amid a body, or before a request.
void client_refuse_directly(client *self, unsigned status, const char *message);

// Wakes the clients that have news or have gone, dismisses idle ones that are too many, and reads
// from those that linger. Returns whether any still does.
bool clients_attend(server *self);
void clients_dismiss_all(server *self);

// ---- routes.c

enum MHD_Result routes_handle(void *context, struct MHD_Connection *connection, const char *url,
                              const char *method, const char *version, const char *upload,
                              size_t *upload_bytes, void **request_context);
