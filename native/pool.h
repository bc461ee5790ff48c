/* The interface of the simulator for pools with a budget in bytes. It uses neither Python nor files. */
#ifndef SERVECHECK_POOL_H
#define SERVECHECK_POOL_H

#include "cache.h"

/* The fields of one layer's row in `counts`. A peak is the most bytes that a pool held after evicting. It describes
   the whole pool, so it is stored only in the row of the pool's first layer. */
enum {
    POOL_PROMPT_LOOKUPS, POOL_PROMPT_HITS, POOL_DECODE_LOOKUPS, POOL_DECODE_HITS, POOL_PROMPT_PEAK, POOL_DECODE_PEAK,
    POOL_FIELDS
};

typedef struct {
    const uint16_t *ids; /* [tokens][layers][stride]; only the first top_k count, and ids >= experts are skipped */
    uint32_t tokens, layers, experts, top_k, stride;
    const uint32_t *prompts; /* [prompt_count][first, end]: token ranges, sorted and not overlapping */
    uint32_t prompt_count;
    const uint64_t *sizes; /* by layer: an expert's bytes, above 0 */

    Policy policy;   /* LRU, LFU or Belady */
    uint64_t budget; /* in bytes, for each pool */
    bool shared;     /* one pool for all layers, or one for each */

    const volatile uint8_t *stop;
    uint64_t *counts; /* [layers][POOL_FIELDS], zeroed by the caller */
} PoolJob;

Status pool_run(const PoolJob *job);

#endif
