// Linked into a copy of the command, forecast_overspill, for dry runs. The products that a forecast
// times are not computed: they advance the clock as on a machine of a known speed.
// With CORES in the environment, that machine has so many.
#include "backend/backend.h"
#include "base/machine.h"
#include "base/observer.h"

#include <math.h>
#include <stdlib.h>

#define MULTIPLICATIONS_PER_SECOND 1e11
#define WEIGHTS_PER_SECOND 1e10 // as fast as memory delivers them

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's --wrap gives these names
__typeof__(cpu_backend_open) __real_cpu_backend_open, __wrap_cpu_backend_open;
__typeof__(monotonic_seconds) __wrap_monotonic_seconds;
__typeof__(machine_measure) __real_machine_measure, __wrap_machine_measure;

static _Thread_local double now;

// Reading it takes time too, or an idle thread would spin for ever.
double __wrap_monotonic_seconds(void) {
    return now += 1e-6;
}

static void pretend_products(backend *device, const weight_product *products, int count) {
    (void)device;
    for (const weight_product *each = products; each < products + count; each++)
        now += (double)(each->a.columns * each->c.columns) *
               fmax((double)each->c.rows / MULTIPLICATIONS_PER_SECOND, 1 / WEIGHTS_PER_SECOND);
}

backend *__wrap_cpu_backend_open(int threads, osp_error *error) {
    backend *device = __real_cpu_backend_open(threads, error);
    if (device)
        device->ops.matmul_group = pretend_products;
    return device;
}

machine __wrap_machine_measure(void) {
    machine here = __real_machine_measure();
    const char *cores = getenv("CORES");
    here.cores = cores ? (int)strtol(cores, NULL, 10) : here.cores;
    return here;
}
// NOLINTEND(bugprone-reserved-identifier)
