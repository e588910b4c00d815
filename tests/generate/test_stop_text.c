#include "unit.h"

#include "base/random.h"
#include "generate/stop_text.h"

#include <string.h>

static void expect(const stop_strings *stops, const char *text, size_t clear_bytes, bool stopped) {
    stop_scan scan = stop_text_scan(stops, text, strlen(text));
    assert_int_equal(scan.clear_bytes, clear_bytes);
    assert_int_equal(scan.stopped, stopped);
}

static void holds_back_only_what_may_start_a_stop(void **state) {
    (void)state;
    const stop_strings stops = {2, {"\nUser:", "éé"}};
    expect(&stops, "", 0, false);
    expect(&stops, "plain", 5, false);
    expect(&stops, "one\nUs", 3, false);
    expect(&stops, "one\nUsa", 7, false);
    expect(&stops, "one\n\nUser: two", 4, true);
    expect(&stops, "café", 3, false);
    expect(&stops, "cafè", 5, false);
    expect(&(stop_strings){0}, "any", 3, false);
}

static void pieces_give_what_the_whole_text_gives(void **state) {
    (void)state;
    const stop_strings stops = {3, {"abab", "bba", "aabbaa"}};
    for (uint64_t round = 0; round < 2000; round++) {
        char text[12];
        for (size_t i = 0; i < sizeof text; i++)
            text[i] = "aabbc"[random_derive(round, i) % 5];
        size_t shown = 0;
        stop_scan scan = {0}, whole = stop_text_scan(&stops, text, sizeof text);
        for (size_t end = 0; end < sizeof text && !scan.stopped; shown += scan.clear_bytes) {
            end += 1 + random_derive(~round, end) % (sizeof text - end) % 4;
            scan = stop_text_scan(&stops, text + shown, end - shown);
        }
        assert_int_equal(scan.stopped, whole.stopped);
        assert_int_equal(shown, whole.clear_bytes);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(holds_back_only_what_may_start_a_stop),
        cmocka_unit_test(pieces_give_what_the_whole_text_gives),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
