// What each HTTP request is answered with. libmicrohttpd calls routes_handle once for its headers,
// then for each piece of its body, and then until it has a response.
#include "serve/internal.h"

#include <json.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef enum { TO_NOWHERE, TO_HEALTH, TO_MODELS, TO_MODEL, TO_COMPLETIONS } route;

#define MODEL_PATH "/v1/models/"

static route route_of(const char *url) {
    if (!strcmp(url, "/v1/chat/completions") || !strcmp(url, "/v1/completions"))
        return TO_COMPLETIONS;
    if (!strcmp(url, "/v1/models"))
        return TO_MODELS;
    if (!strncmp(url, MODEL_PATH, strlen(MODEL_PATH)))
        return TO_MODEL;
    return strcmp(url, "/health") ? TO_NOWHERE : TO_HEALTH;
}

static const char *header_of(const client *self, const char *name) {
    return MHD_lookup_connection_value(self->connection, MHD_HEADER_KIND, name);
}

// ---- Responses

// Takes over `response`, which may be NULL.
static enum MHD_Result respond(client *self, unsigned status, struct MHD_Response *response) {
    const char *origin = header_of(self, "Origin");
    if (!response)
        return MHD_NO;
    if (status != MHD_HTTP_NO_CONTENT)
        MHD_add_response_header(response, "Content-Type",
                                self->part.is_stream ? "text/event-stream; charset=utf-8"
                                                     : "application/json");
    MHD_add_response_header(response, "Cache-Control", "no-store");
    if (origin && guards_accept_origin(&self->server->guards, origin)) {
        MHD_add_response_header(response, "Access-Control-Allow-Origin", origin);
        MHD_add_response_header(response, "Vary", "Origin");
    }
    if (status == MHD_HTTP_UNAUTHORIZED)
        MHD_add_response_header(response, "WWW-Authenticate", "Bearer");
    if (status == MHD_HTTP_TOO_MANY_REQUESTS || status == MHD_HTTP_SERVICE_UNAVAILABLE)
        MHD_add_response_header(response, "Retry-After", "1");
    const enum MHD_Result queued = MHD_queue_response(self->connection, status, response);
    MHD_destroy_response(response);
    return queued;
}

static struct MHD_Response *copy_of(const char *text) {
    return text ? MHD_create_response_from_buffer(strlen(text), (void *)text, MHD_RESPMEM_MUST_COPY)
                : NULL;
}

typedef struct {
    unsigned status; // 0: there is no reason to refuse
    const char *code;
    char message[sizeof((osp_error){0}.message)];
} refusal;

static enum MHD_Result refuse(client *self, const refusal *why) {
    char body[8 * sizeof why->message];
    osp_openai_error((int)why->status, why->code, why->message, body, sizeof body);
    return respond(self, why->status, copy_of(body));
}

static ssize_t send_more(void *context, uint64_t position, char *to, size_t room) {
    client *self = context;
    (void)position;
    self->server->was_active = true;
    if (self->is_leaving)
        return MHD_CONTENT_READER_END_WITH_ERROR;
    if (!client_has_news(self)) {
        client_suspend(self);
        return 0;
    }
    const size_t left = self->part.bytes - self->sent_bytes, bytes = left < room ? left : room;
    memcpy(to, self->part.data + self->sent_bytes, bytes);
    self->sent_bytes += bytes;
    return bytes ? (ssize_t)bytes : MHD_CONTENT_READER_END_OF_STREAM;
}

// ---- Refusals

static refusal check_guards(const client *self, route to, const char *method) {
    const guards *rules = &self->server->guards;
    if (!guards_accept_host(rules, header_of(self, "Host")))
        return (refusal){MHD_HTTP_FORBIDDEN, "host_not_allowed",
                         "the Host header names no address of this server; behind a proxy, start "
                         "it with --allow-host"};
    if (!guards_accept_origin(rules, header_of(self, "Origin")))
        return (refusal){MHD_HTTP_FORBIDDEN, "origin_not_allowed",
                         "web pages may call this server only if --allow-origin names them"};
    if (to != TO_HEALTH && strcmp(method, "OPTIONS") &&
        !guards_accept_authorization(rules, header_of(self, "Authorization")))
        return (refusal){
            MHD_HTTP_UNAUTHORIZED, "invalid_api_key",
            "the API key is missing or wrong; send it as \"Authorization: Bearer KEY\""};
    return (refusal){0};
}

static refusal check_route(route to, const char *method) {
    const bool reads = !strcmp(method, "GET") || !strcmp(method, "HEAD");
    if (to == TO_NOWHERE)
        return (refusal){MHD_HTTP_NOT_FOUND, "unknown_url",
                         "this server has /v1/chat/completions, /v1/completions, /v1/models and "
                         "/health"};
    if (strcmp(method, "OPTIONS") && (to == TO_COMPLETIONS ? strcmp(method, "POST") != 0 : !reads))
        return (refusal){MHD_HTTP_METHOD_NOT_ALLOWED, NULL,
                         "completions take POST, and all else takes GET"};
    return (refusal){0};
}

static refusal check_room(const server *self, route to) {
    refusal why = {0};
    if (self->stopping_since)
        return (refusal){MHD_HTTP_SERVICE_UNAVAILABLE, NULL, "the server is shutting down"};
    if (to == TO_COMPLETIONS && self->request_count >= self->most_requests) {
        why = (refusal){MHD_HTTP_TOO_MANY_REQUESTS, "rate_limit_exceeded", ""};
        snprintf(why.message, sizeof why.message,
                 "the server has the %d requests that --max-requests allows; try again later",
                 self->most_requests);
    }
    return why;
}

