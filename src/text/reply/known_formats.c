// The families whose folders have no response_template. Beside the keys of one, these have
// "needs_tools" for a call that has no mark; and among content_args "strict", for which text
// between the tags makes a call malformed, "guess", for which a value of no declared type may be
// JSON, and "lines", for Python calls without a list around them. A call needs no transform: see
// calls.c.
#include "text/reply/format.h"

#include "base/sizes.h"

// A JSON text, written as C tokens.
#define JSON(...) #__VA_ARGS__

// clang-format off
const known_format known_formats[] = {
    // ---- Reasoning
    {"<|channel|>", "<|channel|>", NULL, JSON([ // gpt-oss
         {"name": "tool_calls", "content": "json", "close": ["<|call|>", "<|end|>"],
          "open_pattern": "(?:<\\|start\\|>assistant)?(?: ?to=(?:functions\\.)?(?P<name>[^\\s<]+)\\s*<\\|channel\\|>|<\\|channel\\|>\\w+ to=(?:functions\\.)?(?P<name>[^\\s<]+))[^<]*(?:<\\|constrain\\|>[^<]*)?<\\|message\\|>"},
         {"name": "reasoning_content", "close": "<|end|>", "join": "\n\n",
          "open_pattern": "(?:<\\|start\\|>assistant)?<\\|channel\\|>analysis<\\|message\\|>"},
         {"name": "content", "close": "<|end|>", "join": "\n\n",
          "open_pattern": "(?:<\\|start\\|>assistant)?<\\|channel\\|>[^<]*(?:<\\|constrain\\|>[^<]*)?<\\|message\\|>"}]),
     {"<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant",
      "<|channel|>final<|message|>", "<|channel|>commentary"}},
    {"<|channel>thought", NULL, NULL, JSON([ // Gemma 4
         {"name": "reasoning_content", "open_pattern": "<\\|channel>(?:thought\\n)?", "close": "<channel|>"}]),
     {.reasoning_open = "<|channel>", .reasoning_close = "<channel|>"}},
    {"<|channel>", "<|channel>", "<|channel>thought", JSON([ // its tokens, under another template
         {"name": "reasoning_content", "open": "<|channel>", "close": "<channel|>"}]),
     {.reasoning_open = "<|channel>", .reasoning_close = "<channel|>"}},
    {"[THINK]", "[THINK]", NULL, JSON([ // Mistral
         {"name": "reasoning_content", "open": "[THINK]", "close": "[/THINK]"}]),
     {.reasoning_open = "[THINK]", .reasoning_close = "[/THINK]"}},
    {"think>", NULL, NULL, JSON([ // Qwen, SmolLM3, DeepSeek, GLM, OLMo 3, Granite 3, Phi-4
         {"name": "reasoning_content", "open": "<think>", "close": "</think>"}]),
     {.reasoning_open = "<think>", .reasoning_close = "</think>"}},
    {"<response>", NULL, NULL, JSON([ // Granite 3
         {"name": "content", "open": "<response>", "close": "</response>"}]),
     {0}},

    // ---- Calls
    {"<function=", NULL, NULL, JSON([ // Qwen3-Coder, Qwen3.5
         {"name": "tool_calls", "content": "xml-inline",
          "open_pattern": "\\s*<tool_call>\\s*<function=(?P<name>[^>\\n]+)>",
          "close_pattern": "</function>\\s*</tool_call>",
          "content_args": {"strict": true, "tag_pattern": "<parameter=(?P<key>[^>\\n]+)>\\n?(?P<value>.*?)\\n?</parameter>"}}]),
     {.call_open = "<tool_call>"}},
    {"<arg_key>", NULL, NULL, JSON([ // GLM
         {"name": "tool_calls", "content": "xml-inline",
          "open_pattern": "\\s*<tool_call>(?P<name>[^<\\s]+)", "close": "</tool_call>",
          "content_args": {"strict": true, "guess": true, "tag_pattern": "<arg_key>(?P<key>[^<]+)</arg_key>\\s*<arg_value>(?P<value>.*?)</arg_value>"}}]),
     {.call_open = "<tool_call>"}},
    {"<tool_call>", NULL, "<arg_key>", JSON([ // Qwen, SmolLM3, Granite 4
         {"name": "tool_calls", "content": "json", "open_pattern": "\\s*<tool_call>", "close": "</tool_call>"}]),
     {.call_open = "<tool_call>"}},
    {"<|tool_call>", NULL, NULL, JSON([ // Gemma 4
         {"name": "tool_calls", "content": "json",
          "open_pattern": "<\\|tool_call>call:(?P<name>[\\w.:-]+)", "close": "<tool_call|>",
          "content_args": {"unquoted_keys": true, "string_delims": [["<|\"|>", "<|\"|>"]]}}]),
     {.call_open = "<|tool_call>"}},
    {"<|tool_call|>", "<|tool_call|>", NULL, JSON([ // Granite 3 and Phi-4-mini, which also write other marks
         {"name": "tool_calls", "content": "json", "close": "<|/tool_call|>",
          "open_pattern": "<\\|tool_call\\|>|\\A(?:<tool_call>|functools)(?=\\[)"}]),
     {.call_open = "<|tool_call|>"}},
    {"[TOOL_CALLS]", NULL, NULL, JSON([ // Mistral, old and new
         {"name": "tool_calls", "content": "json", "close_pattern": "(?=\\[TOOL_CALLS\\])",
          "open_pattern": "\\[TOOL_CALLS\\](?:\\s*(?P<name>[^\\[\\s]+)(?:\\[CALL_ID\\][^\\[]*)?\\[ARGS\\])?"}]),
     {.call_open = "[TOOL_CALLS]"}},
    {"\"parameters\": dictionary", NULL, NULL, JSON([ // Llama 3
         {"name": "tool_calls", "content": "json", "needs_tools": true,
          "open_pattern": "(?:\\A|<\\|python_tag\\|>)\\s*(?=\\{\\s*\"(?:name|type)\")"}]),
     {.call_open = "<|python_tag|>"}},
    {"<function_calls>", NULL, NULL, JSON([ // OLMo 3
         {"name": "tool_calls", "content": "python-call-list", "content_args": {"lines": true},
          "open_pattern": "\\s*<function_calls>", "close": "</function_calls>"}]),
     {.call_open = "<function_calls>"}},
    {"<|tool_call_start|>", NULL, NULL, JSON([ // LFM2
         {"name": "tool_calls", "content": "python-call-list",
          "open": "<|tool_call_start|>", "close": "<|tool_call_end|>"}]),
     {.call_open = "<|tool_call_start|>"}},
    {"<｜tool▁call▁begin｜>", NULL, NULL, JSON([ // DeepSeek V3, R1 and V3.1
         {"name": "tool_calls", "content": "json",
          "open_pattern": "\\s*(?:<｜tool▁calls▁begin｜>)?<｜tool▁call▁begin｜>(?:function<｜tool▁sep｜>(?P<name>[^\\n{]+)\\n```json\\n|(?P<name>[^<]+)<｜tool▁sep｜>)",
          "close_pattern": "(?:\\n```)?<｜tool▁call▁end｜>(?:\\s*<｜tool▁calls▁end｜>)?"}]),
     {.call_open = "<｜tool▁calls▁begin｜>"}},
    {"｜DSML｜", NULL, NULL, JSON([ // DeepSeek V3.2 and later
         {"name": "tool_calls", "content": "xml-inline",
          "open_pattern": "\\s*(?:<｜DSML｜ ?\\w*calls>\\s*)?<｜DSML｜ ?invoke name=\"(?P<name>[^\"]+)\">",
          "close_pattern": "</｜DSML｜ ?invoke>(?:\\s*</｜DSML｜ ?\\w*calls>)?",
          "content_args": {"strict": true, "value_parser_by": {"group": "string", "parsers": {"false": {"name": "json"}}},
              "tag_pattern": "<｜DSML｜ ?parameter name=\"(?P<key>[^\"]+)\" string=\"(?P<string>true|false)\">(?P<value>.*?)</｜DSML｜ ?parameter>"}}]),
     {.call_open = "<｜DSML｜"}},
};

const char unannounced_reasoning[] = JSON([
    {"name": "reasoning_content", "open_pattern": "\\A\\s*<think>", "close_pattern": "</think>\\s*"}]);
const char plain_content[] = JSON([{"name": "content", "content_args": {"strip": false}}]);
const char stripped_content[] = JSON([{"name": "content"}]);
// clang-format on

const int known_format_count = COUNT_OF(known_formats);

// Where thinking is off, some prompts end in a lone </think>. Under any other template, only a
// <think> at the very end is noticed.
const char known_anchors[] =
    "(?:<\\|im_start\\|>assistant(?:\\n|<\\|im_sep\\|>)|<\\|start\\|>assistant|<\\|assistant\\|>"
    "|assistant<\\|end_of_role\\|>|assistant<\\|end_header_id\\|>\\n\\n|\\[/INST\\]"
    "|\\[/TOOL_RESULTS\\]|<｜Assistant｜>|<｜tool▁outputs?▁end｜>|</function_results>"
    "|<\\|turn>model\\n|<tool_response\\|>)(?:\\s*</think>)?|(?=<think>\\s*\\z)";
