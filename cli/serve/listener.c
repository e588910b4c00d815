// The address that the server listens on.
#include "fail.h"
#include "serve/internal.h"

#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <netinet/in.h>
#include <string.h>
#include <unistd.h>

static bool is_loopback(const struct addrinfo *address) {
    const void *raw = address->ai_addr;
    if (address->ai_family == AF_INET)
        return ntohl(((const struct sockaddr_in *)raw)->sin_addr.s_addr) >> 24 == 127;
    return IN6_IS_ADDR_LOOPBACK(&((const struct sockaddr_in6 *)raw)->sin6_addr);
}

bool listener_find(listening_place *place, const char *host, const char *port, osp_error *error) {
    const struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    *place = (listening_place){.is_loopback = true};
    const int fault = getaddrinfo(host, port, &hints, &place->addresses);
    if (fault)
        return FAIL(error, OSP_ERROR_USAGE, "--host %.200s: %s", host, gai_strerror(fault));
    for (const struct addrinfo *each = place->addresses; each; each = each->ai_next)
        place->is_loopback &= is_loopback(each);
    return true;
}

void listener_forget(listening_place *place) {
    if (place->addresses)
        freeaddrinfo(place->addresses);
}

// Of a name with both kinds, the one that every client can reach.
static const struct addrinfo *choose_address(const listening_place *place) {
    const struct addrinfo *each = place->addresses;
    while (each && each->ai_family != AF_INET)
        each = each->ai_next;
    return each ? each : place->addresses;
}

static unsigned port_of(const struct sockaddr *address) {
    const void *raw = address;
    return ntohs(address->sa_family == AF_INET ? ((const struct sockaddr_in *)raw)->sin_port
                                               : ((const struct sockaddr_in6 *)raw)->sin6_port);
}

int listener_open(const listening_place *place, const char *host, char *url, size_t url_bytes,
                  osp_error *error) {
    const struct addrinfo *address = choose_address(place);
    struct sockaddr_storage bound = {0};
    const int listener = socket(address->ai_family, SOCK_STREAM, 0);
    if (listener < 0 || fcntl(listener, F_SETFD, FD_CLOEXEC) ||
        setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) ||
        bind(listener, address->ai_addr, address->ai_addrlen) || listen(listener, SOMAXCONN) ||
        getsockname(listener, (struct sockaddr *)&bound, &(socklen_t){sizeof bound})) {
        (void)FAIL(error, OSP_ERROR_SYSTEM, "cannot listen on port %u of %.200s: %s",
                   port_of(address->ai_addr), host, strerror(errno));
        if (listener >= 0)
            close(listener);
        return -1;
    }
    snprintf(url, url_bytes, strchr(host, ':') ? "http://[%s]:%u" : "http://%s:%u", host,
             port_of((struct sockaddr *)&bound));
    return listener;
}
