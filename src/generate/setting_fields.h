// The fields of a row that are settings, in the forms in which files and programs write them.
#pragma once

#include "generate/rules.h"
#include "text/allowance.h"

// Fills in rules->asked, with each value under its usual name and in its JSON type, and sets the
// rules that are a plain number or switch.
bool setting_fields_take(request_rules *rules, json_object *row, allowance *memory,
                         osp_error *error);
// Fails with "NAME is VALUE, but must be RULE".
bool setting_refuse(const char *name, json_object *value, const char *rule, osp_error *error);
