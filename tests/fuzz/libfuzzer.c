// libFuzzer's entry points, for the target that $FUZZ_TARGET names. Changing bytes at random seldom
// leaves JSON well formed, so half of the mutations change one value of a file that holds JSON.
#include "base/json.h"
#include "base/random.h"
#include "base/sizes.h"
#include "targets.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>

enum { HANG_SECONDS = 5 }; // of CPU time, which a busy machine does not stretch

int LLVMFuzzerTestOneInput(const char *input, size_t bytes);
size_t LLVMFuzzerCustomMutator(char *input, size_t bytes, size_t capacity, unsigned seed);
size_t LLVMFuzzerMutate(char *input, size_t bytes, size_t capacity);

static void report_hang(int signal_number) {
    (void)signal_number;
    abort();
}

int LLVMFuzzerTestOneInput(const char *input, size_t bytes) {
    static const fuzz_target *target;
    if (!target) {
        target = fuzz_begin(getenv("FUZZ_TARGET"));
        signal(SIGPROF, report_hang);
    }
    setitimer(ITIMER_PROF, &(struct itimerval){.it_value.tv_sec = HANG_SECONDS}, NULL);
    fuzz_run(target, input, bytes);
    setitimer(ITIMER_PROF, &(struct itimerval){0}, NULL);
    return 0;
}

static size_t draw(uint64_t *key, size_t choices) {
    *key = random_derive(*key, 0);
    return *key % choices;
}

typedef struct {
    char *begin, *end;
} stretch;

// The JSON value that begins at `begin`, if any.
static stretch value_at(char *begin, const char *end) {
    json_tokener *tokener = json_tokener_new();
    json_object_put(json_tokener_parse_ex(tokener, begin, (int)(end - begin)));
    size_t bytes = json_tokener_get_error(tokener) ? 0 : json_tokener_get_parse_end(tokener);
    json_tokener_free(tokener);
    return (stretch){begin, begin + bytes};
}

static stretch random_value(char *input, size_t bytes, uint64_t *key) {
    char *at = input + draw(key, bytes), *end = input + bytes;
    while (at < end && *at != ':' && *at != '[' && *at != ',')
        at++;
    return at < end ? value_at(at + 1, end) : (stretch){end, end};
}

size_t LLVMFuzzerCustomMutator(char *input, size_t bytes, size_t capacity, unsigned seed) {
    static const char *const odd_values[] = {"null",
                                             "true",
                                             "false",
                                             "\"\"",
                                             "\"auto\"",
                                             "\"\\u0000\"",
                                             "\"\\ud800\"",
                                             "[]",
                                             "[null]",
                                             "[[]]",
                                             "{}",
                                             "0",
                                             "1",
                                             "2",
                                             "3",
                                             "-1",
                                             "0.5",
                                             "1e-320",
                                             "1e300",
                                             "NaN",
                                             "Infinity",
                                             "255",
                                             "4096",
                                             "65536",
                                             "1048576",
                                             "16777216",
                                             "2147483647",
                                             "2147483648",
                                             "-2147483648",
                                             "4294967296",
                                             "9223372036854775807",
                                             "-9223372036854775808",
                                             "18446744073709551615"};
    uint64_t key = seed;
    stretch old = bytes && draw(&key, 2) ? random_value(input, bytes, &key) : (stretch){0};
    if (old.begin == old.end)
        return LLVMFuzzerMutate(input, bytes, capacity);
    stretch other = random_value(input, bytes, &key);
    buffer changed = {0};
    buffer_append(&changed, input, (size_t)(old.begin - input));
    if (other.begin < other.end && !draw(&key, 3))
        buffer_append(&changed, other.begin, (size_t)(other.end - other.begin));
    else
        buffer_append_text(&changed, odd_values[draw(&key, COUNT_OF(odd_values))]);
    buffer_append(&changed, old.end, (size_t)(input + bytes - old.end));
    if (changed.size <= capacity)
        memcpy(input, changed.data, bytes = changed.size);
    buffer_free(&changed);
    return bytes;
}
