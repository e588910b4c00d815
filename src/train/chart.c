#include "train/chart.h"

#include "base/decimal.h"
#include "base/sizes.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>

enum { WIDTH = 800, HEIGHT = 540, LEFT = 72, RIGHT = WIDTH - 28, TITLE_RISE = 12 };

static const char loss_color[] = "#2563eb", eval_color[] = "#d9480f", rate_color[] = "#0b7a55";

// Maps values to pixels, with a tick at each multiple of `tick`.
typedef struct {
    double low, high, tick;
    int low_pixel, high_pixel;
} axis;

typedef struct {
    axis x, y;
    buffer *svg;
} panel;

static void merge_into(chart_point *point, chart_point other) {
    if (!other.count)
        return;
    point->lowest = point->count ? fmin(point->lowest, other.lowest) : other.lowest;
    point->highest = point->count ? fmax(point->highest, other.highest) : other.highest;
    point->step_sum += other.step_sum;
    point->value_sum += other.value_sum;
    point->count += other.count;
}

static void halve(chart_series *series) {
    for (int i = 1; i < CHART_POINTS; i++) {
        merge_into(&series->points[i / 2], series->points[i]);
        series->points[i] = (chart_point){0};
    }
    series->doublings++;
}

void chart_add(chart *self, chart_series *series, int64_t step, double value) {
    self->last_step = max64(self->last_step, step);
    if (step < 0 || !(fabs(value) <= FLT_MAX))
        return;
    while (step >> series->doublings >= CHART_POINTS)
        halve(series);
    merge_into(&series->points[step >> series->doublings],
               (chart_point){(double)step, value, value, value, 1});
    series->latest = value;
}

// 1, 2 or 5 times a power of ten, so that `span` takes at most `ticks` of them.
static double choose_tick(double span, int ticks) {
    double least = span / ticks, power = pow(10, floor(log10(least)));
    return power * (least <= power ? 1 : least <= 2 * power ? 2 : least <= 5 * power ? 5 : 10);
}

static axis value_axis(chart_point extent, int ticks, int top, int bottom) {
    double span = fmax(extent.highest - extent.lowest, fabs(extent.highest) / 100);
    double tick = choose_tick(span > FLT_MIN ? span : 1, ticks);
    double low = floor(extent.lowest / tick) * tick;
    return (axis){low, fmax(ceil(extent.highest / tick) * tick, low + tick), tick, bottom, top};
}

static chart_point extent_of(const chart_series *series) {
    chart_point all = {0};
    for (int i = 0; i < CHART_POINTS; i++)
        merge_into(&all, series->points[i]);
    return all;
}

static decimal_text pixel(const axis *along, double value) {
    double share = (value - along->low) / (along->high - along->low);
    return decimal_round(along->low_pixel + share * (along->high_pixel - along->low_pixel), 4);
}

static int count_ticks(const axis *along) {
    return (int)((along->high - along->low) / along->tick + 1e-6) + 1;
}

static void draw_grid(const panel *self) {
    const axis *x = &self->x, *y = &self->y;
    for (int i = 0; i < count_ticks(y); i++) {
        double value = y->low + i * y->tick;
        buffer_format(self->svg,
                      "<path d='M%d %sH%d' stroke='#e2e5e9'/>"
                      "<text x='%d' y='%s' dy='4' text-anchor='end'>%s</text>\n",
                      LEFT, pixel(y, value).text, RIGHT, LEFT - 8, pixel(y, value).text,
                      decimal_round(value, 6).text);
    }
    for (int i = 0; i < count_ticks(x); i++)
        buffer_format(self->svg,
                      "<path d='M%s %dv5' stroke='#9aa1a9'/>"
                      "<text x='%s' y='%d' text-anchor='middle'>%.0f</text>\n",
                      pixel(x, i * x->tick).text, y->low_pixel, pixel(x, i * x->tick).text,
                      y->low_pixel + 19, i * x->tick);
}

static void add_vertex(const panel *self, const chart_point *point, double value) {
    buffer_format(self->svg, "%s,%s ", pixel(&self->x, point->step_sum / (double)point->count).text,
                  pixel(&self->y, value).text);
}

