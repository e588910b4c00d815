#include "text/chat/conversation.h"

#include "text/chat/message.h"

#include <string.h>
#include <strings.h>

typedef struct {
    const char *spelling, *name;
    speaker speaker;
    bool calls; // its content is tool calls, as JSON
} role;

static const role roles[] = {
    {"user", "user", SPEAKER_USER, false},
    {"human", "user", SPEAKER_USER, false},
    {"assistant", "assistant", SPEAKER_ASSISTANT, false},
    {"gpt", "assistant", SPEAKER_ASSISTANT, false},
    {"chatgpt", "assistant", SPEAKER_ASSISTANT, false},
    {"model", "assistant", SPEAKER_ASSISTANT, false},
    {"bot", "assistant", SPEAKER_ASSISTANT, false},
    {"function_call", "assistant", SPEAKER_ASSISTANT, true},
    {"tool_call", "assistant", SPEAKER_ASSISTANT, true},
    {"system", "system", SPEAKER_SYSTEM, false},
    {"developer", "developer", SPEAKER_SYSTEM, false},
    {"tool", "tool", SPEAKER_TOOL, false},
    {"observation", "tool", SPEAKER_TOOL, false},
    {"tool_response", "tool", SPEAKER_TOOL, false},
    {"function_response", "tool", SPEAKER_TOOL, false},
    {"function", "function", SPEAKER_TOOL, false},
    {"ipython", "ipython", SPEAKER_TOOL, false},
    {"environment", "environment", SPEAKER_TOOL, false},
};

// An unknown role is refused: most templates would drop its message without a word.
static const role *find_role(json_object *given, osp_error *error) {
    json_object *name = row_field(given, "role");
    if (!require_text(name = name ? name : row_field(given, "from"), "role", error))
        return NULL;
    const char *spelling = json_object_get_string(name), *word = spelling + strspn(spelling, " ");
    size_t bytes = strcspn(word, " ");
    for (int i = 0; i < COUNT_OF(roles) && !word[bytes + strspn(word + bytes, " ")]; i++)
        if (strlen(roles[i].spelling) == bytes && !strncasecmp(word, roles[i].spelling, bytes))
            return &roles[i];
    error_set(error, OSP_ERROR_INPUT,
              "the role \"%.40s\" is unknown; use system, user, assistant or tool", spelling);
    return NULL;
}

speaker speaker_of(json_object *given) {
    osp_error ignored;
    const role *who = find_role(given, &ignored);
    return who ? who->speaker : SPEAKER_COUNT;
}

// ---- Weights

// Leaves *trained as it is unless the message, or the part of one, has a weight.
static bool read_weight(json_object *given, bool *trained, const char **key, osp_error *error) {
    static const char *const keys[] = {"weight", "loss",     "loss_weight",  "loss_scale",
                                       "train",  "training", "train_on_turn"};
    *key = NULL;
    for (int i = 0; i < COUNT_OF(keys); i++) {
        json_object *weight = row_filled_field(given, keys[i]);
        if (!weight)
            continue;
        truth on = value_as_switch(weight);
        if (on == TRUTH_NEITHER)
            return FAIL(error, OSP_ERROR_UNSUPPORTED,
                        "\"%s\" is %.40s, but a turn is trained on or not: use 1 or 0", keys[i],
                        json_object_get_string(weight));
        if (*key && *trained != (on == TRUTH_TRUE))
            return FAIL(error, OSP_ERROR_INPUT, "\"%s\" contradicts \"%s\"", keys[i], *key);
        *trained = on == TRUTH_TRUE;
        *key = keys[i];
    }
    return true;
}

static bool refuse_partial_turn(const char *key, osp_error *error) {
    return FAIL(error, OSP_ERROR_UNSUPPORTED,
                "\"%s\" would train on part of a turn; weigh whole messages, or give "
                "\"input_ids\" with \"labels\"",
                key);
}

