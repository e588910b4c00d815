#include "serve/guards.h"

#include <arpa/inet.h>
#include <netinet/in.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

typedef struct {
    char text[256];
} host_name;

// Without its port, or an IPv6 address's brackets. Empty if the header is malformed.
static host_name name_of(const char *header) {
    host_name name = {""};
    const bool bracketed = *header == '[';
    const size_t bytes = strcspn(header + bracketed, bracketed ? "]" : ":");
    const char *port = header + bracketed + bytes;
    if (bracketed && *port++ != ']')
        return name;
    const bool ends = !*port || (*port == ':' && !port[1 + strspn(port + 1, "0123456789")]);
    if (ends && bytes < sizeof name.text)
        memcpy(name.text, header + bracketed, bytes);
    return name;
}

static bool names_loopback(const char *name) {
    struct in_addr four;
    struct in6_addr six;
    return !strcasecmp(name, "localhost") ||
           (inet_pton(AF_INET, name, &four) == 1 && ntohl(four.s_addr) >> 24 == 127) ||
           (inet_pton(AF_INET6, name, &six) == 1 && IN6_IS_ADDR_LOOPBACK(&six));
}

// A page can point a name of its own at 127.0.0.1, and is then of the server's origin. Elsewhere
// the key keeps it out, and the server cannot know all names of its machine.
bool guards_accept_host(const guards *self, const char *host) {
    if (!host || !self->is_loopback)
        return true;
    const host_name name = name_of(host);
    for (const char *const *each = self->hosts; *each; each++)
        if (*name.text && !strcasecmp(name.text, name_of(*each).text))
            return true;
    return names_loopback(name.text) || !strcasecmp(name.text, self->host);
}

// Browsers send it with every POST, and with every request whose answer another page may read.
bool guards_accept_origin(const guards *self, const char *origin) {
    for (const char *const *each = self->origins; origin && *each; each++) {
        const size_t bytes = strlen(*each) - ((*each)[strlen(*each) - 1] == '/');
        if (!strcmp(*each, "*") || (strlen(origin) == bytes && !strncasecmp(origin, *each, bytes)))
            return true;
    }
    return !origin;
}

// Its time depends on the length of what was given, and on nothing of the key.
static bool is_key(const char *given, const char *key) {
    const size_t bytes = strlen(given), key_bytes = strlen(key);
    volatile size_t difference = bytes ^ key_bytes;
    for (size_t i = 0; i < bytes; i++)
        difference |= (unsigned char)(given[i] ^ key[i % key_bytes]);
    return !difference;
}

bool guards_accept_authorization(const guards *self, const char *authorization) {
    static const char scheme[] = "Bearer ";
    if (!self->key)
        return true;
    if (!authorization || strncasecmp(authorization, scheme, strlen(scheme)))
        return false;
    const char *given = authorization + strlen(scheme);
    return is_key(given + strspn(given, " "), self->key);
}