static refusal too_large(const server *self) {
    refusal why = {413, "request_too_large", ""};
    snprintf(why.message, sizeof why.message,
             "with this --memory and --context-length, a request's body may have %zu bytes",
             self->limits.request_bytes);
    return why;
}

static enum MHD_Result take_headers(client *self, route to, const char *method) {
    const char *length = header_of(self, "Content-Length");
    refusal why = check_guards(self, to, method);
    if (!why.status)
        why = check_route(to, method);
    if (!why.status && length && strtoull(length, NULL, 10) > self->server->limits.request_bytes)
        why = too_large(self->server);
    if (!why.status)
        why = check_room(self->server, to);
    if (!why.status)
        return MHD_YES;
    client_linger(self);
    return refuse(self, &why);
}

static enum MHD_Result take_body(client *self, const char *data, size_t *bytes) {
    if (!self->lost_body && client_receive(self, data, *bytes)) {
        *bytes = 0;
        return MHD_YES;
    }
    if (self->lost_body)
        client_refuse_directly(self, MHD_HTTP_SERVICE_UNAVAILABLE,
                               "too many bodies are arriving at once, and this was the slowest");
    else
        client_refuse_directly(self, 413, too_large(self->server).message);
    client_linger(self);
    return MHD_NO;
}

// ---- Answers

static enum MHD_Result allow_preflight(client *self) {
    struct MHD_Response *response = copy_of("");
    const char *headers = header_of(self, "Access-Control-Request-Headers");
    if (response) {
        MHD_add_response_header(response, "Access-Control-Allow-Methods", "GET, POST");
        MHD_add_response_header(response, "Access-Control-Max-Age", "600");
    }
    if (response && headers)
        MHD_add_response_header(response, "Access-Control-Allow-Headers", headers);
    return respond(self, MHD_HTTP_NO_CONTENT, response);
}

// `asked` is NULL for the list of all.
static enum MHD_Result describe_model(client *self, const char *asked) {
    const osp_request_limits *limits = &self->server->limits;
    if (asked && strcmp(asked, limits->model_name))
        return refuse(self, &(refusal){MHD_HTTP_NOT_FOUND, "model_not_found",
                                       "this server has only the model that /v1/models lists"});
    json_object *name = json_object_new_string(limits->model_name);
    const char *id = json_object_to_json_string_ext(name, JSON_C_TO_STRING_NOSLASHESCAPE);
    const size_t room = id ? strlen(id) + 256 : 0;
    char *body = name && id ? malloc(room) : NULL;
    if (body)
        snprintf(body, room,
                 "%s{\"id\":%s,\"object\":\"model\",\"created\":%lld,\"owned_by\":\"overspill\","
                 "\"max_model_len\":%lld}%s",
                 asked ? "" : "{\"object\":\"list\",\"data\":[", id, self->server->started_at,
                 (long long)limits->context_tokens, asked ? "" : "]}");
    const enum MHD_Result queued = respond(self, MHD_HTTP_OK, copy_of(body));
    free(body);
    json_object_put(name);
    return queued;
}

static refusal submit(client *self, const char *url) {
    server *owner = self->server;
    refusal why = check_room(owner, TO_COMPLETIONS);
    osp_error error;
    if (!why.status) {
        self->request = osp_submit_openai(owner->engine, url, self->body ? self->body : "",
                                          self->body_bytes, &error);
        owner->request_count += self->request != NULL;
    }
    if (!why.status && !self->request) {
        why.status = MHD_HTTP_INTERNAL_SERVER_ERROR;
        memcpy(why.message, error.message, sizeof why.message);
    }
    client_drop_body(self);
    return why;
}

static enum MHD_Result complete(client *self, const char *url) {
    if (self->lost_body)
        return take_body(self, NULL, NULL);
    if (!self->request) {
        const refusal why = submit(self, url);
        if (why.status)
            return refuse(self, &why);
    }
    if (!client_has_news(self)) {
        client_suspend(self);
        return MHD_YES;
    }
    const uint64_t bytes = self->part.is_stream ? MHD_SIZE_UNKNOWN : self->part.bytes;
    return respond(self, (unsigned)self->part.status,
                   MHD_create_response_from_callback(bytes, SENDING_BYTES, send_more, self, NULL));
}

enum MHD_Result routes_handle(void *context, struct MHD_Connection *connection, const char *url,
                              const char *method, const char *version, const char *upload,
                              size_t *upload_bytes, void **request_context) {
    client *self = client_of(connection);
    const route to = route_of(url);
    (void)version;
    ((server *)context)->was_active = true;
    if (!self || self->is_leaving)
        return MHD_NO;
    if (!*request_context) {
        *request_context = self;
        self->since = clock_seconds();
        return take_headers(self, to, method);
    }
    if (*upload_bytes)
        return take_body(self, upload, upload_bytes);
    if (!strcmp(method, "OPTIONS"))
        return allow_preflight(self);
    if (to == TO_HEALTH)
        return respond(self, MHD_HTTP_OK, copy_of("{\"status\":\"ok\"}"));
    if (to == TO_COMPLETIONS)
        return complete(self, url);
    return describe_model(self, to == TO_MODEL ? url + strlen(MODEL_PATH) : NULL);
}