// The spread of the steps that each point covers, so that a spike never vanishes in a mean.
static void draw_band(const panel *self, const chart_series *series, const char *color) {
    buffer_format(self->svg, "<polygon fill='%s' fill-opacity='.2' points='", color);
    for (int i = 0; i < CHART_POINTS; i++)
        if (series->points[i].count)
            add_vertex(self, &series->points[i], series->points[i].highest);
    for (int i = CHART_POINTS - 1; i >= 0; i--)
        if (series->points[i].count)
            add_vertex(self, &series->points[i], series->points[i].lowest);
    buffer_append_text(self->svg, "'/>\n");
}

static void draw_series(const panel *self, const chart_series *series, const char *color) {
    enum { MOST_DOTS = 40 };
    int64_t values = extent_of(series).count;
    if (!values)
        return;
    if (series->doublings)
        draw_band(self, series, color);
    buffer_format(self->svg,
                  "<polyline fill='none' stroke='%s' stroke-width='1.5' stroke-linejoin='round' "
                  "points='",
                  color);
    for (const chart_point *point = series->points; point < series->points + CHART_POINTS; point++)
        if (point->count)
            add_vertex(self, point, point->value_sum / (double)point->count);
    buffer_append_text(self->svg, "'/>\n");
    for (const chart_point *point = series->points; point < series->points + CHART_POINTS; point++)
        if (point->count && values <= MOST_DOTS)
            buffer_format(self->svg, "<circle cx='%s' cy='%s' r='2.5' fill='%s'/>\n",
                          pixel(&self->x, point->step_sum / (double)point->count).text,
                          pixel(&self->y, point->value_sum / (double)point->count).text, color);
}

static void draw_title(const panel *self, int x, const char *title, const chart_series *series,
                       const char *color) {
    buffer_format(self->svg, "<text x='%d' y='%d' fill='%s' font-size='14' font-weight='bold'>%s",
                  x, self->y.high_pixel - TITLE_RISE, color, title);
    if (extent_of(series).count)
        buffer_format(self->svg, ": %s", decimal_round(series->latest, 4).text);
    buffer_append_text(self->svg, "</text>\n");
}

static void draw_losses(const chart *self, axis steps, buffer *svg) {
    chart_point extent = extent_of(&self->loss), eval_extent = extent_of(&self->eval_loss);
    merge_into(&extent, eval_extent);
    panel losses = {steps, value_axis(extent, 7, 40, 320), svg};
    draw_grid(&losses);
    draw_series(&losses, &self->loss, loss_color);
    draw_series(&losses, &self->eval_loss, eval_color);
    draw_title(&losses, LEFT, "Training loss", &self->loss, loss_color);
    if (eval_extent.count)
        draw_title(&losses, LEFT + 220, "Evaluation loss", &self->eval_loss, eval_color);
}

static void draw_rates(const chart *self, axis steps, buffer *svg) {
    chart_point extent = extent_of(&self->learning_rate);
    extent.lowest = 0;
    panel rates = {steps, value_axis(extent, 4, 385, 495), svg};
    draw_grid(&rates);
    draw_series(&rates, &self->learning_rate, rate_color);
    draw_title(&rates, LEFT, "Learning rate", &self->learning_rate, rate_color);
}

void chart_write_svg(const chart *self, buffer *svg) {
    double last = (double)max64(1, self->last_step);
    axis steps = {0, last, fmax(1, choose_tick(last, 8)), LEFT, RIGHT};
    buffer_format(svg,
                  CHART_OPENING
                  "width='%d' height='%d' "
                  "viewBox='0 0 %d %d' font-family='sans-serif' font-size='12' fill='#495057'>\n"
                  "<title>Loss and learning rate up to step %" PRId64 "</title>\n"
                  "<rect width='100%%' height='100%%' fill='#fff'/>\n",
                  WIDTH, HEIGHT, WIDTH, HEIGHT, self->last_step);
    draw_losses(self, steps, svg);
    draw_rates(self, steps, svg);
    buffer_format(svg, "<text x='%d' y='%d' text-anchor='middle'>Step</text>\n</svg>\n",
                  (LEFT + RIGHT) / 2, HEIGHT - 8);
}
