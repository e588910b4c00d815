#include "text/row/chat.h"

#include "base/bytes.h"
#include "text/chat/message.h"

#include <string.h>

// ---- What the template gets beside the messages

static bool holds_objects(json_object *list) {
    return list_length(list) && is_list_of(list, is_object);
}

// Whether a key of chat_template_kwargs is for the template, and not for apply_chat_template
// itself.
static bool is_variable(const char *key) {
    static const char *const arguments[] = {"messages",
                                            "conversation",
                                            "chat_template",
                                            "add_generation_prompt",
                                            "continue_final_message",
                                            "tokenize",
                                            "padding",
                                            "truncation",
                                            "max_length",
                                            "return_tensors",
                                            "return_dict",
                                            "return_assistant_tokens_mask",
                                            "tokenizer_kwargs"};
    for (int i = 0; i < COUNT_OF(arguments); i++)
        if (!strcmp(key, arguments[i]))
            return false;
    return true;
}

static bool take_variables(conversation *talk, json_object *given, osp_error *error) {
    if (!is_object(given))
        return FAIL(
            error, OSP_ERROR_INPUT,
            "\"chat_template_kwargs\" must be a JSON object, such as {\"enable_thinking\": false}");
    if (!object_copy(given, false, talk->memory, &talk->variables, error))
        return false;
    json_object_iter field;
    json_object_object_foreachC(talk->variables, field) {
        if (!is_variable(field.key))
            return FAIL(error, OSP_ERROR_UNSUPPORTED,
                        "\"%s\" in chat_template_kwargs is not supported", field.key);
    }
    json_object_object_del(talk->variables, "tools");
    json_object_object_del(talk->variables, "documents");
    return true;
}

// As in TRL, what chat_template_kwargs holds comes before the row's own column.
static json_object *template_argument(json_object *row, const char *name) {
    json_object *given = row_filled_field(row_field(row, "chat_template_kwargs"), name);
    return given ? given : row_filled_field(row, name);
}

// OpenAI's older "functions" are tools without the object around them.
static bool take_functions(conversation *talk, json_object *functions, osp_error *error) {
    talk->tools = json_object_new_array();
    for (size_t i = 0; i < list_length(functions); i++)
        if (!push_wrapped(talk->tools, list_item(functions, i), talk->memory, error))
            return false;
    return true;
}

static bool take_arguments(conversation *talk, json_object *row, osp_error *error) {
    json_object *variables = row_filled_field(row, "chat_template_kwargs");
    json_object *tools = template_argument(row, "tools"), *functions = row_field(row, "functions");
    json_object *documents = template_argument(row, "documents");
    // transformers takes only objects for documents, so a column of anything else is not meant.
    talk->documents = holds_objects(documents) ? json_object_get(documents) : NULL;
    talk->tools = json_object_get(tools);
    return (!variables || take_variables(talk, variables, error)) &&
           (tools ? require_list(tools, "tools", error)
                  : !holds_objects(functions) || take_functions(talk, functions, error));
}

// ---- Columns that hold messages

static bool text_holds(json_object *text, json_object *part) {
    return is_text(text) && is_text(part) &&
           bytes_find(json_object_get_string(text), text_bytes(text), json_object_get_string(part),
                      text_bytes(part));
}

const char *row_context_column(json_object *row, json_object *text) {
    json_object *system = row_filled_field(row, "system");
    return system && !text_holds(text, system) ? "system"
           : row_listed_field(row, "history")  ? "history"
                                               : NULL;
}

static bool add_past_exchange(conversation *talk, json_object *item, osp_error *error) {
    if (is_object(item))
        return conversation_add(talk, item, "history", error);
    if (list_length(item) != 2)
        return FAIL(error, OSP_ERROR_INPUT,
                    "expected a message, or a pair of a question and its answer");
    return conversation_add_text(talk, "user", list_item(item, 0), "history", error) &&
           conversation_add_text(talk, "assistant", list_item(item, 1), "history", error);
}

static bool add_history(conversation *talk, json_object *row, osp_error *error) {
    json_object *history = row_listed_field(row, "history");
    if (history && !require_list(history, "history", error))
        return false;
    for (size_t i = 0; i < list_length(history); i++)
        if (!add_past_exchange(talk, list_item(history, i), error))
            return FAIL_WITHIN(error, "history[%zu]", i);
    return true;
}

