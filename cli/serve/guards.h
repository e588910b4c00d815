// Who may use the server. docs/server.md gives the reasons.
#pragma once

#include <stdbool.h>

typedef struct {
    const char *key;            // or NULL
    const char *host;           // as the flag has it
    bool is_loopback;           // it listens nowhere else
    const char *const *hosts;   // further names that it may be reached by; ends with NULL
    const char *const *origins; // whose pages may call it; ends with NULL
} guards;

// Each takes the value of a header, or NULL if there is none.
bool guards_accept_host(const guards *self, const char *host);
bool guards_accept_origin(const guards *self, const char *origin);
bool guards_accept_authorization(const guards *self, const char *authorization);
