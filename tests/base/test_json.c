#include "unit.h"

#include "base/json.h"

#include <math.h>
#include <string.h>

static void parses_what_python_parses(void **state) {
    (void)state;
    osp_error error;
    json_object *value;
    assert_true(json_parse("12345", 3, &value, &error));
    assert_int_equal(json_object_get_int(value), 123);
    json_object_put(value);
    assert_true(json_parse("null", 4, &value, &error));
    assert_null(value);
    const char text[] = "\xef\xbb\xbf [NaN, -Infinity]\r\n";
    assert_true(json_parse(text, strlen(text), &value, &error));
    assert_true(isnan(json_object_get_double(json_object_array_get_idx(value, 0))));
    assert_true(json_object_get_double(json_object_array_get_idx(value, 1)) == -INFINITY);
    json_object_put(value);
}

static void keeps_every_escaped_surrogate_pair(void **state) {
    (void)state;
    osp_error error;
    json_object *value;
    const char text[] = "\"a\\ud836\\udc00\\uD876\\uDFFF\\\\ud83d\\ud83d\\ude00\"";
    assert_true(json_parse(text, strlen(text), &value, &error));
    assert_string_equal(json_object_get_string(value), "a\U0001d800\U0002dbff\\ud83d\U0001f600");
    json_object_put(value);
}

static void refuses_broken_text(void **state) {
    (void)state;
    const char *texts[] = {"",   "{", "[1,]", "{} x", "{}{}", "\"\xc0\x80\"", "\"\xed\xa0\x80\"",
                           "tru"};
    for (size_t i = 0; i < sizeof texts / sizeof *texts; i++) {
        osp_error error;
        json_object *value;
        assert_false(json_parse(texts[i], strlen(texts[i]), &value, &error));
        assert_int_equal(error.status, OSP_ERROR_INPUT);
    }
}

// Walks an object, and lists its keys and the text of its values.
static bool walk(const char *text, buffer *seen, osp_error *error) {
    FILE *file = fmemopen((void *)text, strlen(text), "r");
    json_stream stream = json_stream_begin(file, "f.json");
    json_walk object = {.bracket = '{'};
    for (json_object *value = NULL;
         json_stream_item(&stream, &object, error) && json_stream_value(&stream, 20, &value, error);
         json_object_put(value))
        buffer_format(seen, "%s=%s;", stream.key.data, stream.text.data);
    json_stream_end(&stream);
    fclose(file);
    return object.done;
}

static void streams_keys_and_values(void **state) {
    (void)state;
    osp_error error;
    buffer seen = {0};
    assert_true(walk("\xef\xbb\xbf{\"a\":1,\r\n \"\\u00e9\\\\\" : [{}, \"]\\\"\"], \"\":null}",
                     &seen, &error));
    assert_string_equal(seen.data, "a=1;\xc3\xa9\\=[{}, \"]\\\"\"];=null;");
    buffer_free(&seen);
}

static void names_the_line(void **state) {
    (void)state;
    const char *cases[][2] = {
        {"{\"a\":1\n\"b\":2}", "f.json: line 2: invalid JSON: expected ',' or '}'"},
        {"{\"a\":1,\n}", "f.json: line 2: invalid JSON: a comma follows the last item"},
        {"{\"a\":[1,\n]}", "f.json: line 2: invalid JSON: a comma follows the last item"},
        {"{\n// a\n}", "f.json: line 2: invalid JSON: comments are not allowed"},
        {"{\n\"a\":[1,\nx,\n2]}", "f.json: line 3: invalid JSON: unexpected character"},
        {"{\"\xff\":1}", "f.json: line 1: invalid JSON: the text is not UTF-8"},
        {"{\"a\":\"01234567890123456789\"}", "f.json: line 1: a value is longer than 20 B"},
        {"{\"a\":[1", "f.json: line 1: invalid JSON: the text ends too soon"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        osp_error error;
        buffer seen = {0};
        assert_false(walk(cases[i][0], &seen, &error));
        assert_string_equal(error.message, cases[i][1]);
        buffer_free(&seen);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(parses_what_python_parses),
        cmocka_unit_test(keeps_every_escaped_surrogate_pair),
        cmocka_unit_test(refuses_broken_text),
        cmocka_unit_test(streams_keys_and_values),
        cmocka_unit_test(names_the_line),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