static bool add_system(conversation *talk, json_object *row, osp_error *error) {
    json_object *system = row_filled_field(row, "system");
    return !system || ((is_array(system) || require_text(system, "system", error)) &&
                       conversation_add_text(talk, "system", system, "system", error));
}

// ---- Lists of messages

static bool add_messages(conversation *talk, json_object *list, const char *name, size_t begin,
                         size_t end, osp_error *error) {
    for (size_t i = begin; i < end; i++)
        if (!conversation_add(talk, list_item(list, i), NULL, error))
            return FAIL_WITHIN(error, "%s[%zu]", name, i);
    return true;
}

static bool require_messages(json_object *list, const char *name, osp_error *error) {
    return require_list(list, name, error) &&
           (list_length(list) || FAIL(error, OSP_ERROR_INPUT, "\"%s\" is empty", name));
}

bool row_chat_add_list(conversation *talk, json_object *row, const char *name, osp_error *error) {
    json_object *list = row_field(row, name);
    return require_messages(list, name, error) &&
           add_messages(talk, list, name, 0, list_length(list), error);
}

// If the list has a system message already, the "system" column either repeats or contradicts it.
static bool open_with_system(conversation *talk, json_object *row, json_object *list,
                             const char *name, osp_error *error) {
    json_object *system = row_filled_field(row, "system");
    if (!add_messages(talk, list, name, 0, 1, error))
        return false;
    json_object *message = message_at(talk, 0), *content = row_field(message, "content");
    if (system && message_is_empty(message))
        return (require_text(system, "system", error) &&
                (json_put(message, "content", json_object_get(system)) || FAIL_MEMORY(error)));
    content = has_parts(message) ? row_field(list_item(content, 0), "text") : content;
    return !system || text_holds(content, system) ||
           FAIL(error, OSP_ERROR_INPUT,
                "\"system\" differs from the system message in \"%s\"; keep one of them", name);
}

bool row_chat_from_list(conversation *talk, json_object *row, const char *name, osp_error *error) {
    json_object *list = row_field(row, name);
    if (!require_messages(list, name, error))
        return false;
    bool has_system = speaker_of(list_item(list, 0)) == SPEAKER_SYSTEM;
    return take_arguments(talk, row, error) &&
           (has_system ? open_with_system(talk, row, list, name, error)
                       : add_system(talk, row, error)) &&
           add_history(talk, row, error) &&
           add_messages(talk, list, name, has_system, list_length(list), error);
}

bool row_chat_from_request(conversation *talk, json_object *row, json_object *request,
                           const char *column, osp_error *error) {
    return take_arguments(talk, row, error) && add_system(talk, row, error) &&
           add_history(talk, row, error) &&
           conversation_add_text(talk, "user", request, column, error);
}

// ---- Defaults

static bool has_system(json_object *row) {
    static const char *const lists[] = {"messages", "conversations", "prompt", "history"};
    bool found = row_filled_field(row, "system");
    for (int i = 0; i < COUNT_OF(lists); i++) {
        json_object *list = row_field(row, lists[i]);
        found |= list_length(list) && speaker_of(list_item(list, 0)) == SPEAKER_SYSTEM;
    }
    return found;
}

// What is no object is left for take_variables to refuse.
static bool add_variables(json_object *row, json_object *variables, allowance *memory,
                          osp_error *error) {
    json_object *own = row_filled_field(row, "chat_template_kwargs"), *both;
    json_object_iter field;
    if (own && !is_object(own))
        return true;
    bool ok = object_copy(variables, true, memory, &both, error);
    if (ok && own) {
        json_object_object_foreachC(own, field) {
            ok = ok && (!field.val || object_share(both, field.key, field.val, memory, error));
        }
    }
    return (json_put(row, "chat_template_kwargs", both) || FAIL_MEMORY(error)) && ok;
}

bool row_add_defaults(json_object **row, json_object *system, json_object *variables,
                      allowance *memory, osp_error *error) {
    system = system && !has_system(*row) ? system : NULL;
    if (!system && !variables)
        return true;
    json_object *given = *row;
    const bool ok =
        object_copy(given, true, memory, row, error) &&
        (!system || json_put(*row, "system", json_object_get(system)) || FAIL_MEMORY(error)) &&
        (!variables || add_variables(*row, variables, memory, error));
    json_object_put(given);
    return ok;
}
