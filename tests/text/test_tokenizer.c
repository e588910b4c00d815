// What the comparisons in test_tokenizer.py cannot reach: broken UTF-8, look-ups and threads.
#include "unit.h"

#include "text/tokenizer.h"

#include <pthread.h>
#include <string.h>

enum { A, B, AB, SPACE, SPACE_AB, END, ADDED };

static const char file[] =
    "{\"added_tokens\": [{\"id\": 5, \"content\": \"<end>\", \"special\": true},"
    "                    {\"id\": 6, \"content\": \"<new>\"}],"
    " \"pre_tokenizer\": {\"type\": \"ByteLevel\", \"add_prefix_space\": false},"
    " \"model\": {\"vocab\": {\"a\": 0, \"b\": 1, \"ab\": 2, \"Ġ\": 3, \"Ġab\": 4},"
    "             \"merges\": [\"a b\", \"Ġ ab\"]}}";

static tokenizer *load(const char *folder) {
    put_under(folder, "tokenizer.json", file);
    tokenizer *loaded;
    osp_error error;
    assert_true(tokenizer_load(folder, INT64_MAX, &loaded, &error));
    return loaded;
}

static void tokens_are_looked_up(void **state) {
    tokenizer *loaded = load(*state);
    for (int32_t id = -2; id < 10; id++)
        assert_int_equal(tokenizer_is_special(loaded, id), id == END);
    tokenizer_free(loaded);
}

static void broken_utf8_is_refused_and_the_worker_goes_on(void **state) {
    tokenizer *loaded = load(*state);
    tokenizer_worker *worker;
    osp_error error;
    buffer ids = {0};
    assert_true(tokenizer_worker_create(loaded, &worker, &error));
    // Latin-1, a cut character, an overlong form, a surrogate, a number past U+10FFFF.
    const char *texts[] = {"ab\xe9 ",        "ab\xe2\x96",         "ab\xc0\x80",
                           "ab\xed\xa0\x80", "ab\xf4\x90\x80\x80", NULL};
    for (const char **text = texts; *text; text++) {
        tokenizer_input input = {.text = *text, .bytes = strlen(*text)};
        assert_false(tokenizer_encode(worker, &input, &ids, NULL, &error));
        assert_string_equal(error.message, "the text is not UTF-8 at byte 3");
    }
    for (int i = 0; i < 2; i++)
        assert_true(
            tokenizer_encode(worker, &(tokenizer_input){"ab", 2, NULL, 0}, &ids, NULL, &error));
    assert_int_equal(BUFFER_COUNT(&ids, int32_t), 2);
    assert_memory_equal(ids.data, ((int32_t[]){AB, AB}), ids.size);
    buffer_free(&ids);
    tokenizer_worker_free(worker);
    tokenizer_free(loaded);
}

// Returns the tokenizer if every result was right.
static void *encode_often(void *shared) {
    static const char text[] = "ba ab<end> a";
    static const int32_t expected[] = {B, A, SPACE_AB, END, SPACE, A};
    tokenizer_worker *worker;
    osp_error error;
    bool ok = tokenizer_worker_create(shared, &worker, &error);
    for (int i = 0; ok && i < 20000; i++) {
        buffer ids = {0};
        tokenizer_input input = {.text = text, .bytes = strlen(text)};
        ok = tokenizer_encode(worker, &input, &ids, NULL, &error) && ids.size == sizeof expected &&
             !memcmp(ids.data, expected, sizeof expected);
        buffer_free(&ids);
    }
    tokenizer_worker_free(worker);
    return ok ? shared : NULL;
}

static void threads_share_a_tokenizer(void **state) {
    tokenizer *loaded = load(*state);
    pthread_t other;
    void *outcome;
    assert_int_equal(pthread_create(&other, NULL, encode_often, loaded), 0);
    assert_non_null(encode_often(loaded));
    assert_int_equal(pthread_join(other, &outcome), 0);
    assert_non_null(outcome);
    tokenizer_free(loaded);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(tokens_are_looked_up),
        scratch_test(broken_utf8_is_refused_and_the_worker_goes_on),
        scratch_test(threads_share_a_tokenizer),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
