/* Runs one shared pool, or the pools of the layers one after another. */
#include <stdlib.h>

#include "batches.h"

Status pool_run(const PoolJob *job) {
    bool (*replay)(Batches) = job->policy == POLICY_LRU ? pool_lru : job->policy == POLICY_LFU ? pool_lfu : pool_belady;
    uint32_t layers = job->shared ? job->layers : 1;
    bool enough = true;
    for (uint32_t first = 0; first < job->layers && enough && !*job->stop; first += layers) {
        Batches batches = {.job = job, .first_layer = first, .layers = layers, .layer = layers};
        batches.ahead = PREFETCH_RECORDS * sizeof *job->ids * job->stride * (job->layers / layers);
        batches.seen = calloc(job->experts, sizeof *batches.seen);
        batches.room = calloc(job->experts + 1, sizeof *batches.room);
        enough = batches.seen && batches.room && replay(batches);
        free(batches.seen);
        free(batches.room);
    }
    return !enough ? STATUS_NO_MEMORY : *job->stop ? STATUS_STOPPED : STATUS_DONE;
}