static bool weigh(json_object *given, message_facts *facts, osp_error *error) {
    static const char *const details[] = {"train_detail", "training_detail"};
    bool assistant = facts->speaker == SPEAKER_ASSISTANT, trained = assistant;
    const char *key;
    if (!read_weight(given, &trained, &key, error))
        return false;
    if (trained && !assistant)
        return FAIL(error, OSP_ERROR_UNSUPPORTED,
                    "\"%s\" asks to train on a turn that is not the assistant's; remove it, or "
                    "give \"input_ids\" with \"labels\"",
                    key);
    for (int i = 0; i < COUNT_OF(details); i++)
        if (row_listed_field(given, details[i]))
            return refuse_partial_turn(details[i], error);
    json_object *parts = given_content(given);
    for (size_t i = 0; i < list_length(parts) && facts->speaker != SPEAKER_TOOL; i++) {
        bool part_trained = trained;
        if (!read_weight(list_item(parts, i), &part_trained, &key, error))
            return false;
        if (part_trained != trained)
            return refuse_partial_turn(key, error);
    }
    facts->untrained =
        assistant && (!trained || value_as_switch(row_field(given, "masked")) == TRUTH_TRUE);
    return true;
}

// ---- Messages

static json_object *begin_message(conversation *self, message_facts facts, const char *role_name) {
    static const uint8_t origins[] = {[SPEAKER_SYSTEM] = ORIGIN_CONTEXT,
                                      [SPEAKER_USER] = ORIGIN_OUTSIDE,
                                      [SPEAKER_ASSISTANT] = ORIGIN_ASSISTANT,
                                      [SPEAKER_TOOL] = ORIGIN_OUTSIDE};
    buffer_append(&self->facts, &facts, sizeof facts);
    BUFFER_PUSH(&self->origins, uint8_t, origins[facts.speaker]);
    if (self->facts.failed || self->origins.failed ||
        (!self->messages && !(self->messages = json_object_new_array())))
        return NULL;
    json_object *message = json_object_new_object();
    if (!message || !json_push(self->messages, message))
        return NULL;
    self->count++;
    self->listed_count += !facts.column;
    return json_put_text(message, "role", role_name, strlen(role_name)) ? message : NULL;
}

bool conversation_add(conversation *self, json_object *given, const char *column,
                      osp_error *error) {
    if (!is_object(given))
        return FAIL(error, OSP_ERROR_INPUT,
                    "a message must be an object with \"role\" and \"content\"");
    const role *who = find_role(given, error);
    if (!who || !allow(self->memory, MESSAGE_BYTES, error))
        return false;
    message_facts facts = {who->speaker, .column = column, .number = self->listed_count};
    if (self->for_training && !weigh(given, &facts, error))
        return false;
    json_object *message = begin_message(self, facts, who->name);
    content_kind kind = who->calls                     ? CONTENT_CALLS
                        : who->speaker == SPEAKER_TOOL ? CONTENT_DATA
                                                       : CONTENT_TEXT;
    return (message || FAIL_MEMORY(error)) &&
           message_fill(message, given, kind, self->memory, error);
}

bool conversation_add_text(conversation *self, const char *role_name, json_object *content,
                           const char *column, osp_error *error) {
    json_object *given = json_object_new_object();
    bool ok = ((json_put_text(given, "role", role_name, strlen(role_name)) &&
                json_put(given, "content", json_object_get(content))) ||
               FAIL_MEMORY(error)) &&
              conversation_add(self, given, column, error);
    json_object_put(given);
    return ok;
}

void conversation_end_prompt(conversation *self) {
    for (int64_t i = 0; i < self->count; i++)
        facts_at(self, i)->untrained = true;
}

int64_t conversation_reply(const conversation *self) {
    for (int64_t i = self->count - 1; i >= 0 && facts_at(self, i)->speaker != SPEAKER_USER; i--)
        if (is_assistant(self, i))
            return i;
    return -1;
}

void conversation_drop_last(conversation *self) {
    size_t count = (size_t)--self->count;
    json_object_array_del_idx(self->messages, count, 1);
    buffer_truncate(&self->facts, count * sizeof(message_facts));
    buffer_truncate(&self->origins, count);
}

void conversation_free(conversation *self) {
    json_object_put(self->messages);
    json_object_put(self->tools);
    json_object_put(self->documents);
    json_object_put(self->variables);
    buffer_free(&self->facts);
    buffer_free(&self->origins);
}
