#include "text/tokenizer/gguf_splits.h"

#include "base/sizes.h"

#include <string.h>

// The patterns do what llama.cpp does, which is not always what the original tokenizer does. None
// repeats a group that can backtrack, since a long word would then use up the matcher's stack.

#define CONTRACTION "(?:'[sStTmMdD]|'[rRvV][eE]|'[lL][lL])"
#define LEAD "[^\\r\\n\\p{L}\\p{N}]?"
#define SIGNS " ?[^\\s\\p{L}\\p{N}]+"
#define BREAKS "[\\r\\n]*"
#define BLANKS "\\s+(?!\\S)|\\s+"
#define LINES_OR_BLANKS "\\s*[\\r\\n]+|" BLANKS
#define DIGIT "\\p{N}"
#define THREE_DIGITS "\\p{N}{1,3}"
#define THOUSANDS "(?<=\\p{N})\\p{N}{3}|\\p{N}{1,3}(?=(?:\\p{N}{3})*+(?!\\p{N}))" // 1 234 567
#define LINES "[^\\n]+|\\n+"

#define GPT2 "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+|" SIGNS "|" BLANKS
#define GPT4(letters, digits)                                                                      \
    CONTRACTION "|" LEAD letters "|" digits "|" SIGNS BREAKS "|" LINES_OR_BLANKS

// llama.cpp knows the case of ASCII letters alone. Other letters, and marks, count as both.
#define UPPER "[^a-z\\p{N}\\p{P}\\p{S}\\p{Z}\\p{C}]"
#define LOWER "[^A-Z\\p{N}\\p{P}\\p{S}\\p{Z}\\p{C}]"
#define CASED_WORD LEAD "(?:" UPPER "*" LOWER "+|" UPPER "+)"
#define CASELESS_WORD LEAD "[\\p{L}\\p{M}]+" CONTRACTION "?"
#define GPT4O(word, digits) word "|" digits "|" SIGNS "[\\r\\n/]*|" LINES_OR_BLANKS

#define KANA "\\x{3040}-\\x{30ff}"
#define KANJI_AND_KANA "[\\x{4e00}-\\x{9fa5}" KANA "]+"
#define DEEPSEEK_WORD                                                                              \
    "[!-/:-@\\[-`{-~][A-Za-z]+|[^\\r\\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+"
#define DEEPSEEK3 DEEPSEEK_WORD BREAKS "|" LINES_OR_BLANKS
// From U+0800 to the common ideographs, but for white space; and Hangul.
#define DEEPSEEK_SCRIPTS                                                                           \
    "[\\x{800}-\\x{167f}\\x{1681}-\\x{1fff}\\x{200b}-\\x{2027}\\x{202a}-\\x{202e}"                 \
    "\\x{2030}-\\x{205e}\\x{2060}-\\x{2fff}\\x{3001}-\\x{9fa5}\\x{ac00}-\\x{d7ff}]+"
#define DEEPSEEK_SIGNS                                                                             \
    "!-/:-~\\x{ff01}-\\x{ff0f}\\x{ff1a}-\\x{ff5e}\\x{2018}-\\x{201f}\\x{3001}\\x{3002}"
#define DEEPSEEK_LETTERS                                                                           \
    "A-Za-z\\x{b5}\\x{c0}-\\x{d6}\\x{d8}-\\x{f6}\\x{f8}-\\x{1ba}\\x{1bc}-\\x{1bf}"                 \
    "\\x{1c4}-\\x{293}\\x{295}-\\x{2af}\\x{370}-\\x{373}\\x{376}\\x{377}\\x{37b}-\\x{37d}"         \
    "\\x{37f}\\x{386}\\x{388}-\\x{38a}\\x{38c}\\x{38e}-\\x{3a1}\\x{3a3}-\\x{3f5}"                  \
    "\\x{3f7}-\\x{481}\\x{48a}-\\x{52f}\\x{531}-\\x{556}\\x{10a0}-\\x{10c5}\\x{13a0}-\\x{13f5}"    \
    "\\x{13f8}-\\x{13fd}\\x{1c90}-\\x{1cba}\\x{1cbd}-\\x{1cbf}\\x{1d00}-\\x{1d2b}"                 \
    "\\x{1d6b}-\\x{1d77}\\x{1d79}-\\x{1d9a}\\x{1e00}-\\x{1f15}\\x{1f18}-\\x{1f1d}"                 \
    "\\x{1f20}-\\x{1f45}\\x{1f48}-\\x{1f4d}\\x{1f50}-\\x{1f57}\\x{1f59}\\x{1f5b}\\x{1f5d}"         \
    "\\x{1f5f}-\\x{1f7d}\\x{1f80}-\\x{1fb4}\\x{1fb6}-\\x{1fbc}\\x{1fbe}\\x{1fc2}-\\x{1fc4}"        \
    "\\x{1fc6}-\\x{1fcc}\\x{1fd0}-\\x{1fd3}\\x{1fd6}-\\x{1fdb}\\x{1fe0}-\\x{1fec}"                 \
    "\\x{1ff2}-\\x{1ff4}\\x{1ff6}-\\x{1ffc}\\x{2102}\\x{2107}\\x{210a}-\\x{2113}\\x{2115}"         \
    "\\x{2119}-\\x{211d}\\x{2124}\\x{2126}\\x{2128}\\x{212a}-\\x{212d}\\x{212f}-\\x{2134}"         \
    "\\x{2139}\\x{213c}-\\x{213f}\\x{2145}-\\x{2149}\\x{214e}\\x{2183}\\x{2184}"                   \
    "\\x{2c00}-\\x{2c7b}\\x{2c7e}-\\x{2ce4}\\x{2ceb}-\\x{2cee}\\x{2cf2}\\x{2cf3}"                  \
    "\\x{a640}-\\x{a66d}\\x{a680}-\\x{a69b}\\x{a722}-\\x{a76f}\\x{a771}-\\x{a787}"                 \
    "\\x{a78b}-\\x{a78e}\\x{ab70}-\\x{abbf}\\x{fb00}-\\x{fb06}\\x{fb13}-\\x{fb17}"                 \
    "\\x{ff21}-\\x{ff3a}\\x{ff41}-\\x{ff5a}\\x{10400}-\\x{1044f}\\x{104b0}-\\x{104d3}"             \
    "\\x{104d8}-\\x{104fb}\\x{10c80}-\\x{10cb2}\\x{10cc0}-\\x{10cf2}\\x{118a0}-\\x{118df}"         \
    "\\x{1e900}-\\x{1e943}"
