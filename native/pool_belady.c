/* Belady's policy for a pool. Cached experts whose next use is in the same batch have the same size and are equally
 * useful, so only their number is stored; those not evicted by the time of that batch are its hits. An expert that is
 * never used again would be evicted first anyway, so it is dropped at once. */
#include <stdlib.h>

#include "batches.h"

#define LEVELS 6 /* of 64 bits each, for 2^32 batches */

/* A set of batch numbers with a fast maximum: a hierarchy of bitmaps, in which a bit says whether the corresponding
   word one level below is non-zero. */
typedef struct {
    uint64_t *words[LEVELS];
    int levels;
} BatchSet;

static inline void add(BatchSet *set, size_t batch) {
    for (int level = 0; level < set->levels; level++, batch /= 64) set->words[level][batch / 64] |= 1ull << batch % 64;
}

static inline void drop(BatchSet *set, size_t batch) {
    uint64_t emptied = 1;
    for (int level = 0; level < set->levels; level++, batch /= 64)
        emptied = !(set->words[level][batch / 64] &= ~(emptied << batch % 64));
}

/* The highest batch number in the set. The set is never empty: it always holds 0, which stands for "never again". */
static inline uint32_t furthest(const BatchSet *set) {
    size_t batch = 0;
    for (int level = set->levels; level--;) batch = batch * 64 + 63 - (size_t)__builtin_clzll(set->words[level][batch]);
    return (uint32_t)batch;
}

/* For each lookup, the number of the next batch that uses the same expert, or 0. Batches are numbered from 1. */
static uint32_t *look_ahead(Batches batches, size_t lookups) {
    uint32_t *next = calloc(1 + lookups, sizeof *next);
    size_t *last = calloc(pool_experts(&batches), sizeof *last), lookup = 0;
    for (uint32_t batch = 1; next && last && next_batch(&batches); batch++) {
        size_t *of_layer = last + first_key(&batches);
        for (size_t each = 0; each < batches.count; each++) {
            next[of_layer[batches.ids[each]]] = batch;
            of_layer[batches.ids[each]] = ++lookup;
        }
    }
    if (!last) free(next), next = NULL;
    free(last);
    return next;
}

bool pool_belady(Batches batches) {
    const PoolJob *job = batches.job;
    const uint64_t *sizes = job->sizes + batches.first_layer;
    size_t most = (size_t)job->tokens * batches.layers;
    uint32_t *next = look_ahead(batches, most * job->top_k);
    uint16_t *waiting = calloc(1 + most, sizeof *waiting);
    bool enough = next && waiting;
    BatchSet set = {0};
    for (size_t highest = most; highest; highest /= 64)
        enough &= (set.words[set.levels++] = calloc(highest / 64 + 1, sizeof **set.words)) != NULL;
    if (enough) add(&set, 0);

    batches.stamp = most; /* above the stamps that the look-ahead left in `seen` */
    uint64_t used = 0;    /* the bytes of the cached experts */
    size_t lookup = 0;
    for (uint32_t batch = 1; enough && next_batch(&batches); batch++) {
        count_batch(&batches, waiting[batch]);
        used += (batches.count - waiting[batch]) * batches.size;
        for (uint32_t victim; used > job->budget && (victim = furthest(&set)) > batch;) {
            used -= sizes[(victim - 1) % batches.layers];
            if (!--waiting[victim]) drop(&set, victim);
        }
        update_peak(&batches, used);
        for (size_t each = 0; each < batches.count; each++) {
            uint32_t wanted = next[++lookup];
            waiting[wanted]++;
            add(&set, wanted);
            used -= wanted ? 0 : batches.size;
        }
    }
    free(next);
    free(waiting);
    while (set.levels) free(set.words[--set.levels]);
    return enough;
}
