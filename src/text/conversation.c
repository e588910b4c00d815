#include "text/conversation.h"

#include "base/sizes.h"
#include "text/row_fields.h"

#include <string.h>
#include <strings.h>

typedef struct {
    const char *spelling, *name;
    speaker speaker;
} role;

static const role roles[] = {
    {"user", "user", SPEAKER_USER},
    {"human", "user", SPEAKER_USER},
    {"assistant", "assistant", SPEAKER_ASSISTANT},
    {"gpt", "assistant", SPEAKER_ASSISTANT},
    {"chatgpt", "assistant", SPEAKER_ASSISTANT},
    {"model", "assistant", SPEAKER_ASSISTANT},
    {"bot", "assistant", SPEAKER_ASSISTANT},
    {"system", "system", SPEAKER_SYSTEM},
    {"developer", "developer", SPEAKER_SYSTEM},
    {"tool", "tool", SPEAKER_TOOL},
    {"observation", "tool", SPEAKER_TOOL},
    {"function", "function", SPEAKER_TOOL},
    {"ipython", "ipython", SPEAKER_TOOL},
    {"environment", "environment", SPEAKER_TOOL},
};

// An unknown role is refused: most templates would drop its message without a word.
static const role *find_role(const char *spelling, osp_error *error) {
    const char *word = spelling + strspn(spelling, " ");
    size_t bytes = strcspn(word, " ");
    for (int i = 0; i < COUNT_OF(roles) && !word[bytes + strspn(word + bytes, " ")]; i++)
        if (strlen(roles[i].spelling) == bytes && !strncasecmp(word, roles[i].spelling, bytes))
            return &roles[i];
    error_set(error, OSP_ERROR_INPUT,
              "the role \"%.40s\" is unknown; use system, user, assistant or tool", spelling);
    return NULL;
}

static json_object *begin_message(conversation *self, const role *who) {
    static const uint8_t origins[] = {[SPEAKER_SYSTEM] = ORIGIN_CONTEXT,
                                      [SPEAKER_USER] = ORIGIN_OUTSIDE,
                                      [SPEAKER_ASSISTANT] = ORIGIN_ASSISTANT,
                                      [SPEAKER_TOOL] = ORIGIN_OUTSIDE};
    BUFFER_PUSH(&self->speakers, uint8_t, who->speaker);
    BUFFER_PUSH(&self->origins, uint8_t, origins[who->speaker]);
    if (self->speakers.failed || self->origins.failed ||
        (!self->messages && !(self->messages = json_object_new_array())))
        return NULL;
    json_object *message = json_object_new_object();
    if (!message || !json_push(self->messages, message))
        return NULL;
    self->count++;
    return json_put_text(message, "role", who->name, strlen(who->name)) ? message : NULL;
}

// Null fields are padding from Arrow tables, and would mislead `'tool_calls' in message`.
static bool copy_other_fields(json_object *message, json_object *given) {
    static const char *const keys[] = {"role", "from", "content", "value", "tool_calls"};
    json_object_iter field;
    json_object_object_foreachC(given, field) {
        bool skipped = !field.val;
        for (int i = 0; i < COUNT_OF(keys); i++)
            skipped |= !strcasecmp(field.key, keys[i]);
        if (!skipped && !json_put(message, field.key, json_object_get(field.val)))
            return false;
    }
    return true;
}

// As transformers does, since templates know the reasoning under different names.
static bool alias_reasoning(json_object *message) {
    json_object *thinking = row_field(message, "thinking"),
                *reasoning = row_field(message, "reasoning_content");
    reasoning = reasoning ? reasoning : thinking ? thinking : row_field(message, "reasoning");
    return !reasoning || (json_put(message, "reasoning_content", json_object_get(reasoning)) &&
                          (thinking || json_put(message, "thinking", json_object_get(reasoning))));
}

static bool add_message(conversation *self, json_object *given, osp_error *error) {
    if (!json_object_is_type(given, json_type_object))
        return FAIL(error, OSP_ERROR_INPUT,
                    "a message must be an object with \"role\" and \"content\"");
    json_object *name = row_field(given, "role"), *content = row_field(given, "content");
    json_object *calls = row_field(given, "tool_calls");
    name = name ? name : row_field(given, "from");
    content = content ? content : row_field(given, "value");
    const role *who =
        require_text(name, "role", error) ? find_role(json_object_get_string(name), error) : NULL;
    if (!who)
        return false;
    bool free_form =
        content ? who->speaker == SPEAKER_TOOL || json_object_is_type(content, json_type_array)
                : calls != NULL;
    if (!free_form && !require_text(content, "content", error))
        return false;
    bool has_content = content || json_object_object_get_ex(given, "content", NULL);
    json_object *message = begin_message(self, who);
    return (message && (!has_content || json_put(message, "content", json_object_get(content))) &&
            (!calls || json_put(message, "tool_calls", json_object_get(calls))) &&
            copy_other_fields(message, given) && alias_reasoning(message)) ||
           FAIL_MEMORY(error);
}

int64_t conversation_bytes(json_object *list) {
    int64_t bytes = 0;
    for (size_t i = 0;
         json_object_is_type(list, json_type_array) && i < json_object_array_length(list); i++) {
        json_object *message = json_object_array_get_idx(list, i);
        json_object_iter field;
        if (!json_object_is_type(message, json_type_object))
            continue;
        bytes += JSON_OBJECT_BYTES + 2 * JSON_KEY_BYTES; // for the reasoning's aliases
        json_object_object_foreachC(message, field) {
            bytes += JSON_KEY_BYTES + (int64_t)strlen(field.key);
        }
    }
    return bytes;
}

bool conversation_add_list(conversation *self, json_object *list, const char *name,
                           osp_error *error) {
    if (!require_list(list, name, error))
        return false;
    if (!json_object_array_length(list))
        return FAIL(error, OSP_ERROR_INPUT, "\"%s\" is empty", name);
    for (size_t i = 0; i < json_object_array_length(list); i++)
        if (!add_message(self, json_object_array_get_idx(list, i), error))
            return FAIL_WITHIN(error, "%s[%zu]", name, i);
    return true;
}

bool conversation_add_text(conversation *self, const char *role_name, const char *text,
                           size_t bytes, osp_error *error) {
    const role *who = find_role(role_name, error);
    if (!who)
        return false;
    return json_put_text(begin_message(self, who), "content", text, bytes) || FAIL_MEMORY(error);
}

void conversation_drop_last(conversation *self) {
    size_t count = (size_t)--self->count;
    json_object_array_del_idx(self->messages, count, 1);
    buffer_truncate(&self->speakers, count);
    buffer_truncate(&self->origins, count);
}

void conversation_free(conversation *self) {
    json_object_put(self->messages);
    buffer_free(&self->speakers);
    buffer_free(&self->origins);
}
