// The public calls on requests.
#include "engine/engine.h"
#include "requests/openai.h"

bool osp_prepare_requests(osp_engine *engine, size_t callers_bytes, osp_request_limits *limits,
                          osp_error *error) {
    serving_session *serving = &engine->serving;
    bool done = training_check_no_run(&engine->training, error) && serving_stop(serving, error);
    if (done)
        serving->callers_bytes = (int64_t)callers_bytes;
    done = done && serving_start(serving, NULL, error) && serving_warm_up(serving, error);
    *limits = serving->limits;
    return runtime_conclude(&engine->runtime, done, store_disk_bytes(engine->loaded.store), error);
}

osp_request *osp_submit(osp_engine *engine, const char *row, osp_error *error) {
    return training_check_no_run(&engine->training, error)
               ? serving_submit(&engine->serving, row, error)
               : NULL;
}

osp_request *osp_submit_openai(osp_engine *engine, const char *url, const char *body, size_t bytes,
                               osp_error *error) {
    if (!training_check_no_run(&engine->training, error))
        return NULL;
    openai_form form = {.created = time(NULL)};
    if (machine_entropy(&form.id))
        return serving_submit_openai(&engine->serving, form, url, body, bytes, error);
    error_set_system(error, "cannot draw a request's id");
    return NULL;
}

int64_t osp_unfinished_requests(const osp_engine *engine) {
    return queue_unfinished(&engine->serving.queue);
}

bool osp_advance(osp_engine *engine, osp_error *error) {
    return serving_advance(&engine->serving, error);
}

void osp_cancel(osp_request *request) {
    queue_cancel(request);
}

void osp_request_free(osp_request *request) {
    if (request)
        queue_remove(request);
}

bool osp_next_event(osp_request *request, osp_event *event) {
    return request_next_event(request, event);
}

bool osp_next_response(osp_request *request, osp_response *part) {
    return openai_next_response(request, part);
}

size_t osp_openai_error(int status, const char *code, const char *message, char *body,
                        size_t room_bytes) {
    buffer text = {0};
    openai_append_error(&text, status, code, NULL, message);
    const size_t bytes = text.failed || text.size >= room_bytes ? 0 : text.size;
    snprintf(body, room_bytes, "%s", bytes ? text.data : "");
    buffer_free(&text);
    return bytes;
}
