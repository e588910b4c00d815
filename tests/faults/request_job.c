#include "jobs.h"

#include "base/error.h"
#include "base/sizes.h"

#include <stdio.h>
#include <string.h>

static const char *const posts[][2] = {
    {"/v1/chat/completions",
     "{\"messages\": [{\"role\": \"user\", \"content\": \"ab ba\"}], \"stream\": true, \"n\": 2,"
     " \"seed\": 1, \"max_tokens\": 3, \"stop\": [\"bbb\"], \"logprobs\": true}"},
    {"/v1/chat/completions",
     "{\"messages\": [{\"role\": \"user\", \"content\": \"ab\"}], \"seed\": 2, \"max_tokens\": 3,"
     " \"response_format\": {\"type\": \"json_schema\", \"json_schema\": {\"name\": \"n\","
     " \"schema\": {\"enum\": [11]}}}}"},
    {"/v1/completions",
     "{\"prompt\": [\"ab ab\", \"b\"], \"temperature\": 0, \"max_tokens\": 2, \"echo\": true,"
     " \"logprobs\": 1}"},
};

// What follows "cmpl-" is drawn anew for each request.
static void hash_without_ids(outcome *result, const char *text) {
    for (const char *id; (id = strstr(text, "cmpl-")); text = id + strcspn(id, "\""))
        outcome_hash(result, text, (size_t)(id - text));
    outcome_hash(result, text, strlen(text));
}

// A response that tells of a failure becomes the job's.
static bool read_response(osp_request *request, outcome *result) {
    osp_response part = {0};
    while (!part.is_last) {
        char text[8192];
        if (!osp_next_response(request, &part))
            return FAIL(&result->error, OSP_ERROR_USAGE, "a response has no end");
        snprintf(text, sizeof text, "%.*s", (int)part.bytes, part.bytes ? part.data : "");
        const char *failure = strstr(text, "{\"error\"");
        if (failure || part.status != 200)
            return FAIL(&result->error,
                        part.is_stream || part.status >= 500 ? OSP_ERROR_SYSTEM : OSP_ERROR_INPUT,
                        "%.900s", failure ? failure : text);
        hash_without_ids(result, text);
    }
    return true;
}

// The second round finds its prompts in the cache. osp_close frees the requests.
bool answer_requests(osp_engine *engine, outcome *result) {
    for (int round = 0; round < 2; round++) {
        osp_request *requests[COUNT_OF(posts)];
        for (int i = 0; i < COUNT_OF(posts); i++)
            if (!(requests[i] = osp_submit_openai(engine, posts[i][0], posts[i][1],
                                                  strlen(posts[i][1]), &result->error)))
                return false;
        while (osp_unfinished_requests(engine))
            if (!osp_advance(engine, &result->error))
                return false;
        for (int i = 0; i < COUNT_OF(posts); i++)
            if (!read_response(requests[i], result))
                return false;
    }
    return true;
}
