// Requests that come and go during a pass, through the public API.
#include "base/sizes.h"
#include "toy.h"

#include <malloc.h>

#define ROW "{\"input_ids\": [1, 2, 3], \"max_new_tokens\": 2}"

typedef struct {
    osp_engine *engine; // while visitors are to come
    int64_t grown_bytes;
} visitors;

static bool come_and_go(void *context) {
    visitors *self = context;
    const int64_t before = (int64_t)mallinfo2().uordblks;
    for (int i = 0; self->engine && i < 1000; i++) {
        osp_request *each;
        OK(each = i % 2 ? osp_submit(self->engine, ROW, &error)
                        : osp_submit_openai(self->engine, "/v1/completions", "{", 1, &error));
        osp_request_free(each);
    }
    if (self->engine)
        self->grown_bytes = max64((int64_t)mallinfo2().uordblks - before, 0);
    self->engine = NULL;
    return false;
}

// A pass over a streamed model can take a minute.
static void those_that_leave_during_a_pass_hold_no_memory(void **state) {
    visitors crowd = {.grown_bytes = INT64_MAX};
    osp_engine *engine;
    osp_request *staying;
    osp_event event = {0};
    toy_make(*state, 24, 50, DTYPE_F32);
    const osp_observer observer = {&crowd, .should_stop = come_and_go};
    OK(engine = toy_try_open("threads=1", &observer, &io_system_calls, &error));
    OK(staying = osp_submit(engine, ROW, &error));
    crowd.engine = engine;
    while (osp_unfinished_requests(engine))
        OK(osp_advance(engine, &error));
    assert_in_range(crowd.grown_bytes, 0, 64 * KIB);
    while (!event.is_last)
        assert_true(osp_next_event(staying, &event));
    assert_null(event.error);
    osp_close(engine);
}

int main(void) {
    const struct CMUnitTest tests[] = {toy_test(those_that_leave_during_a_pass_hold_no_memory)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
