/* The interface of the per-layer cache simulator. It uses neither Python nor files, and the caller passes in the
 * spec's constants. */
#ifndef SERVECHECK_CACHE_H
#define SERVECHECK_CACHE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef enum { POLICY_LRU, POLICY_LFU, POLICY_EMA, POLICY_NEAR_PICK, POLICY_INV_ROUTER, POLICY_BELADY } Policy;

/* Marks an expert that the keep map removes from a layer. */
#define ABSENT UINT16_MAX

/* The fields of one layer's row in `counts`. When all capacities are computed at once (capacity 0), one more field
   per expert follows: field d counts the picks that hit only in a cache of more than d experts. */
enum { COUNT_LOADS, COUNT_UNFILLED, COUNT_REROUTED, COUNT_FIELDS };

typedef struct {
    const uint16_t *records; /* [tokens][layers][ids, logits][top_m] */
    uint32_t tokens, layers, experts, top_m;
    uint32_t first_layer, end_layer; /* the layers that this job replays */
    const uint16_t *keep;            /* [layers][experts]: each expert's place in the keep order; NULL keeps all */

    Policy policy;
    uint32_t capacity; /* 0 computes all capacities in one pass, which needs lambda = 0 */
    uint32_t top_k, top_j, warmup, window;
    float lambda, min_spread;
    double decay, near_credit, rescale_above;
    bool uses_logits;

    uint32_t simd_bits;           /* the widest vectors to use; 0 for none */
    const volatile uint8_t *stop; /* another thread sets it to end the job early */
    uint64_t *counts;             /* [layers][row_length], zeroed by the caller */
} Job;

typedef enum { STATUS_DONE, STATUS_BAD_RECORD, STATUS_STOPPED, STATUS_NO_MEMORY } Status;

typedef struct {
    Status status;
    uint32_t token, layer; /* the first bad record among the job's layers */
} Outcome;

static inline size_t row_length(const Job *job) { return COUNT_FIELDS + (job->capacity ? 0 : (size_t)job->experts); }

/* Replays the job's layers. Jobs for different layers may run in parallel threads. */
Outcome cache_run(const Job *job);

/* The widest vectors that an engine can use on this processor: 512, 256 or 0. */
uint32_t cache_simd_bits(void);

#endif
