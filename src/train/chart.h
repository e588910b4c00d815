// The chart of a run: loss above, learning rate below. Its size does not grow with the run.
#pragma once

#include "base/buffer.h"

enum { CHART_POINTS = 512 };

typedef struct {
    double step_sum, value_sum, lowest, highest;
    int64_t count;
} chart_point;

// A point sums up a run of steps. When the points run out, neighbours merge.
typedef struct {
    chart_point points[CHART_POINTS];
    int doublings; // a point covers 2^doublings steps
    double latest;
} chart_series;

// Zeroed, it is empty.
typedef struct {
    chart_series loss, eval_loss, learning_rate;
    int64_t last_step;
} chart;

// Step 0 is before the first. A value that is not finite is left out.
void chart_add(chart *self, chart_series *series, int64_t step, double value);
void chart_write_svg(const chart *self, buffer *svg);

// Every chart begins with this.
#define CHART_OPENING "<svg xmlns='http://www.w3.org/2000/svg' "