#define BLOOM " ?[^(\\s|.,!?\\x{2026}\\x{3002}\\x{ff0c}\\x{3001}\\x{964}\\x{6d4}\\x{60c})]+"
#define HAN                                                                                        \
    "\\x{3400}-\\x{4dbf}\\x{4e00}-\\x{9fff}\\x{f900}-\\x{faff}\\x{20000}-\\x{2a6df}"               \
    "\\x{2a700}-\\x{2ebef}\\x{2f800}-\\x{2fa1f}"
#define YOUTU_SCRIPTS                                                                              \
    "[\\x{ac00}-\\x{d7a3}\\x{3131}-\\x{318e}]+|[\\x{ff01}\\x{2026}\\x{201c}\\x{201d}\\x{2018}"     \
    "\\x{2019}\\x{2014}\\x{ff1a}\\x{ff1b}\\x{ff0c}\\x{3001}-\\x{303f}\\x{fe30}-\\x{fe4f}]+|"       \
    "[\\x{3105}-\\x{312f}]+|" KANJI_AND_KANA
#define ASIAN_SCRIPTS                                                                              \
    "[\\x{3400}-\\x{4dbf}\\x{4e00}-\\x{faff}" KANA "\\x{ff65}-\\x{ff9f}"                           \
    "\\x{2f00}-\\x{2fdf}\\x{e40}-\\x{eff}\\x{1780}-\\x{17ff}\\x{1000}-\\x{109f}"                   \
    "\\x{1100}-\\x{11ff}]+"
#define HALVING_BLANKS                                                                             \
    "(?:\\s{512}|\\s{256}|\\s{128}|\\s{64}|\\s{32}|\\s{16}|\\s{8}|\\s{4}|\\s{1,2})(?!\\S)|\\s"

