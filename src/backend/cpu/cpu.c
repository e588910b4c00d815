#include "backend/cpu/cpu.h"

#include <stdlib.h>
#include <strings.h>

enum { TASK_ELEMENTS = 16 * 1024, TASKS_PER_THREAD = 4 };

typedef struct {
    cpu_range_task *task;
    const void *job;
    int64_t count, step;
} split_job;

static void run_range(void *context, int64_t task, int thread) {
    (void)thread;
    const split_job *split = context;
    split->task(split->job, task * split->step, min64((task + 1) * split->step, split->count));
}

void cpu_split(backend *self, int64_t count, int64_t unit, int64_t elements, cpu_range_task *task,
               const void *job) {
    cpu_backend *cpu = cpu_of(self);
    int64_t tasks =
        min64(count * elements / TASK_ELEMENTS, (int64_t)self->threads * TASKS_PER_THREAD);
    if (tasks <= 1 || self->threads == 1) {
        task(job, 0, count);
        return;
    }
    split_job split = {task, job, count, round_up(divide_up(count, tasks), unit)};
    pool_run(cpu->pool, divide_up(count, split.step), run_range, &split);
}

typedef struct {
    cpu_scratch_task *task;
    const void *job;
    char *memory;
    int64_t count, parts, bytes;
} scratch_job;

// Ops expect floats there, and no product's number.
static void run_in_scratch(void *context, int64_t part, int thread) {
    (void)thread;
    const scratch_job *self = context;
    char *scratch = self->memory + part * self->bytes;
    for (int64_t index = part; index < self->count; index += self->parts)
        self->task(self->job, index, scratch);
    memset(scratch, 0, (size_t)self->bytes);
}

void cpu_run_in_scratch(backend *self, int64_t count, int64_t bytes, cpu_scratch_task *task,
                        const void *job) {
    cpu_backend *cpu = cpu_of(self);
    bytes = round_up(bytes, CACHE_LINE_BYTES);
    const int64_t fit = self->threads * (int64_t)sizeof(cpu_scratch) / max64(bytes, 1);
    const int64_t parts = min64(min64(count, self->threads), fit);
    if (parts > 1)
        pool_run(cpu->pool, parts, run_in_scratch,
                 &(scratch_job){task, job, (char *)cpu->scratch, count, parts, bytes});
}

static void cpu_close(backend *self) {
    cpu_backend *cpu = cpu_of(self);
    pool_close(cpu->pool);
    arena_unmap(&cpu->memory);
    free(cpu);
}

static dtype nearest_in_speed(dtype type) {
    if (!dtype_is_gguf_block(type))
        return type;
    return dtype_row_bytes(type, SUPER_BLOCK) < SUPER_BLOCK ? DTYPE_INT4 : DTYPE_INT8;
}

int64_t cpu_thread_bytes(void) {
    return round_up(sizeof(cpu_scratch), PAGE_BYTES) + POOL_STACK_BYTES;
}

backend *cpu_backend_open_level(const cpu_level *level, int threads, osp_error *error) {
    cpu_backend *cpu = calloc(1, sizeof *cpu);
    if (!cpu) {
        (void)FAIL_MEMORY(error);
        return NULL;
    }
    cpu->pool = pool_open(threads, error);
    if (!cpu->pool || !arena_map(&cpu->memory, threads * (int64_t)sizeof(cpu_scratch), error)) {
        cpu_close(&cpu->base);
        return NULL;
    }
    cpu->has_dot_extension = level->has_dot_extension && level->has_dot_extension();
    cpu->scratch = ARENA_ARRAY(&cpu->memory, cpu_scratch, threads);
    cpu->base = (backend){
        .ops = *level->ops,
        .name = level->backend_name,
        .threads = threads,
        .host_bytes = threads * cpu_thread_bytes(),
        .close = cpu_close,
    };
    for (int type = 0; type < COUNT_OF(level->thread_flops); type++)
        cpu->base.flops[type] = threads * level->thread_flops[nearest_in_speed(type)];
    return &cpu->base;
}

static const cpu_level *choose_level(const char *wanted, osp_error *error) {
    static const cpu_level *const best_first[] = {&cpu_level_avx512, &cpu_level_avx512_vnni,
                                                  &cpu_level_avx2, &cpu_level_neon,
                                                  &cpu_level_portable};
    bool any = !wanted || !*wanted;
    for (int i = 0; i < COUNT_OF(best_first); i++) {
        const cpu_level *level = best_first[i];
        if (!any && strcasecmp(wanted, level->name) != 0)
            continue;
        if (level->is_supported && level->is_supported())
            return level;
        if (!any) {
            error_set(error, OSP_ERROR_USAGE,
                      "OVERSPILL_CPU is '%s', but this CPU lacks that level's instructions",
                      wanted);
            return NULL;
        }
    }
    error_set(error, OSP_ERROR_USAGE,
              "OVERSPILL_CPU is '%s', which is not portable, avx2, avx512-vnni, avx512 or neon",
              wanted);
    return NULL;
}

backend *cpu_backend_open(int threads, osp_error *error) {
    const cpu_level *level = choose_level(getenv("OVERSPILL_CPU"), error);
    return level ? cpu_backend_open_level(level, threads, error) : NULL;
}
