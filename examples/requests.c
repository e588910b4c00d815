// Answers several prompts at once, and prints each piece of an answer as it is made.
//
//     requests MODEL '{"prompt": "Once", "max_new_tokens": 20}' '{"prompt": "Twice", ...}' ...
#include <overspill.h>
#include <stdio.h>

enum { MOST_REQUESTS = 16 };

// Events wait until they are taken. This takes them after each pass, as a server would.
static void print_news(osp_request *request, int number) {
    for (osp_event event; osp_next_event(request, &event);) {
        if (event.text_bytes)
            printf("%d: %.*s\n", number, (int)event.text_bytes, event.text);
        if (event.is_last && event.error)
            printf("%d failed: %s\n", number, event.error->message);
        else if (event.is_last)
            printf("%d took %lld tokens\n", number, (long long)event.usage.new_tokens);
    }
}

int main(int count, char **words) {
    osp_request *requests[MOST_REQUESTS];
    osp_error error;
    if (count < 3 || count - 2 > MOST_REQUESTS) {
        fprintf(stderr, "usage: requests MODEL ROW..., with up to %d rows\n", MOST_REQUESTS);
        return 2;
    }
    osp_engine *engine = osp_open(words[1], NULL, NULL, &error);
    bool going = engine;
    for (int i = 0; going && i < count - 2; i++)
        going = (requests[i] = osp_submit(engine, words[i + 2], &error));
    while (going && osp_unfinished_requests(engine) && (going = osp_advance(engine, &error)))
        for (int i = 0; i < count - 2; i++)
            print_news(requests[i], i);
    if (!going)
        fprintf(stderr, "%s\n", error.message);
    osp_close(engine); // which frees the requests
    return !going;
}
