// Times a GPU through the public calls alone, from the host. So a time includes a launch, and there is no limit to
// compare with.
#include "machine.h"

#include "harness/arena.h"

#include <omp.h>

static int time_calls(const ak_context *context, job *j, double budget, double *seconds, int most) {
    int runs = 0;
    for (double spent = 0; runs < most && (spent < budget || runs < 3); spent += seconds[runs++]) {
        double start = omp_get_wtime();
        j->run(context, j, NULL);
        must(ak_synchronize(context, NULL));
        seconds[runs] = omp_get_wtime() - start;
    }
    return runs;
}

machine plain_machine(void) { return (machine){.time = time_calls}; }
