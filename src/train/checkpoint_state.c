#include "train/checkpoint_state.h"

#include "base/decimal.h"
#include "base/sizes.h"
#include "base/utf8.h"

#include <inttypes.h>

// A path need not be UTF-8, and JSON must be.
static bool put_name(json_object *object, const char *key, const char *name) {
    const size_t bytes = strlen(name);
    return !bytes || utf8_valid_bytes(name, bytes) != bytes ||
           json_put_text(object, key, name, bytes);
}

static bool put_inputs(const run_inputs *inputs, json_object *object, osp_error *error) {
    return (put_name(object, "base_model", inputs->model.text) &&
            put_name(object, "base_adapter", inputs->adapter.text) &&
            put_name(object, "tokenizer", inputs->tokenizer.text) &&
            (inputs->save_type == DTYPE_UNKNOWN ||
             put_name(object, "save_dtype", dtype_name(inputs->save_type)))) ||
           FAIL_MEMORY(error);
}

bool run_state_format(const run_state *run, uint64_t frozen, buffer *text, osp_error *error) {
    const trainer *state = run->trainer;
    buffer_format(text,
                  "{\"format\": %d,\n \"steps\": %" PRId64 ",\n \"updates\": %" PRId64
                  ",\n \"skipped_in_a_row\": %" PRId64 ",\n \"loss_scale\": %s,\n"
                  " \"hysteresis_left\": %" PRId64 ",\n \"clean_steps\": %" PRId64 ",\n"
                  " \"frozen_weights\": \"%016" PRIx64 "\"",
                  CHECKPOINT_FORMAT, state->steps, state->updates, state->skipped_in_a_row,
                  decimal_format(state->scale.scale).text, state->scale.hysteresis_left,
                  state->scale.clean_steps, frozen);
    for (int i = 0; i < state->ends.count; i++)
        buffer_format(text, "%s%d%s", i ? ", " : ",\n \"end_tokens\": [", (int)state->ends.ids[i],
                      i + 1 < state->ends.count ? "" : "]");
    json_object *identity = json_object_new_object();
    bool done = scoreboard_put(&state->scores, identity, error) &&
                put_inputs(run->inputs, identity, error) && run_identity_put(run, identity, error);
    if (done) {
        json_object_object_foreach(identity, key, value) {
            buffer_format(text, ",\n \"%s\": ", key);
            json_append(text, value, JSON_C_TO_STRING_SPACED | JSON_C_TO_STRING_NOSLASHESCAPE);
        }
    }
    buffer_append_text(text, "}\n");
    json_object_put(identity);
    return done && buffer_check(text, error);
}

bool run_state_read(const char *folder, json_object **state, osp_error *error) {
    return json_read_file(path_join(folder, RUN_STATE_FILE).text, state, error);
}

static int64_t integer_in(json_object *state, const char *key) {
    return json_object_get_int64(json_object_object_get(state, key));
}

static double loss_scale_in(json_object *state) {
    return json_object_get_double(json_object_object_get(state, "loss_scale"));
}

bool run_state_check_format(json_object *state, osp_error *error) {
    return integer_in(state, "format") == CHECKPOINT_FORMAT ||
           FAIL(error, OSP_ERROR_UNSUPPORTED,
                "its format is %" PRId64 ", and this version of Overspill reads format %d",
                integer_in(state, "format"), CHECKPOINT_FORMAT);
}

bool checkpoint_settle(recipe *how, const char *folder, osp_error *error) {
    json_object *state = NULL;
    if (!run_state_read(folder, &state, error))
        return false;
    json_object *saved = json_object_object_get(state, "recipe");
    bool by_epochs = json_object_get_double(json_object_object_get(saved, "num_train_epochs")) > 0;
    how->total_steps =
        by_epochs && !how->max_steps ? max64(integer_in(saved, "max_steps"), 0) : how->max_steps;
    run_origin origin = run_identity_origin(state);
    recipe_keep_batch(how, origin.rank_rows, origin.step_rows);
    bool same = run_state_check_format(state, error) &&
                schedule_settle(&how->schedule, how->total_steps, error) &&
                recipe_check_unchanged(how, saved, error);
    json_object_put(state);
    return same || FAIL_WITHIN(error, "cannot go on from %s", folder);
}

static bool counters_can_go_on(json_object *state) {
    static const char *const keys[] = {"steps", "skipped_in_a_row", "hysteresis_left",
                                       "clean_steps"};
    for (int i = 0; i < COUNT_OF(keys); i++)
        if (integer_in(state, keys[i]) < INT64_MIN / 2 ||
            integer_in(state, keys[i]) > INT64_MAX / 2)
            return false;
    return true;
}

bool run_state_check_same_run(const run_state *run, json_object *state, uint64_t frozen,
                              osp_error *error) {
    if (!run_state_check_format(state, error))
        return false;
    if (integer_in(state, "updates") < 0 ||
        integer_in(state, "steps") < integer_in(state, "updates") || !(loss_scale_in(state) > 0))
        return FAIL(error, OSP_ERROR_INPUT,
                    RUN_STATE_FILE " needs 0 <= updates <= steps, and a loss_scale above 0");
    if (!counters_can_go_on(state))
        return FAIL(error, OSP_ERROR_INPUT, RUN_STATE_FILE " has a count past 2^62");
    return run_identity_check(run, state, error) && (hash_agrees(state, "frozen_weights", frozen) ||
                                                     FAIL(error, OSP_ERROR_INPUT, OTHER_WEIGHTS));
}

end_tokens run_state_end_tokens(json_object *state) {
    json_object *list = json_object_object_get(state, "end_tokens");
    end_tokens ends = {0};
    size_t count = json_object_is_type(list, json_type_array) ? json_object_array_length(list) : 0;
    for (size_t i = 0; i < count && i < EOS_ID_LIMIT; i++)
        ends.ids[ends.count++] = json_object_get_int(json_object_array_get_idx(list, i));
    return ends;
}

bool run_state_restore(const run_state *run, json_object *state, osp_error *error) {
    struct {
        int64_t steps, updates, skipped_in_a_row;
        loss_scale scale;
        end_tokens ends;
        scoreboard scores;
    } saved = {integer_in(state, "steps"),
               integer_in(state, "updates"),
               integer_in(state, "skipped_in_a_row"),
               {loss_scale_in(state), integer_in(state, "hysteresis_left"),
                integer_in(state, "clean_steps")},
               run_state_end_tokens(state),
               scoreboard_read(state)};
    if (!comm_share(run->model->comm, "a checkpoint's step", &saved, sizeof saved, error))
        return false;
    run->trainer->steps = saved.steps;
    run->trainer->updates = saved.updates;
    run->trainer->skipped_in_a_row = saved.skipped_in_a_row;
    run->trainer->scale = saved.scale;
    run->trainer->scores = saved.scores;
    if (saved.ends.count)
        run->trainer->ends = saved.ends;
    return true;
}
