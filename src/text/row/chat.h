// The conversation of a whole row: its messages, and the columns beside them.
#pragma once

#include "text/chat/conversation.h"

// Whether the row has a "system" or a "history" that `text`, if given, does not hold already.
// Returns that column's name, or NULL.
const char *row_context_column(json_object *row, json_object *text);

// Replaces *row, a reference, by one that has this "system" unless it has a system message, and
// these chat_template_kwargs beneath its own. Either may be NULL.
bool row_add_defaults(json_object **row, json_object *system, json_object *variables,
                      allowance *memory, osp_error *error);

// Each adds "system" and "history" first, and takes the row's tools, documents and
// chat_template_kwargs.

// The list of messages in the field `name`.
bool row_chat_from_list(conversation *talk, json_object *row, const char *name, osp_error *error);
// One message of the user. `column` names it in errors.
bool row_chat_from_request(conversation *talk, json_object *row, json_object *request,
                           const char *column, osp_error *error);

bool row_chat_add_list(conversation *talk, json_object *row, const char *name, osp_error *error);