// NOLINTBEGIN(bugprone-suspicious-missing-comma): patterns are put together from parts
// clang-format off
static const gguf_splits all_splits[] = {
    {"llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 jina-v5-nano lfm2",
     SPLITS_WHOLE_WORDS | SPLITS_ADD_BOS, {GPT4("\\p{L}+", THREE_DIGITS)}},
    {"glm4 glm5", SPLITS_WHOLE_WORDS, {GPT4("\\p{L}+", THREE_DIGITS)}},
    {"dbrx smaug-bpe chatglm-bpe", 0, {GPT4("\\p{L}+", THREE_DIGITS)}},
    {"qwen2 deepseek-r1-qwen kormo f2llmv2 domyn-edge megrez stablelm2 hunyuan solar-open grok-2 "
     "bailingmoe bailingmoe2 llada-moe", 0, {GPT4("\\p{L}+", DIGIT)}},
    {"qwen35", 0, {CONTRACTION "|" LEAD "[\\p{L}\\p{M}]+|" DIGIT "| ?[^\\s\\p{L}\\p{M}\\p{N}]+" BREAKS
                   "|" LINES_OR_BLANKS}},
    {"gpt-2 phi-2 mpt olmo jais trillion granite-docling exaone4 gigachat a.x-4.0 mellum "
     "modern-bert roberta-bpe jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code",
     0, {GPT2}},
    {"smollm starcoder refact command-r codeshell exaone minerva-7b mellum2", 0, {DIGIT, GPT2}},
    {"tekken pixtral", SPLITS_WHOLE_WORDS | SPLITS_ADD_BOS, {GPT4O(CASED_WORD, DIGIT)}},
    {"tekken-num3", SPLITS_WHOLE_WORDS | SPLITS_ADD_BOS, {GPT4O(CASED_WORD, THOUSANDS)}},
    {"gpt-4o llama4 kanana2 talkie minimax-m2", 0, {GPT4O(CASED_WORD CONTRACTION "?", THREE_DIGITS)}},
    {"inkling2 granite-embed-multi-97m", SPLITS_WHOLE_WORDS,
     {GPT4O(CASED_WORD CONTRACTION "?", THREE_DIGITS)}},
    {"gemma4 granite-embed-multi-311m", SPLITS_CHARACTERS | SPLITS_GEMMA, {LINES}},
    {"sarvam-moe domyn-small", SPLITS_CHARACTERS, {LINES}},
    {"deepseek-v3 hunyuan-dense joyai-llm hy_v4", 0, {THREE_DIGITS, KANJI_AND_KANA, DEEPSEEK3}},
    {"deepseek-llm", 0, {"[\\r\\n]", "\\s?[" DEEPSEEK_LETTERS "]+", "\\s?[" DEEPSEEK_SIGNS "]+",
                         "(?<!\\s)\\s++\\z", DEEPSEEK_SCRIPTS, "\\p{N}+"}},
    {"deepseek-coder", 0, {"[\\r\\n]", "\\s?\\p{L}+", "\\s?\\p{P}+", DEEPSEEK_SCRIPTS, DIGIT}},
    {"kimi-k2", 0, {"[" HAN "]+|" LEAD "[^\\P{L}" HAN "]+" CONTRACTION "?|" THREE_DIGITS "|" SIGNS
                    BREAKS "|" LINES_OR_BLANKS}},
    {"bloom poro-chat gpt3-finnish", 0, {BLOOM}},
    {"viking", 0, {BLOOM, DIGIT}},
    {"falcon", 0, {"[\\p{P}$+<=>^~|`]+", GPT2, "[0-9]{3}"}},
    {"default", 0, {"[\\p{P}$+<=>^~|]+", GPT2, "\\p{N}+", "[0-9]{3}"}},
    {"afmoe", SPLITS_FIRST_TRAILS, {THOUSANDS, ASIAN_SCRIPTS, DEEPSEEK3}},
    {"tiny_aya cohere2moe", SPLITS_FIRST_TRAILS, {THOUSANDS, GPT4O(CASELESS_WORD, THREE_DIGITS)}},
    {"superbpe", SPLITS_LAST_LEADS,
     {"\\p{N}+", "(?<=[0-9]{3})[0-9]{3}|[0-9]{3}(?=(?:[0-9]{3})*+(?![0-9]))"}},
    {"chameleon", SPLITS_ADD_BOS, {"<sentinel:[0-9]+>", "IMGIMG[A-I]{1,4}Z", "[\\t\\n]|    |  ", DIGIT,
                                   "[\\p{P}!-/:-@\\[-`{-~]", GPT2}},
    {"exaone-moe", 0, {CONTRACTION "|" LEAD "\\p{L}(?:[\\p{L}\\p{M}]++| \\p{L})*+|" DIGIT "|" SIGNS
                       "[\\r\\n/]?|" LINES_OR_BLANKS}},
    {"flint", 0, {THREE_DIGITS, KANJI_AND_KANA,
                  CASELESS_WORD "| ?[\\p{P}\\p{S}]+" BREAKS "|" LINES_OR_BLANKS}},
    {"jais-2", 0, {CONTRACTION "|" LEAD "\\p{L}+|" THREE_DIGITS "|" SIGNS BREAKS "|\\s*[\\r\\n]+|"
                   HALVING_BLANKS}},
    {"k2-horizon", 0, {GPT4("[\\p{L}\\p{M}\\x{200c}\\x{200d}]+", THREE_DIGITS)}},
    {"laguna", 0, {LINES, GPT4("\\p{L}+", DIGIT)}},
    {"minicpm5", SPLITS_WHOLE_WORDS, {THREE_DIGITS, GPT4("\\p{L}+", "\\p{N}+")}},
    {"seed-coder", 0, {CONTRACTION "|" LEAD "\\p{L}+|" DIGIT "|" SIGNS "|" LINES_OR_BLANKS}},
    {"spark2_5", 0, {THREE_DIGITS, KANJI_AND_KANA, DEEPSEEK_WORD "|[\\r\\n]|" BLANKS, DIGIT}},
    {"ufakzeka", 0, {LEAD "\\p{L}+|" DIGIT "|" SIGNS BREAKS "|" LINES_OR_BLANKS}},
    {"youtu", SPLITS_WHOLE_WORDS, {YOUTU_SCRIPTS, GPT4O(CASELESS_WORD, DIGIT)}},
    {"zonos3", 0, {THREE_DIGITS "| ?[^\\s\\p{L}\\p{N}]{2,}[\\r\\n/]*| +(?!\\S)"}},
};
// clang-format on
// NOLINTEND(bugprone-suspicious-missing-comma)

const gguf_splits *gguf_splits_named(const char *name) {
    for (int i = 0; i < COUNT_OF(all_splits); i++)
        for (const char *at = all_splits[i].names; *at; at += strspn(at, " ")) {
            const size_t bytes = strcspn(at, " ");
            if (bytes == strlen(name) && !memcmp(at, name, bytes))
                return &all_splits[i];
            at += bytes;
        }
    return NULL;
}
