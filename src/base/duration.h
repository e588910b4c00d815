#pragma once

typedef struct {
    char text[48];
} duration_text;

// Three digits, such as "2.68 hours". Use as duration_format(seconds).text within one expression.
duration_text duration_format(double seconds);
